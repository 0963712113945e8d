"""The values that a quantized weight can take: one scale, and one zero point, for each tile of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.formats.numbers import Format, Scaling, format_of
from shardwright.jobs.quantize.settings import Group

# The shares of a tile's range that are tried. The codes of a float are far apart at its end, so a wider grid may win.
CLIPPINGS = [1 - step / 20 for step in range(9)]
FP4_CLIPPINGS = [1.5, 1.38, 1.25, 1.12, 1.0, 0.92, 0.84]
EXPONENT_CLIPPINGS = [1.0, 2.0, 0.5]
SLAB_VALUES = {"cpu": 1 << 16}  # searched at once: on a CPU, what stays in cache
ACCELERATOR_SLAB_VALUES = 1 << 23


@dataclass(frozen=True)
class Grid:
    """weight = (code - zero) * scale. A tile is (1, group); for a weight that is stored transposed, (group, 1)."""

    scales: Tensor  # float32, holding values of the stored type
    zeros: Tensor
    tile: tuple[int, int]
    scaling: Scaling

    @property
    def format(self) -> Format:
        return format_of(self.scaling.rounding)

    def nearest(self, weight: Tensor) -> Tensor:
        """Codes, by rounding to nearest."""
        scales, zeros = self.scales[:, None, :, None], self.zeros[:, None, :, None]
        steps = self.format.round_(_tiled(weight, self.tile) / scales, self.format.bounds(zeros)).add_(zeros)
        return self.format.encode(steps.view(weight.shape))

    def values(self, codes: Tensor) -> Tensor:
        steps = _tiled(self.format.decode(codes), self.tile).sub_(self.zeros[:, None, :, None])
        return steps.mul_(self.scales[:, None, :, None]).reshape(codes.shape)


def _tiled(weight: Tensor, tile: tuple[int, int]) -> Tensor:
    return weight.reshape(len(weight) // tile[0], tile[0], weight.shape[1] // tile[1], tile[1])


def clippings_for(group: Group, integers: list[float] = CLIPPINGS) -> list[float]:
    rounding = group.weights
    if not group.searched or (rounding.floating and rounding.bits == 8):
        return [1.0]
    return EXPONENT_CLIPPINGS if rounding.exponents else FP4_CLIPPINGS if rounding.floating else integers


def candidates(tiles: Tensor, clippings: Tensor, group: Group, scaling: Scaling) -> tuple[Tensor, Tensor]:
    """Scales and zero points of tiles (A, height, B, width), each (clippings, A, 1, B, 1)."""
    least, greatest = tiles.amin((1, 3), True).clamp_(max=0), tiles.amax((1, 3), True).clamp_(min=0)
    scales, zeros = scaling.covering(*(end * clippings.view(-1, 1, 1, 1, 1) for end in (least, greatest)))
    # Integers reach one step further below zero, so a negative scale suits a tile whose largest value is positive.
    # Kernels that take integer inputs may hold scales without a sign.
    if group.searched and group.weights.symmetric and not (group.weights.floating or group.inputs):
        scales = scales.where(greatest <= -least, -scales)
    return scales, zeros


def fit(weight: Tensor, importance: Tensor | None, tile: tuple[int, int], group: Group, scaling: Scaling) -> Grid:
    """Each tile gets the clipping whose error, weighted by each column's `importance`, is least.

    Scales are rounded to their stored type first, so that the solver corrects the error that the stored model has.
    """
    tiles = _tiled(weight, tile)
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
    """For those rows of the joined weights, where several rows have one scale: a block, or a whole matrix."""
    ranges = []
    for weight in weights:
        ends = torch.stack(weight.unflatten(1, (-1, tile[1])).aminmax(dim=2)).float()
        for block in ends.split(scaling.rounding.height if scaling.rounding.size else len(weight), 1):
            ranges.append(torch.stack([block[0].amin(0, True), block[1].amax(0, True)]).expand_as(block))
    least, greatest = torch.cat(ranges, 1)
    if scaling.rounding.floating and not scaling.rounding.size:  # a server would round again, to the largest
        least, greatest = least.min().expand_as(least), greatest.max().expand_as(greatest)
    return Grid(*scaling.covering(least[rows].clamp(max=0), greatest[rows].clamp(min=0)), tile, scaling)
