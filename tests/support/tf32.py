from contextlib import contextmanager

import torch


@contextmanager
def tf32():
    """What TORCH_ALLOW_TF32_CUBLAS_OVERRIDE=1 makes the default. The CPU's products stay exact."""
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")
