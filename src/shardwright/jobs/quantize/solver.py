"""GPTQ (Frantar et al., 2022), in the equivalent form of LDLQ (Chee et al., 2023), which needs no inverse.

With H = L L^T, columns are rounded from the last to the first, each after taking on the errors of those before it:

    q_k = round(w_k + sum over j > k of (w_j - q_j) L_jk / L_kk)

Rows are independent, so ranks divide them. It knows no model.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwright.formats.matrices import Grid
from shardwright.formats.numbers import Format
from shardwright.runtime import accelerators, private

BLOCK = 64  # columns between two matrix products
SHORTEST_GRAPH = 16  # columns. Only loops of a multiple of it come often enough to be recorded
STRIP = 1024  # rows or columns that are permuted at once


@dataclass(frozen=True)
class Factor:
    """The Cholesky factor of a damped Hessian, with its columns in the order of the solve."""

    order: Tensor  # of the columns in `lower`; the last is rounded first
    hessian: Tensor  # damped, and in that order
    lower: Tensor
    damping: float  # as a share of the mean diagonal
    added: Tensor  # to the diagonal

    def divide(self, product: Tensor) -> Tensor:
        """Returns product @ H^-1."""
        solved = torch.linalg.solve_triangular(self.lower.T, product[:, self.order], upper=True, left=False)
        return torch.linalg.solve_triangular(self.lower, solved, upper=False, left=False)[:, self.order.argsort()]

    def squares(self, errors: Tensor) -> Tensor:
        """Returns each row's e H e^T, with no damping."""
        errors = errors[:, self.order]
        return (errors @ self.hessian).addcmul_(errors, self.added, value=-1).mul_(errors).sum(1).clamp_(min=0)


def factorize(hessian: Tensor, damping: float, ordered: bool, width: int = 1, shrinkage: float = 0) -> Factor | None:
    """Orders, damps and factorizes a Hessian. Returns None if no damping makes it definite.

    It overwrites `hessian`, which can be most of the device's memory. Each group of `width` columns stays together.
    Besides the damping, the diagonal grows by `shrinkage` times itself.
    """
    order = torch.arange(len(hessian), device=hessian.device)
    if ordered:
        groups = hessian.diagonal().unflatten(0, (-1, width))
        order = order.view(-1, width).gather(1, groups.argsort(dim=1, descending=True, stable=True))
        order = order.index_select(0, groups.sum(1).argsort(descending=True, stable=True)).flatten()
    order = order.flip(0)
    for strip in hessian.split(STRIP):
        strip.copy_(strip.gather(1, order.expand_as(strip)))
    for strip in hessian.split(STRIP, 1):
        strip.copy_(strip.index_select(0, order))
    diagonal = hessian.diagonal().clone()
    mean = float(diagonal.mean())
    for share in (damping, max(10 * damping, 0.01), max(100 * damping, 0.1)):
        added = shrinkage * diagonal + share * mean
        hessian.diagonal().copy_(diagonal + added)
        lower, failed = torch.linalg.cholesky_ex(hessian.T)
        if not failed and lower.diagonal().isfinite().all():
            return Factor(order, hessian, lower, share, added)
        del lower
    return None


class Columns:
    """The column loop for one block, on buffers of its own, each (columns, rows).

    On a GPU its five small kernels a column are bound by their launch, so the loop is recorded once as a graph.
    """

    def __init__(self, count: int, rows: int, format: Format, device: torch.device) -> None:
        buffers = torch.zeros(6, count, rows, dtype=torch.float32, device=device)
        self.targets, self.errors, self.steps, self.scales, self.lows, self.highs = buffers
        self.scales.fill_(1)
        self.format, self._round = format, format.round_
        self.feedback = buffers.new_zeros(count, count)
        self._views: list[Any] = [
            (
                self.errors[k + 1 :].T,
                self.feedback[k, k + 1 :],
                *buffers[:4, k],
                buffers[4:, k].unbind() if not format.symmetric else None,
            )
            for k in reversed(range(count))
        ]
        self.run = self.loop
        if accelerators.of(device.type).cuda_like and count % SHORTEST_GRAPH == 0:
            self.run = self._recorded(torch.get_device_module(device))

    @torch.inference_mode()  # its calls then cost a sixth less, and every rank makes them all
    def loop(self) -> None:
        """Rounds the block's columns one by one, each after taking on the errors of those before it."""
        self._round_columns()

    def _round_columns(self) -> None:
        for done, feedback, target, error, step, scale, bounds in self._views:
            self._round(torch.div(target.addmv_(done, feedback), scale, out=step), bounds)
            error.addcmul_(step, scale, value=-1)

    def codes(self) -> Tensor:
        """Returns the codes that the last run chose."""
        return self.format.encode(
            self.steps if self.format.symmetric else self.steps + self.format.limits[0] - self.lows
        )

    def _recorded(self, cuda: Any) -> Callable[[], None]:
        side, graph = cuda.Stream(), cuda.CUDAGraph()
        side.wait_stream(cuda.current_stream())
        with cuda.stream(side):
            self._round_columns()  # cuBLAS sets itself up at its first call, which a graph cannot hold
        cuda.current_stream().wait_stream(side)
        with cuda.graph(graph, stream=side, capture_error_mode="thread_local"):  # NCCL's thread goes on
            self._round_columns()
        return graph.replay


Loops = dict[tuple[object, ...], Columns]


def columns_for(columns: Tensor, grid: Grid, loops: Loops) -> Columns:
    """Returns a column loop from the cache `loops`, loaded with these columns' scales and bounds."""
    (height, width), rows = grid.tile, len(grid.scales) * grid.tile[0]
    key = len(columns), rows, grid.format, columns.device
    loop = loops[key] = loops.get(key) or Columns(*key)

    def spread(x: Tensor) -> Tensor:
        return x.T.index_select(0, columns // width).repeat_interleave(height, 1)

    loop.scales.copy_(spread(grid.scales))
    if not grid.format.symmetric:
        private.copy_all([loop.lows, loop.highs], list(grid.format.bounds(spread(grid.zeros)) or ()))
    return loop


def solve(weight: Tensor, grid: Grid, factor: Factor, loops: Loops) -> tuple[Tensor, Tensor]:
    """Runs GPTQ. Returns codes (rows, columns), and each row's squared output error (w - q) H (w - q)^T."""
    (rows, size), order, pivots = weight.shape, factor.order, factor.lower.diagonal()
    codes, squares = weight.new_empty(size, rows, dtype=torch.uint8), weight.new_zeros(rows)
    errors = weight.T.index_select(0, order)  # until a column is rounded, the weight itself
    for stop in range(size, 0, -BLOCK):
        block = slice(max(0, stop - BLOCK), stop)
        loop, count = columns_for(order[block], grid, loops), stop - block.start
        feedback = factor.lower[block.start :, block].T / pivots[block, None]
        loop.feedback.copy_(feedback[:, :count])
        loop.errors.copy_(errors[block])
        torch.addmm(errors[block], feedback[:, count:], errors[stop:], out=loop.targets)
        loop.run()
        errors[block], codes[order[block]] = loop.errors, loop.codes()
        squares += pivots[block].square() @ loop.targets.addcmul_(loop.steps, loop.scales, value=-1).square_()
        squares -= factor.added[block] @ loop.errors.square_()
    return codes.T, squares.clamp_(min=0)
