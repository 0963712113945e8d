"""Reads each step's batch while the step before it runs."""

from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from shardwright.data import corpus
from shardwright.parallel.state import ParallelState
from shardwright.step.batch import Batch


class Fed(NamedTuple):
    """One step's sequences: their indices in the data, and their batch."""

    indices: list[int]
    batch: Batch


def batches(
    state: ParallelState, data: corpus.Corpus, order: corpus.Order, parts: Iterable[range]
) -> Generator[Fed, None, None]:
    """Yields the batches of these steps' positions.

    Every rank collates, checks and hashes the whole batch, which at millions of tokens takes half a second. A thread
    does that a step ahead, so that the device does not wait for it.
    """

    def read(indices: list[int]) -> Fed:
        batch = Batch.read(corpus.batch_of(data, indices), state)
        _ = batch.digest, batch.labelled, batch.max_position
        return Fed(indices, batch)

    with ThreadPoolExecutor(1, "shardwright-feed") as thread:
        coming: list[Future[Fed]] = []
        for part in parts:
            coming.append(thread.submit(read, [order[position] for position in part]))
            if len(coming) == 2:
                yield coming.pop(0).result()
        yield from (last.result() for last in coming)
