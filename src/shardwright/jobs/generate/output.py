"""The file of `--out`: a JSON line for each prompt, added as the prompt ends, and put in the input's order at last.

A row's `shardwright` column has the format's version, the prompt's index, and a digest of all that its samples depend
on. A run takes up a file only if every row is one that it would have written itself.
"""

import base64
import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.runtime import durable, output

VERSION = 1
SAMPLES, REASONS, NOTE = "samples", "finish_reasons", "shardwright"
SPOTS, SPOT_BYTES = 256, 1024  # of a file of weights, by which it is recognized


@dataclass(frozen=True)
class Answers:
    """One prompt's samples."""

    texts: list[str]
    finish_reasons: list[str]
    tokens: int


def files_digest(files: Sequence[Path]) -> str:
    """Hashes evenly spaced parts of each file, so that a model is recognized quickly wherever it has been moved."""
    hashed = hashlib.sha256()
    for file in files:
        with file.open("rb") as stream:
            for start in range(0, size := file.stat().st_size, max(SPOT_BYTES, size // SPOTS)):
                hashed.update(os.pread(stream.fileno(), SPOT_BYTES, start))
    return hashed.hexdigest()


def columns_of(place: str, row: Any) -> dict[str, Any]:
    """Returns the columns that an input row keeps in the output."""
    columns = dict(row) if isinstance(row, Mapping) else {"prompt": row}
    if taken := [name for name in (SAMPLES, REASONS, NOTE) if name in columns]:
        raise ShardwrightError(f"{place} has a column {taken[0]}, which --out would write over; rename or remove it")
    return columns


def _plain(value: Any) -> str:
    """Parquet has values that JSON has not, such as dates and bytes."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def as_json(row: Mapping[str, Any]) -> str:
    """Returns a row as one line."""
    return json.dumps(row, ensure_ascii=False, default=_plain)


class Output:
    """The open file. `digests` has one for each prompt, and `done` the answers that an earlier run left."""

    def __init__(self, path: Path, columns: Sequence[dict[str, Any]], digests: Sequence[str]) -> None:
        self._path, self._columns, self._digests = path, columns, digests
        self._lines: dict[int, tuple[int, int]] = {}  # each prompt's start and size in the file
        self.done: dict[int, Answers] = {}
        self._size = 0

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Locks the file, and reads what it has. A last line that a kill cut short is dropped."""
        path = self._path
        if path.exists() and not path.is_file():
            raise ShardwrightError(f"--out {path} is not a file; name one, such as answers.jsonl")
        with output.locked(path.with_name(f".{path.name}.lock"), path):
            with output.explained(path):
                self._file = path.open("a+b", buffering=0)
            try:
                with path.open("rb") as earlier:
                    for number, line in enumerate(earlier, 1):
                        self._take_up(number, line)
                with output.explained(path):
                    self._file.truncate(self._size)
                yield
            finally:
                self._file.close()
                if not path.stat().st_size:
                    path.unlink()

    def _take_up(self, number: int, line: bytes) -> None:
        start = json.dumps({NOTE: {"version": VERSION}}).encode().rstrip(b"}")
        row = None
        try:
            row = json.loads(line)
            version, index, digest, tokens = (row[NOTE][key] for key in ("version", "index", "digest", "tokens"))
            is_ours = version == VERSION and self._digests[index] == digest and index not in self.done
            answers = Answers(row[SAMPLES], row[REASONS], tokens)
        except (ValueError, TypeError, KeyError, IndexError):
            is_ours = False
        if not line.endswith(b"\n") and (is_ours or (row is None and start.startswith(line[: len(start)]))):
            return
        if not is_ours and line.strip():
            raise ShardwrightError(
                f"{self._path}, line {number}, was not written for this model, these prompts and these options; "
                "choose another --out, or remove the file"
            )
        if is_ours:
            self.done[index], self._lines[index] = answers, (self._size, len(line))
        self._size += len(line)

    def add(self, index: int, answers: Answers) -> None:
        """Appends a prompt's row."""
        note = {"version": VERSION, "index": index, "digest": self._digests[index], "tokens": answers.tokens}
        row = {NOTE: note, **self._columns[index], SAMPLES: answers.texts, REASONS: answers.finish_reasons}
        line = rest = f"{as_json(row)}\n".encode(errors="backslashreplace")
        with output.explained(self._path):
            while rest:
                rest = rest[self._file.write(rest) :]
        self._lines[index], self._size = (self._size, len(line)), self._size + len(line)

    def sort(self) -> None:
        """Replaces the file, in one step, by one with the rows in the input's order."""
        target = self._path.resolve()
        partial = target.with_name(f".{target.name}.partial")
        with output.explained(self._path):
            try:
                with partial.open("wb") as ordered:
                    partial.chmod(target.stat().st_mode)
                    for _, (start, size) in sorted(self._lines.items()):
                        ordered.write(os.pread(self._file.fileno(), size, start))
                durable.sync(partial)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
