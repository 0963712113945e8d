"""Writes safetensors shards, a tensor at a time."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from torch import Tensor

from shardwright.runtime.memory.usage import as_bytes
from shardwright.weights.files import SAFETENSORS_TYPES, Readable, read

SHARD_BYTES = 5 * 10**9
_TYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_TYPES.items()}


class Shards:
    """Writes a model's safetensors files and their index, holding one tensor in memory at a time.

    safetensors' own writer wants a whole shard in memory. This one leaves room for the header, and fills it last.
    """

    def __init__(self, folder: Path, expected_tensors: int) -> None:
        self._folder, self._room = folder, 4096 + 192 * expected_tensors
        self._headers: list[dict[str, Any]] = []
        self._file: BinaryIO | None = None
        self._size = self._header_size = self._total = 0

    def add(self, key: str, tensor: Tensor) -> None:
        """Appends a tensor, in a new file if need be."""
        needs = len(json.dumps([key, list(tensor.shape)])) + 80
        full = self._size and self._size + tensor.nbytes > SHARD_BYTES
        # Readers map tensors in place, so one that would be misaligned starts a new file.
        if self._file is None or full or self._header_size + needs > self._room or self._size % tensor.element_size():
            self._close()
            self._file = (self._folder / f"shard-{len(self._headers)}").open("wb")
            self._file.seek(8 + self._room)
            self._headers.append({"__metadata__": {"format": "pt"}})
            self._size, self._header_size = 0, 64
        self._file.write(as_bytes(tensor.contiguous()))
        span = [self._size, self._size + tensor.nbytes]
        self._headers[-1][key] = {"dtype": _TYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": span}
        self._size, self._header_size, self._total = span[1], self._header_size + needs, self._total + tensor.nbytes

    def copy(self, sources: Mapping[str, Readable]) -> None:
        """Reads and appends these tensors, the widest types first so that all stay aligned."""
        for key in sorted(sources, key=lambda key: -sources[key].dtype.itemsize):
            self.add(key, read(sources[key]))

    def _close(self) -> None:
        if self._file is not None:
            with self._file as file:
                self._file = None
                header = json.dumps(self._headers[-1], separators=(",", ":")).encode()
                file.seek(0)
                file.write(self._room.to_bytes(8, "little") + header.ljust(self._room))

    def __enter__(self) -> "Shards":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._close()
        if failure is not None:
            return
        count = len(self._headers)
        numbered = [f"model-{i + 1:05}-of-{count:05}.safetensors" for i in range(count)]
        names = numbered if count > 1 else ["model.safetensors"]
        for index, name in enumerate(names):
            (self._folder / f"shard-{index}").rename(self._folder / name)
        if count > 1:
            places = {key: name for name, keys in zip(names, self._headers, strict=True) for key in keys}
            del places["__metadata__"]
            index_text = json.dumps({"metadata": {"total_size": self._total}, "weight_map": places}, indent=2)
            (self._folder / "model.safetensors.index.json").write_text(index_text)
