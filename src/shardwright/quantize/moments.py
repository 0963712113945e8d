"""What the solver needs of a layer's inputs X (tokens, N), summed over micro-batches and then over ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor

from shardwright.runtime.comm import collectives, control

MOST_STRIPS, NARROWEST_STRIP = 8, 144


@contextmanager
def _exact_for(dtype: torch.dtype) -> Iterator[None]:
    """These modes round a product's float32 inputs, which costs nothing if they came from a half type."""
    modes = {torch.backends.cuda.matmul: "tf32" if dtype.itemsize == 2 else "ieee"}
    modes[torch.backends.mkldnn.matmul] = "bf16" if dtype == torch.bfloat16 else "ieee"  # type: ignore[attr-defined, index]
    before = [backend.fp32_precision for backend in modes]
    for backend, mode in modes.items():
        backend.fp32_precision = mode
    try:
        yield
    finally:
        for backend, mode in zip(modes, before, strict=True):
            backend.fp32_precision = mode


class Moments:
    """The Hessian X^T X, of which only the upper strips are computed and sent.

    Given the unquantized model's inputs Y as well, also the drift W (Y - X)^T X, by whichever product is smaller.
    """

    def __init__(self, weight: Tensor, corrects: bool) -> None:
        self._weight, (rows, size) = weight, weight.shape
        count = max(1, min(MOST_STRIPS, size // NARROWEST_STRIP))
        self._borders = list(pairwise(size * i // count for i in range(count + 1)))
        self._projects = 2 * rows < size
        shapes = [(stop - start, size - start) for start, stop in self._borders]
        shapes.append((corrects * (rows if self._projects else size), size))
        self._flat = weight.new_zeros(sum(a * b for a, b in shapes), dtype=torch.float32)
        parts = self._flat.split([a * b for a, b in shapes])
        *self._strips, self._drift = (part.view(shape) for part, shape in zip(parts, shapes, strict=True))
        self.tokens = 0

    def add(self, x: Tensor, unquantized: Tensor | None) -> None:
        with _exact_for(x.dtype):
            wide = x.flatten(0, -2).float()
            for strip, (start, stop) in zip(self._strips, self._borders, strict=True):
                strip.addmm_(wide[:, start:stop].T, wide[:, start:])
            if unquantized is not None and unquantized.shape == x.shape:
                gap = (unquantized - x).flatten(0, -2)
                self._drift.addmm_((gap @ self._weight.to(gap.dtype).T if self._projects else gap).float().T, wide)
        self.tokens += len(wide)

    def total(self, rows: slice) -> tuple[Tensor, Tensor | None]:
        """All ranks call it, once. The whole Hessian, and those rows of the drift."""
        self.tokens = sum(control.gather("sw.quantize", self.tokens, patient=True))
        collectives.all_reduce(self._flat, collectives.everyone()).wait()
        hessian = self._flat.new_empty(2 * self._weight.shape[1:])
        for strip, (start, stop) in zip(self._strips, self._borders, strict=True):
            hessian[start:stop, start:] = strip
            hessian[stop:, start:stop] = strip[:, stop - start :].T
        drift = None
        if len(self._drift):
            drift = self._drift[rows].clone() if self._projects else self._weight[rows].float() @ self._drift
        del self._flat, self._strips, self._drift
        return hessian, drift
