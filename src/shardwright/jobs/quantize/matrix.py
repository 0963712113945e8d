"""Quantizes the matrices that share one input, with their rows divided among some ranks."""

from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from shardwright.config.recipe import Group
from shardwright.config.rounding import BLOCK, GROUP, TENSOR, TENSOR_GROUP
from shardwright.errors import ShardwrightError
from shardwright.formats.matrices import Grid, Quantized
from shardwright.formats.numbers import Scaling
from shardwright.jobs.quantize import CALL, grid, refinement, search, solver, stages
from shardwright.jobs.quantize.moments import Inputs, Moments
from shardwright.jobs.quantize.report import LayerReport
from shardwright.runtime.comm import collectives, control
from shardwright.runtime.partition import chunk

# A weight moves this far toward the least-squares fit of the unquantized output. All the way overfits.
CORRECTION = 0.6
# Samples have correlations that other text lacks: the diagonal grows by this, times the root of columns over tokens.
SHRINKAGE = 2.0


class Matrices:
    """Quantizes the weights that read one input, as a single matrix with one Hessian.

    The weights are given as they are stored, and `dtype` is the type of their scales. The projections of an attention
    come with `heads`, which has each one's Hessians over its rows.
    """

    def __init__(
        self,
        weights: dict[str, Tensor],
        transposed: bool,
        group: Group,
        dtype: torch.dtype,
        ranks: collectives.Group,
        heads: Sequence[Tensor] = (),
    ) -> None:
        for name, weight in weights.items():
            if not torch.stack(weight.aminmax()).isfinite().all():
                raise ShardwrightError(
                    f"the weight of {name} is not finite; use a sound checkpoint, or ignore that layer"
                )
        self._names, self._transposed, self._group, self._ranks = list(weights), transposed, group, ranks
        self._parts = [w.T if transposed else w for w in weights.values()]
        self._whole = torch.cat(self._parts) if len(weights) > 1 else self._parts[0]
        self.scaling = Scaling.of(self._parts, group.weights, dtype)
        size = group.weights.size or next(iter(weights.values())).shape[1]
        self._tile = (size, 1) if transposed else (1, size)
        unit = heads[0].shape[1] if heads else self._tile[0]  # rows that stay on one rank
        own = chunk(len(self._whole) // unit, ranks.size, ranks.index)
        self._rows = slice(own.start * unit, own.stop * unit)
        self._most_rows = unit * len(chunk(len(self._whole) // unit, ranks.size, 0))
        self._heads = torch.cat(list(heads))[own.start : own.stop] if heads else None
        # Searching and refining gain some 10% for a third more time, and so are left to the slower method.
        self._refines = group.method == "gptaq" and group.weights.bits == 4 and group.weights.strategy != TENSOR
        self._searches = self._refines and group.searched and not transposed and size <= search.WIDEST
        self._searches &= group.weights.strategy in (GROUP, TENSOR_GROUP)
        self._hessian: Tensor | None = None
        self._drift: Tensor | None = None
        self._tokens, self._mass = 0, 0.0

    def observe(self, inputs: Iterable[Inputs], adds: bool = False) -> None:
        """Accumulates the Hessian of these inputs. All ranks of the job call it, each with its own.

        `adds` says that the layer adds to the residual stream, and so that its inputs come with `missing`.
        """
        if self._group.method == "rtn":
            return
        moments = Moments(self._whole, adds)

        def accumulate_inputs() -> int:
            for one in inputs:
                moments.add(one)
            return moments.tokens

        self._tokens = sum(control.gather_results(CALL, accumulate_inputs, patient=True))
        self._hessian, self._drift = moments.total(self._rows)
        self._mass = moments.mass
        if not self._hessian.diagonal().isfinite().all():
            raise ShardwrightError(f"the input of {self._names[0]} is not finite on these samples; try --dtype float32")

    def _factorized(self) -> tuple[solver.Factor | None, str]:
        """And a note for the report."""
        hessian, group, self._hessian = self._hessian, self._group, None
        if hessian is None:
            return None, ""
        if not hessian.diagonal().any():
            return None, "its input was all zero" if self._tokens else "it saw no token"
        width = self._tile[1] if self._searches else 1
        shrinkage = SHRINKAGE * min(1, len(hessian) / self._tokens) ** 0.5
        if (factor := solver.factorize(hessian, group.damping, group.ordered, width, shrinkage)) is None:
            return None, "no damping made its Hessian definite"
        return factor, "" if factor.damping == group.damping else "it needed more damping"

    def _grid(self, mine: Tensor, importance: Tensor | None) -> Grid:
        if self._group.weights.strategy in (TENSOR, BLOCK):
            return grid.shared(self._parts, self._rows, self._tile, self.scaling)
        return grid.fit(mine, importance, self._tile, self._group, self.scaling)

    def _gptq(self, rows: Tensor, factor: solver.Factor, loops: solver.Loops) -> tuple[Grid, Tensor, Tensor]:
        if self._searches:
            found, codes, squares = search.solve(rows, factor, self._group, self.scaling, loops)
        else:
            found = self._grid(rows, factor.hessian.diagonal()[factor.order.argsort()])
            codes, squares = solver.solve(rows, found, factor, loops)
        if self._refines:
            refinement.refine(rows, codes, squares, found, factor, loops)
        return found, codes, squares

    def _solve_rows(self, factor: solver.Factor | None, loops: solver.Loops) -> tuple[Grid, Tensor, Tensor]:
        mine = self._whole[self._rows].to(torch.float32, copy=True)
        pull, self._drift = self._drift, None
        if factor is not None and pull is not None:
            added = factor.added[factor.order.argsort()]
            for rows, strip in zip(mine.split(solver.STRIP), pull.split(solver.STRIP), strict=True):
                rows.add_(shift := factor.divide(strip.mul_(CORRECTION)))
                strip.addcmul_(shift, added, value=-1)  # now shift @ H, with no damping
        if factor is None or not len(mine):
            found = self._grid(mine, None)
            return found, found.nearest(mine), mine.new_zeros(len(mine))
        if self._heads is not None:
            count = stages.COUNTS[self._group.method]
            found, codes = stages.solve(mine, self._heads, count, lambda rows: self._gptq(rows, factor, loops)[:2])
            return found, codes, factor.squares(found.values(codes).sub_(self._whole[self._rows]))
        found, codes, squares = self._gptq(mine, factor, loops)
        if pull is not None:  # the error is to be that from the weight as it was
            gap = found.values(codes).mul_(2).sub_(mine).sub_(self._whole[self._rows])
            squares = squares.add_(gap.mul_(pull).sum(1)).clamp_(min=0)
        return found, codes, squares

    def solve(self, loops: solver.Loops) -> list[tuple[Quantized, LayerReport]]:
        """Quantizes the weights. The ranks that divide the rows call it, and each gets the whole result."""
        (factor, note), height = self._factorized(), self._tile[0]
        found, codes, squares = self._solve_rows(factor, loops)
        arriving = [self._shared(x, self._most_rows) for x in (codes, squares)]
        arriving += [self._shared(x, self._most_rows // height) for x in (found.scales, found.zeros)]
        codes, squares, scales, zeros = (one.wait().flatten(0, 1) for one in arriving)
        results = []
        for name, weight, stop in zip(self._names, self._parts, accumulate(map(len, self._parts)), strict=True):
            start = stop - len(weight)
            tiles = slice(start // height, stop // height)
            parts = codes[start:stop], scales[tiles], zeros[tiles].to(torch.int8)
            a, b, c = ((x.T if self._transposed else x).contiguous() for x in parts)
            report = LayerReport(name, "rtn", self._tokens, note=note)
            if factor is not None:
                error = float(squares[start:stop].mean() / self._mass) ** 0.5
                report = LayerReport(name, self._group.method, self._tokens, error, factor.damping, note)
            results.append((Quantized(a, b, None if self._group.weights.symmetric else c, self.scaling), report))
        return results

    def _shared(self, mine: Tensor, step: int) -> collectives.Pending[Tensor]:
        """Every rank's rows, each padded to `step`."""
        rows = mine.new_empty(self._ranks.size, step, *mine.shape[1:])
        rows[self._ranks.index, : len(mine)] = mine
        return collectives.all_gather_rows(rows, self._ranks)
