"""Gated activations such as SwiGLU and GeGLU, in one kernel each way, which keeps neither factor of the product."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwright.kernels import fused

GELU = 2 * math.sqrt(2 / math.pi)  # its tanh form is g * sigmoid(GELU * (g + 0.044715 g^3))
ACTIVATIONS = (1.0, 0.0), (GELU, 0.044715 * GELU)  # the alpha and cubic of SiLU, and of that
MOST_COLUMNS = 1024


@dataclass(frozen=True)
class Gated:
    """What a gated activation computes:

    g * sigmoid(alpha * g + cubic * g^3) * (clamp(up, -limit, limit) + shift),  where g = min(gate, limit)
    """

    alpha: float = 1.0
    cubic: float = 0.0
    limit: float | None = None
    shift: float = 0.0
    interleaved: bool = False  # where one tensor holds both; otherwise the gate is its first half

    def __call__(self, gate: Tensor, up: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        """Activates gate and up (..., C), or one tensor (..., 2C) of both, and scales each row by `weights`."""
        width = gate.shape[-1] // (2 if up is None else 1)
        return GATED.choose(gate, self, width, up is None, weights is not None)(self, gate, up, weights)

    def halves(self, both: Tensor) -> tuple[Tensor, ...]:
        """Returns views of the gate and of up."""
        return (both[..., ::2], both[..., 1::2]) if self.interleaved else both.chunk(2, -1)


def _plain(form: Gated, gate: Tensor, up: Tensor | None, weights: Tensor | None) -> Tensor:
    g, u = form.halves(gate) if up is None else (gate, up)
    if form.limit is not None:
        g, u = g.clamp(max=form.limit), u.clamp(-form.limit, form.limit)
    if (form.alpha, form.cubic) in ACTIVATIONS:
        g = torch.nn.functional.gelu(g, approximate="tanh") if form.cubic else torch.nn.functional.silu(g)
    else:
        g = g * torch.sigmoid(g * (form.alpha + form.cubic * g * g if form.cubic else form.alpha))
    out = g * (u + form.shift if form.shift else u)
    return out if weights is None else (out * weights[..., None]).to(gate.dtype)


def _operands(form: Gated, gate: Tensor, up: Tensor | None) -> tuple[Tensor, ...]:
    """Views (rows, C) of contiguous tensors."""
    return form.halves(gate.flatten(0, -2)) if up is None else (gate.flatten(0, -2), up.flatten(0, -2))


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: Gated, *given: Any) -> Tensor:
        gate, up, weights = (None if x is None else x.contiguous() for x in given)
        ctx.save_for_backward(gate, up, weights)
        g, u = _operands(form, gate, up)  # type: ignore[arg-type]
        (rows, width), ctx.form = g.shape, form
        ctx.constants = {"ALPHA": form.alpha, "CUBIC": form.cubic, "LIMIT": form.limit, "SHIFT": form.shift, "C": width}
        ctx.constants |= {"STEP": 2 if form.interleaved and up is None else 1} | fused.tile(width, MOST_COLUMNS)
        out, ctx.grid = g.new_empty(*given[0].shape[:-1], width), (-(-rows // ctx.constants["ROWS"]),)
        fused.launch("gated.forward", ctx.grid, g, u, weights, out, rows, g.stride(0), **ctx.constants)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gate, up, weights), grad = ctx.saved_tensors, fused.as_rows(grad)
        grads: list[Any] = [None if x is None else torch.empty_like(x) for x in (gate, up, weights)]
        (g, u), (dg, du) = _operands(ctx.form, gate, up), _operands(ctx.form, *grads[:2])
        tensors, strides = (grad, g, u, weights, dg, du, grads[2]), (x.stride(0) for x in (grad, g, dg))
        fused.launch("gated.backward", ctx.grid, *tensors, len(g), *strides, **ctx.constants)
        return None, *grads


def _sample(noise: fused.Noise, form: Gated, width: int, joined: bool, weighted: bool) -> tuple[Any, ...]:
    gate, up, weights = (
        (8 * noise(*shape)).requires_grad_() for shape in ((19, width * (1 + joined)), (19, width), (19,))
    )
    return form, gate, None if joined else up, weights if weighted else None


GATED = fused.Fused("gated activation", _Gated.apply, _plain, _sample)
