"""Chooses a weight's scales and zero points before it is solved, by trying several clippings of each group's range."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwright.config.recipe import Group
from shardwright.formats.matrices import Grid, tiled
from shardwright.formats.numbers import Scaling, format_of

CLIPPINGS = [1 - step / 20 for step in range(9)]  # the shares of a tile's range that are tried
EXPONENT_CLIPPINGS = [1.0, 2.0, 0.5]
SLAB_VALUES = {"cpu": 1 << 16}  # searched at once: on a CPU, what stays in cache
ACCELERATOR_SLAB_VALUES = 1 << 23


def clippings_for(group: Group, usual: Sequence[float] = CLIPPINGS) -> Sequence[float]:
    """Returns the shares of a tile's range to try: those that its scales or its format call for, or else `usual`."""
    if not group.searched:
        return [1.0]
    return EXPONENT_CLIPPINGS if group.weights.exponents else format_of(group.weights).clippings or usual


def candidates(tiles: Tensor, clippings: Tensor, group: Group, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """Returns scales and zero points for tiles (A, height, B, width), each (clippings, A, 1, B, 1)."""
    least, greatest = tiles.amin((1, 3), True).clamp_(max=0), tiles.amax((1, 3), True).clamp_(min=0)
    format, shares = format_of(group.weights), clippings.view(-1, 1, 1, 1, 1)
    scales, zeros = format.fit(least * shares, greatest * shares, scaling)
    # Integers reach one step further below zero, so a negative scale suits a tile whose largest value is positive.
    # Kernels that take integer inputs may hold scales without a sign.
    if group.searched and format.symmetric and sum(format.limits) < 0 and not group.inputs:
        scales = scales.where(greatest <= -least, -scales)
    return scales, zeros


def fit(weight: Tensor, importance: Tensor | None, tile: tuple[int, int], group: Group, scaling: Scaling) -> Grid:
    """Gives each tile the clipping whose error, weighted by each column's `importance`, is least.

    Scales are rounded to their stored type first, so that the solver corrects the error that the stored model has.
    """
    tiles = tiled(weight, tile)
    shape = len(tiles), tiles.shape[2]
    grid = Grid(weight.new_zeros(shape), weight.new_zeros(shape), tile, scaling)
    most = SLAB_VALUES.get(weight.device.type, ACCELERATOR_SLAB_VALUES)
    step = max(1, most // (tile[0] * weight.shape[1]))
    clippings = weight.new_tensor(clippings_for(group))
    for start in range(0, len(tiles), step):
        slab = tiles[start : start + step]
        scales, zeros = candidates(slab, clippings, group, scaling)
        errors = []
        for scale, zero in zip(scales, zeros, strict=True):
            steps = grid.format.round_(slab / scale, grid.format.bounds(zero))
            squares = torch.addcmul(slab, steps, scale, value=-1, out=steps).square_()
            errors.append(
                (squares if importance is None else squares.mul_(importance.view(-1, tile[1]))).sum((1, 3), True)
            )
        best = torch.stack(errors).min(0, keepdim=True).indices
        grid.scales[start : start + step] = scales.gather(0, best)[0, :, 0, :, 0]
        grid.zeros[start : start + step] = zeros.gather(0, best)[0, :, 0, :, 0]
    return grid


def shared(weights: list[Tensor], rows: slice, tile: tuple[int, int], scaling: Scaling) -> Grid:
    """Fits these rows of the joined weights, where several rows share one scale: a block, or a whole matrix."""
    ranges = []
    for weight in weights:
        ends = torch.stack(weight.unflatten(1, (-1, tile[1])).aminmax(dim=2)).float()
        for block in ends.split(scaling.rounding.height if scaling.rounding.size else len(weight), 1):
            ranges.append(torch.stack([block[0].amin(0, True), block[1].amax(0, True)]).expand_as(block))
    least, greatest = torch.cat(ranges, 1)
    if scaling.rounding.floating and not scaling.rounding.size:  # a server would round again, to the largest
        least, greatest = least.min().expand_as(least), greatest.max().expand_as(greatest)
    fitted = format_of(scaling.rounding).fit(least[rows].clamp(max=0), greatest[rows].clamp(min=0), scaling)
    return Grid(*fitted, tile, scaling)
