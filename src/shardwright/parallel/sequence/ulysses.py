"""Ulysses (Jacobs et al., 2023): ranks hold pieces of the sequence, and attention is split by heads instead.

One all-to-all carries Q, K and V from (T', H, D) to (T, H', D), and another carries the output back.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from shardwright.families.attention_heads import Heads
from shardwright.runtime.comm.collectives import Group
from shardwright.runtime.comm.mappings import exchange
from shardwright.runtime.partition import pick

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, group: Group, inner: Attend) -> Tensor:
    """Runs the attention `inner` on all the group's tokens and this rank's heads, between two all-to-alls."""
    if group.size == 1:
        return inner(q, k, v, sinks)
    tokens, heads, width = q.shape
    shares = [Heads.of_rank(heads, k.shape[1], group.size, index) for index in range(group.size)]
    mine = shares[group.index]
    counts = [len(mine.queries), len(mine.kv), len(mine.kv)]
    pieces = [torch.cat([pick(q, 1, to.queries), pick(k, 1, to.kv), pick(v, 1, to.kv)], 1) for to in shares]
    q, k, v = torch.cat(exchange(pieces, [(tokens, sum(counts), width)] * group.size, group)).split(counts, 1)
    # With fewer heads than ranks some have none. Their empty q keeps them in the backward's exchange.
    out = q
    if mine.queries:
        out = inner(q, mine.even_out(k), mine.even_out(v), None if sinks is None else pick(sinks, 0, mine.queries))
    shapes = [(tokens, len(theirs.queries), width) for theirs in shares]
    return torch.cat(exchange(out.split(tokens), shapes, group), 1)
