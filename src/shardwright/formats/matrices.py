"""A number format applied to a matrix: the scales of its tiles, and the quantized matrix as a checkpoint holds it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.config.rounding import BLOCK, TENSOR
from shardwright.formats.numbers import Format, Scaling, format_of


@dataclass(frozen=True)
class Grid:
    """The values that a matrix can be quantized to: a scale and a zero point for each tile of it.

    A tile is (1, group); for a weight that is stored transposed, (group, 1).
    """

    scales: Tensor  # float32, holding values of the stored type
    zeros: Tensor
    tile: tuple[int, int]
    scaling: Scaling

    @property
    def format(self) -> Format:
        return format_of(self.scaling.rounding)

    def fake_quantize(self, weight: Tensor) -> Tensor:
        """Rounds a weight to the grid's nearest values, with the straight-through gradient."""
        return self.format.fake_quantize(tiled(weight, self.tile), *self._by_tile).reshape(weight.shape)

    def nearest(self, weight: Tensor) -> Tensor:
        """Returns the codes of the grid's nearest values."""
        scales, zeros = self._by_tile
        steps = self.format.round_(tiled(weight, self.tile) / scales, self.format.bounds(zeros)).add_(zeros)
        return self.format.encode(steps.view(weight.shape))

    def values(self, codes: Tensor) -> Tensor:
        """Dequantizes codes to float32."""
        scales, zeros = self._by_tile
        return tiled(self.format.decode(codes), self.tile).sub_(zeros).mul_(scales).reshape(codes.shape)

    @property
    def _by_tile(self) -> tuple[Tensor, Tensor]:
        return self.scales[:, None, :, None], self.zeros[:, None, :, None]


def tiled(weight: Tensor, tile: tuple[int, int]) -> Tensor:
    """Views a matrix as (tiles down, tile height, tiles across, tile width)."""
    return weight.reshape(len(weight) // tile[0], tile[0], weight.shape[1] // tile[1], tile[1])


@dataclass(frozen=True)
class Quantized:
    """A quantized matrix, with a scale and a zero point for each group of each row, even where rows share them."""

    codes: Tensor
    scales: Tensor  # float32
    zeros: Tensor | None  # int8; None if symmetric
    scaling: Scaling

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        """Returns the values that the codes stand for, computed in float32 and then cast."""
        groups = format_of(self.scaling.rounding).decode(self.codes).unflatten(1, (self.scales.shape[1], -1))
        if self.zeros is not None:
            groups -= self.zeros[..., None]
        return groups.mul_(self.scales[..., None]).flatten(1).to(dtype)

    def tensors(self, key: str, storage: str) -> dict[str, Tensor]:
        """Returns the tensors that replace the weight `key` in a checkpoint. `storage` is compressed-tensors' name."""
        rounding, format, packed = self.scaling.rounding, format_of(self.scaling.rounding), "pack" in storage

        def shared(x: Tensor) -> Tensor:
            return x[0] if rounding.strategy == TENSOR else x[:: rounding.height] if rounding.strategy == BLOCK else x

        found = {"_scale": shared(self.scaling.stored(self.scales.contiguous())).cpu()}
        if self.zeros is not None:  # they are packed down the columns
            zeros = format.encode(shared(self.zeros).cpu()).t()
            found["_zero_point"] = format.stored(zeros, packed and rounding.strategy != TENSOR).t()
        if self.scaling.factor is not None:
            found["_global_scale"] = self.scaling.factor.cpu()
        found["_packed" if packed else ""] = format.stored(self.codes.cpu(), packed)
        if storage == "pack-quantized":
            found["_shape"] = torch.tensor(self.codes.shape)
        return {key + suffix: tensor.clone(memory_format=torch.contiguous_format) for suffix, tensor in found.items()}
