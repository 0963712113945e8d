"""The numbers that we quantize to: value = (code - zero) * scale. Codes of every format are held in int8."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwright.formats.rounding import BLOCK, TENSOR, TENSOR_GROUP, Rounding

SMALLEST_SCALE = 2.0**-24  # that float16 holds
FP8 = torch.float8_e4m3fn
EXPONENT_BITS = 0x7F800000  # of float32
Bounds = tuple[Any, Any] | None  # the limits less the zero points


@dataclass(frozen=True)
class IntFormat:
    bits: int
    symmetric: bool = True

    @property
    def limits(self) -> tuple[float, float]:
        return -(1 << self.bits - 1), (1 << self.bits - 1) - 1

    def bounds(self, zeros: Tensor) -> Bounds:
        return None if self.symmetric else (self.limits[0] - zeros, self.limits[1] - zeros)

    def round_(self, steps: Tensor, bounds: Bounds = None) -> Tensor:
        """value / scale to the nearest code - zero, in place."""
        return steps.round_().clamp_(*(bounds or self.limits))

    def encode(self, steps: Tensor) -> Tensor:
        return steps.to(torch.int8)

    def decode(self, codes: Tensor) -> Tensor:
        return codes.float()


@dataclass(frozen=True)
class FloatFormat:
    """E4M3, whose code is its byte, or E2M1, whose code is twice its value."""

    bits: int
    symmetric = True

    @property
    def limits(self) -> tuple[float, float]:
        return (-448, 448) if self.bits == 8 else (-6, 6)

    def bounds(self, zeros: Tensor) -> Bounds:
        return None

    def round_(self, steps: Tensor, bounds: Bounds = None) -> Tensor:
        """Adding a large multiple of a value's power of two pushes its surplus digits out, with ties to even."""
        mantissa, least_normal = (3, 2.0**-6) if self.bits == 8 else (1, 1.0)
        powers, large = _power_of_two(steps.clamp_(*self.limits)).clamp_(min=least_normal), 1.5 * 2 ** (23 - mantissa)
        return steps.add_(powers, alpha=large).sub_(powers, alpha=large)

    def encode(self, steps: Tensor) -> Tensor:
        return steps.to(FP8).view(torch.int8) if self.bits == 8 else (2 * steps).to(torch.int8)

    def decode(self, codes: Tensor) -> Tensor:
        return codes.view(FP8).float() if self.bits == 8 else codes.float().div_(2)


Format = IntFormat | FloatFormat


def format_of(rounding: Rounding) -> Format:
    return FloatFormat(rounding.bits) if rounding.floating else IntFormat(rounding.bits, rounding.symmetric)


def _power_of_two(x: Tensor) -> Tensor:
    """The largest that is not above the magnitude of each float32."""
    return (x.view(torch.int32) & EXPONENT_BITS).view(torch.float32)


def global_scale(largest: Tensor) -> Tensor:
    """NVFP4's, which takes the largest value to the largest code under the largest scale."""
    return torch.where(largest > SMALLEST_SCALE, 448 * 6 / largest.float(), 1).view(1)


@dataclass(frozen=True)
class Scaling:
    """The scales that a checkpoint can hold, in float32 and with any global scale divided out."""

    rounding: Rounding
    dtype: torch.dtype  # of plain scales
    factor: Tensor | None = None  # the global scale

    def nearest(self, scales: Tensor) -> Tensor:
        if self.factor is not None:
            local = (scales * self.factor).clamp_(0, 448).to(FP8).float()
            return local.masked_fill_(local == 0, 0.125) / self.factor  # as compressed-tensors has it
        if self.rounding.exponents:
            return _power_of_two(scales.clamp(min=2.0**-126) * 2**0.5)
        return scales.abs().clamp_(min=SMALLEST_SCALE).copysign_(scales).to(self.dtype).float()

    def covering(self, least: Tensor, greatest: Tensor) -> tuple[Tensor, Tensor]:
        """Scales and zero points for float32 ranges round zero."""
        low, high = format_of(self.rounding).limits
        if not self.rounding.symmetric:
            scales = self.nearest((greatest - least) / (high - low))
            return scales, (low - least / scales).round_().clamp_(low, high)
        largest = torch.maximum(greatest, -least)
        if self.rounding.exponents:  # a magnitude of 1.75 times a power of two counts as the next
            largest = _power_of_two(largest + _power_of_two(largest) / 4)
            high, low = (4, -4) if self.rounding.bits == 4 else (256, -256)
        scales = self.nearest(largest / ((high - low) / 2))
        return scales, torch.zeros_like(scales)

    def stored(self, scales: Tensor) -> Tensor:
        if self.factor is not None:
            return (scales * self.factor).to(FP8)
        return (scales.view(torch.int32) >> 23).to(torch.uint8) if self.rounding.exponents else scales.to(self.dtype)


def _packed(codes: Tensor, bits: int) -> Tensor:
    """Rows of 4 or 8 bits in int32. It is ten times as fast as compressed-tensors' packer, which takes any width."""
    unsigned = codes.view(torch.uint8) + (1 << bits - 1)
    unsigned = torch.nn.functional.pad(unsigned, (0, -codes.shape[1] % (32 // bits)))
    octets = unsigned if bits == 8 else unsigned[:, 0::2] | unsigned[:, 1::2] << 4
    return octets.flatten().view(torch.int32).view(len(codes), -1)


@dataclass(frozen=True)
class Quantized:
    """A matrix, with a scale and a zero point for each group of each row, even where several rows share them."""

    codes: Tensor
    scales: Tensor  # float32
    zeros: Tensor | None  # int8; None if symmetric
    scaling: Scaling

    def dequantized(self, dtype: torch.dtype) -> Tensor:
        groups = format_of(self.scaling.rounding).decode(self.codes).unflatten(1, (self.scales.shape[1], -1))
        if self.zeros is not None:
            groups -= self.zeros[..., None]
        return groups.mul_(self.scales[..., None]).flatten(1).to(dtype)

    def tensors(self, key: str, storage: str) -> dict[str, Tensor]:
        """What stands in a checkpoint in place of the weight `key`."""
        rounding, codes = self.scaling.rounding, self.codes.cpu()

        def shared(x: Tensor) -> Tensor:
            return x[0] if rounding.strategy == TENSOR else x[:: rounding.height] if rounding.strategy == BLOCK else x

        found = {"_scale": shared(self.scaling.stored(self.scales.contiguous())).cpu()}
        if self.zeros is not None:
            found["_zero_point"] = shared(self.zeros).cpu()
        if rounding.strategy == TENSOR_GROUP and self.scaling.factor is not None:
            found["_global_scale"] = self.scaling.factor.cpu()
        if storage == "pack-quantized":
            found |= {"_packed": _packed(codes, rounding.bits), "_shape": torch.tensor(codes.shape)}
            if self.zeros is not None and rounding.strategy != TENSOR:
                found["_zero_point"] = _packed(found["_zero_point"].T, rounding.bits).T
        elif "fp4" in storage:
            twice = codes.abs()  # 0, 1, 2, 3, 4, 6, 8 and 12 are stored as 0 to 7, under a bit for the sign
            nibbles = (twice.minimum(twice // 2 + 2).clamp_(max=7) + 8 * (codes < 0)).to(torch.uint8)
            found["_packed"] = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
        else:
            found[""] = codes.view(FP8) if rounding.floating else codes
        return {key + suffix: tensor.clone(memory_format=torch.contiguous_format) for suffix, tensor in found.items()}
