"""Rows from JSON, JSONL, CSV and Parquet files, each with its place in the file. Memory does not grow with the file."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any

from shardwright.data import decoding
from shardwright.errors import ShardwrightError, brief

Rows = Iterator[tuple[str, Any]]
MOST_CHARACTERS = 1 << 26
MOST_NESTING = 100
TITLE_LINES = 50  # how far down a header is looked for
_SPACE = re.compile(r"[\s\ufeff]*")


def key_of(name: object) -> str:
    return str(name).strip().casefold()


def _too_long(place: str) -> ShardwrightError:
    return ShardwrightError(
        f"{place}: the row is over {MOST_CHARACTERS:,} characters; split it, or save it as a text file"
    )


def _too_deep(place: str) -> ShardwrightError:
    return ShardwrightError(f"{place}: the row nests more than {MOST_NESTING} deep; flatten it")


def _verify_nesting(value: Any, place: str) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MOST_NESTING):
        level = [
            item
            for outer in level
            for item in (outer.values() if isinstance(outer, dict) else outer)
            if isinstance(item, dict | list)
        ]
        if not level:
            return
    raise _too_deep(place)


class _JsonText:
    def __init__(self, path: Path) -> None:
        self._path, self._chunks, self._decoder = path, decoding.chunks(path), json.JSONDecoder()
        self._text, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def _more(self) -> bool:
        """Doubles what is held, so that a long row is parsed a few times and not once a chunk."""
        rest = self._text[self._at :]
        if len(rest) > MOST_CHARACTERS:
            raise _too_long(self.place)
        self._text, self._at = "".join([rest, *islice(self._chunks, 1 + len(rest) // decoding.CHUNK)]), 0
        return len(self._text) > len(rest)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> tuple[str, Any]:
        self.peek()
        while True:
            place = self.place
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # No token spans lines, so an error that a line end follows is not from the chunk's end.
                if self._text.find("\n", error.pos) >= 0 or not self._more():
                    raise ShardwrightError(
                        f"{place}: this is not valid JSON ({error.msg}); mend or remove the row"
                    ) from None
            except RecursionError:
                raise _too_deep(place) from None
            except ValueError as error:
                raise ShardwrightError(f"{place}: {brief(error)}; mend or remove the row") from None
            else:
                if end - self._at > MOST_CHARACTERS:
                    raise _too_long(place)
                _verify_nesting(value, place)
                self._advance(end)
                return place, value


def json_rows(path: Path, columns: Collection[str]) -> Rows:
    """One array of rows, or rows one after another, on a line each or spread over several."""
    text = _JsonText(path)
    while first := text.peek():
        if first == "[":
            text.skip("[")
            while not text.skip("]"):
                yield text.value()
                if not text.skip(",") and text.peek() != "]":
                    raise ShardwrightError(
                        f"{text.place}: the array needs a comma or a closing bracket here; mend the file"
                    )
            continue
        place, value = text.value()
        wraps = isinstance(value, dict) and not any(key_of(key) in columns for key in value) and not text.peek()
        lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)] if wraps else []
        if len(lists) == 1:  # such as {"data": [...]}
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(lists[0], 1))
        else:
            yield place, value


def _lines(path: Path) -> Iterator[str]:
    partial: list[str] = []
    count = 0
    for chunk in decoding.chunks(path):
        *complete, rest = chunk.split("\n")
        for line in complete:
            yield "".join([*partial, line, "\n"])
            partial, count = [], count + 1
        partial.append(rest)
        if len(partial) * decoding.CHUNK > MOST_CHARACTERS + decoding.CHUNK:
            raise _too_long(f"{path}, line {count + 1}")
    yield "".join(partial)


def csv_rows(path: Path, columns: Collection[str]) -> Rows:
    """The header is the first line that names a known column, and it shows the separator."""
    lines = _lines(path)
    top = list(islice(lines, TITLE_LINES))
    for skipped, line in enumerate(top):  # noqa: B007
        splits = {
            separator: [
                key_of(cell)
                for cell in next(csv.reader([line[:65536]], delimiter=separator, skipinitialspace=True), [])
            ]
            for separator in "\x1f,;\t|"
        }
        if known := [separator for separator, cells in splits.items() if any(cell in columns for cell in cells)]:
            separator = max(known, key=lambda separator: len(splits[separator]))
            break
    else:
        raise ShardwrightError(
            f"{path} has no header that names one of {', '.join(sorted(columns))}; add one, or pass --column"
        )
    header = splits[separator]
    if twice := [name for name in header if name in columns and header.count(name) > 1]:
        raise ShardwrightError(f"{path}, line {skipped + 1}: two columns are named {twice[0]}; rename one")
    needed = max(index for index, name in enumerate(header) if name in columns) + 1
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CHARACTERS))
    spaced = f"{separator} " in line
    reader = csv.reader(chain(top[skipped + 1 :], lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        place = f"{path}, line {skipped + 2 + reader.line_num}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise ShardwrightError(f"{place}: this is not valid CSV ({error}); check the row's quotes") from None
        if cells is None:
            return
        if not any(cell.strip() for cell in cells) or [key_of(cell) for cell in cells] == header:
            continue
        if len(cells) < needed or any(cell.strip() for cell in cells[len(header) :]):
            raise ShardwrightError(
                f"{place}: the row has {len(cells)} cells, and the header {len(header)}; "
                f"quote cells that hold {separator!r}"
            )
        yield place, dict(zip(header, cells, strict=False))


def parquet_rows(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with decoding.opened(path) as raw:
            batches = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20).iter_batches(256)
            for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                yield f"{path}, row {number}", row
    except pyarrow.ArrowException as error:
        raise ShardwrightError(f"{path} is not a whole Parquet file ({brief(error)}); write it again") from None
