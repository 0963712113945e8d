"""Ring attention (Liu et al., 2023). One device is a ring of one.

Queries stay. K and V go round the ring, grouped heads unexpanded, each hop overlapping the work on the block before.
In the backward they go round again, followed by their gradient, which ends at its owner. A long sequence can go
round a few heads at a time, which shrinks the buffers, the float32 sums and the kernels' workspace alike.
"""

from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.kernels.attention.choice import choose
from shardwright.kernels.attention.geometry import Blocks, Pattern, Spans
from shardwright.kernels.attention.merge import merge
from shardwright.kernels.attention.tiled import Softmax, Triple, wide
from shardwright.parallel.sequence.relay import Relay
from shardwright.parallel.sequence.zigzag import Zigzag
from shardwright.runtime import seeds
from shardwright.runtime.comm.collectives import Group, Pending
from shardwright.runtime.memory.transfer import upload

Attended = tuple[Tensor, Tensor, list[Any]]  # output, log-sum-exp, and the kernels' states
Memo = Callable[[Callable[[], Attended]], Attended]
Visit = tuple[Tensor, Tensor, list[Blocks]]  # a rank's K and V, and the work to do on them
HEAD_GROUPS = 4  # at most, so that a kernel call still fills a GPU


@dataclass(frozen=True)
class Ring:
    """The settings of one call of ring attention, and its exchanges."""

    group: Group
    zigzag: Zigzag
    pattern: Pattern
    softmax: Softmax
    seed: int | None
    memo: Memo | None = None
    by_heads: bool = False
    relay: Relay = field(default_factory=Relay)

    def head_groups(self, q: Tensor, k: Tensor) -> list[tuple[slice, slice]]:
        """Returns the query heads and the KV heads of each round. They are alike, so no kernel is compiled twice."""
        heads, kv = q.shape[1], k.shape[1]
        count = max(n for n in range(1, HEAD_GROUPS + 1) if kv % n == 0) if self.by_heads else 1
        return [(_nth(heads // count, index), _nth(kv // count, index)) for index in range(count)]

    def _work(self, source: int) -> list[Blocks]:
        pattern = self.pattern
        work = self.zigzag.blocks(self.group.index, source, pattern.window, pattern.chunk)
        if pattern.ahead and pattern.keys is None:
            work = work + self.zigzag.within_images(self.group.index, source)
        return work if pattern.keys is None else [self._chosen(blocks, source, pattern.keys) for blocks in work]

    def _chosen(self, blocks: Blocks, source: int, keys: Tensor) -> Blocks:
        if "rows" not in blocks.masks:
            theirs, rows = self.zigzag.tokens(source), np.full(sum(self.zigzag.lengths) + 1, -1)
            here = np.concatenate([theirs[run.start : run.stop] for run in blocks.keys.runs])
            rows[here] = np.arange(len(here))
            blocks.masks["rows"] = upload(rows, keys.device)
        return replace(blocks, chosen=(*_take(blocks.queries, keys), blocks.masks["rows"]))  # type: ignore[arg-type]

    def visits(self, k: Tensor, v: Tensor) -> Generator[Visit, None, None]:
        """Yields each rank's K and V in turn, starting with our own, and the work to do on them."""
        size, index = self.group.size, self.group.index
        for step in range(size):
            coming = (
                self.relay.pass_on("keys and values", step, [k, v], k.dtype, self.group) if step < size - 1 else None
            )
            yield k, v, self._work((index - step) % size)
            if coming:
                k, v = coming.wait()


def _nth(size: int, index: int) -> slice:
    return slice(size * index, size * (index + 1))


def _joined(parts: list[Tensor]) -> Tensor:
    """Along the heads. The parts are freed."""
    whole = parts[0] if len(parts) == 1 else torch.cat(parts, 1)
    parts.clear()
    return whole


def _take(rows: Spans, *tensors: Tensor) -> list[Tensor]:
    return [x[rows.selector(x.device)] for x in tensors]


def _add(total: Tensor | None, like: Tensor, rows: Spans, part: Tensor) -> Tensor:
    """Sums in float32, unless one part turns out to be all there is."""
    selector = rows.selector(like.device)
    if total is None and len(part) == len(like) and isinstance(selector, slice):
        return part
    total = torch.zeros_like(like, dtype=wide(like.dtype)) if total is None else total.to(wide(like.dtype))
    if isinstance(selector, slice):
        total[selector].add_(part)
    else:
        total.index_add_(0, selector, part.to(total.dtype))
    return total


def _nothing_seen(q: Tensor) -> tuple[Tensor, Tensor]:
    # Not -inf: rows of padding stay like this, and must not turn into NaN.
    dtype = wide(q.dtype)
    return q.new_zeros(q.shape, dtype=dtype), q.new_full(q.shape[:2], torch.finfo(dtype).min, dtype=dtype)


def _round(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ring: Ring) -> Attended:
    merged: tuple[Tensor, Tensor] | None = None
    states = []
    for keys, values, work in ring.visits(k, v):
        for blocks in work:
            inputs = *_take(blocks.queries, q), *_take(blocks.keys, keys, values)
            part, part_lse, state = choose(q, blocks, ring.softmax).forward(*inputs, blocks, ring.softmax)  # type: ignore[call-arg, arg-type]
            states.append(state)
            if merged is None and len(part) == len(q):
                merged = part, part_lse
                continue
            out, lse = merged or _nothing_seen(q)
            merged = out.to(lse.dtype), lse
            merge(*merged, part, part_lse, blocks.queries.selector(q.device))
    out, lse = merged or _nothing_seen(q)
    if sinks is not None:  # one more key for each head, whose value is zero
        out, lse = out * torch.sigmoid(lse - sinks)[..., None], torch.logaddexp(lse, sinks.to(lse.dtype))
    return out.to(q.dtype), lse, states


def _forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ring: Ring) -> Attended:
    with seeds.seeded(ring.seed, q.device):
        rounds = [
            _round(q[:, heads], k[:, kv], v[:, kv], None if sinks is None else sinks[heads], ring)
            for heads, kv in ring.head_groups(q, k)
        ]
    outs, lses, states = map(list, zip(*rounds, strict=True))
    return _joined(outs).contiguous(), _joined(lses), states


def _visit_backward(
    by_query: list[Tensor], visit: Visit, dq: Tensor | None, ring: Ring, states: Iterator[Any]
) -> tuple[Tensor | None, list[Tensor]]:
    """Adds to `dq`, and returns it with the gradients of the visiting K and V."""
    q, (k, v, work), dk, dv = by_query[1], visit, None, None
    for blocks in work:
        grad, part_q, out, lse = _take(blocks.queries, *by_query)
        qkv: Any = part_q, *_take(blocks.keys, k, v)
        kernel = choose(q, blocks, ring.softmax)
        grads = list(kernel.backward(grad, qkv, out, lse, blocks, ring.softmax, next(states)))
        dq = _add(dq, q, blocks.queries, grads.pop(0))  # each part is freed once it is added
        dk, dv = _add(dk, k, blocks.keys, grads.pop(0)), _add(dv, v, blocks.keys, grads.pop(0))
    return dq, [torch.zeros_like(k) if x is None else x for x in (dk, dv)]


def _round_backward(by_query: list[Tensor], k: Tensor, v: Tensor, ring: Ring, states: Iterator[Any]) -> Triple:
    """`by_query` are the output's gradient, q, the output and its log-sum-exp."""
    q, visits, travelling = by_query[1], ring.visits(k, v), None
    dq, own = _visit_backward(by_query, next(visits), None, ring, states)
    for hop in range(ring.group.size - 1):
        dq, dkv = _visit_backward(by_query, next(visits), dq, ring, states)
        if hop == ring.group.size - 2:
            visits.close()  # which frees the last K and V
        travelling = ring.relay.pass_on("gradients", hop, _plus(dkv, travelling), wide(k.dtype), ring.group)
        del dkv
    if travelling is not None:
        own = [a.to(b.dtype).add_(b) for a, b in zip(own, travelling.wait(), strict=True)]
    dk, dv = (x.to(k.dtype) for x in own)
    return torch.zeros_like(q) if dq is None else dq.to(q.dtype), dk, dv


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ring: Ring) -> Tensor:
        run = partial(_forward, q, k, v, sinks, ring)
        out, lse, ctx.states = ring.memo(run) if ring.memo else run()
        ctx.ring = ring
        ctx.save_for_backward(q, k, v, sinks, out, lse)
        return out.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, sinks, out, lse = ctx.saved_tensors
        ring, grad = ctx.ring, grad.contiguous()
        rounds = (
            _round_backward([x[:, heads] for x in (grad, q, out, lse)], k[:, kv], v[:, kv], ring, iter(states))
            for (heads, kv), states in zip(ring.head_groups(q, k), ctx.states, strict=True)
        )
        parts = [list(of_one) for of_one in zip(*rounds, strict=True)]
        dsinks = None
        if sinks is not None:
            dsinks = -((sinks - lse).exp() * (grad.to(lse.dtype) * out).sum(-1)).sum(0)
        return *map(_joined, parts), dsinks, None


def _plus(mine: list[Tensor], arriving: Pending[list[Tensor]] | None) -> list[Tensor]:
    return mine if arriving is None else [b.add_(a) for a, b in zip(mine, arriving.wait(), strict=True)]


def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ring: Ring) -> Tensor:
    """Computes ring attention (T', H, D) from q (T', H, D) and k, v (T', G, D). Padding's output is zero."""
    # The fused kernels read garbage from a last dim that is not dense.
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    return _Attention.apply(q, k, v, sinks, ring)
