"""Attention from oneDNN's matrix products, in tiles that stay in cache, for processors on which MKL's are slow.

The query heads of one KV head are rows of one product. In the backward, a column that is added to each side makes the
product itself subtract the log-sum-exp, or the mean of the output's gradient.
"""

import math
import os
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwright.kernels import matmul
from shardwright.kernels.attention.geometry import Blocks
from shardwright.kernels.attention.tiled import Softmax, Triple
from shardwright.runtime import private

QUERIES, KEYS = 128, 512  # in a tile. Twice the first divides the second
SHORTEST = 400  # keys in a mean document, below which the fused kernel is faster
LOG2E = 1 / math.log(2)


def _times(a: Tensor, b: Tensor) -> Tensor:
    return private.onednn_linear(a, b.T, None)


def _mask(readers: int) -> Tensor:
    """The causal mask of one strip."""
    return torch.full((QUERIES * (2 if readers < 3 else 1),) * 2, -torch.inf, dtype=torch.float32, device="cpu").triu_(
        1
    )


def _strips(blocks: Blocks, height: int) -> Iterator[tuple[slice, list[slice]]]:
    q_offsets, k_offsets = blocks.queries.offsets, blocks.keys.offsets
    for q0, q1, k0, k1 in zip(q_offsets, q_offsets[1:], k_offsets, k_offsets[1:], strict=False):
        for top in range(q0, q1, height):
            rows = slice(top, min(top + height, q1))
            last = k0 + rows.stop - q0 if blocks.causal else k1
            yield rows, [slice(start, min(start + KEYS, last)) for start in range(k0, last, KEYS)]


def _hide(scores: Tensor, count: int, mask: Tensor) -> None:
    """The last `count` keys are the strip's own tokens."""
    scores.view(count, -1, scores.shape[1])[..., -count:] += mask[:count, None, :count]


def _with(x: Tensor, column: Tensor | float) -> Tensor:
    joined = x.new_empty(*x.shape[:-1], x.shape[-1] + 1, dtype=torch.float32)
    joined[..., :-1], joined[..., -1] = x, column
    return joined.flatten(0, -2)


class Products:
    """Attention from oneDNN's matrix products, computed in float32, with no window, soft cap or dropout."""

    @staticmethod
    def suits(q: Tensor, blocks: Blocks) -> bool:
        """Returns whether it takes this call, and is faster at it than torch's fused kernel.

        Its tiles are too small for many threads, and too many for an allocator that maps each one afresh.
        """
        long = blocks.reach is None and blocks.keys.offsets[-1] >= SHORTEST * len(blocks.keys.runs)
        cheap = torch.get_num_threads() <= 2 and "MALLOC_MMAP_THRESHOLD_" not in os.environ
        return long and cheap and q.is_cpu and q.itemsize <= 4 and matmul.prefers_onednn()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, softmax: Softmax) -> tuple[Tensor, Tensor, Any]:
        out, readers = q.new_empty(q.shape), q.shape[1] // k.shape[1]
        mask = _mask(readers)
        lse = mask.new_empty(q.shape[:2])
        for group in range(k.shape[1]):
            heads = slice(group * readers, (group + 1) * readers)
            keys, values = k[:, group].float().contiguous(), v[:, group].float().contiguous()
            for rows, tiles in _strips(blocks, len(mask)):
                queries = (q[rows, heads].float() * (softmax.scale * LOG2E)).flatten(0, 1)
                count = rows.stop - rows.start
                peak, mass = lse.new_full((len(queries), 1), -torch.inf), lse.new_zeros(len(queries), 1)
                total = torch.zeros_like(queries)
                for tile in tiles:
                    scores = _times(queries, keys[tile].T)
                    if blocks.causal and tile is tiles[-1]:
                        _hide(scores, count, mask)
                    before, peak = peak, torch.maximum(peak, scores.amax(1, keepdim=True))
                    fading = before.sub_(peak).exp2_()
                    mass = scores.sub_(peak).exp2_().sum(1, keepdim=True).addcmul_(mass, fading)
                    total = _times(scores, values[tile]).addcmul_(total, fading)
                out[rows, heads] = total.div_(mass).view(count, readers, -1)
                lse[rows, heads] = mass.log2_().add_(peak).div_(LOG2E).view(count, readers)
        return out, lse, None

    def backward(
        self, grad: Tensor, qkv: Triple, out: Tensor, lse: Tensor, blocks: Blocks, softmax: Softmax, state: Any
    ) -> Triple:
        q, k, v = qkv
        dq, dk, dv, readers = q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape), q.shape[1] // k.shape[1]
        mask = _mask(readers)
        for group in range(k.shape[1]):
            heads, plain = slice(group * readers, (group + 1) * readers), k[:, group].float().contiguous()
            keys, values = _with(plain, 1.0), _with(v[:, group], 1.0)
            dkeys, dvalues = lse.new_zeros(2, q.shape[2], len(k))
            for rows, tiles in _strips(blocks, len(mask)):
                count, dout, own = rows.stop - rows.start, grad[rows, heads].float(), q[rows, heads].float()
                queries = _with(own * (softmax.scale * LOG2E), lse[rows, heads] * -LOG2E)
                douts = _with(dout, -(dout * out[rows, heads]).sum(-1))
                queries_t, douts_t = (x.flatten(0, 1).T.contiguous() for x in (own, dout))
                total = lse.new_zeros(len(queries), q.shape[2])
                for tile in tiles:
                    weights = _times(queries, keys[tile].T)
                    if blocks.causal and tile is tiles[-1]:
                        _hide(weights, count, mask)
                    dvalues[:, tile].add_(_times(douts_t, weights.exp2_()))
                    dscores = _times(douts, values[tile].T).mul_(weights)
                    dkeys[:, tile].add_(_times(queries_t, dscores))
                    total.add_(_times(dscores, plain[tile]))
                dq[rows, heads] = total.mul_(softmax.scale).view(count, readers, -1)
            dk[:, group], dv[:, group] = dkeys.mul_(softmax.scale).T, dvalues.T
            del plain, keys, values, dkeys, dvalues  # or they would live on beside the next head's
        return dq, dk, dv
