"""`--eval-fraction`: which part of the data is held out. It depends on the data alone, and not on the seed."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from shardwright.data import openings, pieces, shapes
from shardwright.data.fields import key_of
from shardwright.data.source import Entry, Held, Source, Trained, numbered
from shardwright.errors import ShardwrightError
from shardwright.runtime.comm import control
from shardwright.runtime.logs import NOTED, log

CALL = "holding data out"
MOST_OF_SAMPLE = 0.5  # of a large source's first block


def split(
    given: Sequence[Any], fraction: float, column: str | None, stream: Sequence[bool | None]
) -> tuple[list[Trained], list[Held]]:
    """Returns what is left of each source, and what is held out of each that gives any. All ranks call it.

    A `fraction` of 1 or more is a count of rows. `stream` is `Source.streams`'s argument for each source, and changes
    no row's side.
    """

    def work() -> tuple[frozenset[int], dict[str, int], list[Held]]:
        readers = [_Reader(one, column and key_of(column), asked) for one, asked in zip(given, stream, strict=True)]
        rows = sum(reader.sizes.total() / reader.share for reader in readers)
        share = fraction if fraction < 1 else fraction / max(1.0, rows)
        if share >= 1:
            raise ShardwrightError(f"--eval-fraction is {fraction:g}, and the data has {rows:,.0f} rows; give less")
        chosen = frozenset(opening for reader in readers for opening in reader.chosen(share))
        ends: dict[str, int] = {}
        names = numbered([reader.source.name for reader in readers])
        held = [Held(list(x.held(chosen, share, ends)), name) for x, name in zip(readers, names, strict=True)]
        if not any(one.rows for one in held):
            raise ShardwrightError(
                "--eval-fraction keeps rows with one opening together, and all the rows have the same; give --eval-data"
            )
        for one in held:
            texts = sum(entry.is_text for entry in one.rows)
            counts = {"rows": len(one.rows) - texts, "text files' ends": texts}
            log.info(
                f"held out of {one.name}: " + (" and ".join(f"{n:,} {x}" for x, n in counts.items() if n) or "none"),
                extra=NOTED,
            )
        return chosen, ends, [one for one in held if one.rows]

    chosen, ends, held = control.broadcast(CALL, work)
    return [Trained(one, chosen, ends) for one in given], held


class _Reader:
    """Reads a source twice. Of a large one, it reads only a sample from all over it."""

    def __init__(self, given: Any, column: str | None, stream: bool | None) -> None:
        self.source, self._column = Source.open(given, False, None), column
        self._columns, self._sample, self.share = (column,) if column else shapes.COLUMNS, None, 1.0
        if self.source.streams(None):
            block = next(pieces.Reader(self.source, self._columns, column, 0, pieces.BLOCK_BYTES).blocks())
            self._sample, self.share = block.entries, block.epochs
        if (self._sample or stream) and any(entry.is_text for entry in self._entries()):
            if self.source.streams(stream):
                raise ShardwrightError(
                    f"{self.source.name} is streamed plain text, which has no rows to hold out; give --eval-data, "
                    "or pass --no-stream"
                )
            self._sample, self.share = None, 1.0
        self.sizes = Counter(openings.of(entry.content, column) for entry in self._entries() if not entry.is_text)

    def _entries(self) -> Iterator[Entry]:
        return self.source.entries(self._columns, self._column) if self._sample is None else iter(self._sample)

    def chosen(self, share: float) -> list[int]:
        """Takes the openings with the lowest hashes, and passes over any that has more rows than are still wanted."""
        share = share if self.share == 1 else min(MOST_OF_SAMPLE, share / self.share)
        left, found = max(1, round(share * self.sizes.total())), list[int]()
        for opening, size in sorted(self.sizes.items()):
            if size <= left and len(found) + 1 < len(self.sizes):
                found.append(opening)
                left -= size
        return found or sorted(self.sizes, key=lambda opening: (self.sizes[opening], opening))[: len(self.sizes) > 1]

    def held(self, chosen: Collection[int], share: float, ends: dict[str, int]) -> Iterator[Entry]:
        """Yields the held-out entries, and writes to `ends` where each text's part for training ends."""
        for entry in self._entries():
            if entry.is_text:
                text = "".join(entry.content)
                end = round((1 - share) * len(text))
                ends[entry.place] = end = text.rfind("\n", end - (len(text) - end) // 2, end) + 1 or end
                yield entry._replace(content=[text[end:]])
            elif openings.of(entry.content, self._column) in chosen:
                yield entry
