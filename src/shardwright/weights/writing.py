"""Writes a model folder: safetensors shards a tensor at a time, out of sight until all of it is there."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.runtime.durable import sync
from shardwright.runtime.memory.usage import as_bytes
from shardwright.weights.files import SAFETENSORS_TYPES

SHARD_BYTES = 5 * 10**9
WEIGHT_FILE = re.compile(
    r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?|adapter_config\.json"
)
_TYPE_NAMES = {dtype: name for name, dtype in SAFETENSORS_TYPES.items()}


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardwrightError(
            f"cannot write to {path}: {error.strerror or error}; make room there, or choose another path"
        ) from None


def verify_writable(path: Path) -> None:
    """Tries it, since permission bits say nothing of read-only mounts. It leaves nothing behind."""
    with explained(path):
        nearest = next(folder for folder in (path.absolute(), *path.absolute().parents) if os.path.lexists(folder))
        if not nearest.is_dir():
            raise ShardwrightError(f"cannot write to {path}: {nearest} is not a folder; choose another path")
        os.rmdir(tempfile.mkdtemp(prefix=".partial-", dir=nearest))


class Shards:
    """safetensors' own writer wants a whole shard in memory. This one leaves room for the header, and fills it last."""

    def __init__(self, folder: Path, expected_tensors: int) -> None:
        self._folder, self._room = folder, 4096 + 192 * expected_tensors
        self._headers: list[dict[str, Any]] = []
        self._file: BinaryIO | None = None
        self._size = self._header_size = self._total = 0

    def add(self, key: str, tensor: Tensor) -> None:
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


def holds_model(path: Path) -> bool:
    return path.is_dir() and any(WEIGHT_FILE.fullmatch(file.name) for file in path.iterdir())


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """A hidden folder inside `path`, whose files replace the model that is there only once all are written."""
    verify_writable(path)
    made = [folder for folder in (path, *path.parents) if not folder.exists()]
    with explained(path):
        try:
            path.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".partial-", dir=path) as folder:
                yield Path(folder)
                publish(Path(folder), path)
        finally:
            for empty in made:
                with suppress(OSError):
                    empty.rmdir()


def publish(folder: Path, path: Path) -> None:
    """Moves a model's files into `path`. The old ones are set aside first, and put back if a move fails."""
    new = sorted(folder.iterdir(), key=lambda file: file.name == "config.json")
    names = {file.name for file in new}
    old = [file for file in path.iterdir() if file.name in names or WEIGHT_FILE.fullmatch(file.name)]
    if "adapter_config.json" in names:  # the folder may hold the model that the adapter is for
        old = [file for file in old if file.name in names or file.name.startswith("adapter_")]
    for file in new:
        sync(file)
    aside = Path(tempfile.mkdtemp(prefix=".replaced-", dir=path))
    moves = [(file, aside / file.name) for file in old] + [(file, path / file.name) for file in new]
    done = 0
    try:
        for source, target in moves:
            source.rename(target)
            done += 1
    except BaseException:
        for source, target in reversed(moves[:done]):
            target.rename(source)
        aside.rmdir()
        raise
    sync(path)
    shutil.rmtree(aside)
