"""Deals a batch's rows to data ranks and micro-batches by their cost, since ranks wait for the slowest in each."""

import heapq

import numpy as np

from shardwright.families.spec import ModelSpec
from shardwright.runtime.partition import share
from shardwright.step.batch import Batch

LEAST_SAVING = 0.02  # for which rows leave their order


def costs(spec: ModelSpec, batch: Batch) -> np.ndarray:
    """Estimates each row's multiplications in a forward: by weights, of queries by keys, and of scores by values."""
    firsts = np.flatnonzero(batch.starts)
    lengths = np.diff(firsts, append=len(batch.starts)).astype(np.float64)
    work = lengths * spec.active_parameters
    for mixer in spec.attentions:
        seen = np.minimum(lengths, mixer.window or np.inf)
        work += mixer.heads * mixer.head_dim * seen * (2 * lengths - seen)
    return np.bincount(np.searchsorted(batch.offsets, firsts, "right") - 1, work, batch.shape[0])


def order(work: np.ndarray, ranks: int, size: int) -> list[int] | None:
    """Returns an order of the rows that evens out the micro-batches' work, or None if that gains too little.

    The dearest row goes first, each to the cheapest micro-batch that has room.
    """
    shares = [share(len(work), ranks, rank) for rank in range(ranks)]
    places = [rows[start : start + size] for start in range(0, max(map(len, shares)), size) for rows in shares]
    dealt, loads = np.zeros(len(work), np.int64), [(0.0, index, rows) for index, rows in enumerate(places) if rows]
    for row in np.argsort(-work, kind="stable"):
        load, index, free = heapq.heappop(loads)
        dealt[free[0]] = row
        if free[1:]:
            heapq.heappush(loads, (load + work[row], index, free[1:]))

    def step(ordered: np.ndarray) -> float:
        return np.reshape([ordered[rows.start : rows.stop].sum() for rows in places], (-1, ranks)).max(1).sum()

    return dealt.tolist() if step(work[dealt]) < (1 - LEAST_SAVING) * step(work) else None


def balanced(spec: ModelSpec, batch: Batch, ranks: int, size: int) -> Batch:
    """Reorders a batch's rows so that data ranks get equal work.

    Each rank and micro-batch keeps its count of rows, and so its bound on memory.
    """
    rows = order(costs(spec, batch), ranks, size) if 1 < ranks < batch.shape[0] else None
    return batch if rows is None else batch.reordered(rows)
