"""What the solver needs of a layer's inputs X (tokens, N), summed over micro-batches and then over ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.kernels import matmul
from shardwright.runtime.comm import collectives

MOST_STRIPS, NARROWEST_STRIP = 8, 144
TWINNED = 0.5  # the share of its samples that gptq also runs through the unquantized model. gptaq runs all
MASSIVE = 5  # times the median norm of a sample's residual stream


class Inputs(NamedTuple):
    """A layer's inputs in one micro-batch."""

    x: Tensor
    original: Tensor | None = None  # what it would be, had nothing been quantized
    missing: Tensor | None = None  # what the residual stream lacks of the original, where the layer adds to it
    emphasis: Tensor | None = None  # (tokens,): what each token's error is multiplied by


def missing_from(stream: Tensor, original: Tensor, lengths: list[int]) -> Tensor:
    """Returns what a residual stream lacks of the original, but zero for tokens that have massive activations.

    Their error is large beside the others', and so would decide the fit, although the next norm divides it away.
    In bfloat16 a correction to them is also rounded off, and every later layer would make it again.
    """
    rows = original.reshape(sum(lengths), -1)
    norms = torch.linalg.vector_norm(rows, dim=1, dtype=torch.float32)
    massive = torch.cat([part > MASSIVE * part.median() for part in norms.split(lengths)])
    return (rows - stream.reshape(rows.shape)).masked_fill_(massive[:, None], 0).view(original.shape)


@contextmanager
def _exact_for(dtype: torch.dtype) -> Iterator[None]:
    """TF32 rounds a product's float32 inputs, which costs nothing if they came from a half type."""
    backend, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    backend.fp32_precision = "tf32" if dtype.itemsize == 2 else "ieee"
    try:
        yield
    finally:
        backend.fp32_precision = before


class Moments:
    """The Hessian X^T X, of which only the upper strips are computed and sent.

    Given the unquantized model's inputs Y as well, also the drift W (Y - X)^T X, by whichever product is smaller.
    What the residual stream lacks is a part of it. The tokens that come with Y stand for those that do not.
    """

    def __init__(self, weight: Tensor, adds: bool = False) -> None:
        self._weight, (rows, size) = weight, weight.shape
        count = max(1, min(MOST_STRIPS, size // NARROWEST_STRIP))
        self._borders = list(pairwise(size * i // count for i in range(count + 1)))
        self._projects = adds or 2 * rows < size
        shapes = [(stop - start, size - start) for start, stop in self._borders]
        shapes += [(rows if self._projects else size, size), (1, 2)]
        self._flat = weight.new_zeros(sum(a * b for a, b in shapes), dtype=torch.float32)
        parts = self._flat.split([a * b for a, b in shapes])
        *self._strips, self._drift, self._mass = (part.view(shape) for part, shape in zip(parts, shapes, strict=True))
        self.tokens, self.mass = 0, 0.0  # this rank's; and all ranks', each counted by its emphasis, squared

    def add(self, inputs: Inputs) -> None:
        """Adds one micro-batch to the sums."""
        x, original, missing = (None if one is None else one.flatten(0, -2) for one in inputs[:3])
        assert x is not None
        self.tokens += len(x)
        original = original if original is not None and original.shape == x.shape else None
        if inputs.emphasis is not None and len(inputs.emphasis) == len(x):
            emphasis = inputs.emphasis[:, None].to(x.dtype)
        else:
            emphasis = x.new_ones(len(x), 1)
        self._mass[:, : 1 if original is None else 2] += emphasis.float().square().sum()
        # A product that is rounded to bfloat16 is off by far less than the shrinkage adds. float16 could overflow.
        dtype = x.dtype if x.dtype == torch.bfloat16 else torch.float32
        with _exact_for(x.dtype):
            weighted = (x * emphasis).to(dtype)
            for strip, (start, stop) in zip(self._strips, self._borders, strict=True):
                matmul.weight_grad(weighted[:, start:stop], weighted[:, start:], strip)
            if original is not None:
                gap = original - x
                gap = matmul.product(gap, self._weight.to(gap.dtype).T) if self._projects else gap
                gap = (gap if missing is None else gap.add_(missing)).mul_(emphasis)
                matmul.weight_grad(gap.to(dtype), weighted, self._drift)

    def total(self, rows: slice) -> tuple[Tensor, Tensor | None]:
        """Sums over ranks, and returns the whole Hessian and these rows of the drift. All ranks call it, once."""
        collectives.all_reduce(self._flat, collectives.everyone()).wait()
        hessian = self._flat.new_empty(2 * self._weight.shape[1:])
        for strip, (start, stop) in zip(self._strips, self._borders, strict=True):
            hessian[start:stop, start:] = strip
            hessian[stop:, start:stop] = strip[:, stop - start :].T
        drift, (self.mass, corrected) = None, self._mass[0].tolist()
        if corrected:
            weight, sums = self._weight[rows], self._drift
            drift = sums[rows].clone() if self._projects else matmul.product(weight.float(), sums)
            drift *= min(self.mass / corrected, 1 / TWINNED)
        del self._flat, self._strips, self._drift, self._mass
        return hessian, drift
