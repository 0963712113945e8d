"""Rotary embeddings with no copy of the rotated halves: in one fused kernel each way, or else in three plain ones."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwright.kernels import fused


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


def _turned_at_once(x: Tensor, cos: Tensor, sin: Tensor, backward: bool) -> Tensor:
    (rows, heads, tokens, width), half = x.shape, cos.shape[-1] // 2
    x, cos, sin = x if x.stride(3) == 1 else x.contiguous(), cos.contiguous(), sin.contiguous()
    out = x.new_empty_strided(x.shape, (tokens * heads * width, width, heads * width, 1))
    constants = {"BACKWARD": backward, "H": heads, "D": width, "HALF": half} | fused.tile(half, fused.TILE)
    strides = *x.stride()[:3], cos.stride(0) if len(cos) > 1 else 0
    grid = -(-tokens * heads // constants["ROWS"]), rows
    fused.launch("rotary.turn", grid, x, cos, sin, out, tokens, *strides, **constants)
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, turn: fused.Function, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.turn = turn
        return turn(x, cos, sin, False)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        return None, ctx.turn(grad, *ctx.saved_tensors, True), None, None


def _sample(noise: fused.Noise, heads: int, width: int, turned: int) -> tuple[Tensor, ...]:
    return noise(2, 19, heads, width).transpose(1, 2).requires_grad_(), *noise(2, 2, 1, 19, turned)


ROTARY = fused.Fused(
    "rotary embedding", partial(_Rotate.apply, _turned_at_once), partial(_Rotate.apply, _turned), _sample
)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Turns each channel i of the first W of x (B, H, T, D) with channel i + W / 2.

    cos and sin are constants, of (B, 1, T, W) or (1, 1, T, W).
    """
    if not torch.is_grad_enabled() and not fused.available(x.device):
        return _turned(x, cos, sin, False)
    return ROTARY.choose(x, x.shape[1], x.shape[3], cos.shape[3])(x, cos, sin)
