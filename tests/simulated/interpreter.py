"""Runs Triton kernels in Triton's interpreter, on the simulated accelerator or on the CPU.

A process needs TRITON_INTERPRET=1, and Triton on its path.
"""

from functools import cache

import numpy as np
import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode


@cache
def prepare():
    """The interpreter truncates to bfloat16, where a GPU rounds to the nearest."""
    import triton.language as tl
    from triton.runtime import interpreter

    truncating = interpreter._convert_float

    def convert(values, source, target, mode):
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.tensor(values).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return (np.asarray(values).view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return truncating(values, source, target, mode)

    def dot(builder, a, b, *rest, multiply=interpreter.InterpreterBuilder.create_dot):
        """It would multiply bfloat16's bits as integers."""
        if a.dtype.scalar == tl.bfloat16:
            a, b = (
                interpreter.TensorHandle(convert(x.data, tl.bfloat16, tl.float32, None), tl.float32) for x in (a, b)
            )
        return multiply(builder, a, b, *rest)

    interpreter._convert_float, interpreter.InterpreterBuilder.create_dot = convert, dot
    return interpreter


def launch(kernel, grid, *args, **constants):
    prepare()
    if hasattr(graph := _get_current_dispatch_mode(), "replay"):
        return graph.record(launch, kernel, grid, *args, **constants)
    if tensors := [x for x in args if isinstance(x, torch.Tensor) and not x.is_cpu]:
        assert len(tensors) == sum(isinstance(x, torch.Tensor) for x in args), "a kernel cannot read host memory"
        torch.ops.simulated.declare(f"kernel triton {kernel.__name__}", tensors, [])
        args = [torch.ops.simulated.on_host(x) if isinstance(x, torch.Tensor) else x for x in args]
    with np.errstate(all="ignore"), torch._C._DisableTorchDispatch():
        kernel[grid](*(x.detach() if isinstance(x, torch.Tensor) else x for x in args), **constants)
