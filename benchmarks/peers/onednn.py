"""With PEER_ONEDNN set, importing this sends a peer's float32 matrix products through oneDNN, as ours may go.

It replaces torch's CPU kernels, and so reaches DTensors, quantized layers and backward passes alike.
"""

import os
import warnings

import torch

SMALLEST = 1 << 22  # multiplications


def suits(a, b):
    return a.dtype == b.dtype == torch.float32 and a.numel() * b.shape[1] >= SMALLEST


def product(a, b, bias=None):
    b = b if b.is_contiguous() or b.T.is_contiguous() else b.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b.T, bias, "none", [], "")


def mm(a, b):
    return product(a, b) if suits(a, b) else torch.mm(a, b, out=a.new_empty(0))


def addmm(bias, a, b, *, beta=1, alpha=1):
    if suits(a, b) and bias.shape == b.shape[1:] and beta == alpha == 1:
        return product(a, b, bias)
    return torch.addmm(bias, a, b, beta=beta, alpha=alpha, out=a.new_empty(0))


if os.environ.get("PEER_ONEDNN"):
    kernels = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        kernels.impl("mm", mm, "CPU")
        kernels.impl("addmm", addmm, "CPU")
