"""Rotary embeddings in three kernels each way, with no copy of the rotated halves."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def _turned(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    width, half = cos.shape[-1], cos.shape[-1] // 2
    if width == x.shape[-1]:
        out = x * cos
    else:
        out = x.clone()
        out[..., :width].mul_(cos)
    first, second = sin.chunk(2, -1)[:: -1 if backward else 1]
    out[..., :half].addcmul_(x[..., half:width], first, value=1 if backward else -1)
    out[..., half:width].addcmul_(x[..., :half], second, value=-1 if backward else 1)
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turned(x, cos, sin, False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _turned(grad, cos, sin, True), None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each channel i of the first W with channel i + W / 2, where cos and sin (..., W) are constants."""
    return _Rotate.apply(x, cos, sin)
