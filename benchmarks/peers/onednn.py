"""With PEER_ONEDNN set, importing this sends a peer's float32 matrix products through oneDNN, as ours may go.

It replaces torch's CPU kernels, and so reaches DTensors, quantized layers and backward passes alike.
"""

import os
import warnings
from itertools import pairwise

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


def padded(rows):
    """Groups of a few heights, as ours are, so that oneDNN keeps their kernels from step to step."""
    return torch.nn.functional.pad(rows, (0, 0, 0, -len(rows) % 32)) if len(rows) % 32 else rows


def grouped_mm(a, b, offs):
    """The two forms that experts use: groups of rows by their matrices, and those matrices' gradient."""
    groups = [slice(start, end) for start, end in pairwise([0, *offs.tolist()])]
    if b.ndim == 3:
        out = a.new_empty(len(a), b.shape[2])
        for group, matrix in zip(groups, b, strict=True):
            if suits(rows := a[group], matrix):
                out[group] = product(padded(rows), matrix)[: len(rows)]
            else:
                torch.mm(rows, matrix, out=out[group])
        return out
    out = a.new_empty(len(groups), len(a), b.shape[1])
    for group, into in zip(groups, out, strict=True):
        if suits(columns := a[:, group], b[group]):
            into.copy_(product(padded(columns.T).T, padded(b[group])))
        else:
            torch.mm(columns, b[group], out=into)
    return out


if os.environ.get("PEER_ONEDNN"):
    kernels = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
        kernels.impl("mm", mm, "CPU")
        kernels.impl("addmm", addmm, "CPU")
        kernels.impl("_grouped_mm", grouped_mm, "CPU")
