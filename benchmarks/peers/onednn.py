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


def forward(layer, x):
    is_plain = type(x) is torch.Tensor and not hasattr(layer.weight, "device_mesh")
    if is_plain and x.is_cpu and x.dtype == torch.float32 and x.numel() * layer.out_features >= SMALLEST:
        return Linear.apply(x, layer.weight, layer.bias)
    return torch.nn.functional.linear(x, layer.weight, layer.bias)


if os.environ.get("PEER_ONEDNN"):
    torch.nn.Linear.forward = forward
