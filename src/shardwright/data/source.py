"""One value of `--data`, opened: its rows or its text, less what is held out of it."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.config.data import InMemory, without_secrets
from shardwright.data import openings, sources
from shardwright.data.files import arrow, decoding
from shardwright.data.files.file import File
from shardwright.data.views import Rows, View
from shardwright.errors import ShardwrightError
from shardwright.runtime import paths

LARGE = 64 << 20  # bytes, which two cores tokenize in under a minute
HELD = " (held out)"
COMPRESSION = 3  # what a compressed file's bytes count for


class Entry(NamedTuple):
    """A row, or with `is_text` the chunks of a file of plain text."""

    place: str
    content: Any
    folder: Path  # that a row's paths are relative to
    is_text: bool = False


@dataclass(frozen=True, eq=False)
class Trained(InMemory):
    """The data `rows` without its held-out part."""

    openings: frozenset[int] = frozenset()
    ends: Mapping[str, int] = field(default_factory=dict)  # of each text file, in characters

    def __str__(self) -> str:
        return name_of(self.rows)


@dataclass(frozen=True, eq=False)
class Held(InMemory):
    """The entries that are held out of the data `name`."""

    name: str = ""

    def __str__(self) -> str:
        return self.name + HELD


def name_of(given: Any) -> str:
    """Returns what messages call a value of `--data`."""
    return without_secrets(View.split_off(given)[0]) if isinstance(given, str) else str(given)


def numbered(names: list[str]) -> list[str]:
    """Tells sources of one name apart, such as two views of a file."""
    return [name if names.count(name) == 1 else f"{name} {at + 1}" for at, name in enumerate(names)]


@dataclass(eq=False)
class Source:
    """Files, or else rows."""

    name: str
    files: list[File] = field(default_factory=list)
    rows: Any = None
    view: View = field(default_factory=View)
    left_out: Trained = field(default_factory=lambda: Trained(None))
    _count: int = 0  # of the entries that have been read

    @classmethod
    def open(cls, given: Any, held_out: bool = False, stream: bool | None = False) -> "Source":
        """`held_out` chooses among splits. `stream` is whether it will be streamed, or None if its size decides."""
        if isinstance(given, Trained):
            return replace(cls.open(given.rows, held_out, stream), left_out=given)
        if isinstance(given, Held):
            return cls(str(given), rows=given)
        if isinstance(given, InMemory):
            if isinstance(given.rows, str | os.PathLike) or not isinstance(given.rows, Iterable):
                kind = type(given.rows).__name__
                raise ShardwrightError(
                    f"the data is of type {kind}; give a path, a hub id, a data set or a list of rows"
                )
            return cls(str(given), rows=given.rows)
        name, view = View.split_off(given)
        if (files := sources.files_of(name, held_out)) is not None:
            return cls(name_of(given), files, view=view)
        if stream is not False or view.rows or "[" in name:  # so as not to download all of a large one
            files, rows = sources.hub_files(name, held_out)
            if files and (stream or _is_large(files)):
                return cls(name, files, view=replace(view, rows=min(filter(None, (rows, view.rows)), default=None)))
        return cls(name, rows=sources.hub_dataset(name, held_out), view=view)

    def streams(self, asked: bool | None) -> bool:
        """Whether it is to be streamed. `asked` is None if its size decides."""
        can = bool(self.files) and not (self.view.rows or self.view.unique)
        if asked and not can:
            raise ShardwrightError(f"--stream reads whole files, which {self.name} does not stand for; leave it out")
        return can and (_is_large(self.files) if asked is None else asked)

    def identity(self) -> object:
        """Returns what changes whenever its rows do, or None if that cannot be known without reading them."""
        known: Any = getattr(self.rows, "_fingerprint", None)
        if self.files and not self.files[0].system:
            statuses = {Path(file.path).resolve(): os.stat(file.path) for file in self.files}
            known = [(str(path), x.st_size, x.st_mtime_ns, x.st_ctime_ns) for path, x in statuses.items()]
        return known and (known, self.view, sorted(self.left_out.openings), self.left_out.ends)

    def folder(self, file: File | None = None) -> Path:
        """Returns the folder that the paths in a file's rows are relative to."""
        return paths.given(self.view.images_in) if self.view.images_in else file.parent if file else Path()

    def rows_of(self, file: File, columns: Collection[str], column: str | None) -> Rows | None:
        """Reads a file's rows as they are, or returns None for plain text."""
        return sources.rows_of(file, self.view.columns(columns), bool(column or self.view.fields))

    def entries(self, columns: Collection[str], column: str | None = None) -> Iterator[Entry]:
        """Yields all that it holds, in order. `column` is the one that the user named."""
        if isinstance(self.rows, Held):
            yield from self.rows.rows
            return
        for entry in self.view.counted(self._all(columns, column)):
            self._count += 1
            if entry.is_text or self.keeps(entry.content, column):
                yield entry

    def keeps(self, row: Any, column: str | None) -> bool:
        """Whether a row is not held out."""
        return not self.left_out.openings or openings.of(row, column) not in self.left_out.openings

    def _all(self, columns: Collection[str], column: str | None) -> Iterator[Entry]:
        if not self.files:
            yield from (Entry(*found, self.folder()) for found in self.view.shaped(sources.rows_in(self.rows)))
        for file in self.files:
            if (rows := self.rows_of(file, columns, column)) is None:
                yield Entry(
                    str(file), _up_to(decoding.chunks(file), self.left_out.ends.get(str(file))), file.parent, True
                )
            else:
                folder = self.folder(file)
                yield from (Entry(*found, folder) for found in self.view.shaped(rows))
            file.position = file.size

    def share_read(self) -> float:
        """Returns about how much of it `entries` has yielded, from 0 to 1."""
        counts = [self.view.rows or 0, len(self.rows) if isinstance(self.rows, Sized) else 0]
        of_files = sum(file.position for file in self.files) / max(1, sum(file.size for file in self.files))
        return min(1.0, max([of_files, *(self._count / count for count in counts if count)]))

    def features(self) -> dict[str, Any]:
        """Returns the types that `datasets` has recorded of its columns, as JSON values. Most files have none."""
        if self.files:
            kind = sources.arrow_kind(decoding.head(self.files[0]))
            found = arrow.features(self.files[0], kind) if kind else {}
        else:
            found = features.to_dict() if (features := getattr(self.rows, "features", None)) else {}
        lowered = {name.casefold(): feature for name, feature in found.items()}
        return {name: lowered.get(columns[0], {}) for name, columns in self.view.fields} or found


def _is_large(files: list[File]) -> bool:
    packed = (".parquet", *decoding.COMPRESSED)
    return sum(file.size * (COMPRESSION if file.name.lower().endswith(packed) else 1) for file in files) > LARGE


def _up_to(chunks: Iterator[str], end: int | None) -> Iterator[str]:
    for chunk in chunks:
        yield chunk[:end]
        if end is not None and (end := end - len(chunk)) <= 0:
            return
