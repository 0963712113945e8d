"""The number formats of quantized weights and activations. In every one of them,

    value = (format.values[code] - zero) * scale

A `code` is a uint8, and a group of values shares one `scale` and one `zero` point. `steps` is value / scale.
A new format is a subclass of `Format`, or just a table of values, and a name in `FORMATS`.
"""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwright.config.rounding import TENSOR_GROUP, Rounding

SMALLEST_SCALE = 2.0**-24  # that float16 holds
FP8 = torch.float8_e4m3fn
EXPONENT_BITS = 0x7F800000  # of float32
Bounds = tuple[Any, Any] | None  # the limits less the zero points


class Format:
    """A number format, defined by the value of each code. It fits scales, rounds, packs codes and decodes them.

    Every method works from the table alone. Subclasses replace the lookups by faster arithmetic.
    """

    symmetric = True  # it has no zero points
    clippings: tuple[float, ...] = ()  # the shares of a group's range that a search tries, if not the usual ones

    def __init__(self, values: Tensor) -> None:
        self.values, self.bits = values, (len(values) - 1).bit_length()
        self.limits = float(values.nan_to_num(0, 0, 0).min()), float(values.nan_to_num(0, 0, 0).max())

    @property
    def spacing(self) -> float:
        """How far apart its values are at an eighth of the largest, where most weights are."""
        above, below = self.values[self.values > self.limits[1] / 8], self.values[self.values <= self.limits[1] / 8]
        return float(above.min() - below.max())

    def fit(self, least: Tensor, greatest: Tensor, scaling: "Scaling") -> tuple[Tensor, Tensor]:
        """Returns the scales and zero points that cover float32 ranges, where least <= 0 <= greatest."""
        low, high = self.limits
        if not self.symmetric:
            scales = scaling.nearest((greatest - least) / (high - low))
            return scales, (low - least / scales).round_().clamp_(low, high)
        largest, reach = torch.maximum(greatest, -least), (high - low) / 2
        if scaling.rounding.exponents:  # a magnitude of 1.75 times a power of two counts as the next
            largest, reach = _power_of_two(largest + _power_of_two(largest) / 4), 2 ** int(math.log2(high))
        scales = scaling.nearest(largest / reach)
        return scales, torch.zeros_like(scales)

    def bounds(self, zeros: Tensor) -> Bounds:
        """Returns the range of steps that these zero points leave, for `round_`."""
        return None if self.symmetric else (self.limits[0] - zeros, self.limits[1] - zeros)

    def round_(self, steps: Tensor, bounds: Bounds = None) -> Tensor:
        """Rounds float32 steps, in place, to the nearest that the format holds."""
        return steps.copy_(self.decode(self.encode(steps)))

    def steps(self, x: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        """Returns x / scales, rounded. Some checkpoints have scales of zero, under which all values are zero."""
        return self.round_(x / scales.where(scales != 0, math.inf), self.bounds(zeros))

    def fake_quantize(self, x: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        """Quantizes and dequantizes float32 `x`, with the straight-through gradient.

        That gradient is the identity, also where `x` is clipped. Scales and zero points broadcast, and get none.
        """
        with torch.no_grad():
            rounded = self.steps(x, scales, zeros).mul_(scales)
        return rounded + (x - x.detach()) if x.requires_grad else rounded

    def encode(self, steps: Tensor) -> Tensor:
        """Returns the codes of rounded steps, to which any zero points have been added."""
        midpoints, codes = _ascending(self, steps.device)
        places = torch.bucketize(steps, midpoints, out_int32=True)
        return places.to(torch.uint8) if codes is None else _lookup(codes, places)

    def decode(self, codes: Tensor) -> Tensor:
        """Returns the codes' values, as a new float32 tensor."""
        return _lookup(values_on(self, codes.device), codes)

    def pack(self, codes: Tensor) -> Tensor:
        """Packs (rows, columns) codes into bytes: two in each, the first in its low half, if they fit in 4 bits."""
        if self.bits > 4:
            return codes
        codes = pad(codes, (0, 1)) if codes.shape[1] % 2 else codes
        return codes[:, 0::2] | codes[:, 1::2] << 4

    def decode_packed(self, data: Tensor) -> Tensor:
        """Returns the values of what `pack` made, in one lookup for each byte. An odd row ends in a spare one."""
        return _lookup(_by_byte(self, data.device), data).view(torch.float32)

    def stored(self, codes: Tensor, packed: bool) -> Tensor:
        """Returns codes as a checkpoint of compressed-tensors holds them, in a `packed` storage or another."""
        return self.pack(codes)


class Integer(Format):
    """Signed integers. A code is its value plus half their count."""

    def __init__(self, bits: int, symmetric: bool) -> None:
        self.symmetric, self._offset = symmetric, 1 << bits - 1
        super().__init__(_table(range(-self._offset, self._offset)))

    def round_(self, steps: Tensor, bounds: Bounds = None) -> Tensor:
        return steps.round_().clamp_(*(bounds or self.limits))

    def encode(self, steps: Tensor) -> Tensor:
        return steps.to(torch.int8, copy=True).view(torch.uint8).add_(self._offset)

    def decode(self, codes: Tensor) -> Tensor:
        return codes.float().sub_(self._offset)

    def stored(self, codes: Tensor, packed: bool) -> Tensor:
        """Packed rows of 4 or 8 bits are int32. This is ten times as fast as compressed-tensors' general packer."""
        if not packed:
            return (codes - self._offset).view(torch.int8)
        data = self.pack(pad(codes, (0, -codes.shape[1] % (32 // self.bits))))
        return data.flatten().view(torch.int32).view(len(codes), -1)


class Float(Format):
    """Small floats: a sign bit, an exponent, and so many bits of mantissa."""

    def __init__(self, values: Tensor, mantissa: int) -> None:
        super().__init__(values)
        self._least_normal, self._large = float(values[1 << mantissa]), 1.5 * 2 ** (23 - mantissa)

    def round_(self, steps: Tensor, bounds: Bounds = None) -> Tensor:
        """Adding a large multiple of a value's power of two pushes its surplus digits out, with ties to even."""
        powers = _power_of_two(steps.clamp_(*self.limits)).clamp_(min=self._least_normal)
        return steps.add_(powers, alpha=self._large).sub_(powers, alpha=self._large)


class Float8(Float):
    """One of torch's 8-bit floats. A code is its byte."""

    clippings = (1.0,)

    def __init__(self, dtype: torch.dtype, mantissa: int) -> None:
        super().__init__(torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float(), mantissa)
        self._dtype = dtype

    def encode(self, steps: Tensor) -> Tensor:
        return steps.to(self._dtype).view(torch.uint8)

    def decode(self, codes: Tensor) -> Tensor:
        return codes.view(self._dtype).float()

    def stored(self, codes: Tensor, packed: bool) -> Tensor:
        return codes.view(self._dtype)


class Float4(Float):
    """E2M1, the values of NVFP4 and MXFP4."""

    clippings = (1.5, 1.38, 1.25, 1.12, 1.0, 0.92, 0.84)  # its largest values are far apart, so a wider range may win

    def encode(self, steps: Tensor) -> Tensor:
        twice = (2 * steps).to(torch.int8)
        size = twice.abs()  # 0, 1, 2, 3, 4, 6, 8 and 12 become 0 to 7, under a bit for the sign
        return (size.minimum(size // 2 + 2).clamp_(max=7) | twice >> 4 & 8).view(torch.uint8)


def _table(values: Any) -> Tensor:
    return torch.tensor(list(map(float, values)), dtype=torch.float32, device="cpu")


def _signed(magnitudes: list[float]) -> Tensor:
    return _table([*magnitudes, *(-x for x in magnitudes)])


# The quantiles of a normal distribution (Dettmers et al., 2023), to the digits that bitsandbytes has.
_NF4 = """-1 -0.6961928009986877 -0.5250730514526367 -0.39491748809814453 -0.28444138169288635 -0.18477343022823334
-0.09105003625154495 0 0.07958029955625534 0.16093020141124725 0.24611230194568634 0.33791524171829224
0.44070982933044434 0.5626170039176941 0.7229568362236023 1"""

FORMATS: dict[str, Format] = {
    **{f"int{bits}": Integer(bits, symmetric=True) for bits in range(1, 9)},
    **{f"int{bits}_asym": Integer(bits, symmetric=False) for bits in range(1, 9)},
    "fp8": Float8(FP8, mantissa=3),
    "fp8_e5m2": Float8(torch.float8_e5m2, mantissa=2),
    "fp6": Float(_signed([(c if c < 8 else (8 + c % 8) << c // 8 - 1) / 8 for c in range(32)]), mantissa=3),
    "fp4": Float4(_signed([0, 0.5, 1, 1.5, 2, 3, 4, 6]), mantissa=1),
    "bitsandbytes_fp4": Format(_signed([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12),
    "nf4": Format(_table(_NF4.split())),
}


def format_of(rounding: Rounding) -> Format:
    """Returns the format that a scheme's bits, type and symmetry name."""
    return FORMATS[f"{'fp' if rounding.floating else 'int'}{rounding.bits}{'' if rounding.symmetric else '_asym'}"]


def _lookup(table: Tensor, indices: Tensor) -> Tensor:
    return table.index_select(0, indices.int().flatten()).view(indices.shape)


@cache
def values_on(format: Format, device: torch.device) -> Tensor:
    """Returns a format's table of values, on a device."""
    return format.values.to(device)


@cache
def _by_byte(format: Format, device: torch.device) -> Tensor:
    """What each packed byte stands for. Two float32 values are looked up as one int64."""
    values = pad(format.values, (0, (256 if format.bits > 4 else 16) - len(format.values)))
    if format.bits <= 4:
        values = torch.stack([values.repeat(16), values.repeat_interleave(16)], 1).view(torch.int64).flatten()
    return values.to(device)


@cache
def _ascending(format: Format, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """The midpoints between the sorted values, and those values' codes unless they were sorted already."""
    values, codes = format.values.sort(stable=True)
    midpoints = ((values[1:] + values[:-1]) / 2).to(device)
    return midpoints, None if torch.equal(values, format.values) else codes.to(device, torch.uint8)


def _power_of_two(x: Tensor) -> Tensor:
    """The largest that is not above the magnitude of each float32."""
    return (x.view(torch.int32) & EXPONENT_BITS).view(torch.float32)


def global_scale(largest: Tensor) -> Tensor:
    """Returns NVFP4's scale for a whole tensor, which takes its largest value to the largest code and local scale."""
    return torch.where(largest > SMALLEST_SCALE, 448 * 6 / largest.float(), 1).view(1)


@dataclass(frozen=True)
class Scaling:
    """How a checkpoint holds scales: in `dtype`, as powers of two (MX), or as FP8 under a global scale (NVFP4).

    Everywhere else, scales are float32 and have any global scale divided out.
    """

    rounding: Rounding
    dtype: torch.dtype
    factor: Tensor | None = None  # the global scale

    @classmethod
    def of(cls, weights: list[Tensor], rounding: Rounding, dtype: torch.dtype) -> "Scaling":
        """Returns the scaling for weights that read one input. Servers fuse those, so they share a global scale."""
        if rounding.strategy != TENSOR_GROUP:
            return cls(rounding, dtype)
        largest = torch.stack([end.float().abs() for weight in weights for end in weight.aminmax()]).max()
        return cls(rounding, dtype, global_scale(largest))

    def nearest(self, scales: Tensor) -> Tensor:
        """Rounds scales to those that the checkpoint can hold."""
        if self.factor is not None:
            local = (scales * self.factor).clamp_(0, 448).to(FP8).float()
            return local.masked_fill_(local == 0, 0.125) / self.factor  # as compressed-tensors has it
        if self.rounding.exponents:
            return _power_of_two(scales.clamp(min=2.0**-126) * 2**0.5)
        return scales.abs().clamp_(min=SMALLEST_SCALE).copysign_(scales).to(self.dtype).float()

    def stored(self, scales: Tensor) -> Tensor:
        """Converts rounded scales to the checkpoint's type."""
        if self.factor is not None:
            return (scales * self.factor).to(FP8)
        return (scales.view(torch.int32) >> 23).to(torch.uint8) if self.rounding.exponents else scales.to(self.dtype)
