"""Ring attention (Liu et al., 2023). One device is a ring of one.

Queries stay. K and V go round the ring, grouped heads unexpanded, each hop overlapping the work on the block before.
In the backward they go round again, followed by their gradient, which ends at its owner.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.kernels.attention.choice import choose
from shardwright.kernels.attention.geometry import Blocks, Pattern, Rows
from shardwright.kernels.attention.tiled import Softmax, wide
from shardwright.parallel.sequence.zigzag import Zigzag
from shardwright.runtime import seeds
from shardwright.runtime.comm.collectives import Group, Pending, send_receive
from shardwright.runtime.memory.transfer import upload

Attended = tuple[Tensor, Tensor, list[Any]]  # output, log-sum-exp, and the kernels' states
Memo = Callable[[Callable[[], Attended]], Attended]


@dataclass(frozen=True)
class Ring:
    group: Group
    zigzag: Zigzag
    pattern: Pattern
    softmax: Softmax
    seed: int | None
    memo: Memo | None = None

    def pass_on(self, tensors: list[Tensor]) -> Pending[list[Tensor]]:
        after, before = ((self.group.index + step) % self.group.size for step in (1, -1))
        return send_receive(
            [(after, x) for x in tensors], [(before, x.new_empty(x.shape)) for x in tensors], self.group
        )

    def _work(self, source: int) -> list[Blocks]:
        pattern = self.pattern
        work = self.zigzag.blocks(self.group.index, source, pattern.window, pattern.chunk)
        return work if pattern.keys is None else [self._chosen(blocks, source, pattern.keys) for blocks in work]

    def _chosen(self, blocks: Blocks, source: int, keys: Tensor) -> Blocks:
        if "rows" not in blocks.masks:
            theirs, rows = self.zigzag.tokens(source), np.full(sum(self.zigzag.lengths) + 1, -1)
            here = np.concatenate([theirs[run.start : run.stop] for run in blocks.keys.runs])
            rows[here] = np.arange(len(here))
            blocks.masks["rows"] = upload(rows, keys.device)
        return replace(blocks, chosen=(*_take(blocks.queries, keys), blocks.masks["rows"]))  # type: ignore[arg-type]

    def visits(self, k: Tensor, v: Tensor) -> Iterator[tuple[Tensor, Tensor, list[Blocks]]]:
        """Each rank's K and V in turn, starting with our own, and the work to do on them."""
        size, index = self.group.size, self.group.index
        for step in range(size):
            coming = self.pass_on([k, v]) if step < size - 1 else None
            yield k, v, self._work((index - step) % size)
            if coming:
                k, v = coming.wait()


def _take(rows: Rows, *tensors: Tensor) -> list[Tensor]:
    return [x[rows.selector(x.device)] for x in tensors]


def _add(total: Tensor | None, like: Tensor, rows: Rows, part: Tensor) -> Tensor:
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
    # Not -inf: rows of filler stay like this, and must not turn into NaN.
    dtype = wide(q.dtype)
    return q.new_zeros(q.shape, dtype=dtype), q.new_full(q.shape[:2], torch.finfo(dtype).min, dtype=dtype)


def _forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ring: Ring) -> Attended:
    merged: tuple[Tensor, Tensor] | None = None
    states = []
    with seeds.seeded(ring.seed, q.device):
        for keys, values, work in ring.visits(k, v):
            for blocks in work:
                inputs = *_take(blocks.queries, q), *_take(blocks.keys, keys, values)
                part, part_lse, state = choose(q, blocks, ring.softmax).forward(*inputs, blocks, ring.softmax)  # type: ignore[call-arg, arg-type]
                states.append(state)
                if merged is None and len(part) == len(q):
                    merged = part, part_lse
                    continue
                out, lse = merged or _nothing_seen(q)
                out, rows = out.to(lse.dtype), blocks.queries.selector(q.device)
                out[rows] = torch.lerp(out[rows], part.to(lse.dtype), torch.sigmoid(part_lse - lse[rows])[..., None])
                lse[rows] = torch.logaddexp(lse[rows], part_lse)
                merged = out, lse
    out, lse = merged or _nothing_seen(q)
    if sinks is not None:  # one more key for each head, whose value is zero
        out, lse = out * torch.sigmoid(lse - sinks)[..., None], torch.logaddexp(lse, sinks.to(lse.dtype))
    return out.to(q.dtype).contiguous(), lse, states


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
        ring, states, grad = ctx.ring, iter(ctx.states), grad.contiguous()
        dq, travelling = None, None
        for step, (keys, values, work) in enumerate(ring.visits(k, v)):
            dk, dv = None, None
            for blocks in work:
                part_grad, part_q, part_out, part_lse = _take(blocks.queries, grad, q, out, lse)
                part_k, part_v = _take(blocks.keys, keys, values)
                grads = choose(q, blocks, ring.softmax).backward(
                    part_grad, (part_q, part_k, part_v), part_out, part_lse, blocks, ring.softmax, next(states)
                )
                dq = _add(dq, q, blocks.queries, grads[0])
                dk, dv = _add(dk, k, blocks.keys, grads[1]), _add(dv, v, blocks.keys, grads[2])
            dkv = [torch.zeros_like(k) if x is None else x for x in (dk, dv)]
            if step == 0:
                own = dkv
            else:
                dkv = [x.to(lse.dtype) for x in dkv]
                travelling = ring.pass_on(_plus(dkv, travelling))
        dk, dv = _plus(own, travelling)
        dsinks = None
        if sinks is not None:
            dsinks = -((sinks - lse).exp() * (grad.to(lse.dtype) * out).sum(-1)).sum(0)
        return torch.zeros_like(q) if dq is None else dq, dk, dv, dsinks, None


def _plus(mine: list[Tensor], arriving: Pending[list[Tensor]] | None) -> list[Tensor]:
    return mine if arriving is None else [b.add_(a) for a, b in zip(mine, arriving.wait(), strict=True)]


def attend(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, ring: Ring) -> Tensor:
    """(T', H, D) from q (T', H, D) and k, v (T', G, D). Rows past this rank's real tokens come out zero."""
    # The fused kernels read garbage from a last dim that is not dense.
    q, k, v = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k, v))
    return _Attention.apply(q, k, v, sinks, ring)
