"""Number formats that we quantize to. The solver and the writer know a format only through these methods."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

SMALLEST_SCALE = 2.0**-24  # that float16 holds


@dataclass(frozen=True)
class IntFormat:
    """value = (code - zero) * scale, with codes packed into int32 as compressed-tensors' `pack-quantized` has them."""

    bits: int
    symmetric: bool = True

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "IntFormat | None":
        """From compressed-tensors' `QuantizationArgs`, if they are of this format."""
        known = arguments.get("type", "int") == "int" and arguments.get("num_bits") in (4, 8)
        return cls(arguments["num_bits"], arguments.get("symmetric", True)) if known else None

    @property
    def limits(self) -> tuple[int, int]:
        return -(1 << self.bits - 1), (1 << self.bits - 1) - 1

    def fit(self, least: Tensor, greatest: Tensor, clippings: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Scales, rounded to `dtype`, and zero points, for each share `clippings` of a range around zero."""
        low, high = self.limits
        span = 2 * torch.maximum(greatest, -least) if self.symmetric else greatest - least
        scales = (span * clippings / (high - low)).clamp_(min=SMALLEST_SCALE).to(dtype).float()
        if self.symmetric:
            return scales, torch.zeros_like(scales)
        return scales, (low - least * clippings / scales).round_().clamp_(low, high)

    def round_(self, steps: Tensor, bounds: tuple[Any, Any] | None = None) -> Tensor:
        """value / scale to the nearest code - zero, in place. `bounds` are the limits less the zero points."""
        return steps.round_().clamp_(*(bounds or self.limits))

    def decode(self, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        """Float32 (rows, columns), with one scale and zero for each group of a row's columns."""
        groups = codes.unflatten(1, (scales.shape[1], -1)).float()
        if zeros is not None:
            groups -= zeros[..., None]
        return groups.mul_(scales[..., None]).flatten(1)

    def pack(self, codes: Tensor, dim: int = 1) -> Tensor:
        from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

        return pack_to_int32(codes, self.bits, packed_dim=dim)


@dataclass(frozen=True)
class Quantized:
    """weight = (codes - zeros) * scales, with one scale and zero for each group of a row's columns."""

    codes: Tensor  # int8
    scales: Tensor
    zeros: Tensor | None  # int8; None if symmetric
    format: IntFormat

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        return self.format.decode(self.codes, self.scales, self.zeros).to(dtype)

    def tensors(self, key: str) -> dict[str, Tensor]:
        """What stands in a checkpoint in place of the weight `key`."""
        stored = {"packed": self.format.pack(self.codes), "scale": self.scales, "shape": torch.tensor(self.codes.shape)}
        if self.zeros is not None:
            stored["zero_point"] = self.format.pack(self.zeros, dim=0)
        return {f"{key}_{suffix}": tensor.cpu() for suffix, tensor in stored.items()}
