"""Attention over packed documents whose tokens are spread over the `ulysses` and `ring` axes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from shardwright.kernels.attention.tiled import Softmax
from shardwright.parallel.sequence import ring, ulysses
from shardwright.parallel.sequence.zigzag import Zigzag
from shardwright.runtime import seeds
from shardwright.runtime.comm.collectives import ALONE, Group


@dataclass(frozen=True)
class PackedAttention:
    """Of one micro-batch."""

    zigzag: Zigzag
    ring_group: Group = ALONE
    ulysses_group: Group = ALONE
    rank: int = 0  # keeps dropout apart between ranks that share a random stream
    memo: ring.Memo | None = None  # under `keep_attention`, what a recomputation takes in place of attending again

    @classmethod
    def on_one_rank(cls, lengths: Sequence[int]) -> "PackedAttention":
        return cls(Zigzag(lengths, 1))

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, window: int | None, softmax: Softmax
    ) -> Tensor:
        seed = seeds.derive(seeds.draw(), self.rank) if softmax.dropout else None
        around = ring.Ring(self.ring_group, self.zigzag, window, softmax, seed, self.memo)
        return ulysses.attend(q, k, v, sinks, self.ulysses_group, partial(ring.attend, ring=around))
