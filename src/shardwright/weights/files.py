"""Reads any part of any tensor of a checkpoint, without mapping its file: mapped pages count as a rank's memory."""

import json
import math
import os
import pickle
import weakref
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import safetensors
import torch
from torch import Tensor

from shardwright.errors import ShardwrightError, brief
from shardwright.runtime import private
from shardwright.runtime.memory.lazy import brought
from shardwright.runtime.memory.usage import as_bytes

Box = tuple[slice, ...]
SLAB_BYTES = 1 << 22  # how much is in transit at once

SAFETENSORS_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "C64": torch.complex64,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


class Readable(Protocol):
    """A tensor whose values have not been read yet, and of which any box can be read alone."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read_into(self, out: Tensor, box: Box) -> None:
        """Copies the part `box` into `out`, which may have another type and device."""


def whole(shape: torch.Size) -> Box:
    """Returns the box that covers all of a tensor."""
    return tuple(slice(0, size) for size in shape)


def box_shape(box: Box) -> torch.Size:
    """Returns the shape of what a box covers."""
    return torch.Size(part.stop - part.start for part in box)


def read(source: Readable, box: Box | None = None) -> Tensor:
    """Reads a box, by default the whole, into a new tensor on the host."""
    box = whole(source.shape) if box is None else box
    out = torch.empty(box_shape(box), dtype=source.dtype, device="cpu")
    source.read_into(out, box)
    return out


def slabs(shape: torch.Size, itemsize: int, rows: slice | None = None, size: int = SLAB_BYTES) -> Iterator[Box]:
    """Cuts a tensor into boxes of whole rows, of about `size` bytes each."""
    if not shape:
        yield ()
        return
    rows = rows or slice(0, shape[0])
    step = max(1, size // max(1, math.prod(shape[1:]) * itemsize))
    for start in range(rows.start, rows.stop, step):
        yield (slice(start, min(start + step, rows.stop)), *whole(shape[1:]))


@dataclass(frozen=True, eq=False)
class Like:
    """A readable that has the shape and type of a tensor."""

    like: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.like.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.like.dtype


class InMemory(Like):
    """A readable of a tensor that exists already."""

    def read_into(self, out: Tensor, box: Box) -> None:
        out.copy_(brought(self.like, self.like.device, self.dtype, box))


@dataclass(frozen=True, eq=False)
class Cast:
    """A readable that is rounded to `dtype` as it is read."""

    source: Readable
    dtype: torch.dtype

    @property
    def shape(self) -> torch.Size:
        return self.source.shape

    def read_into(self, out: Tensor, box: Box) -> None:
        self.source.read_into(rounded := torch.empty_like(out, dtype=self.dtype), box)
        out.copy_(rounded)


class File:
    """An open file that is read at any offset.

    Stays open while its tensors are in use, so that they survive the file being replaced.
    """

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        self.path, self._descriptor = path, os.open(path, os.O_RDONLY) if descriptor is None else descriptor
        weakref.finalize(self, os.close, self._descriptor)

    def __deepcopy__(self, memo: Any) -> "File":
        return self

    def read_into(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            count = os.preadv(self._descriptor, [buffer[: 1 << 30]], offset)
            if not count:
                raise ShardwrightError(f"{self.path} ends before its tensors do; fetch it again")
            buffer, offset = buffer[count:], offset + count


@dataclass(frozen=True)
class OnDisk:
    """A contiguous tensor at an offset in a file."""

    file: File
    offset: int
    shape: torch.Size
    dtype: torch.dtype

    def read_into(self, out: Tensor, box: Box) -> None:
        if not out.numel():
            return
        row = math.prod(self.shape[1:]) * self.dtype.itemsize
        if out.is_cpu and out.dtype == self.dtype and out.is_contiguous() and out.shape[1:] == self.shape[1:]:
            self.file.read_into(as_bytes(out), self.offset + (box[0].start * row if box else 0))
        elif not box:
            out.copy_(read(self))
        else:
            for slab in slabs(self.shape, self.dtype.itemsize, box[0]):
                rows = slice(slab[0].start - box[0].start, slab[0].stop - box[0].start)
                out[rows].copy_(read(self, slab)[(slice(None), *box[1:])])


@dataclass(frozen=True, eq=False)
class Strided(Like):
    """A tensor that was pickled as a view, such as a transposed one."""

    storage: OnDisk

    def read_into(self, out: Tensor, box: Box) -> None:
        out.copy_(read(self.storage).as_strided(self.shape, self.like.stride(), self.like.storage_offset())[box])


def needs_reading_whole(path: Path) -> bool:
    """Whether a file is a .bin from before torch 1.6, which has no table of contents."""
    return not _is_safetensors(path) and not zipfile.is_zipfile(path)


def _is_safetensors(path: Path) -> bool:
    return path.suffix == ".safetensors"


def open_tensors(paths: list[Path]) -> dict[str, Readable]:
    """Reads the headers of safetensors or .bin files, and returns a readable for each key."""
    tensors: dict[str, Readable] = {}
    for path in paths:
        try:
            with path.open("rb") as file:
                if file.read(40).startswith(b"version https://git-lfs"):
                    raise ShardwrightError(f"{path} is a git-lfs pointer, not the weights; run `git lfs pull` there")
            tensors |= _open_safetensors(path) if _is_safetensors(path) else _open_pickled(path)
        except PermissionError:
            raise ShardwrightError(f"{path} may not be read; check its permissions") from None
        except pickle.UnpicklingError:
            raise ShardwrightError(
                f"{path} is damaged, or holds more than tensors, and a checkpoint is never allowed to run code; "
                "fetch it again, or convert it to safetensors"
            ) from None
        except ShardwrightError:
            raise
        except Exception as error:  # a damaged pickle can raise anything
            raise ShardwrightError(f"{path} is truncated or damaged ({brief(error)}); fetch it again") from None
    return tensors


def _open_safetensors(path: Path) -> dict[str, Readable]:
    with safetensors.safe_open(path, "np"):  # it checks the header against the file
        pass
    with path.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length))
    header.pop("__metadata__", None)
    for key, entry in header.items():
        if entry["dtype"] not in SAFETENSORS_TYPES:
            raise ShardwrightError(
                f"{path} stores {key} as {entry['dtype']}, which we cannot read; use an unquantized copy"
            )
    file = File(path)
    return {
        key: OnDisk(
            file, 8 + length + entry["data_offsets"][0], torch.Size(entry["shape"]), SAFETENSORS_TYPES[entry["dtype"]]
        )
        for key, entry in header.items()
    }


def _open_pickled(path: Path) -> dict[str, Readable]:
    lazy = not needs_reading_whole(path)
    found: Any = torch.load(path, map_location="meta" if lazy else "cpu", weights_only=True)
    if not isinstance(found, dict) or not any(isinstance(value, Tensor) for value in found.values()):
        raise ShardwrightError(f"{path} is not a state dict; save the model's state_dict() itself")
    tensors = {str(key): value for key, value in found.items() if isinstance(value, Tensor)}
    if not lazy:
        return {key: InMemory(value) for key, value in tensors.items()}
    with zipfile.ZipFile(path) as archive:
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.infolist()):
            whole = torch.load(path, "cpu", weights_only=True)
            return {key: InMemory(value) for key, value in whole.items() if key in tensors}
    file = File(path)
    return {key: _in_zip(file, value) for key, value in tensors.items()}


def _in_zip(file: File, like: Tensor) -> Readable:
    offset, size = private.offset_in_checkpoint(like), like.element_size()
    assert offset is not None
    if like.is_contiguous():
        return OnDisk(file, offset + int(like.storage_offset()) * size, like.shape, like.dtype)
    return Strided(like, OnDisk(file, offset, torch.Size([like.untyped_storage().nbytes() // size]), like.dtype))
