"""RMSNorm, with its `1 + weight` and gated forms, in one kernel each way. It keeps only its inputs."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import rms_norm, silu

from shardwright.kernels import fused

GATES = ("silu", "sigmoid", "silu first")  # the last is applied before the norm
WIDEST = 8192  # a row and its gradients must fit in a program's registers. With a gate, half of this
BACKWARD_PROGRAMS = 512  # each has its own sum for the weight's gradient. They are enough to fill a GPU


@dataclass(frozen=True)
class Norm:
    """What a norm computes: x / sqrt(mean(x^2) + eps) * (offset + weight), with one of `GATES` or none."""

    eps: float
    offset: int = 0
    gate: str = ""

    def __call__(self, x: Tensor, weight: Tensor | None, gate: Tensor | None = None) -> Tensor:
        """Normalizes x (..., C). The weight (C,) and the gate have its type, and the gate its shape."""
        width = x.shape[-1]
        fits = width <= (WIDEST // 2 if self.gate else WIDEST)
        function = RMS_NORM.choose(x, self, width, weight is not None) if fits else _plain
        return function(self, x, weight, gate)


def _plain(norm: Norm, x: Tensor, weight: Tensor | None, gate: Tensor | None) -> Tensor:
    """By torch's own norm. Half precision could not add the offset back to the weight."""
    dtype, y = torch.float32 if norm.offset or norm.gate == "silu first" else x.dtype, x
    if gate is not None and norm.gate == "silu first":
        y, gate = x * silu(gate.to(dtype)), None
    if weight is not None:
        weight = weight.to(dtype) + norm.offset if norm.offset else weight.to(dtype)
    y = rms_norm(y.to(dtype), x.shape[-1:], weight, norm.eps)
    return (y if gate is None else y * (silu(gate) if norm.gate == "silu" else gate.sigmoid())).to(x.dtype)


def _constants(norm: Norm, width: int) -> dict[str, Any]:
    return {"EPS": norm.eps, "OFFSET": norm.offset, "GATE": norm.gate, "C": width} | fused.tile(width, WIDEST)


def _strides(*tensors: Tensor | None) -> list[int]:
    return [0 if x is None else x.stride(0) for x in tensors]


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, norm: Norm, x: Tensor, weight: Tensor | None, gate: Tensor | None) -> Tensor:
        out, x, gate = x.new_empty(x.shape), fused.as_rows(x), None if gate is None else fused.as_rows(gate)
        weight, ctx.constants = None if weight is None else weight.contiguous(), _constants(norm, x.shape[1])
        grid = (-(-len(x) // ctx.constants["ROWS"]),)
        fused.launch("norm.forward", grid, x, gate, weight, out, len(x), *_strides(x, gate), **ctx.constants)
        ctx.save_for_backward(x, weight, gate)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, gate), rows = ctx.saved_tensors, fused.as_rows(grad)
        programs = min(BACKWARD_PROGRAMS, -(-len(x) // ctx.constants["ROWS"]))
        dx, dgate = x.new_empty(grad.shape), None if gate is None else x.new_empty(grad.shape)
        sums = x.new_empty(programs, x.shape[1], dtype=torch.float32) if ctx.needs_input_grad[2] else None
        tensors = rows, x, gate, weight, dx, dgate, sums
        # The widest rows need all of a thread's 255 registers, and spill if ptxas is left to choose.
        constants = ctx.constants | ({"num_warps": 8, "maxnreg": 255} if x.shape[1] > WIDEST // 2 else {})
        fused.launch("norm.backward", (programs,), *tensors, len(x), *_strides(rows, x, gate), **constants)
        return None, dx, None if sums is None else sums.sum(0).to(weight.dtype), dgate


def _fused(norm: Norm, x: Tensor, weight: Tensor | None, gate: Tensor | None) -> Tensor:
    """Rows are taken in the order that they have in memory, so that transposed heads are not copied."""
    if gate is not None or x.is_contiguous():
        return _Norm.apply(norm, x, weight, gate)
    order = [*sorted(range(x.ndim - 1), key=lambda dim: -x.stride()[dim]), x.ndim - 1]
    return _Norm.apply(norm, x.permute(order), weight, None).movedim(list(range(x.ndim)), order)


def _sample(noise: fused.Noise, norm: Norm, width: int, has_weight: bool) -> tuple[Any, ...]:
    x, weight, gate = (noise(*shape).requires_grad_() for shape in ((19, width), (width,), (19, width)))
    return norm, x, weight if has_weight else None, gate if norm.gate else None


RMS_NORM = fused.Fused("RMSNorm", _fused, _plain, _sample)
