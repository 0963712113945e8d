"""Quantizes the matrices that share one input, with their rows divided among the ranks."""

from collections.abc import Iterable
from itertools import accumulate

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.quantize import grid, solver
from shardwright.quantize.moments import Moments
from shardwright.quantize.settings import CHANNEL, LayerReport, Recipe
from shardwright.runtime.comm import collectives, control, job
from shardwright.runtime.partition import chunk
from shardwright.weights.formats import Quantized

# gptaq moves the weight this far toward the least-squares fit of the unquantized output. All the way overfits.
CORRECTION = 0.5
Inputs = Iterable[tuple[Tensor, Tensor | None]]  # each with the unquantized model's, for gptaq


def quantize(
    weights: dict[str, Tensor], transposed: bool, inputs: Inputs, recipe: Recipe, loops: solver.Loops
) -> list[tuple[Quantized, LayerReport]]:
    """All ranks call it, each with its own inputs, and get the same result. Weights are as they are stored."""
    names, first = list(weights), next(iter(weights.values()))
    oriented = [w.T if transposed else w for w in weights.values()]
    whole = torch.cat(oriented) if len(oriented) > 1 else oriented[0]
    for name, weight in weights.items():
        if not torch.stack(weight.aminmax()).isfinite().all():
            raise ShardwrightError(f"the weight of {name} is not finite; use a sound checkpoint, or ignore that layer")
    group = first.shape[1] if recipe.group_size == CHANNEL else int(recipe.group_size or 0)
    tile = (group, 1) if transposed else (1, group)
    own = chunk(len(whole) // tile[0], job.size(), job.rank())
    rows = slice(own.start * tile[0], own.stop * tile[0])

    factor, importance, drift, tokens, note = None, None, None, 0, ""
    if recipe.method != "rtn":
        moments = Moments(whole, corrects=recipe.method == "gptaq")

        def accumulate_inputs() -> None:
            for pair in inputs:
                moments.add(*pair)

        control.together("sw.quantize", accumulate_inputs)
        hessian, drift = moments.total(rows)
        tokens, importance = moments.tokens, hessian.diagonal().clone()
        if not importance.isfinite().all():
            raise ShardwrightError(f"the input of {names[0]} is not finite on these samples; try --dtype float32")
        factor = solver.factorize(hessian, recipe.damping, recipe.ordered) if importance.any() else None
        del hessian
        if factor is None:
            note = "no damping made its Hessian definite" if importance.any() else "its input was all zero"
            note, importance = note if tokens else "it saw no token", None
        elif factor.damping != recipe.damping:
            note = "it needed more damping"

    mine = whole[rows].to(torch.float32, copy=True)
    if factor is not None and drift is not None:
        mine.add_(factor.divide(drift), alpha=CORRECTION)
    del drift
    found = grid.fit(mine, importance, tile, recipe, first.dtype)
    codes, squares = (
        solver.solve(mine, found, factor, loops) if factor else (found.nearest(mine), mine.new_zeros(len(mine)))
    )

    step = len(chunk(len(whole) // tile[0], job.size(), 0))
    codes, squares = (_joined(x, step * tile[0])[: len(whole)] for x in (codes, squares))
    scales, zeros = _joined(torch.stack([found.scales, found.zeros], 1), step).unbind(1)
    results = []
    for name, weight, stop in zip(names, oriented, accumulate(map(len, oriented)), strict=True):
        start = stop - len(weight)
        tiles = slice(start // tile[0], stop // tile[0])
        parts = codes[start:stop], scales[tiles].to(first.dtype), zeros[tiles].to(torch.int8)
        a, b, c = ((x.T if transposed else x).contiguous() for x in parts)
        report = LayerReport(name, "rtn", tokens, note=note)
        if factor is not None:
            error = float(squares[start:stop].mean() / tokens) ** 0.5
            report = LayerReport(name, recipe.method, tokens, error, factor.damping, note)
        results.append((Quantized(a, b, None if recipe.symmetric else c, found.format), report))
    return results


def _joined(mine: Tensor, step: int) -> Tensor:
    """Every rank's rows, each padded to `step`."""
    rows = mine.new_empty(job.size(), step, *mine.shape[1:])
    rows[job.rank(), : len(mine)] = mine
    return collectives.all_gather_rows(rows, collectives.everyone()).wait().flatten(0, 1)
