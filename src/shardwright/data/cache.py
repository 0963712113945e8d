"""Tokenizes data once, into files that are read a few tokens at a time. A cache may be deleted at any time."""

import fcntl
import hashlib
import json
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.data import encoding
from shardwright.data.encoding import DOCUMENT, FILES
from shardwright.data.images.index import ImageIndex
from shardwright.data.rows import Encoder, Reading
from shardwright.data.source import Source
from shardwright.runtime.memory import scratch

VERSION = 5  # part of the key: change it whenever the same data would give other tokens
PRIVATE = 0o700  # tokens decode to the data, which others may not be allowed to read


@dataclass(frozen=True)
class Cached:
    """One data source's tokens, memory-mapped from the cache, with an index of its documents."""

    tokens: np.ndarray  # of all the documents
    documents: np.ndarray
    digest: str
    is_text: bool  # plain text files, not rows
    rows: int
    notes: dict[str, tuple[int, str]]  # how often, and where first
    images: ImageIndex
    folder: Path

    def values(self) -> list[tuple[str, Any]]:
        """Reads each document's place and `Document.value`, which only rows for a classifier have."""
        return [tuple(json.loads(line)) for line in (self.folder / "values").read_bytes().splitlines()]

    @property
    def longest_row(self) -> int:
        """The length of the longest document that has a label and cannot be split into windows."""
        is_row = ~self.documents["continuous"] & (self.documents["first_label"] > 0)
        return int(np.diff(self.documents["stop"], prepend=0)[is_row].max(initial=0))

    @classmethod
    def open(cls, folder: Path, reading: Reading) -> "Cached":
        """Maps the cache in `folder`. Raises ValueError if it is damaged."""
        about = json.loads((folder / "about.json").read_text())
        tokens = np.memmap(folder / "tokens", "<i4", "r") if about["tokens"] else np.zeros(0, "<i4")
        documents = np.fromfile(folder / "documents", DOCUMENT)
        sizes = len(tokens), len(documents), (folder / "values").stat().st_size
        if sizes != (about["tokens"], about["documents"], about["values"]):
            raise ValueError("the cache is damaged")
        images = ImageIndex.open(folder, about["images"]).of(reading.images)
        return cls(tokens, documents, about["digest"], about["is_text"], about["rows"], about["notes"], images, folder)


def build(source: Source, encoder: Encoder, tokenizer_key: str) -> Path:
    """Tokenizes a source unless it is cached, and returns its cache folder."""
    identity = source.identity()
    homes = sorted({home.resolve() for home in [*map(source.folder, source.files)] or [source.folder()]})
    homes = homes if encoder.reading.images else []
    key = repr((os.getuid(), identity, homes, VERSION, encoder.reading, tokenizer_key))
    folder = scratch.root() / "tokens" / hashlib.sha256(key.encode()).hexdigest()[:32]
    try:
        _make_private(folder.parent)
        with suppress(OSError, ValueError, KeyError):
            if identity is not None and Cached.open(folder, encoder.reading).images.is_current():
                return folder
        tasks = encoding.tasks(source.entries(encoder.columns, encoder.column), encoder)
        with unfinished() as made, closing(encoding.encoded(encoder, tasks)) as results:
            digest = encoding.write(made, encoder, encoding.announced(results, source.name, source.share_read))
            folder = folder if identity is not None else folder.with_name(f"{digest[:32]}-{os.getuid()}")
            folder.mkdir(PRIVATE, exist_ok=True)
            for name in (*FILES, "about.json"):  # each move is atomic, and twin jobs move the same bytes
                (made / name).chmod(PRIVATE & 0o666)
                (made / name).replace(folder / name)
    except OSError as error:
        raise scratch.no_room("tokens", error) from None
    return folder


@contextmanager
def unfinished() -> Iterator[Path]:
    """Yields a folder to build in. Its lock tells others that it is in use, and goes when the process does."""
    (parent := scratch.root() / "tokens").mkdir(parents=True, exist_ok=True)
    _remove_abandoned(parent)
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=parent) as name, Path(name, ".lock").open("w") as lock:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        Path(name, ".lock").rename(Path(name, "lock"))
        yield Path(name)


def _make_private(parent: Path) -> None:
    """Closes this user's caches that are open to others. Several users may share the folder above."""
    for folder in parent.glob("[0-9a-f]*"):
        with suppress(OSError):
            if (status := folder.stat()).st_uid == os.getuid() and status.st_mode & 0o077:
                folder.chmod(PRIVATE)


def _remove_abandoned(parent: Path) -> None:
    for folder in parent.glob(".partial-*"):
        with suppress(OSError):
            if (folder / "lock").exists():
                with (folder / "lock").open("a") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            elif time.time() - max(path.stat().st_mtime for path in (folder, *folder.iterdir())) < 3600:
                continue
            shutil.rmtree(folder)
