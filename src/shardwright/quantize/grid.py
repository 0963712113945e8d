"""The values that a quantized weight can take: one scale, and one zero point, for each tile of it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.quantize.settings import Recipe
from shardwright.weights.formats import IntFormat

CLIPPINGS = [1 - step / 20 for step in range(9)]
SLAB_VALUES = {"cpu": 1 << 16}  # searched at once: on a CPU, what stays in cache
ACCELERATOR_SLAB_VALUES = 1 << 23


@dataclass(frozen=True)
class Grid:
    """weight = (code - zero) * scale. A tile is (1, group); for a weight that is stored transposed, (group, 1)."""

    scales: Tensor  # float32, holding values of the stored type
    zeros: Tensor
    tile: tuple[int, int]
    format: IntFormat

    def bounds(self, zeros: Tensor) -> tuple[Tensor, Tensor] | None:
        return None if self.format.symmetric else (self.format.limits[0] - zeros, self.format.limits[1] - zeros)

    def nearest(self, weight: Tensor) -> Tensor:
        """Codes, by rounding to nearest."""
        scales, zeros = self.scales[:, None, :, None], self.zeros[:, None, :, None]
        codes = self.format.round_(_tiled(weight, self.tile) / scales, self.bounds(zeros)).add_(zeros)
        return codes.view(weight.shape).to(torch.int8)


def _tiled(weight: Tensor, tile: tuple[int, int]) -> Tensor:
    return weight.reshape(len(weight) // tile[0], tile[0], weight.shape[1] // tile[1], tile[1])


def fit(weight: Tensor, importance: Tensor | None, tile: tuple[int, int], recipe: Recipe, dtype: torch.dtype) -> Grid:
    """Each tile gets the clipping whose error, weighted by each column's `importance`, is least.

    Scales are rounded to `dtype` first, so that the solver corrects the error that the stored model will have.
    """
    tiles = _tiled(weight, tile)
    shape = len(tiles), tiles.shape[2]
    grid = Grid(weight.new_zeros(shape), weight.new_zeros(shape), tile, IntFormat(recipe.bits, recipe.symmetric))
    most = SLAB_VALUES.get(weight.device.type, ACCELERATOR_SLAB_VALUES)
    step = max(1, most // (tile[0] * weight.shape[1]))
    clippings = weight.new_tensor(CLIPPINGS if recipe.searched else [1.0]).view(-1, 1, 1, 1, 1)
    for start in range(0, len(tiles), step):
        slab = tiles[start : start + step]
        least, greatest = slab.amin((1, 3), True).clamp_(max=0), slab.amax((1, 3), True).clamp_(min=0)
        scales, zeros = grid.format.fit(least, greatest, clippings, dtype)
        errors = []
        for scale, zero in zip(scales, zeros, strict=True):
            steps = grid.format.round_(slab / scale, grid.bounds(zero))
            squares = torch.addcmul(slab, steps, scale, value=-1, out=steps).square_()
            errors.append(
                (squares if importance is None else squares.mul_(importance.view(-1, tile[1]))).sum((1, 3), True)
            )
        best = torch.stack(errors).min(0, keepdim=True).indices
        grid.scales[start : start + step] = scales.gather(0, best)[0, :, 0, :, 0]
        grid.zeros[start : start + step] = zeros.gather(0, best)[0, :, 0, :, 0]
    return grid
