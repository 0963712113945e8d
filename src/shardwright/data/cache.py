"""Tokenizes data once, into files that are read a few tokens at a time. A cache may be deleted at any time."""

import fcntl
import hashlib
import json
import os
import pickle
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from shardwright.data import sources, tokenizing, workers
from shardwright.data.fields import UNREAD, Notes
from shardwright.data.files import decoding
from shardwright.data.images import index as image_index
from shardwright.data.images.index import ImageIndex
from shardwright.data.rows import Document, Encoder, Reading
from shardwright.errors import ShardwrightError, brief
from shardwright.families.vision.images import content, images_of
from shardwright.runtime.logs import log
from shardwright.runtime.memory import scratch

VERSION = 5  # part of the key: change it whenever the same data would give other tokens
DOCUMENT = np.dtype([("stop", "<i8"), ("first_label", "<i8"), ("continuous", "?")])
FILES = ("tokens", "documents", "values", *image_index.FILES)
IMAGE_BYTES = 1 << 13  # that a row counts for if it may have an image, since a short row can name a large one
BATCH_BYTES = 1 << 17  # of rows that a worker gets at once
PROGRESS_SECONDS = 5.0
MOST_NOTES = 1000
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


def build(data: Any, encoder: Encoder, tokenizer_key: str, held_out: bool = False) -> Path:
    """Tokenizes `data` unless it is cached, and returns its cache folder.

    `data` is one value of `--data`, or rows in memory.
    """
    files = sources.files_of(str(data), held_out) if isinstance(data, str | os.PathLike) else None
    rows = sources.hub_dataset(data, held_out) if files is None and isinstance(data, str) else data
    if files is None and not isinstance(rows, Iterable):
        raise ShardwrightError(
            f"the data is of type {type(rows).__name__}; give a path, a hub id, a data set or a list of rows"
        )
    identity = (
        [(str(f.resolve()), (s := f.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for f in files]
        if files
        else getattr(rows, "_fingerprint", None)
    )
    homes = [home.resolve() for home in [file.parent for file in files or ()] or [Path()] if encoder.reading.images]
    key = repr((os.getuid(), identity, homes, VERSION, encoder.reading, tokenizer_key))
    folder = scratch.root() / "tokens" / hashlib.sha256(key.encode()).hexdigest()[:32]
    try:
        _remove_abandoned(folder.parent)
        _make_private(folder.parent)
        with suppress(OSError, ValueError, KeyError):
            if identity is not None and Cached.open(folder, encoder.reading).images.is_current():
                return folder
        with _partial(folder.parent) as made:
            digest = _write(made, encoder, _tasks(files, rows, encoder))
            folder = folder if identity is not None else folder.with_name(f"{digest[:32]}-{os.getuid()}")
            folder.mkdir(PRIVATE, exist_ok=True)
            for name in (*FILES, "about.json"):  # each move is atomic, and twin jobs move the same bytes
                (made / name).chmod(PRIVATE & 0o666)
                (made / name).replace(folder / name)
    except OSError as error:
        raise scratch.no_room("tokens", error) from None
    return folder


@contextmanager
def _partial(parent: Path) -> Iterator[Path]:
    """A folder to build in. Its lock tells others that the build is alive, and goes when the process does."""
    parent.mkdir(parents=True, exist_ok=True)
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


@dataclass(frozen=True)
class _Task:
    """A window of the text file `file`, or else pickled rows with their places."""

    file: str | None
    content: Any
    folder: Path = Path()  # that the rows' paths are relative to


def _tasks(files: list[Path] | None, rows: Any, encoder: Encoder) -> Iterator[_Task]:
    sees = encoder.reading.images is not None
    if files is None:
        yield from _batches(sources.rows_in(rows), Path(), sees)
    for file in files or ():
        if (found := sources.rows_of(file, encoder.columns, encoder.column is not None)) is not None:
            yield from _batches(found, file.parent, sees)
        elif encoder.tokenizer.is_fast:
            yield from (_Task(str(file), window) for window in tokenizing.windows(decoding.chunks(file)))
        else:
            yield _Task(str(file), (0, "".join(decoding.chunks(file))))


def _batches(rows: Iterator[tuple[str, Any]], folder: Path, sees: bool) -> Iterator[_Task]:
    batch, size = [], 0
    for place, row in rows:
        try:
            batch.append((place, pickle.dumps(row)))
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise ShardwrightError(f"{place}: the row is not plain data ({brief(error)}); mend it") from None
        if (size := size + len(batch[-1][1]) + IMAGE_BYTES * (sees and b"image" in batch[-1][1])) >= BATCH_BYTES:
            yield _Task(None, batch, folder)
            batch, size = [], 0
    if batch:
        yield _Task(None, batch, folder)


def _encode(encoder: Encoder, task: _Task) -> _Task:
    if task.file is not None and encoder.tokenizer.is_fast:
        return _Task(task.file, tokenizing.Window.of(encoder.tokenizer, *task.content))
    if task.file is not None:
        ids = encoder.tokenizer(task.content[1], add_special_tokens=False, verbose=False)["input_ids"]
        return _Task(task.file, tokenizing.Window(0, "", np.array(ids, np.int64), np.zeros((len(ids), 2), np.int64)))
    encoded = []
    for place, row in task.content:
        try:
            encoded.append((place, encoder.row(pickle.loads(row), notes := Notes(), task.folder), notes))
        except ShardwrightError as error:
            raise ShardwrightError(f"{place}: {error}") from None
    return _Task(None, encoded)


class _Writer:
    def __init__(
        self, has_values: bool, tokens: BinaryIO, index: BinaryIO, values: BinaryIO, *images: BinaryIO
    ) -> None:
        self.images, self._values = image_index.Writer(*images), values if has_values else None
        self._tokens, self._index, self.digest, self._told = tokens, index, hashlib.sha256(), time.monotonic()
        self.about: dict[str, Any] = {"tokens": 0, "documents": 0, "values": 0, "rows": 0, "is_text": True, "notes": {}}

    def add(self, parts: Iterable[np.ndarray], continuous: bool) -> None:
        """One document."""
        about, length, first_label = self.about, 0, -1
        for part in parts:
            if first_label < 0 and (labelled := part[0 if length else 1 :] >= 0).any():
                first_label = (length or 1) + int(labelled.argmax())
            self._tokens.write(written := part.tobytes())
            self.digest.update(written)
            length += len(part)
            if time.monotonic() - self._told > PROGRESS_SECONDS:
                self._told = time.monotonic()
                log.info(f"tokenizing: {about['tokens'] + length:,} tokens so far")
        about["tokens"], about["documents"] = about["tokens"] + length, about["documents"] + 1
        self._index.write(entry := np.array((about["tokens"], first_label, continuous), DOCUMENT).tobytes())
        self.digest.update(entry)

    def add_row(self, place: str, documents: list[Document], notes: Notes) -> None:
        for document in documents or [Document(np.zeros(0, "<i4"))]:
            if images_of(document.tokens):
                self.images.add(document.tokens, self.about["tokens"])
                self.digest.update(content(document.tokens))
            self.add([document.tokens], document.continuous)
            if self._values:
                self.about["values"] += self._values.write(json.dumps([place, document.value]).encode() + b"\n")
                self.digest.update(json.dumps(document.value).encode())
        self.about["rows"], self.about["is_text"], known = self.about["rows"] + 1, False, self.about["notes"]
        for note, count in notes.items():
            if note in known or len(known) < MOST_NOTES or not note.startswith(UNREAD):
                known.setdefault(note, [0, place])[0] += count


def _write(folder: Path, encoder: Encoder, tasks: Iterator[_Task]) -> str:
    def text_of(file: str, done: Iterator[_Task]) -> Iterator[np.ndarray]:
        for ids, _ in tokenizing.joined(encoder.tokenizer, (task.content for task in done)):
            try:
                encoder.verify(ids)
            except ShardwrightError as error:
                raise ShardwrightError(f"{file}: {error}") from None
            yield ids.astype("<i4")

    with ExitStack() as stack:
        has_values = encoder.reading.objective in ("reward", "classify")
        writer = _Writer(has_values, *(stack.enter_context((folder / name).open("wb")) for name in FILES))
        results = stack.enter_context(closing(workers.ordered_map(partial(_encode, encoder), tasks)))
        for file, done in groupby(results, lambda task: task.file):
            if file is not None:
                writer.add(text_of(file, done), continuous=True)
                writer.about["rows"] += 1
                continue
            for row in chain.from_iterable(task.content for task in done):
                writer.add_row(*row)
    totals = {"digest": writer.digest.hexdigest(), "images": writer.images.count}
    (folder / "about.json").write_text(json.dumps(writer.about | totals))
    return writer.digest.hexdigest()
