"""Continuous batching: which tokens each forward has, and which pages hold them. It runs on the host alone.

It decides by the tick and by the tokens that it is given, so ranks that work on the same sequences decide alike.
"""

import heapq
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shardwright.families.context import Chunk
from shardwright.families.vision.merging import Insert
from shardwright.generate.requests import Stops
from shardwright.generate.tree import Node, Sample
from shardwright.kernels.attention.pages import UNUSED, Sequences

# Slot 0 has the zeros from which a sequence's state starts. Padding writes to slot 1 and to page 0.
PADDING_SLOT, FIRST_SLOT, FIRST_PAGE = 1, 2, 1
GROUP_SPREAD = 1.4  # the plain attention pads a group of sequences to its longest


@dataclass(frozen=True)
class Capacity:
    """The size of a cache, and of a forward."""

    pages: int
    slots: int
    page: int  # tokens
    sequences: int  # that run at once
    chunk: int  # tokens of prompts in a forward


@dataclass(frozen=True)
class Step:
    """One forward: chunks of prompts, then a token of each of `samples`, then any padding."""

    sequences: Sequences
    chunks: list[Chunk]
    samples: list[Sample]
    parts: list[tuple[Node, range]]  # for each chunk and then each sample, which of the node's tokens these are
    by_token: np.ndarray  # (3, T): the token, or -1 for the newest of its slot; its page; its place in the page
    by_sample: np.ndarray  # (4, B): the slot of the state before it, its own slot, its seed, and its count of tokens
    begun: list[int]  # of the samples, those that decode for the first time in their slot
    axes: np.ndarray | None = None  # (axes, T): the positions that the model is given, if not those in `sequences`
    insert: Insert | None = None  # the features of the chunks' images
    images: Sequence[range] = ()  # their rows

    def arrays(self) -> list[np.ndarray]:
        """Returns all that the device needs."""
        table = self.sequences.pages, self.sequences.starts, self.sequences.positions
        return [*table, self.by_token, self.by_sample, *([] if self.axes is None else [self.axes])]


def pages_for(tokens: int, page: int) -> int:
    """Returns how many pages hold so many tokens."""
    return -(-tokens // page)


class Scheduler:
    """Admits samples while there is room, and when pages run out sends the youngest back to wait.

    A sample that comes back reads its tokens again as a prompt. The oldest always goes on, if the cache holds one.
    With `stages`, a sample's token comes back that many ticks later, and the samples take turns.
    """

    def __init__(
        self, samples: Sequence[Sample], capacity: Capacity, stops: Stops, stages: int = 1, unbroken: int | None = None
    ) -> None:
        """No chunk ends between two tokens whose ids are `unbroken` or more."""
        self._unbroken, self._axes = unbroken, max((len(x.axes) for x in samples if x.axes is not None), default=0)
        self.capacity, self._stops, self._stages = capacity, stops, stages
        self._waiting, self._running = deque(samples), dict[Sample, list[Node]]()  # with their unread ancestors
        self._idle = dict[Node, None]()  # prefixes that only waiting samples need
        self._free_pages = list(range(FIRST_PAGE, FIRST_PAGE + capacity.pages))  # heaps, so that few are ever touched
        self._free_slots = list(range(FIRST_SLOT, FIRST_SLOT + capacity.slots))
        paths = [[pages_for(node.most, capacity.page) for node in sample.path()] for sample in samples]
        self.width, self._depth = max(map(sum, paths), default=1), max(map(len, paths), default=1)
        self._pages = np.zeros((FIRST_SLOT + capacity.slots, self.width), np.int64)
        self._starts = np.full((FIRST_SLOT + capacity.slots, self.width + 1), UNUSED, np.int64)
        self._counts = np.ones(FIRST_SLOT + capacity.slots, np.int64)  # of each slot's entries in the table
        self._starts[PADDING_SLOT, 0], self._counts[0] = 0, 0
        self.unfinished, self.preemptions = len(samples), 0

    def accept(self, sample: Sample, token: int, logprob: float) -> None:
        """Takes a sample's next token, which may end it."""
        if self._stops.add(sample.completion, token, logprob, sample.request.limit):
            self.unfinished -= 1
            self._retire(sample)

    def plan(self, tick: int) -> tuple[list[tuple[Node, range]], list[Sample]]:
        """Returns the chunks to read at this tick, and the samples to decode. Pass them to `step`."""
        chunks, decoding, room = list[tuple[Node, range]](), list[Sample](), self.capacity.chunk
        queue = deque(self._running)
        share = -(-min(self.capacity.sequences, len(queue) + len(self._waiting)) // self._stages)
        while queue or (room and self._admit(queue)):
            if (sample := queue.popleft()) not in self._running or sample.ready > tick:
                continue
            unread = self._running[sample]
            while unread and (room or unread[-1].read >= unread[-1].prefilled):
                node = unread[-1]
                if count := min(room, node.prefilled - node.read):
                    count += self._rest_of_image(node, node.read + count)
                    chunks.append((node, range(node.read, node.read + count)))
                    node.read, room = node.read + count, max(0, room - count)
                if node.read == node.prefilled:
                    unread.pop()
            if not unread and len(decoding) < share and self._has_place(sample):
                decoding.append(sample)
                sample.ready = tick + self._stages
        return chunks, decoding

    def _rest_of_image(self, node: Node, stop: int) -> int:
        is_image = node.given[stop - 1 :] >= self._unbroken if self._unbroken else np.zeros(0, bool)
        return max(0, int(np.append(is_image, False).argmin()) - 1)

    def step(self, reading: list[tuple[Node, range]], decoding: list[Sample], rows: int = 0) -> Step:
        """Lays a plan out, and counts it as done. With `rows`, it pads to so many samples, and to the whole table."""
        decoding = sorted(decoding, key=lambda sample: self._counts[sample.slot], reverse=True)
        chunks, tokens, page, done = [], [], self.capacity.page, 0
        reading = sorted(reading, key=lambda pair: pair[0].start + pair[1].start)  # parents stay first
        for node, part in reading:
            chunks.append(Chunk(slice(done, done := done + len(part)), _source(node, part.start), node.slot))
            places = np.arange(part.start, part.stop)
            pages = np.array(node.pages)[places // page]
            tokens.append(np.stack([node.start + places, node.tokens()[places], pages, places % page]))
        each = [*map(self._decoded, decoding), *[(0, 0, 0, 0, 0, PADDING_SLOT, 0, 0)] * (rows - len(decoding))]
        columns = np.array(each, np.int64).reshape(-1, 8).T
        by_token, slots = (
            np.concatenate([*tokens, columns[:4]], 1),
            [chunk.slot for chunk in chunks] + [x[5] for x in each],
        )
        width = self.width if rows else int(self._counts[slots].max())
        groups = [(range(rows), width)] if rows else _groups(self._counts[columns[5]].tolist())
        table, spans = (self._pages[slots, :width], self._starts[slots, : width + 1]), [x.rows for x in chunks]
        sequences = Sequences(*table, by_token[0], [range(x.start, x.stop) for x in spans], groups, page, self._depth)
        parts = [*reading, *((sample, range(sample.read, sample.read + 1)) for sample in decoding)]
        made = Step(
            sequences,
            chunks,
            decoding,
            parts,
            by_token[1:],
            columns[4:],
            [index for index, x in enumerate(decoding) if not x.is_fed],
            self._positions(parts, by_token.shape[1]) if self._axes else None,
        )
        for sample in decoding:
            sample.read, sample.issued, sample.is_fed = sample.read + 1, sample.issued + 1, True
            if sample.issued == sample.request.limit:
                self._retire(sample)
        return made

    def _positions(self, parts: list[tuple[Node, range]], tokens: int) -> np.ndarray:
        found = np.concatenate(
            [np.zeros((self._axes, 0), int), *(x.positions(part, self._axes) for x, part in parts)], 1
        )
        return np.pad(found, ((0, 0), (0, tokens - found.shape[1])))

    def _decoded(self, sample: Sample) -> tuple[int, ...]:
        """Its position, then its columns of `by_token` and of `by_sample`."""
        page, place = divmod(sample.read, self.capacity.page)
        by_token = -1 if sample.is_fed else sample.tokens()[-1], sample.pages[page], place
        by_sample = _source(sample, sample.read), sample.slot, sample.request.seed, sample.issued
        return sample.start + sample.read, *by_token, *by_sample

    def _admit(self, queue: deque[Sample]) -> bool:
        while self._waiting and self._waiting[0].completion.finish_reason:
            self._waiting.popleft()
        if not self._waiting or len(self._running) >= self.capacity.sequences:
            return False
        sample = self._waiting[0]
        if sample.issued > len(sample.completion.token_ids):  # it was sent back, and its tokens are still on their way
            return False
        path = sample.path()
        needs = {
            node: pages_for(node.prefilled + (node is sample), self.capacity.page) for node in path if not node.slot
        }
        spare = len(self._running) // 4  # for those that are about to need a page

        def fits() -> bool:
            return sum(needs.values()) + spare <= len(self._free_pages) and len(needs) <= len(self._free_slots)

        if not fits():
            self._evict(but=path)
            if not fits():
                return False
        for node in path:
            node.users += 1
            self._idle.pop(node, None)
        for node, count in needs.items():
            node.slot, before = heapq.heappop(self._free_slots), node.parent.slot if node.parent else 0
            for table in (self._pages, self._starts, self._counts):
                table[node.slot] = table[before]
            for _ in range(count):
                self._add_page(node)
        self._running[self._waiting.popleft()] = path[::-1]
        queue.append(sample)
        return True

    def _add_page(self, node: Node) -> None:
        entry = self._counts[node.slot]
        self._starts[node.slot, entry] = node.start + len(node.pages) * self.capacity.page
        node.pages.append(heapq.heappop(self._free_pages))
        self._pages[node.slot, entry], self._counts[node.slot] = node.pages[-1], entry + 1

    def _has_place(self, sample: Sample) -> bool:
        """Whether the sample has a page for its next token, once younger ones have made room."""
        if sample.read < len(sample.pages) * self.capacity.page:
            return True
        while not self._free_pages:
            if self._idle:
                self._evict()
                continue
            self._waiting.appendleft(youngest := next(reversed(self._running)))
            self._leave(youngest)
            self.preemptions += 1
            if youngest is sample:
                return False
        self._add_page(sample)
        return True

    def _evict(self, but: Sequence[Node] = ()) -> None:
        for node in [node for node in self._idle if node not in but]:
            self._release(node)

    def _release(self, node: Node) -> None:
        for page in node.pages:
            heapq.heappush(self._free_pages, page)
        heapq.heappush(self._free_slots, node.slot)
        node.slot, node.read, node.pages = 0, 0, []
        self._idle.pop(node, None)

    def _leave(self, sample: Sample) -> None:
        del self._running[sample]
        sample.is_fed = False
        for node in sample.path():
            node.users -= 1
            if not node.users:
                self._idle[node] = None
        self._release(sample)

    def _retire(self, sample: Sample) -> None:
        """It needs no more forwards."""
        if sample in self._running:
            self._leave(sample)
        for node in sample.path() if sample.unfinished else ():
            node.unfinished -= 1
            if node.slot and not node.unfinished:
                self._release(node)


def _source(node: Node, read: int) -> int:
    return node.slot if read else node.parent.slot if node.parent else 0


def _groups(falling: list[int]) -> list[tuple[range, int]]:
    starts = [0] if falling else []
    for index, count in enumerate(falling):
        if (count + 1) * GROUP_SPREAD < falling[starts[-1]]:
            starts.append(index)
    return [
        (range(start, stop), falling[start]) for start, stop in zip(starts, [*starts[1:], len(falling)], strict=False)
    ]
