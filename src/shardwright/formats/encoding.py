"""One layout in memory for every quantized matrix: each row is bytes that hold its codes and all that decodes them.

    value = (table[code] - zero) * scale, with a scale and a zero for each group of a row's columns

So a matrix of any format is a uint8 tensor that can be sharded and gathered by rows, as any other is.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwright.runtime import devices
from shardwright.runtime.partition import worth_running

# Values that are worked on at once: on a CPU few enough for its cache, elsewhere enough to hide a kernel's launch.
RUNS = {"cpu": 1 << 17}
ACCELERATOR_RUN = 1 << 25

# The quantiles of a normal distribution (Dettmers et al., 2023), to the digits that bitsandbytes has.
_NF4 = """-1 -0.6961928009986877 -0.5250730514526367 -0.39491748809814453 -0.28444138169288635 -0.18477343022823334
-0.09105003625154495 0 0.07958029955625534 0.16093020141124725 0.24611230194568634 0.33791524171829224
0.44070982933044434 0.5626170039176941 0.7229568362236023 1"""


def _signed(magnitudes: list[float]) -> Tensor:
    return torch.tensor([*magnitudes, *(-x for x in magnitudes)], dtype=torch.float32, device="cpu")


@cache
def table(name: str) -> Tensor:
    """The value of each code. `int4` is offset by 8, and `uint4` is not."""
    if "int" in name:
        count = 1 << int(name.partition("int")[2])
        return torch.arange(count, dtype=torch.float32, device="cpu") - (0 if name.startswith("u") else count // 2)
    if name.startswith("float8"):
        return torch.arange(256, dtype=torch.uint8, device="cpu").view(getattr(torch, name)).float()
    return {
        "nf4": torch.tensor(list(map(float, _NF4.split())), dtype=torch.float32, device="cpu"),
        "fp4": _signed([0, 0.0625, 8, 12, 4, 6, 2, 3]) / 12,  # bitsandbytes' own
        "e2m1": _signed([0, 0.5, 1, 1.5, 2, 3, 4, 6]),
        "e2m3": _signed([(code if code < 8 else (8 + code % 8) << code // 8 - 1) / 8 for code in range(32)]),
    }[name]


@cache
def _by_byte(name: str, device: torch.device) -> Tensor:
    """What each byte stands for. Two float32 values are looked up as one int64."""
    values = table(name)
    if len(values) > 16:
        return pad(values, (0, 256 - len(values))).to(device)
    values = pad(values, (0, 16 - len(values)))
    return torch.stack([values.repeat(16), values.repeat_interleave(16)], 1).view(torch.int64).flatten().to(device)


def unpack_bits(data: Tensor, bits: int) -> Tensor:
    """The codes, as uint8, of a stream that runs along the last dim from each byte's lowest bit."""
    data = data.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        return torch.stack([data >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(-2)
    starts, wide = torch.arange(0, 8 * data.shape[-1] - bits + 1, bits, device=data.device), pad(data, (0, 1)).int()
    pairs = wide[..., starts // 8] | wide[..., starts // 8 + 1] << 8
    return (pairs >> starts % 8 & (1 << bits) - 1).to(torch.uint8)


def runs(rows: slice, columns: int, device: torch.device, cost: int = 1) -> Iterator[slice]:
    """`cost` is how many times as much scratch memory a value takes as in decoding."""
    step = max(1, RUNS.get(devices.kind(device), ACCELERATOR_RUN) // max(1, cost * columns))
    return (slice(start, min(start + step, rows.stop)) for start in range(rows.start, rows.stop, step))


@dataclass(frozen=True)
class Parts:
    """Of some rows. Each is (rows, ...), or (1, ...) if it is the same for all."""

    codes: Tensor  # uint8, one for each column
    scales: Tensor
    zeros: Tensor | None = None  # uint8
    factor: Tensor | None = None  # float32, one for a row


@dataclass(frozen=True)
class Encoding:
    values: str  # the name of a table
    columns: int
    group: int  # columns that share a scale
    scale_type: torch.dtype
    has_zeros: bool = False
    factor: str = ""  # "mul" or "div": how a second scale applies to the first
    order: tuple[int, ...] | None = None  # each column's group, where the groups are not even runs

    @property
    def groups(self) -> int:
        return max(self.order) + 1 if self.order else -(-self.columns // self.group)

    @property
    def _is_narrow(self) -> bool:
        return len(table(self.values)) <= 16

    @property
    def _widths(self) -> list[int]:
        codes, groups = -(-self.columns // 2) if self._is_narrow else self.columns, self.groups
        return [codes, groups * self.scale_type.itemsize, groups * self.has_zeros, 4 * bool(self.factor)]

    @property
    def width(self) -> int:
        """A row's bytes."""
        return sum(self._widths)

    def join(self, parts: Parts) -> Tensor:
        codes = parts.codes
        if self._is_narrow:
            codes = pad(codes, (0, self.columns % 2))
            codes = codes[:, 0::2] | codes[:, 1::2] << 4
        present = (x for x in (codes, parts.scales, parts.zeros, parts.factor) if x is not None)
        return torch.cat([_viewed(x, torch.uint8).expand(len(codes), -1) for x in present], 1)

    def _split(self, rows: Tensor) -> Parts:
        """Narrow codes stay two to a byte."""
        codes, scales, zeros, factor = rows.split(self._widths, 1)
        second = _viewed(factor, torch.float32) if self.factor else None
        return Parts(codes, _viewed(scales, self.scale_type), zeros if self.has_zeros else None, second)

    def decode(self, rows: Tensor, out: Tensor) -> None:
        """Bytes (n, width) into `out` (n, columns). The product is taken in float32, and rounded once."""
        lookup, index = _by_byte(self.values, rows.device), _group_index(self, rows.device)

        def spread(x: Tensor) -> Tensor:
            return x[..., None] if index is None else x.index_select(1, index)[..., None]

        for run in worth_running(list(runs(slice(0, len(rows)), self.columns, rows.device)), rows):
            parts, shape = self._split(rows[run]), (self.groups if index is None else self.columns, -1)
            values = lookup.index_select(0, parts.codes.int().flatten()).view(torch.float32)
            values = values.view(len(parts.codes), -1)[:, : self.columns].unflatten(1, shape)
            scales = parts.scales.float()
            if parts.factor is not None:
                scales = getattr(torch, self.factor)(scales, parts.factor)
            if parts.zeros is not None:
                values -= spread(parts.zeros)
            torch.mul(values, spread(scales), out=out[run].unflatten(1, shape))

    def _groups_in(self, columns: slice) -> list[int]:
        return list(self.order[columns]) if self.order else [c // self.group for c in range(self.columns)[columns]]

    def narrowed(self, columns: slice) -> "Encoding":
        """Of only these columns, which a tensor axis may cut anywhere."""
        if columns == slice(0, self.columns):
            return self
        found = self._groups_in(columns)
        first, group = min(found), self.group if len(set(found)) > 1 else len(found)
        order = tuple(index - first for index in found)
        is_even = order == tuple(column // group for column in range(len(found)))
        return replace(self, columns=len(found), group=group, order=None if is_even else order)

    def narrow(self, rows: Tensor, columns: slice) -> Tensor:
        """These rows' bytes in `narrowed(columns)`."""
        parts, found = self._split(rows), self._groups_in(columns)
        codes, kept = unpack_bits(parts.codes, 4 if self._is_narrow else 8), slice(min(found), max(found) + 1)
        zeros = None if parts.zeros is None else parts.zeros[:, kept]
        return self.narrowed(columns).join(Parts(codes[:, columns], parts.scales[:, kept], zeros, parts.factor))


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
