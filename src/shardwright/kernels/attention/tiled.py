"""Attention kernels behind one interface: packed (T, H, D) tensors in; output and log-sum-exp out.

The backward takes the output and log-sum-exp of the *whole* softmax, of which the call's keys may be a part.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from shardwright.kernels.attention.geometry import Blocks
from shardwright.runtime import devices, seeds
from shardwright.runtime.partition import worth_running

Triple = tuple[Tensor, Tensor, Tensor]
TILE_SCORES = {"cpu": 1 << 21}  # scores that a tile may hold; an accelerator needs more to stay busy
ACCELERATOR_TILE_SCORES = 1 << 25
WINDOW_TILE_ROWS = 256


@dataclass(frozen=True)
class Softmax:
    """What attention does to its scores: a scale, a soft cap and dropout."""

    scale: float
    softcap: float | None = None
    dropout: float = 0.0


class Kernel(Protocol):
    """An attention back end."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, softmax: Softmax) -> tuple[Tensor, Tensor, Any]:
        """Returns the output (T, H, D), the log-sum-exp (T, H), and what the backward needs to repeat the dropout."""

    def backward(
        self, grad: Tensor, qkv: Triple, out: Tensor, lse: Tensor, blocks: Blocks, softmax: Softmax, state: Any
    ) -> Triple:
        """Returns the gradients of q, k and v."""


def wide(dtype: torch.dtype) -> torch.dtype:
    """Returns the type to accumulate in: float32, or `dtype` if that is wider."""
    return torch.promote_types(dtype, torch.float32)


@dataclass(frozen=True)
class Tile:
    """A strip of queries, and the keys that it can see."""

    queries: slice
    keys: slice
    lead: int  # the first query stands level with this key
    blocks: Blocks

    def hidden(self, device: torch.device) -> Tensor | None:
        """Returns a mask (queries, keys) that is true where a key is hidden, or None if none is."""
        if self.blocks.chosen is not None:
            return self._unchosen(*self.blocks.chosen)
        if not self.blocks.causal and self.blocks.reach is None:
            return None
        rows = torch.arange(self.queries.stop - self.queries.start, device=device)[:, None] + self.lead
        columns = torch.arange(self.keys.stop - self.keys.start, device=device)
        if self.blocks.reach is None:
            return columns > rows
        early = columns < rows - self.blocks.reach
        return early | (columns > rows) if self.blocks.causal else early

    def _unchosen(self, tokens: Tensor, rows: Tensor) -> Tensor:
        width = self.keys.stop - self.keys.start
        columns = (rows[tokens[self.queries]] - self.keys.start + 1).clamp_(0, width + 1)
        hidden = torch.ones(len(columns), width + 2, dtype=torch.bool, device=columns.device)
        return hidden.scatter_(1, columns, False)[:, 1:-1]


def tiles(blocks: Blocks, height: int) -> Iterator[Tile]:
    """Yields each query once, in strips of `height`, with just the keys that the strip can see."""
    q_offsets, k_offsets = blocks.queries.offsets, blocks.keys.offsets
    for q0, q1, k0, k1 in zip(q_offsets, q_offsets[1:], k_offsets, k_offsets[1:], strict=False):
        for top in range(q0, q1, height):
            bottom = min(top + height, q1)
            level = k1 - (q1 - top)
            first = k0 if blocks.reach is None else max(k0, level - blocks.reach)
            last = level + bottom - top if blocks.causal else k1
            yield Tile(slice(top, bottom), slice(first, last), level - first, blocks)


class Tiled:
    """Attention from plain operations, a strip of queries at a time. It takes any device, type, cap and dropout."""

    def _strips(
        self, q: Tensor, k: Tensor, blocks: Blocks, softmax: Softmax
    ) -> Iterator[tuple[Tile, Tensor, Tensor | None]]:
        """Masked scores (G, H/G, queries, keys), and the slope of the soft cap at each."""
        span = blocks.keys.longest
        if blocks.causal and blocks.reach is not None:
            span = min(span, blocks.reach + WINDOW_TILE_ROWS)
        budget = TILE_SCORES.get(devices.kind(q.device), ACCELERATOR_TILE_SCORES)
        height = max(16, budget // (q.shape[1] * span))
        height = height if blocks.reach is None else min(height, WINDOW_TILE_ROWS)
        for tile in worth_running(list(tiles(blocks, height)), q):
            scores = torch.einsum("qghd,kgd->ghqk", _grouped(q[tile.queries], k), k[tile.keys].to(wide(q.dtype)))
            scores, slope = scores.mul_(softmax.scale), None
            if softmax.softcap:
                scores = scores.div_(softmax.softcap).tanh_()
                slope = 1 - scores.square()
                scores = scores.mul_(softmax.softcap)
            if (hidden := tile.hidden(q.device)) is not None:
                scores.masked_fill_(hidden, -torch.inf)
            yield tile, scores, slope

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, softmax: Softmax) -> tuple[Tensor, Tensor, Any]:
        out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=wide(q.dtype))
        seed = seeds.draw() if softmax.dropout else None
        with seeds.seeded(seed, q.device):
            for tile, scores, _ in self._strips(q, k, blocks, softmax):
                # A query may have chosen none of these keys.
                total = scores.logsumexp(-1, keepdim=True).clamp_(min=torch.finfo(lse.dtype).min)
                weights = scores.sub_(total).exp_()
                if softmax.dropout:
                    weights.mul_(_kept(weights, softmax.dropout))
                out[tile.queries] = torch.einsum("ghqk,kgd->qghd", weights, v[tile.keys].to(lse.dtype)).flatten(1, 2)
                lse[tile.queries] = total.flatten(0, 1).squeeze(-1).T
        return out, lse, seed

    def backward(
        self, grad: Tensor, qkv: Triple, out: Tensor, lse: Tensor, blocks: Blocks, softmax: Softmax, state: Any
    ) -> Triple:
        q, k, v = qkv
        dq, dk, dv = (torch.zeros_like(x, dtype=lse.dtype) for x in qkv)
        with seeds.seeded(state, q.device):
            for tile, scores, slope in self._strips(q, k, blocks, softmax):
                rows, columns = tile.queries, tile.keys
                dout = _grouped(grad[rows], k)
                weights = scores.sub_(_grouped(lse[rows], k).permute(1, 2, 0)[..., None]).exp_()
                dscores = torch.einsum("qghd,kgd->ghqk", dout, v[columns].to(lse.dtype))
                used = weights
                if softmax.dropout:
                    kept = _kept(weights, softmax.dropout)
                    used, dscores = weights * kept, dscores.mul_(kept)
                dv[columns] += torch.einsum("ghqk,qghd->kgd", used, dout)
                mean = (dout * _grouped(out[rows], k)).sum(-1).permute(1, 2, 0)[..., None]
                dscores.sub_(mean).mul_(weights).mul_(softmax.scale)
                if slope is not None:
                    dscores.mul_(slope)
                dq[rows] = torch.einsum("ghqk,kgd->qghd", dscores, k[columns].to(lse.dtype)).flatten(1, 2)
                dk[columns] += torch.einsum("ghqk,qghd->kgd", dscores, _grouped(q[rows], k))
        return dq, dk, dv


def _grouped(x: Tensor, k: Tensor) -> Tensor:
    return x.unflatten(1, (k.shape[1], -1)).to(wide(x.dtype))


def _kept(like: Tensor, dropout: float) -> Tensor:
    kept = torch.rand(like.shape, device=like.device) >= dropout
    return kept.to(like.dtype).div_(max(1 - dropout, 1e-12))
