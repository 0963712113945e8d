"""Tokenizes a source's entries on all cores, and writes the tokens to a folder that `Cached` opens."""

import hashlib
import json
import pickle
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from itertools import chain, groupby
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from shardwright.data import tokenizing, workers
from shardwright.data.fields import SKIPPED, UNREAD, Notes
from shardwright.data.images import index as image_index
from shardwright.data.pieces import IMAGE_BYTES
from shardwright.data.rows import Document, Encoder
from shardwright.data.source import Entry
from shardwright.errors import ShardwrightError, brief
from shardwright.families.vision.images import content, images_of
from shardwright.runtime.logs import log

DOCUMENT = np.dtype([("stop", "<i8"), ("first_label", "<i8"), ("continuous", "?")])
FILES = ("tokens", "documents", "values", *image_index.FILES)
BATCH_BYTES = 1 << 17  # of rows that a worker gets at once
PROGRESS_SECONDS = 5.0
MOST_NOTES = 1000


@dataclass(frozen=True)
class Task:
    """A window of the text file `file`, or else pickled rows with their places and folders."""

    file: str | None
    content: Any
    skips: bool = False  # a row that cannot be read is noted, and not refused


def tasks(entries: Iterable[Entry], encoder: Encoder, skips: bool = False) -> Iterator[Task]:
    """Cuts entries into the workers' tasks."""
    sees, batch, size = encoder.reading.images is not None, list[Any](), 0
    for place, row, folder, is_text in entries:
        if batch and (is_text or size >= BATCH_BYTES):
            yield Task(None, batch, skips)
            batch, size = [], 0
        if is_text:
            windows = tokenizing.windows(row) if encoder.tokenizer.is_fast else [(0, "".join(row))]
            yield from (Task(place, window) for window in windows)
            continue
        try:
            batch.append((place, pickled := pickle.dumps(row), folder))
        except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
            raise ShardwrightError(f"{place}: the row is not plain data ({brief(error)}); mend it") from None
        size += len(pickled) + IMAGE_BYTES * (sees and b"image" in pickled)
    if batch:
        yield Task(None, batch, skips)


def encoded(encoder: Encoder, given: Iterable[Task | None]) -> Generator[Any, None, None]:
    """Yields the result of each task, in order. A None stays one, to mark a place among them."""
    return workers.ordered_map(partial(_encode, encoder), given)


def _encode(encoder: Encoder, task: Task | None) -> Task | None:
    if task is None:
        return None
    if task.file is not None and encoder.tokenizer.is_fast:
        return Task(task.file, tokenizing.Window.of(encoder.tokenizer, *task.content))
    if task.file is not None:
        ids = encoder.tokenizer(task.content[1], add_special_tokens=False, verbose=False)["input_ids"]
        return Task(task.file, tokenizing.Window(0, "", np.array(ids, np.int64), np.zeros((len(ids), 2), np.int64)))
    found = []
    for place, pickled, folder in task.content:
        try:
            if isinstance(row := pickle.loads(pickled), ShardwrightError):
                raise row
            found.append((place, encoder.row(row, notes := Notes(), folder), notes))
        except ShardwrightError as error:
            if not task.skips:
                raise ShardwrightError(f"{place}: {error}") from None
            found.append((place, [], Notes([f"{SKIPPED}{str(error).rpartition('; ')[0] or error}"])))
    return Task(None, found)


def announced(results: Iterable[Task], name: str, share_read: Callable[[], float]) -> Iterator[Task]:
    """Yields the results, and logs now and then how long the rest will take."""
    began = told = time.monotonic()
    for result in results:
        if (now := time.monotonic()) - told > min(60.0, max(PROGRESS_SECONDS, (now - began) / 10)):
            told, share = now, share_read()
            left = f"{share:.0%}, {timedelta(seconds=round((now - began) * (1 / share - 1)))} left" if share else ""
            log.info(f"tokenizing {name}: {left or f'{now - began:.0f} s so far'}")
        yield result


class _Writer:
    def __init__(
        self, has_values: bool, tokens: BinaryIO, index: BinaryIO, values: BinaryIO, *images: BinaryIO
    ) -> None:
        self.images, self._values = image_index.Writer(*images), values if has_values else None
        self._tokens, self._index, self.digest = tokens, index, hashlib.sha256()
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


def write(folder: Path, encoder: Encoder, results: Iterable[Task]) -> str:
    """Writes the tasks' results, and returns a digest of the tokens."""

    def text_of(file: str, done: Iterator[Task]) -> Iterator[np.ndarray]:
        for ids, _ in tokenizing.joined(encoder.tokenizer, (task.content for task in done)):
            try:
                encoder.verify(ids)
            except ShardwrightError as error:
                raise ShardwrightError(f"{file}: {error}") from None
            yield ids.astype("<i4")

    has_values, texts = encoder.reading.objective in ("reward", "classify"), 0

    def key(task: Task) -> tuple[str | None, int]:
        nonlocal texts
        texts += task.file is not None and task.content.start == 0  # two texts may have one name
        return task.file, texts

    with ExitStack() as stack:
        writer = _Writer(has_values, *(stack.enter_context((folder / name).open("wb")) for name in FILES))
        for (file, _), done in groupby(results, key):
            if file is not None:
                writer.add(text_of(file, done), continuous=True)
                writer.about["rows"] += 1
                continue
            for row in chain.from_iterable(task.content for task in done):
                writer.add_row(*row)
    totals = {"digest": writer.digest.hexdigest(), "images": writer.images.count}
    (folder / "about.json").write_text(json.dumps(writer.about | totals))
    return writer.digest.hexdigest()
