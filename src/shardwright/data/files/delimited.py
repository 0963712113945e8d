"""Rows from CSV and TSV files, whose header may stand below a title."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from typing import Any

from shardwright.data.fields import key_of
from shardwright.data.files import decoding
from shardwright.data.files.decoding import Readable
from shardwright.errors import ShardwrightError
from shardwright.runtime.logs import log

TITLE_LINES = 50  # how far down a header is looked for
NONE = "\x1f"  # the separator of a table with one column
SEPARATORS = f"{NONE},;\t|"
_NAME = re.compile(r"([^\W\d][\w .:/#()-]{0,40})?")


@dataclass(frozen=True)
class Header:
    """A table's header line."""

    line: int  # counted from 1
    separator: str
    names: list[str]
    spaced: bool  # a space follows each separator

    @property
    def is_plausible(self) -> bool:
        """Whether all its cells look like column names."""
        return all(map(_NAME.fullmatch, self.names))


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line[:65536]], delimiter=separator, skipinitialspace=True), [])


def _top(path: Readable) -> list[str]:
    with closing(decoding.chunks(path)) as chunks:
        return [f"{line}\n" for line in next(chunks, "").split("\n", TITLE_LINES)[:TITLE_LINES]]


def _as_header(number: int, line: str, columns: Collection[str], separators: str) -> Header | None:
    splits = {separator: list(map(key_of, _cells(line, separator))) for separator in separators}
    if not (known := [separator for separator, cells in splits.items() if any(cell in columns for cell in cells)]):
        return None
    separator = max(known, key=lambda separator: len(splits[separator]))
    return Header(number, separator, splits[separator], f"{separator} " in line)


def header_of(path: Readable, columns: Collection[str], separators: str = SEPARATORS) -> Header | None:
    """Finds the header: the line that names one of `columns`. A title above it may happen to name one too."""
    found = None
    for number, line in enumerate(_top(path), 1):
        other = _as_header(number, line, columns, separators)
        if found is None or not line.strip(" \n" + SEPARATORS):
            found = found or other
        elif other is None or not other.is_plausible or other.names == found.names:
            if found.is_plausible and len(_cells(line, found.separator)) == len(found.names):
                break  # its rows have begun
        elif not found.is_plausible or len(other.names) > len(found.names):
            found = other
        elif len(other.names) < len(found.names) or all(name in columns for name in other.names[1:] or [""]):
            raise ShardwrightError(
                f"{path}: line {found.line} and line {number} could each be the header; remove the title, or move "
                "that row further down"
            )
        else:
            break
    return found


def starts_as_a_table(path: Readable, columns: Collection[str], asked: bool) -> Header | None:
    """Returns the header of a file that is a table although its name does not say so, or else None.

    Prose may have a line with the word "text" between commas. `asked` says that the user named a column.
    """
    header = header_of(path, columns) if asked else None
    if header is not None and (len(header.names) > 1 or header.line == 1):
        return header
    top = [(number, line) for number, line in enumerate(_top(path), 1) if line.strip()]
    for at, (number, line) in enumerate(top[:4]):
        header = _as_header(number, line, columns, SEPARATORS[1:] if at == 0 else "\t")
        if header and header.is_plausible and len(header.names) > 1:
            records = csv.reader((line for _, line in top[at + 1 :]), delimiter=header.separator)
            if (first := next(records, None)) and len(first) == len(header.names) and _is_table(header, first, columns):
                return header
    return None


def _is_table(header: Header, first: list[str], columns: Collection[str]) -> bool:
    """Prose has a space after its commas. With one, a table must show a second known column, or one of ids."""
    if not header.spaced or header.separator == "\t" or sum(name in columns for name in header.names) > 1:
        return True
    others = [(name, cell.strip()) for name, cell in zip(header.names, first, strict=True) if name not in columns]
    return any(" " not in name and (name.endswith("id") or cell.isdecimal()) for name, cell in others)


def _records(path: Readable, header: Header, quoted: bool) -> Iterator[tuple[int, int, list[str]]]:
    """Each with its first line and its last."""
    csv.field_size_limit(max(csv.field_size_limit(), decoding.MOST_CHARACTERS))
    with closing(decoding.lines(path)) as lines:
        reader = csv.reader(
            islice(lines, header.line, None),
            delimiter=header.separator,
            skipinitialspace=header.spaced,
            quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
            strict=True,
        )
        while True:
            first = header.line + reader.line_num + 1
            try:
                cells = next(reader, None)
            except csv.Error as error:
                raise ShardwrightError(
                    f"{path}, line {first}: this is not valid CSV ({error}); check the row's quotes"
                ) from None
            if cells is None:
                return
            yield first, header.line + reader.line_num, cells


def _is_quoted(path: Readable, header: Header) -> bool:
    """Spreadsheets quote a TSV's cells as in CSV. Other programs write them as they are, a row to a line."""
    width, spread = len(header.names), None
    try:
        for first, last, cells in _records(path, header, quoted=True):
            if first < last and width > 1 and "\t".join(cells).count("\t") == (last - first + 1) * (width - 1):
                return False
            spread = spread or (first < last and first)
    except ShardwrightError:
        return False
    if spread and width == 1:
        log.warning(f"{path}, line {spread}: a quoted cell goes on over several lines, which are read as one row")
    return True


def rows(
    path: Readable, columns: Collection[str], header: Header | None, tabs: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yields each row below the header, with its place for messages. `tabs` says that the file may be a TSV."""
    if header is None:
        raise ShardwrightError(
            f"{path} has no header that names one of {', '.join(sorted(columns))}; add one, or pass --column"
        )
    names = header.names
    if twice := [name for name in names if name in columns and names.count(name) > 1]:
        raise ShardwrightError(f"{path}, line {header.line}: two columns are named {twice[0]}; rename one")
    needed = max(index for index, name in enumerate(names) if name in columns) + 1
    tabbed = header.separator == "\t" or (tabs and header.separator == NONE)
    for first, _, cells in _records(path, header, not tabbed or _is_quoted(path, header)):
        if not any(cell.strip() for cell in cells) or (len(cells) == len(names) and list(map(key_of, cells)) == names):
            continue
        if len(cells) < needed or any(cell.strip() for cell in cells[len(names) :]):
            raise ShardwrightError(
                f"{path}, line {first}: the row has {len(cells)} cells, and the header {len(names)}; "
                f"quote cells that hold {header.separator!r}"
            )
        yield f"{path}, line {first}", {name: cell for name, cell in zip(names, cells, strict=False) if name}
