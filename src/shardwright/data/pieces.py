"""Reads a source of any size in shuffled blocks, from a place that a checkpoint can keep.

Files are cut into pieces: JSON Lines and plain text by bytes, and Parquet by row groups. Any other file is one piece.
Each epoch takes the pieces in a new order. LANES of them are open at once, and a block has a run of rows from each.
"""

import json
import re
from collections.abc import Collection, Iterator
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.data import sources
from shardwright.data.files import arrow, decoding
from shardwright.data.files.file import File
from shardwright.data.source import Entry, Source
from shardwright.errors import ShardwrightError, brief
from shardwright.runtime import seeds

BLOCK_BYTES, LANES = 8 << 20, 16
PIECES, MOST_PIECE_BYTES = 1 << 14, 1 << 26  # a resume reads up to a piece again in each lane
IMAGE_BYTES = 1 << 13  # that a row counts for if it may have an image, since a short row can name a large one
LINES, TEXT, PARQUET = "JSON Lines", "text", "Parquet"  # the kinds of file that can be cut


@dataclass
class Cursor:
    """A place between two blocks."""

    epoch: int = 0
    begun: int = 0  # of the epoch's pieces
    lanes: list[list[int]] = field(default_factory=list)  # each open piece, and how many of its entries were taken
    finished: int = 0  # the bytes of the pieces that have ended


@dataclass(frozen=True)
class Block:
    """Some entries, and the place after them."""

    entries: list[Entry]
    after: Cursor
    epochs: float  # that have been read. It is a whole number only at an epoch's end


class _Lane:
    """An open piece. It is an entry ahead, so that its end is known in time."""

    def __init__(self, piece: int, taken: int, entries: Iterator[tuple[Entry, int]]) -> None:
        self.piece, self.taken, self._entries, self.bytes = piece, taken, entries, 0
        for _, self.bytes in islice(entries, taken):
            continue
        self.head = next(entries, None)

    def take(self) -> Entry:
        assert self.head is not None
        (entry, self.bytes), self.head, self.taken = self.head, next(self._entries, None), self.taken + 1
        return entry


class Reader:
    """The blocks of a source's files. They depend on the files, the seed and the size alone."""

    def __init__(self, source: Source, columns: Collection[str], column: str | None, seed: int, size: int) -> None:
        self._source, self._columns, self._column, self._seed, self._size = source, columns, column, seed, size
        self._kind, self._groups = lru_cache(1024)(self._kind_of), lru_cache(1024)(arrow.group_rows)
        self._total = max(1, sum(file.size for file in source.files))
        self._span = max(size // LANES // 2, min(self._total // PIECES, MOST_PIECE_BYTES))
        firsts = {Path(file.name).suffix: file for file in reversed(source.files)}
        can_cut = {suffix for suffix, file in firsts.items() if self._kind(file)}
        counts = [-(-file.size // self._span) if Path(file.name).suffix in can_cut else 1 for file in source.files]
        self._firsts = np.cumsum([0, *counts])

    def blocks(self, cursor: Cursor | None = None) -> Iterator[Block]:
        """Yields the blocks from a place on, through one epoch after another."""
        cursor = deepcopy(cursor or Cursor())
        while True:
            yield from self._epoch(cursor)
            cursor = Cursor(cursor.epoch + 1)

    def _epoch(self, cursor: Cursor) -> Iterator[Block]:
        order = np.random.default_rng(seeds.derive(self._seed, "pieces", cursor.epoch)).permutation(self._firsts[-1])
        lanes = [_Lane(piece, taken, self._piece(piece)) for piece, taken in cursor.lanes]

        def refill() -> None:
            cursor.finished += sum(lane.bytes for lane in lanes if lane.head is None)
            lanes[:] = [lane for lane in lanes if lane.head]
            while len(lanes) < LANES and cursor.begun < len(order):
                piece, cursor.begun = int(order[cursor.begun]), cursor.begun + 1
                lanes.extend(lane for lane in [_Lane(piece, 0, self._piece(piece))] if lane.head)

        refill()
        while True:
            entries, size = list[Entry](), 0
            while lanes and size < self._size:
                size += self._take(lanes[0], entries)
                lanes.append(lanes.pop(0))
                refill()
            if not lanes:
                yield Block(entries, Cursor(cursor.epoch + 1), cursor.epoch + 1)
                return
            share = (cursor.finished + sum(lane.bytes for lane in lanes)) / self._total
            after = replace(cursor, lanes=[[lane.piece, lane.taken] for lane in lanes])
            yield Block(entries, after, cursor.epoch + min(max(share, 1e-12), 1 - 1e-9))

    def _take(self, lane: _Lane, entries: list[Entry]) -> int:
        """Adds a lane's share of a block to `entries`, and returns its size. A run of text is one entry."""
        size, text = 0, None
        while lane.head and size < self._size // LANES:
            entry = lane.take()
            if not entry.is_text:
                size += len(shown := repr(entry.content)) + IMAGE_BYTES * ("'image" in shown[:200] + shown[-400:])
                entries += [entry] * self._source.keeps(entry.content, self._column)
                continue
            if text is None:
                entries.append(text := entry._replace(place=f"{entry.place}, part {lane.piece + 1}", content=[]))
            text.content.append(entry.content)
            size += len(entry.content)
        return size

    def _kind_of(self, file: File) -> str | None:
        with decoding.opened(file) as raw, file.open() as stored:
            is_plain = (head := raw.read(1 << 16)) == stored.read(1 << 16)
        if not is_plain or (kind := sources.arrow_kind(head)):
            return PARQUET if is_plain and kind == PARQUET else None
        if b"\0" in head or b"\r" in head[:-1].replace(b"\r\n", b""):
            return None
        if self._source.rows_of(file, self._columns, self._column) is None:
            return TEXT if b"\n" in head else None
        with decoding.explained(file), file.open() as stored:
            first, more = stored.readline(decoding.MOST_CHARACTERS), stored.peek(1)
        return LINES if more and isinstance(_row(first), dict) else None

    def _piece(self, piece: int) -> Iterator[tuple[Entry, int]]:
        """Each entry of a piece, with the bytes of the file that the piece has accounted for by then."""
        index = int(np.searchsorted(self._firsts, piece, "right")) - 1
        original, number = self._source.files[index], piece - int(self._firsts[index])
        file, folder = replace(original), self._source.folder(original)
        kind = self._kind(original) if self._firsts[index + 1] - self._firsts[index] > 1 else None
        span = range(number * self._span, min((number + 1) * self._span, file.size))
        if kind == PARQUET:
            rows = _groups_in(file, span, self._groups(original))
        elif kind:
            rows = _lines_in(file, span, kind)
        elif number:  # it is not of the kind that its suffix has elsewhere, so its first piece has all of it
            return
        elif (whole := self._source.rows_of(file, self._columns, self._column)) is None:
            rows, kind = ((str(file), chunk, file.position) for chunk in decoding.chunks(file)), TEXT
        else:
            rows = ((*found, file.position) for found in whole)
        for place, row, done in rows:
            try:
                row = self._source.view.row(row)
            except ShardwrightError as error:  # the encoder raises it, or skips the row
                row = error
            yield Entry(place, row, folder, kind == TEXT), done


def _row(line: bytes) -> Any:
    """A line's row, or else the error, which the encoder raises."""
    try:
        return json.loads(line.decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        return ShardwrightError(f"this is not one line of JSON in UTF-8 ({brief(error)}); mend or remove the row")


def _lines_in(file: File, span: range, kind: str) -> Iterator[tuple[str, Any, int]]:
    """The lines that begin within these bytes."""
    with decoding.explained(file), file.open() as raw:
        raw.seek(max(0, span.start - 1))
        first = at = span.start and span.start - 1 + len(raw.readline(decoding.MOST_CHARACTERS + 1))
        while at < span.stop and (line := raw.readline(decoding.MOST_CHARACTERS + 1)):
            place, at = f"{file}, the line at byte {at:,}", at + len(line)
            if len(line) > decoding.MOST_CHARACTERS:
                raise decoding.too_long(place)
            if kind == LINES and line.strip():
                yield place, _row(line), at - first
            elif kind == TEXT:
                try:
                    text = line.decode("utf-8" if at > len(line) else "utf-8-sig")
                except UnicodeError:
                    raise ShardwrightError(f"{place}: this is not UTF-8; save it as UTF-8 text") from None
                yield str(file), re.sub("\r\n?", "\n", text), at - first


def _groups_in(file: File, span: range, counts: list[int]) -> Iterator[tuple[str, Any, int]]:
    """The rows of the row groups that would begin within these bytes, if all rows had one size."""
    before, total = np.cumsum([0, *counts]), max(1, sum(counts))
    first, last = np.searchsorted(before[:-1] / total * file.size, [span.start, span.stop]).tolist()
    if first < last:
        for done, found in enumerate(arrow.rows(file, PARQUET, range(first, last), int(before[first])), 1):
            yield *found, done * file.size // total
