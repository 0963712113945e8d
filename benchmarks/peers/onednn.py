"""With PEER_ONEDNN set, importing this sends a peer's float32 linear layers through oneDNN, as ours may go."""

import os

import torch

SMALLEST = 1 << 22  # multiplications


def times(a, b, bias=None):
    """a @ b.T"""
    return torch.ops.mkldnn._linear_pointwise(a.contiguous(), b, bias, "none", [], "")


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.save_for_backward(x, weight)
        return times(x, weight, bias)

    @staticmethod
    def backward(ctx, grad):
        (x, weight), needs, rows = ctx.saved_tensors, ctx.needs_input_grad, grad.flatten(0, -2)
        return (
            times(grad, weight.T) if needs[0] else None,
            times(rows.T, x.flatten(0, -2).contiguous().T) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


def suits(x, weight):
    is_plain = type(x) is torch.Tensor and not hasattr(weight, "device_mesh") and weight.ndim == 2 <= x.ndim
    return is_plain and x.is_cpu and x.dtype == weight.dtype == torch.float32 and x.numel() * len(weight) >= SMALLEST


def linear(x, weight, bias=None, plain=torch.nn.functional.linear):
    return Linear.apply(x, weight, bias) if suits(x, weight) else plain(x, weight, bias)


def matmul(a, b, plain=torch.matmul):
    return times(a, b.T) if b.ndim == 2 and suits(a, b.T) and not torch.is_grad_enabled() else plain(a, b)


def in_bitsandbytes():
    """Its 4-bit layers call these two, forward and backward."""
    if os.environ.get("PEER_ONEDNN"):
        torch.nn.functional.linear, torch.matmul = linear, matmul


if os.environ.get("PEER_ONEDNN"):
    torch.nn.Linear.forward = lambda layer, x: linear(x, layer.weight, layer.bias)
