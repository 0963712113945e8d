"""Which queries meet which keys in one kernel call. It is worked out on the host."""

from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.runtime.memory.transfer import upload

KERNEL_TILE = 128  # tokens, to a multiple of which a kernel pads each document


@dataclass(frozen=True)
class Pattern:
    """Which keys a query sees, of those in its document that are not later than itself."""

    window: int | None = None  # the last so many
    chunk: int | None = None  # those in its own stretch of so many positions
    keys: Tensor | None = None  # (queries, K): these tokens of the joined documents; -1 stands for none
    ahead: bool = False  # it also sees the later tokens of its own image


@dataclass
class Spans:
    """Runs of token rows. Those of queries never overlap; those of a shared prefix's keys may repeat."""

    runs: list[range]
    _tensors: dict[str, Tensor] = field(default_factory=dict)

    @property
    def offsets(self) -> list[int]:
        """Where each run starts once they are joined, and where the last ends."""
        return list(accumulate(map(len, self.runs), initial=0))

    @property
    def longest(self) -> int:
        """The length of the longest run."""
        return max(map(len, self.runs))

    def selector(self, device: torch.device) -> slice | Tensor:
        """Returns an index that takes these rows of a tensor: a slice if the runs adjoin."""
        if self.runs[0].step == 1 and all(a.stop == b.start for a, b in pairwise(self.runs)):
            return slice(self.runs[0].start, self.runs[-1].stop)
        if "index" not in self._tensors:
            index = np.concatenate([np.arange(run.start, run.stop, run.step) for run in self.runs])
            self._tensors["index"] = upload(index, device)
        return self._tensors["index"]

    def device_offsets(self, device: torch.device) -> Tensor:
        """Returns `offsets` on the device, as the `cu_seqlens` of a variable-length kernel."""
        if "offsets" not in self._tensors:
            self._tensors["offsets"] = upload(np.array(self.offsets, np.int32), device)
        return self._tensors["offsets"]


@dataclass
class Blocks:
    """What one kernel call computes: the n-th run of queries against the n-th run of keys, for every n.

    A query sees no key later than itself if `causal`, and none more than `reach` earlier. Blocks with either limit
    are square, because kernels disagree on where the diagonal of a rectangle is.
    """

    queries: Spans
    keys: Spans
    causal: bool
    reach: int | None
    masks: dict[str, Any] = field(default_factory=dict)  # what a kernel has made of it, for all layers to share
    # Where an indexer has chosen: each query's `Pattern.keys`, and each token's row among these keys, or else -1.
    chosen: tuple[Tensor, Tensor] | None = None

    @property
    def padded_limit(self) -> int:
        """The most tokens that a call of `by_length` has, once its documents are padded to the longest."""
        return 2 * max(self.queries.offsets[-1], self.keys.offsets[-1], KERNEL_TILE)

    def by_length(self) -> list["Blocks"]:
        """Splits this into calls whose documents have like lengths. Their runs are of the rows that this call gets."""
        if "by length" not in self.masks:
            queries, keys = ([range(*ends) for ends in pairwise(x.offsets)] for x in (self.queries, self.keys))
            sizes = [max(len(a), len(b)) for a, b in zip(queries, keys, strict=True)]
            left, limit, calls = sorted(range(len(sizes)), key=lambda index: -sizes[index]), self.padded_limit, []
            while left:
                count = limit // (max(1, -(-sizes[left[0]] // KERNEL_TILE)) * KERNEL_TILE)
                taken, left = sorted(left[:count]), left[count:]
                spans = (Spans([runs[index] for index in taken]) for runs in (queries, keys))
                calls.append(Blocks(next(spans), next(spans), self.causal, self.reach))
            self.masks["by length"] = calls
        return self.masks["by length"]


def looking_ahead(rows: range) -> tuple[range, range]:
    """Returns queries and keys in whose causal block each of these rows sees all later ones. Both run backwards."""
    return rows[:-1][::-1], rows[1:][::-1]
