"""A quantized weight as a readable: its values, and the rows of bytes that they are decoded from."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwright.formats.encoding import Encoding, Parts, runs
from shardwright.weights import files, keys
from shardwright.weights.files import Box, Readable

NF4_BLOCK = 64
SMALLEST_GROUP = 8  # below which the scales would outweigh the codes
Index = tuple[int, ...]  # of one matrix among stacked ones
CPU = torch.device("cpu")


@dataclass(frozen=True)
class ByteLayout:
    """A quantized weight's layout in memory: (..., rows, bytes). If `transposed`, those rows are its columns."""

    encoding: Encoding
    transposed: bool = False


@dataclass(frozen=True, eq=False)
class QuantizedWeight:
    """A readable of a quantized weight's values, which it decodes from `rows` as they are read."""

    rows: Readable  # uint8
    layout: ByteLayout
    is_linear: bool = False  # it was stored as a linear layer's, whatever layer the model has there
    dtype: torch.dtype = torch.float32  # in which the product is exact
    store: Callable[[Tensor], Tensor] | None = None  # packs codes (..., rows, columns) as the checkpoint has them
    key: str = ""  # of those codes in the checkpoint
    gives: str = "values"  # or scales, or zeros

    @property
    def shape(self) -> torch.Size:
        *stack, rows, _ = self.rows.shape
        sizes = rows, self.layout.encoding.columns
        return torch.Size([*stack, *(reversed(sizes) if self.layout.transposed else sizes)])

    def turned(self) -> "QuantizedWeight":
        """Returns the transpose, of the same bytes."""
        return replace(self, layout=replace(self.layout, transposed=not self.layout.transposed))

    def grid(self, zeros: bool) -> "QuantizedWeight":
        """Returns a readable of the same shape, that gives each value's scale, or with `zeros` its zero point."""
        return replace(self, gives="zeros" if zeros else "scales")

    def requantized(self, values: Tensor) -> tuple[Tensor, int]:
        """Rounds new values to its scales. Returns their codes as the checkpoint holds them, and how many are new."""
        assert self.store is not None
        format, codes, changed = self.layout.encoding.format, torch.empty_like(values, dtype=torch.uint8), 0
        for box in files.slabs(self.shape, 4):
            scales, zeros = (files.read(self.grid(part), box) for part in (False, True))
            steps = format.steps(values[box].float(), scales, zeros)
            changed += int((steps * scales != files.read(self, box)).sum())
            codes[box] = format.encode(steps.add_(zeros))
        return self.store(codes.mT if self.layout.transposed else codes), changed

    def read_into(self, out: Tensor, box: Box) -> None:
        encoding = self.layout.encoding
        if self.layout.transposed:
            out, box = out.mT, (*box[:-2], box[-1], box[-2])
        if not out.numel():
            return
        data = files.read(self.rows, (*box[:-1], slice(0, encoding.width)))
        for place, _ in _matrices(box):
            for run in runs(slice(0, out.shape[-2]), encoding.columns, out.device):
                rows = data[place][run].to(out.device)
                if self.gives == "values":
                    encoding.decode(rows, values := out.new_empty(len(rows), encoding.columns))
                else:
                    values = encoding.grid(rows)[self.gives == "zeros"]
                out[place][run].copy_(values[:, box[-1]])


def _matrices(box: Box) -> Iterator[tuple[Index, Index]]:
    """Each matrix's place in the box, and in the whole."""
    for index in product(*(range(part.start, part.stop) for part in box[:-2])):
        yield tuple(at - part.start for at, part in zip(index, box, strict=False)), index


def matrix(source: Readable, index: Index) -> Tensor:
    """Reads one matrix of a stack, or with an empty index the whole tensor."""
    box = *(slice(i, i + 1) for i in index), *files.whole(source.shape[len(index) :])
    return files.read(source, box)[(0,) * len(index)]


def rows_of(source: Readable, index: Index) -> Callable[[slice], Tensor]:
    """Returns a function that reads a matrix's rows. Only those of a plain file are read a few at a time."""
    if isinstance(source, files.OnDisk) and not index:
        return lambda rows: files.read(source, (rows, *files.whole(source.shape[1:])))
    return matrix(source, index).__getitem__


@dataclass(frozen=True, eq=False)
class EncodedRows:
    """A readable of a quantized weight's bytes, which are converted to `encoding` as they are read.

    `open` takes the index of one matrix, and returns a function from some of its rows to their codes and scales.
    """

    sizes: tuple[int, ...]  # of the stack and the rows
    encoding: Encoding
    open: Callable[[Index], Callable[[slice], Parts]]
    device: torch.device = CPU  # on which the parts are made
    dtype: torch.dtype = torch.uint8

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.sizes, self.encoding.width])

    def read_into(self, out: Tensor, box: Box) -> None:
        first = box[-2].start
        for place, index in _matrices(box):
            parts = self.open(index)
            for run in runs(box[-2], self.encoding.columns, self.device, cost=2):
                out[place][run.start - first : run.stop - first].copy_(self.encoding.join(parts(run))[:, box[-1]])


def in_flat_blocks(scales: Tensor, first: int, rows: slice, columns: int, block: int) -> Tensor:
    """Arranges bitsandbytes' scales by row. Its blocks run on from row to row, and `scales` starts at block `first`."""
    starts = torch.arange(rows.start * columns, rows.stop * columns, math.gcd(columns, block), device=scales.device)
    return scales[starts // block - first].view(rows.stop - rows.start, -1)


def nf4_layout(shape: torch.Size, dtype: torch.dtype, transposed: bool) -> ByteLayout:
    """Returns the layout of a weight in NF4. A scale is a block's largest magnitude, which `dtype` holds exactly."""
    columns = shape[-2 if transposed else -1]
    return ByteLayout(Encoding("nf4", columns, math.gcd(columns, NF4_BLOCK), dtype), transposed)


@dataclass(frozen=True, eq=False)
class _Nf4:
    """Rounds to NormalFloat as bitsandbytes does, without its second quantization of the scales."""

    source: Readable
    layout: ByteLayout
    device: torch.device
    dtype: torch.dtype = torch.uint8

    @property
    def shape(self) -> torch.Size:
        rows = self.source.shape[-1 if self.layout.transposed else -2]
        return torch.Size([*self.source.shape[:-2], rows, self.layout.encoding.width])

    def read_into(self, out: Tensor, box: Box) -> None:
        source = self.source
        if isinstance(source, keys.Fused) and not source.fusion.stacked:  # any part of it costs the whole
            source = files.InMemory(files.read(source))

        def open_matrix(index: Index) -> Callable[[slice], Parts]:
            read = matrix(source, index).T.__getitem__ if self.layout.transposed else rows_of(source, index)
            return lambda rows: self._parts(read, rows)

        EncodedRows(tuple(self.shape[:-1]), self.layout.encoding, open_matrix, self.device).read_into(out, box)

    def _parts(self, read: Callable[[slice], Tensor], rows: slice) -> Parts:
        encoding, columns = self.layout.encoding, self.layout.encoding.columns
        step = NF4_BLOCK // encoding.group  # rows after which a block begins with a row again
        wider = slice(rows.start // step * step, min(-(-rows.stop // step) * step, self.shape[-2]))
        flat = read(wider).to(self.device).float().flatten()
        blocks = pad(flat, (0, -len(flat) % NF4_BLOCK)).view(-1, NF4_BLOCK)
        peaks = blocks.abs().amax(1, keepdim=True)
        codes = encoding.format.encode(blocks.mul_(1 / peaks.clamp(min=1e-38)))
        mine = slice((rows.start - wider.start) * columns, (rows.stop - wider.start) * columns)
        scales = in_flat_blocks(peaks[:, 0], wider.start * columns // NF4_BLOCK, rows, columns, NF4_BLOCK)
        return Parts(codes.flatten()[mine].view(-1, columns), scales.to(self.source.dtype))


def as_nf4(source: Readable, transposed: bool, device: torch.device) -> QuantizedWeight:
    """Wraps a weight so that it is quantized to NF4, on `device`, as it is read."""
    layout = nf4_layout(source.shape, source.dtype, transposed)
    return QuantizedWeight(_Nf4(source, layout, device), layout)


def is_quantized(source: Readable) -> bool:
    """Whether a readable, or any part that it is fused from, is a quantized weight."""
    return any(isinstance(part, QuantizedWeight) for part in keys.parts_of(source))


def as_stored(source: Readable) -> QuantizedWeight | None:
    """Returns a weight in the checkpoint's own format, or None if its rows cannot be held so.

    The bytes of fused experts are stacked as their values would be.
    """
    layouts = {part.layout if isinstance(part, QuantizedWeight) else None for part in keys.parts_of(source)}
    if len(layouts) > 1 or (layout := layouts.pop()) is None or layout.encoding.group < SMALLEST_GROUP:
        return None
    if isinstance(source, QuantizedWeight):
        return source
    if layout.transposed or not isinstance(source, keys.Fused) or not source.fusion.joins_rows:
        return None
    shape = torch.Size([*source.shape[:-1], layout.encoding.width])
    return QuantizedWeight(
        keys.Fused(source.fusion.of(lambda part: part.rows), source.name, shape, torch.uint8), layout
    )
