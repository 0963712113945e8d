"""Chooses which documents share a sequence. Each returns their order, and the offsets of the sequences in it."""

from bisect import bisect_left, insort

import numpy as np

BLOCK = 1 << 14  # documents that are packed together. More would gain nothing, and take longer than linear time


def best_fit(sizes: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Packs by best-fit decreasing: the longest first, each to the sequence in which it leaves the least room."""
    homes, count = np.empty(len(sizes), np.int64), 0
    for start in range(0, len(sizes), BLOCK):
        block = start + np.argsort(-sizes[start : start + BLOCK], kind="stable")
        rooms: list[tuple[int, int]] = []
        for index, size in zip(block.tolist(), sizes[block].tolist(), strict=True):
            if (at := bisect_left(rooms, (size, 0))) < len(rooms):
                room, home = rooms.pop(at)
            else:
                room, home, count = length, count, count + 1
            homes[index] = home
            if room > size:
                insort(rooms, (room - size, home))
    # Sequences are numbered by their first document, so that their order owes nothing to their lengths.
    homes = np.unique(homes, return_index=True)[1][homes]
    order = np.argsort(homes, kind="stable")
    return order, np.append(np.flatnonzero(np.diff(homes[order], prepend=-1)), len(sizes))


def next_fit(sizes: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Packs greedily: each sequence takes the next documents that fit. Runs that began with it go on with it."""
    ends, offsets = np.cumsum(sizes), [0]
    while (start := offsets[-1]) < len(sizes):
        offsets.append(int(np.searchsorted(ends, ends[start] - sizes[start] + length, "right")))
    return np.arange(len(sizes)), np.array(offsets)


PACKINGS = {"best fit": best_fit, "next fit": next_fit}
