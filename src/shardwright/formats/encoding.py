"""One layout in memory for every quantized matrix: each row is bytes that hold its codes, scales and zero points.

So a matrix of any number format is a uint8 tensor that can be sharded and gathered by rows, as any other is.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, reduce
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwright.formats.numbers import FORMATS, Format, values_on
from shardwright.kernels import fused
from shardwright.runtime import devices
from shardwright.runtime.partition import worth_running

# Values that are worked on at once: on a CPU few enough for its cache, elsewhere enough to hide a kernel's launch.
RUNS = {"cpu": 1 << 17}
ACCELERATOR_RUN = 1 << 25
SPAN = 32  # columns at most, for which the fused kernel reads one scale


def unpack_bits(data: Tensor, bits: int) -> Tensor:
    """Unpacks codes of any width to uint8. They run along the last dim, from each byte's lowest bit."""
    data = data.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        return torch.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(-2)
    starts, wide = torch.arange(0, 8 * data.shape[-1] - bits + 1, bits, device=data.device), pad(data, (0, 1)).int()
    pairs = wide[..., starts // 8] | wide[..., starts // 8 + 1] << 8
    return (pairs >> starts % 8 & (1 << bits) - 1).to(torch.uint8)


def pack_bits(codes: Tensor, bits: int, width: int) -> Tensor:
    """The inverse of `unpack_bits`. Each row is filled up with zeros to `width` bytes."""
    step = 8 // math.gcd(8, bits)  # codes that fill whole bytes
    parts = (
        pad(codes, (0, -codes.shape[-1] % step)).unflatten(-1, (-1, step)).to(torch.int64 if 8 % bits else torch.uint8)
    )
    words = reduce(torch.bitwise_or, (parts[..., at] << at * bits for at in range(step)))
    data = words[..., None].contiguous().view(torch.uint8)[..., : step * bits // 8].flatten(-2)
    return pad(data, (0, width - data.shape[-1])).contiguous()


def runs(rows: slice, columns: int, device: torch.device, cost: int = 1) -> Iterator[slice]:
    """Cuts rows into runs that are worked on at once. A value takes `cost` times the scratch memory of decoding."""
    step = max(1, RUNS.get(devices.kind(device), ACCELERATOR_RUN) // max(1, cost * columns))
    return (slice(start, min(start + step, rows.stop)) for start in range(rows.start, rows.stop, step))


@dataclass(frozen=True)
class Parts:
    """The codes and scales of some rows. Each tensor is (rows, ...), or (1, ...) if it is the same for all."""

    codes: Tensor  # uint8, one for each column
    scales: Tensor
    zeros: Tensor | None = None  # as codes
    factor: Tensor | None = None  # float32, one for a row


@dataclass(frozen=True)
class Encoding:
    """The layout of a quantized row's bytes: its codes, its scales, its zero points and a second scale."""

    name: str  # of its number format
    columns: int
    group: int  # columns that share a scale
    scale_type: torch.dtype
    factor: str = ""  # "mul" or "div": how a second scale applies to the first
    order: tuple[int, ...] | None = None  # each column's group, where the groups are not even runs

    @property
    def groups(self) -> int:
        return max(self.order) + 1 if self.order else -(-self.columns // self.group)

    @property
    def format(self) -> Format:
        return FORMATS[self.name]

    @property
    def _widths(self) -> list[int]:
        codes, groups = -(-self.columns // 2) if self.format.bits <= 4 else self.columns, self.groups
        return [codes, groups * self.scale_type.itemsize, groups * (not self.format.symmetric), 4 * bool(self.factor)]

    @property
    def width(self) -> int:
        """The number of bytes in a row."""
        return sum(self._widths)

    def join(self, parts: Parts) -> Tensor:
        """Returns these rows as bytes (n, width)."""
        codes = self.format.pack(parts.codes)
        present = (x for x in (codes, parts.scales, parts.zeros, parts.factor) if x is not None)
        return torch.cat([_viewed(x, torch.uint8).expand(len(codes), -1) for x in present], 1)

    def _split(self, rows: Tensor) -> Parts:
        """The codes stay packed."""
        codes, scales, zeros, factor = rows.split(self._widths, 1)
        second = _viewed(factor, torch.float32) if self.factor else None
        return Parts(codes, _viewed(scales, self.scale_type), None if self.format.symmetric else zeros, second)

    def decode(self, rows: Tensor, out: Tensor) -> None:
        """Dequantizes bytes (n, width) into `out` (n, columns). The product is taken in float32, and rounded once."""
        is_dense = rows.stride(1) == out.stride(1) == 1 and self.scale_type.itemsize <= 4
        (DECODING.choose(out, self) if is_dense else Encoding._decode_plainly)(self, rows, out)

    def _decode_at_once(self, rows: Tensor, out: Tensor) -> Tensor:
        scales_at, zeros_at, factor_at, _ = accumulate(self._widths)
        index = _group_index(self, rows.device) if self.order else None
        span = 1 if self.order else min(SPAN, self.group & -self.group if self.groups > 1 else SPAN)
        units, is_byte = fused.TILE // max(span, 4), self.scale_type.itemsize == 1
        fused.launch(
            "decode.decode",
            (len(rows), -(-self.columns // (units * span))),
            rows,
            values_on(self.format, rows.device),
            _byte_values(self.scale_type, rows.device) if is_byte else None,
            index,
            out,
            rows.stride(0),
            out.stride(0),
            C=self.columns,
            GROUP=self.group,
            NIBBLES=self.format.bits <= 4,
            SCALES_AT=scales_at,
            SCALE_TYPE="byte" if is_byte else devices.dtype_name(self.scale_type),
            SCALE_BYTES=self.scale_type.itemsize,
            ZEROS_AT=None if self.format.symmetric else zeros_at,
            FACTOR_AT=factor_at,
            FACTOR=self.factor,
            UNITS=units,
            SPAN=span,
        )
        return out

    def _decode_plainly(self, rows: Tensor, out: Tensor) -> Tensor:
        """The scales are read once for all the runs, each of which is over in a tenth of a millisecond on a CPU."""
        format, index, parts = self.format, _group_index(self, rows.device), self._split(rows)
        scales, zeros = self._scales(parts)[..., None], parts.zeros
        shape = self.groups if index is None else self.columns, -1
        grouped = out.unflatten(1, shape)

        def spread(x: Tensor) -> Tensor:
            return x if index is None else x.index_select(1, index)

        for run in worth_running(list(runs(slice(0, len(rows)), self.columns, rows.device)), rows):
            values = format.decode_packed(parts.codes[run])[:, : self.columns].unflatten(1, shape)
            if zeros is not None:
                values -= spread(format.decode(zeros[run])[..., None])
            torch.mul(values, spread(scales[run]), out=grouped[run])
        return out

    def _scales(self, parts: Parts) -> Tensor:
        scales = parts.scales.float()
        return scales if parts.factor is None else getattr(torch, self.factor)(scales, parts.factor)

    def grid(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the scale and the zero point of each value of bytes (n, width), as float32 (n, columns)."""
        scales, index = self._scales(parts := self._split(rows)), _group_index(self, rows.device)
        zeros = torch.zeros_like(scales) if parts.zeros is None else self.format.decode(parts.zeros)
        if index is None:
            return scales.repeat_interleave(self.group, 1), zeros.repeat_interleave(self.group, 1)
        return scales.index_select(1, index), zeros.index_select(1, index)

    def _groups_in(self, columns: slice) -> list[int]:
        return list(self.order[columns]) if self.order else [c // self.group for c in range(self.columns)[columns]]

    def narrowed(self, columns: slice) -> "Encoding":
        """Returns the encoding of only these columns. Tensor parallelism may cut them in the middle of a group."""
        if columns == slice(0, self.columns):
            return self
        found = self._groups_in(columns)
        first, group = min(found), self.group if len(set(found)) > 1 else len(found)
        order = tuple(index - first for index in found)
        is_even = order == tuple(column // group for column in range(len(found)))
        return replace(self, columns=len(found), group=group, order=None if is_even else order)

    def narrow(self, rows: Tensor, columns: slice) -> Tensor:
        """Cuts these columns out of encoded rows, as bytes in the encoding `narrowed(columns)`."""
        parts, found = self._split(rows), self._groups_in(columns)
        codes, kept = unpack_bits(parts.codes, 4 if self.format.bits <= 4 else 8), slice(min(found), max(found) + 1)
        zeros = None if parts.zeros is None else parts.zeros[:, kept]
        return self.narrowed(columns).join(Parts(codes[:, columns], parts.scales[:, kept], zeros, parts.factor))


def _sample(noise: fused.Noise, encoding: Encoding) -> tuple[Any, ...]:
    out, format, generator = noise(3, encoding.columns), encoding.format, torch.Generator().manual_seed(0)
    finite = format.values.isfinite().nonzero()[:, 0].to(torch.uint8)
    codes, zeros = (
        finite[torch.randint(len(finite), (3, count), generator=generator, device="cpu")]
        for count in (encoding.columns, encoding.groups)
    )
    scales, factor = (noise(3, count).cpu().float().abs() + 0.5 for count in (encoding.groups, 1))
    extras = None if format.symmetric else zeros, factor if encoding.factor else None
    return encoding, encoding.join(Parts(codes, scales.to(encoding.scale_type), *extras)).to(out.device), out


DECODING = fused.Fused("dequantization", Encoding._decode_at_once, Encoding._decode_plainly, _sample)


@cache
def _byte_values(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.arange(256, dtype=torch.uint8, device="cpu").view(dtype).float().to(device)


@cache
def _group_index(encoding: Encoding, device: torch.device) -> Tensor | None:
    if encoding.order:
        return torch.tensor(encoding.order, device=device)
    return (
        torch.arange(encoding.columns, device=device) // encoding.group if encoding.columns % encoding.group else None
    )


def _viewed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A copy is aligned, whatever it was a part of."""
    if x.dtype == dtype:
        return x
    width = x.shape[1] * x.itemsize // dtype.itemsize
    return x.new_empty(x.numel()).copy_(x.flatten()).view(dtype).view(len(x), width)
