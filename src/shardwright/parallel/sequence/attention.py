"""Attention over packed documents whose tokens are spread over the `ulysses` and `ring` axes."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.kernels.attention.geometry import Pattern
from shardwright.kernels.attention.tiled import Softmax
from shardwright.parallel.sequence import ring, ulysses
from shardwright.parallel.sequence.relay import Relay
from shardwright.parallel.sequence.zigzag import Zigzag
from shardwright.runtime import seeds
from shardwright.runtime.comm import collectives
from shardwright.runtime.comm.collectives import ALONE, Group
from shardwright.runtime.tokens import TokenPlacement


@dataclass(frozen=True)
class PackedAttention:
    """Ring and Ulysses attention for one packed micro-batch. It is the `Row` of a training forward."""

    zigzag: Zigzag
    slots: int  # that each ring rank has, padding included
    ring_group: Group = ALONE
    ulysses_group: Group = ALONE
    holders: tuple[Group, ...] = (ALONE,)  # of the tokens: within the tensor axis's regions, and between them
    rank: int = 0  # keeps dropout apart between ranks that share a random stream
    relay: Relay = field(default_factory=Relay)  # one for all the micro-batches of a step
    memo: ring.Memo | None = None  # under `keep_attention`, what a recomputation takes in place of attending again
    by_heads: bool = False  # a few heads at a time, in less memory
    _tokens: dict[int, TokenPlacement] = field(default_factory=dict)

    @classmethod
    def on_one_rank(cls, lengths: Sequence[int], images: Sequence[range] = ()) -> "PackedAttention":
        """Returns attention over documents of these lengths, all on this rank."""
        return cls(Zigzag(lengths, 1, images=images), sum(lengths))

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, pattern: Pattern, softmax: Softmax
    ) -> Tensor:
        seed = seeds.derive(seeds.draw(), self.rank) if softmax.dropout else None
        if pattern.keys is not None and self.ulysses_group.size > 1:
            pattern = replace(pattern, keys=collectives.all_gather(pattern.keys, self.ulysses_group).flatten(0, 1))
        around = ring.Ring(self.ring_group, self.zigzag, pattern, softmax, seed, self.memo, self.by_heads, self.relay)
        return ulysses.attend(q, k, v, sinks, self.ulysses_group, partial(ring.attend, ring=around))

    def tokens(self, x: Tensor) -> TokenPlacement:
        if len(x) not in self._tokens:
            zigzag, held = self.zigzag, np.full((self.zigzag.ranks, self.slots), -1)
            group = next((group for group in self.holders if group.size * len(x) == held.size), None)
            if group is None:
                raise ShardwrightError("a layer mixes rows that are not the sequence's tokens; use ddp or fsdp")
            for rank in range(zigzag.ranks):
                held[rank, : zigzag.count(rank)] = zigzag.tokens(rank)
            if not zigzag.lengths:  # padding alone still takes every step, so that all ranks' graphs are alike
                held[0, 0] = 0
            self._tokens[len(x)] = TokenPlacement(
                group, held.reshape(group.size, -1), zigzag.lengths or [1], x.device, zigzag.parents
            )
        return self._tokens[len(x)]
