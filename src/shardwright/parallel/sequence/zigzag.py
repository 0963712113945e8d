"""Which tokens each ring rank holds, and which queries meet which keys. All of it is worked out on the host.

Every document is cut into two chunks a rank, and rank r of R holds chunks r and 2R-1-r (the zigzag), so that each
has the same causal work in every document. Documents that share a prefix come as the segments of a tree, depth first,
and each segment is cut in the same way.
"""

from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, product

import numpy as np

from shardwright.kernels.attention.geometry import Blocks, Spans, looking_ahead

Meeting = tuple[range, range, bool, int | None]  # queries, keys, whether it is causal, and its reach


@dataclass(frozen=True)
class Chunk:
    """Consecutive tokens of one document that one rank holds."""

    rows: range  # among the rank's tokens
    start: int  # in its document


class Zigzag:
    """The division of packed documents among the ranks of a ring."""

    def __init__(
        self, lengths: Sequence[int], ranks: int, parents: Sequence[int] = (), images: Sequence[range] = ()
    ) -> None:
        """With `parents`, a segment's tokens come after those of its parent, unless that is -1.

        `images` are the tokens of each image, in the joined documents.
        """
        self.lengths, self.ranks, self.parents, self._images = lengths, ranks, parents, images
        self._offsets, self._depths = [0] * len(lengths), [0] * len(lengths)
        self._descendants: dict[int, list[int]] = {}
        for index, parent in enumerate(parents):
            if parent >= 0:
                self._offsets[index] = self._offsets[parent] + lengths[parent]
                self._depths[index] = self._depths[parent] + 1
            while parent >= 0:
                self._descendants.setdefault(parent, []).append(index)
                parent = parents[parent]
        self._chunks = [list(self._cut(rank)) for rank in range(ranks)]
        self._blocks: dict[object, list[Blocks]] = {}

    def _cut(self, rank: int) -> Iterator[tuple[Chunk, Chunk]]:
        row, parts = 0, 2 * self.ranks
        for length in self.lengths:
            pair = []
            for part in (rank, parts - 1 - rank):
                start, stop = length * part // parts, length * (part + 1) // parts
                pair.append(Chunk(range(row, row + stop - start), start))
                row += stop - start
            yield pair[0], pair[1]

    def count(self, rank: int) -> int:
        """Returns how many tokens a rank holds."""
        return self._chunks[rank][-1][1].rows.stop if self.lengths else 0

    def tokens(self, rank: int) -> np.ndarray:
        """Returns the indices of a rank's tokens in the joined documents."""
        runs = [
            np.arange(offset + chunk.start, offset + chunk.start + len(chunk.rows))
            for offset, pair in zip(accumulate(self.lengths, initial=0), self._chunks[rank], strict=False)
            for chunk in pair
        ]
        return np.concatenate(runs) if runs else np.zeros(0, np.int64)

    def blocks(self, rank: int, source: int, window: int | None, chunk: int | None = None) -> list[Blocks]:
        """Returns the kernel calls of `rank`'s queries on `source`'s keys. What is wholly masked is left out."""
        longest = max(map(sum, zip(self._offsets, self.lengths, strict=True)), default=0)
        window, chunk = (None if limit is None or limit >= longest else limit for limit in (window, chunk))
        if (key := (rank, source, window, chunk)) not in self._blocks:
            own = (
                _in_chunks(mine, theirs, chunk) if chunk else self._meetings(mine, theirs, rank, source, window)
                for mine, theirs in zip(self._chunks[rank], self._chunks[source], strict=True)
            )
            self._blocks[key] = _calls(chain(*own, self._with_ancestors(rank, source, window)))
        return self._blocks[key]

    def within_images(self, rank: int, source: int) -> list[Blocks]:
        """Returns the further calls in which an image's tokens see its later ones."""
        if (key := (rank, source)) not in self._blocks:
            starts = list(accumulate(self.lengths, initial=0))
            self._blocks[key] = _calls(x for run in self._images for x in self._ahead(run, starts, rank, source))
        return self._blocks[key]

    def _ahead(self, image: range, starts: list[int], rank: int, source: int) -> Iterator[tuple[object, Meeting]]:
        index = bisect(starts, image.start) - 1

        def within(part: Chunk) -> range:
            offset = starts[index] + part.start
            return part.rows[max(0, image.start - offset) : max(0, image.stop - offset)]

        for slot, (queries, keys) in enumerate(product(self._chunks[rank][index], self._chunks[source][index])):
            if queries is keys:
                yield "own", (*looking_ahead(within(queries)), True, None)
            elif keys.start > queries.start:
                yield slot, (within(queries), within(keys), False, None)

    def _with_ancestors(self, rank: int, source: int, window: int | None) -> Iterator[tuple[object, Meeting]]:
        """Segments of one depth have different descendants, so their blocks share no queries."""
        mine, theirs = self._chunks[rank], self._chunks[source]

        def placed(chunks: list[tuple[Chunk, Chunk]], index: int) -> list[Chunk]:
            return [Chunk(part.rows, self._offsets[index] + part.start) for part in _joined(*chunks[index])]

        for index, descendants in sorted(self._descendants.items()):
            depth = self._depths[index]
            if window is None:
                below = range(mine[descendants[0]][0].rows.start, mine[descendants[-1]][1].rows.stop)
                yield (depth,), (below, range(theirs[index][0].rows.start, theirs[index][1].rows.stop), False, None)
                continue
            for descendant in descendants:
                for pair, (queries, keys) in enumerate(product(placed(mine, descendant), placed(theirs, index))):
                    for part, meeting in enumerate(_earlier_keys(queries, keys, window - 1)):
                        yield (depth, pair, part), meeting

    def _meetings(
        self, mine: tuple[Chunk, Chunk], theirs: tuple[Chunk, Chunk], rank: int, source: int, window: int | None
    ) -> Iterator[tuple[int, Meeting]]:
        """One document's blocks. Those of one slot and kind never share rows, so one call takes all documents'."""
        reach = None if window is None else window - 1
        all_mine = range(mine[0].rows.start, mine[1].rows.stop)
        if rank == source and (window is None or rank == self.ranks - 1):  # the last rank's two chunks adjoin
            yield 0, (all_mine, all_mine, True, reach)
        elif reach is None and source < rank:
            yield 0, (all_mine, theirs[0].rows, False, None)
        elif reach is None:
            yield 0, (mine[1].rows, range(theirs[0].rows.start, theirs[1].rows.stop), False, None)
        else:
            for slot, (queries, keys) in enumerate((q, k) for q in mine for k in theirs):
                if queries is keys:
                    yield slot, (queries.rows, keys.rows, True, reach)
                elif keys.start + len(keys.rows) <= queries.start and queries.rows:
                    yield from enumerate(_earlier_keys(queries, keys, reach), start=3 * slot)


def _calls(meetings: Iterable[tuple[object, Meeting]]) -> list[Blocks]:
    """Joins the meetings of one slot and kind into one call."""
    calls: dict[tuple[object, bool, int | None], Blocks] = {}
    for slot, (queries, keys, causal, reach) in meetings:
        if queries and keys:
            call = calls.setdefault((slot, causal, reach), Blocks(Spans([]), Spans([]), causal, reach))
            call.queries.runs.append(queries)
            call.keys.runs.append(keys)
    return list(calls.values())


def _joined(first: Chunk, second: Chunk) -> list[Chunk]:
    adjoin = first.start + len(first.rows) == second.start
    return [Chunk(range(first.rows.start, second.rows.stop), first.start)] if adjoin else [first, second]


def _in_chunks(mine: tuple[Chunk, Chunk], theirs: tuple[Chunk, Chunk], size: int) -> Iterator[tuple[int, Meeting]]:
    """As `Zigzag._meetings`, for queries that see only their own stretch of `size` positions."""

    def within(part: Chunk, start: int) -> range:
        return part.rows[max(0, start - part.start) : max(0, start + size - part.start)]

    for index, queries in enumerate(_joined(*mine)):
        for other, keys in enumerate(_joined(*theirs)):
            first, same = queries.start // size * size, mine is theirs and index == other
            if same or keys.start + len(keys.rows) <= queries.start:
                for start in range(first, keys.start + len(keys.rows), size):
                    yield 2 * index + other, (within(queries, start), within(keys, start), same, None)


def _earlier_keys(queries: Chunk, keys: Chunk, reach: int) -> Iterator[Meeting]:
    """Keys that all precede the queries, under a window: two rectangles, and a square cut by the window's edge."""
    lag = reach - (queries.start - keys.start)  # query i sees key j if j >= i - lag
    seeing = queries.rows[: max(0, len(keys.rows) + lag)]
    if seeing:
        first, common = max(0, -lag), max(0, len(seeing) - 1 - lag)
        yield seeing, keys.rows[common:], False, None
        yield seeing[: max(0, lag)], keys.rows[first:common], False, None
        yield seeing[max(0, lag) : -1], keys.rows[first:common], False, 0
