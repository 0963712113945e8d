"""The images of a tokenized source, in its cache folder: an index, and a file with each one's path or bytes."""

import json
import os
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch

from shardwright.data.images.processing import Loader, Processing, loader_of
from shardwright.families.vision.images import Image, illustrated, images_of, types_of

FILES = INDEX, SOURCES = "images", "sources"
# `start` and `stop` are among the source's tokens. At `offset` in SOURCES is a JSON note, and then any bytes.
ENTRY = np.dtype([(name, "<i8") for name in ("start", "stop", "tokens", "key", "offset", "note", "size")])


def _stamp(path: Path) -> list[int]:
    return [(status := path.stat()).st_size, status.st_mtime_ns, status.st_ctime_ns]


class Writer:
    """Appends documents' images."""

    def __init__(self, index: BinaryIO, sources: BinaryIO) -> None:
        self._index, self._sources, self.count = index, sources, 0
        self._last: dict[object, tuple[int, int, int]] = {}  # a row's documents have the same images

    def add(self, document: np.ndarray, start: int) -> None:
        """Adds those of a document that begins at the source's token `start`."""
        places, written = start + np.flatnonzero(types_of(document)), dict[object, tuple[int, int, int]]()
        for image in images_of(document):
            loader = loader_of(image)
            name = image.key, loader.source if isinstance(loader.source, Path) else None
            written[name] = self._last[name] = self._last.get(name) or self._write(image, loader)
            own, places = places[: loader.tokens], places[loader.tokens :]
            entry = own[0] - loader.lead, own[-1] + 1, loader.tokens, image.key, *written[name]
            self._index.write(np.array(entry, ENTRY).tobytes())
            self.count += 1
        self._last = written

    def _write(self, image: Image, loader: Loader) -> tuple[int, int, int]:
        note: dict[str, Any] = {"cost": image.cost, "mark": loader.mark, "lead": loader.lead, "more": image.marks_more}
        note["grids"], offset = {name: x.tolist() for name, x in image.grids.items()}, self._sources.tell()
        if isinstance(source := loader.file(), Path):
            note |= {"path": str(source), "stamp": _stamp(source)}
        data = b"" if isinstance(source, Path) else source
        return offset, self._sources.write(json.dumps(note).encode()), self._sources.write(data)


def _bytes(file: Path, offset: int, size: int) -> bytes:
    with file.open("rb", buffering=0) as opened:
        return os.pread(opened.fileno(), size, offset)


@dataclass(frozen=True)
class ImageIndex:
    """Finds the images among a source's tokens. It reads no picture."""

    entries: np.ndarray
    sources: Path
    processing: Processing | None = None

    @classmethod
    def open(cls, folder: Path, count: int) -> "ImageIndex":
        """Raises ValueError if the index is damaged."""
        entries = np.fromfile(folder / INDEX, ENTRY) if count else np.zeros(0, ENTRY)
        ends = entries["offset"] + entries["note"] + entries["size"]
        if len(entries) != count or (count and ends.max() != (folder / SOURCES).stat().st_size):
            raise ValueError("the cache is damaged")
        return cls(entries, folder / SOURCES)

    def of(self, processing: Processing | None) -> "ImageIndex":
        """Returns the index with the processor that made it."""
        return replace(self, processing=processing)

    def _note(self, entry: Any) -> dict[str, Any]:
        return json.loads(_bytes(self.sources, int(entry["offset"]), int(entry["note"])))

    def is_current(self) -> bool:
        """Whether no picture's file has changed. Raises OSError if one is gone."""
        notes = map(self._note, self.entries[self.entries["size"] == 0])
        return all(_stamp(Path(note["path"])) == note["stamp"] for note in notes)

    def before_images(self, cuts: np.ndarray) -> np.ndarray:
        """Moves each cut that would fall inside an image to that image's start."""
        if not len(self.entries):
            return cuts
        inside = self.entries[(np.searchsorted(self.entries["start"], cuts) - 1).clip(min=0)]
        return np.where((inside["start"] < cuts) & (cuts < inside["stop"]), inside["start"], cuts)

    def between(self, starts: Any, stops: Any) -> tuple[Any, Any]:
        """Returns the first entry, and the one after the last, of the images that begin between these tokens."""
        return np.searchsorted(self.entries["start"], starts), np.searchsorted(self.entries["start"], stops)

    def given_to(self, tokens: np.ndarray, start: int) -> np.ndarray:
        """Returns a document with its images. It begins at the source's token `start`."""
        first, last = self.between(start, start + len(tokens)) if len(self.entries) else (0, 0)
        if first == last:
            return tokens
        assert self.processing is not None
        images = []
        for entry in self.entries[first:last]:
            note, key = self._note(entry), int(entry["key"])
            stored = partial(_bytes, self.sources, int(entry["offset"] + entry["note"]), int(entry["size"]))
            source = Path(note["path"]) if "path" in note else stored
            loader = Loader(self.processing, source, key, note["mark"], int(entry["tokens"]), note["lead"])
            grids = {name: torch.tensor(x, device="cpu") for name, x in note["grids"].items()}
            images.append(Image("image", key, note["cost"], loader, grids, marks_more=note["more"]))
        return illustrated(tokens, images, (tokens == ~self.processing.placeholder).astype(np.int8))
