"""A corpus that is tokenized as the run goes, so that training starts at once on data of any size.

Rank 0 reads a block ahead, on a thread, and sends each block's tokens to the others. A block is packed and shuffled by
itself. So a checkpoint needs only the place where its block began, and the order is the same under any layout.
"""

import hashlib
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from itertools import chain, takewhile
from typing import Any

import numpy as np

from shardwright.data import cache, encoding, pieces
from shardwright.data.fields import FORM, SKIPPED
from shardwright.data.pieces import Cursor
from shardwright.data.rows import Encoder
from shardwright.data.sequences import Empty, Fit, Tokenized
from shardwright.data.source import Source
from shardwright.errors import Interrupted, ShardwrightError
from shardwright.runtime import seeds
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.runtime.memory import scratch

CALL = "streaming the data"
SEQUENCE_BYTES = 512  # of a block, for each token of the length, so that it has over a hundred sequences
MOST_SKIPPED = 0.01  # of a block's rows, besides one
MOST_WARNINGS = 20


@dataclass(frozen=True)
class Place:
    """Where a block begins."""

    cursor: Cursor = field(default_factory=Cursor)
    number: int = 0
    start: int = 0  # sequences before it
    epoch_ends: tuple[int, ...] = ()  # in sequences


@dataclass(frozen=True)
class _Block:
    place: Place
    after: Place
    epochs: float
    digest: str
    part: Tokenized | None
    order: np.ndarray
    files: ExitStack


class _Producer:
    """On rank 0: the files of one block after another."""

    def __init__(self, reader: pieces.Reader, encoder: Encoder, place: Place, is_endless: bool) -> None:
        self._encoder, self._read, self._closed = encoder, deque[pieces.Block](), threading.Event()
        self._results = encoding.encoded(encoder, self._tasks(reader, place, is_endless))
        self._thread, self._is_endless = ThreadPoolExecutor(1, "shardwright-stream"), is_endless
        self._coming: Future[Any] | None = None

    def _tasks(self, reader: pieces.Reader, place: Place, is_endless: bool) -> Iterator[encoding.Task | None]:
        for number, block in enumerate(reader.blocks(place.cursor), place.number):
            self._read.append(replace(block, entries=[]))
            yield from chain(encoding.tasks(block.entries, self._encoder, skips=number > 0), [None])
            if not is_endless:
                return

    def _make(self) -> tuple[dict[str, bytes], pieces.Block | None]:
        try:
            with cache.unfinished() as folder:
                results = takewhile(lambda result: result is not None and not self._closed.is_set(), self._results)
                encoding.write(folder, self._encoder, results)
                files = {name: (folder / name).read_bytes() for name in (*encoding.FILES, "about.json")}
        except OSError as error:
            raise scratch.no_room("tokens", error) from None
        return files, self._read.popleft() if self._read else None

    def next(self) -> tuple[dict[str, bytes], Any]:
        """The first is made on the caller's thread, so that the workers are forked from that."""
        made = self._make() if self._coming is None else self._coming.result()
        self._coming = self._thread.submit(self._make) if self._is_endless else None
        return made

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown()
        self._results.close()


class Stream:
    """A streamed source, whose sequences are numbered on through its epochs. All ranks call its methods together.

    Making one tokenizes its first block, which stands for the whole in whatever is checked before the run.
    """

    endless = False

    def __init__(
        self, open_source: Callable[[], Source], name: str, encoder: Encoder, seed: int, length: int, record: Any
    ) -> None:
        """`record` is where a checkpoint's run has got to, or None."""
        self._record = record
        self.name, self._encoder, self._seed = name, encoder, seed
        self.on_block: list[Callable[[Tokenized], None]] = []
        self._blocks, self._told = deque[_Block](), set[str]()
        self._producer: _Producer | None = None
        self._size = size = record["size"] if record else max(pieces.BLOCK_BYTES, SEQUENCE_BYTES * length)

        def begin() -> Any:
            source = open_source()
            self._reader = pieces.Reader(source, encoder.columns, encoder.column, seed, size)
            with closing(_Producer(self._reader, encoder, Place(), is_endless=False)) as once:
                return [(file.name, file.size) for file in source.files], once.next()

        listed, (files, self._first_read) = control.broadcast(CALL, begin)
        self.cached, self._first_files = control.together(CALL, lambda: self._stored(files))
        self.digest = hashlib.sha256(repr((listed, self.cached.digest)).encode()).hexdigest()

    def begin(self, length: int, fit: Fit, packing: str | None) -> None:
        """Says how blocks become sequences."""
        self.length, self._fit, self._packing, record = length, fit, packing, self._record
        first = self._block(Place(), self.cached, self._first_read, ExitStack())
        assert first.part is not None
        self.first, self._first, self._length = first.part, first, math.ceil(len(first.part) / first.epochs)
        if 0 < len(first.after.cursor.lanes) < pieces.LANES // 4:
            log.warning(
                f"{self.name} can only be read in order, so it is shuffled only {len(first.part):,} sequences at a "
                "time; if it is sorted, pass --no-stream, or save it as JSON Lines with no compression"
            )
        self._expected = record and record["digest"]
        self._next = first.after
        if record and record["number"]:
            cursor, ends = Cursor(**record["cursor"]), tuple(record["epoch_ends"])
            self._next = Place(cursor, record["number"], record["start"], ends)
        else:
            self._expected = None
            self._blocks.append(first)
        if job.rank() == 0:
            self._producer = _Producer(self._reader, self._encoder, self._next, is_endless=True)

    def __len__(self) -> int:
        """About how many sequences an epoch has, by the first block."""
        return self._length

    def __str__(self) -> str:
        return (
            f"{self.name} is streamed, and has about {len(self):,} sequences of up to {self.length:,}; "
            f"its first block has{str(self.first).removeprefix(f'{self.name}:')}"
        )

    def _stored(self, files: dict[str, bytes]) -> tuple[cache.Cached, ExitStack]:
        try:
            with ExitStack() as stack:
                folder = stack.enter_context(cache.unfinished())
                for name, content in files.items():
                    (folder / name).write_bytes(content)
                return cache.Cached.open(folder, self._encoder.reading), stack.pop_all()
        except OSError as error:
            raise scratch.no_room("tokens", error) from None

    def _block(self, place: Place, cached: cache.Cached, read: pieces.Block, files: ExitStack) -> _Block:
        seed, part = seeds.derive(self._seed, place.number), None
        try:
            part = Tokenized(self.name, cached, self.length, self._fit, seed, self._packing)
        except Empty:
            if not place.number:
                raise
        stop = place.start + (len(part) if part else 0)
        ends = place.epoch_ends + (stop,) * (read.after.epoch > place.cursor.epoch)
        order = np.random.default_rng(seed).permutation(stop - place.start)
        return _Block(
            place, Place(read.after, place.number + 1, stop, ends), read.epochs, cached.digest, part, order, files
        )

    def reach(self, position: int) -> None:
        """Makes the sequences up to this position ready."""
        if not self._blocks or self._next.start < position:
            try:
                while not self._blocks or self._next.start < position:
                    self._add()
            except ShardwrightError as error:
                raise Interrupted(str(error)) from None

    def _add(self) -> None:
        files, read = control.broadcast(CALL, lambda: self._producer.next())  # type: ignore[union-attr]
        cached, held = control.together(CALL, lambda: self._stored(files))
        if self._expected not in (None, cached.digest):
            raise ShardwrightError(f"{self.name} has changed since the checkpoint; use that run's data")
        skipped = {note: about for note, about in cached.notes.items() if note.startswith(SKIPPED)}
        if (count := sum(count for count, _ in skipped.values())) > 1 + MOST_SKIPPED * cached.rows:
            note, (_, place) = max(skipped.items(), key=lambda item: item[1][0])
            raise ShardwrightError(
                f"{count:,} of {cached.rows:,} rows cannot be read, such as {place}: {note.removeprefix(SKIPPED)}"
            )
        notes = {note: about for note, about in cached.notes.items() if not note.startswith(FORM)}
        self._blocks.append(block := self._block(self._next, replace(cached, notes=notes), read, held))
        self._next, self._expected = block.after, None
        if block.part is None or block.place.cursor.epoch:
            return
        for warning in block.part.warnings():
            kind = "".join(letter for letter in warning.partition(" (")[0] if not letter.isdigit())
            if (kind not in self._told or SKIPPED in kind) and len(self._told) < MOST_WARNINGS:
                self._told.add(warning if SKIPPED in kind else kind)
                log.warning(f"in block {block.place.number + 1:,} of the stream, {warning}")
        for listener in self.on_block:
            listener(block.part)

    def _holding(self, position: int) -> _Block:
        if position < self._first.after.start:
            return self._first
        return next(block for block in list(self._blocks) if position < block.after.start)

    def documents(self, index: int) -> list[np.ndarray]:
        """Returns a sequence that has been reached, and not released. It needs no other rank."""
        block = self._holding(index)
        assert block.part is not None
        return block.part.documents(int(block.order[index - block.place.start]))

    def end(self, epochs: float, position: int) -> int:
        """Returns the position after so many epochs, as well as the blocks up to `position` tell."""
        self.reach(position + 1)
        block = self._holding(position)
        if epochs <= len(ends := block.after.epoch_ends):
            return math.ceil(np.interp(epochs, range(len(ends) + 1), [0, *ends]))
        return math.ceil(block.after.start * epochs / block.epochs)

    def release(self, position: int) -> dict[str, Any]:
        """Frees the blocks before this position, and returns the record from which a run goes on there."""
        self.reach(position + 1)
        while self._blocks[0].after.start <= position:
            self._blocks.popleft().files.close()
        return asdict(self._blocks[0].place) | {"digest": self._blocks[0].digest, "size": self._size}

    def close(self) -> None:
        """Ends the reading, and removes the blocks' files."""
        if self._producer:
            self._producer.close()
        for files in (self._first_files, *(block.files for block in self._blocks)):
            files.close()
