"""What experts are computed by: products by groups of rows, and copying rows out and summing them back."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, grouped_mm, pad

from shardwright.kernels import fused, installed, matmul

ALIGNMENT = 16  # bytes in a row, for the accelerators' kernel
# oneDNN takes longer to compile a kernel than to run a small group, and keeps only so many. So groups are brought to a
# few heights, whose kernels last from step to step.
BLOCK = 256
HEIGHTS = (1, 4, 16, *range(32, BLOCK + 1, 32))
FEW = 32  # rows in a mean group. Up to that and with no backward, as in decoding, the kernels last without padding


@dataclass(frozen=True)
class Groups:
    """Consecutive runs of rows, one for each matrix."""

    ends: Tensor  # the running sum of their sizes, as int32 on the device
    known: list[int] | None = None  # their sizes, if the host has them

    @cached_property
    def sizes(self) -> list[int]:
        """The host waits for these, unless they are known."""
        return self.ends.diff(prepend=self.ends.new_zeros(1)).tolist() if self.known is None else self.known

    def product(self, x: Tensor, weights: Tensor) -> Tensor:
        """Multiplies each run of x (rows, inputs) by its matrix of weights (groups, inputs, outputs)."""
        if len(x) and has_kernel(x):
            return _at_once(x, weights, self.ends)
        if not torch.is_grad_enabled() and len(x) <= FEW * len(weights):
            return _Loop.rows(x, weights, self.sizes, _multiply)
        return _Loop.apply(x, weights, self.sizes)


def has_kernel(x: Tensor) -> bool:
    """Returns whether torch's grouped product runs on this device and type, and passes its trial."""
    return installed.generation(x.device) >= 8 and x.element_size() <= 4 and _proven(x.device, x.dtype)


def _at_once(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    inputs, outputs = (-size % (ALIGNMENT // x.element_size()) for size in weights.shape[1:])
    if not (inputs or outputs):
        return grouped_mm(x.contiguous(), weights, offs=ends)
    padded = pad(x, (0, inputs)).contiguous(), pad(weights, (0, outputs, 0, inputs)).contiguous()
    return grouped_mm(*padded, offs=ends)[:, : weights.shape[2]]


@cache
def _proven(device: torch.device, dtype: torch.dtype) -> bool:
    """Some groups are empty. On a B200 the kernel has left such an expert's gradient unwritten."""
    sizes, generator = [0, 19, 0, 140, 0], torch.Generator().manual_seed(0)

    def disagreement() -> float:
        with fused.trying(device), torch.enable_grad():
            x, weights, grad = (
                torch.randn(shape, generator=generator, device="cpu").to(device, dtype).requires_grad_()
                for shape in ((sum(sizes), 64), (len(sizes), 32, 64), (sum(sizes), 32))
            )
            ends = torch.tensor(sizes, device=device).cumsum(0, dtype=torch.int32)
            outs = _at_once(x, weights.mT, ends), _Loop.apply(x, weights.mT, sizes)
            # The allocator gives these out again, so memory that is left unwritten will not happen to be zero.
            [torch.full_like(weights, torch.nan) for _ in range(4)]
            ours, theirs = ([out, *torch.autograd.grad(out, (x, weights), grad)] for out in outs)
        with torch.no_grad():
            return fused.largest_error(ours, theirs)

    return fused.passes("torch's grouped product", disagreement, 1e-2)


def _padded(rows: Tensor) -> Tensor:
    """Adds rows of zeros, up to the next of `HEIGHTS`, or past those to a multiple of half a block."""
    count = len(rows)
    short = HEIGHTS[bisect_left(HEIGHTS, count)] - count if count <= BLOCK else -count % (BLOCK // 2)
    return pad(rows, (0, 0, 0, short)) if short else rows


def _multiply(into: Tensor, a: Tensor, b: Tensor) -> None:
    if matmul.suits(a, b.T):
        into.copy_(matmul.product(a, b))
    else:
        torch.mm(a, b, out=into)


def _multiply_padded(into: Tensor, rows: Tensor, matrix: Tensor) -> None:
    """Whole blocks are a product of their own, so that only the rest is padded."""
    if not matmul.compiles_each_shape(rows, matrix.T):
        _multiply(into, rows, matrix)
        return
    whole = len(rows) // BLOCK * BLOCK
    if whole:
        _multiply(into[:whole], rows[:whole], matrix)
    if rest := len(rows) - whole:
        into[whole:] = matmul.product(_padded(rows[whole:]), matrix)[:rest]


def _contract(into: Tensor, a: Tensor, b: Tensor) -> None:
    """Writes a.T @ b. It is one product, so that its sum over the rows is rounded once."""
    if matmul.compiles_each_shape(a.T, b.T):
        a, b = _padded(a), _padded(b)
    _multiply(into, a.T, b)


class _Loop(torch.autograd.Function):
    """Each product is written in its place. On meta there is only the memory to account for."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, sizes: list[int]) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weights)
        ctx.sizes = sizes
        return _Loop.rows(x, weights, sizes)

    @staticmethod
    def rows(x: Tensor, weights: Tensor, sizes: list[int], multiply: fused.Function = _multiply_padded) -> Tensor:
        out = x.new_empty(len(x), weights.shape[2])
        if len(x) and not x.is_meta:
            for operands in zip(out.split(sizes), x.split(sizes), weights.unbind(), strict=True):
                multiply(*operands)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weights), sizes, dweights = ctx.saved_tensors, ctx.sizes, None
        if x is not None:
            dweights = torch.empty_like(weights) if len(x) else torch.zeros_like(weights)
            if len(x) and not x.is_meta:
                into, a, b = (dweights, x, grad) if dweights.is_contiguous() else (dweights.mT, grad, x)
                for operands in zip(into.unbind(), a.split(sizes), b.split(sizes), strict=True):
                    _contract(*operands)
        return _Loop.rows(grad, weights.mT, sizes) if ctx.needs_input_grad[0] else None, dweights, None


class Copies:
    """Copies rows out and sums them back, with no atomic additions, so that sums repeat bit for bit.

    Copy i is of row `sources[i]`, among `rows`.
    """

    def __init__(self, sources: Tensor, rows: int) -> None:
        by_row, order = sources.sort(stable=True)
        starts = torch.searchsorted(by_row, torch.arange(rows, device=sources.device))
        self._indices = sources, order, starts

    def spread(self, x: Tensor) -> Tensor:
        """Makes the copies (copies, C) of x (rows, C)."""
        return _Adjoint.apply(x, _spread, _add_up, *self._indices)

    def add_up(self, x: Tensor) -> Tensor:
        """Sums x (copies, C) into its rows (rows, C)."""
        return _Adjoint.apply(x, _add_up, _spread, *self._indices)


def _spread(x: Tensor, sources: Tensor, order: Tensor, starts: Tensor) -> Tensor:
    return x.index_select(0, sources)


def _add_up(x: Tensor, sources: Tensor, order: Tensor, starts: Tensor) -> Tensor:
    if not len(x):
        return x.new_zeros(len(starts), x.shape[1])
    return embedding_bag(order, x.detach().contiguous(), starts, mode="sum")


class _Adjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Any, back: Any, *indices: Tensor) -> Tensor:
        ctx.save_for_backward(*indices)
        ctx.back = back
        return there(x, *indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(grad, *ctx.saved_tensors), None, None, None, None, None
