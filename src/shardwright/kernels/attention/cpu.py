"""torch's fused CPU attention, behind the kernels' interface."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwright.kernels.attention import tiled
from shardwright.kernels.attention.geometry import Blocks
from shardwright.kernels.attention.tiled import Softmax, Tile, Triple, tiles
from shardwright.runtime import private

HALF = 256  # tokens in the shortest half


def _middle(q: Tensor) -> int:
    """Where a causal document is halved, or else 0. In half precision each merge would round again."""
    return 0 if q.is_meta or q.element_size() < 4 or len(q) < 2 * HALF else len(q) // (2 * HALF) * HALF


def _fused(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    if not (causal and (middle := _middle(q))):
        out, lse = private.cpu_attention(_batch(q), _batch(k), _batch(v), 0.0, causal, attn_mask=mask, scale=scale)
        return _unbatch(out), _unbatch(lse)
    early, late = slice(middle), slice(middle, None)
    first, first_lse = _fused(q[early], k[early], v[early], True, None, scale)
    near, near_lse = _fused(q[late], k[late], v[late], True, None, scale)
    far, far_lse = _fused(q[late], k[early], v[early], False, None, scale)
    near.lerp_(far, torch.sigmoid(far_lse - near_lse)[..., None])
    return torch.cat([first, near]), torch.cat([first_lse, torch.logaddexp(near_lse, far_lse)])


def _fused_backward(
    by_query: list[Tensor], k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, scale: float
) -> Any:
    """`by_query` are the output's gradient, q, the output and its log-sum-exp."""
    grad, q, out, lse = by_query
    if not (causal and (middle := _middle(q))):
        inputs = map(_batch, (grad, q, k, v, out, lse))
        return tuple(map(_unbatch, private.cpu_attention_backward(*inputs, 0.0, causal, attn_mask=mask, scale=scale)))
    early, late = ([x[part] for x in by_query] for part in (slice(middle), slice(middle, None)))
    first = _fused_backward(early, k[:middle], v[:middle], True, None, scale)
    near = _fused_backward(late, k[middle:], v[middle:], True, None, scale)
    for total, far in zip(
        (near[0], *first[1:]), _fused_backward(late, k[:middle], v[:middle], False, None, scale), strict=True
    ):
        total.add_(far)
    return tuple(map(torch.cat, zip(first, near, strict=True)))


class Cpu:
    """torch's fused CPU kernel. It has no windows, so those go in strips, each with a mask of its own size.

    It computes 512 keys at a time, masked or not. Halving a causal document again and again leaves less of that waste.
    """

    def _calls(self, q: Tensor, blocks: Blocks) -> Iterator[tuple[Tile, bool, Tensor | None]]:
        whole = blocks.reach is None
        for tile in tiles(blocks, blocks.queries.longest if whole else tiled.WINDOW_TILE_ROWS):
            hidden = None if whole else tile.hidden(q.device)
            mask = None if hidden is None else q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            yield tile, whole and blocks.causal, mask

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, softmax: Softmax) -> tuple[Tensor, Tensor, Any]:
        outs, lses = [], []
        for tile, causal, mask in self._calls(q, blocks):
            out, lse = _fused(q[tile.queries], k[tile.keys], v[tile.keys], causal, mask, softmax.scale)
            outs.append(out)
            lses.append(lse)
        return _joined(outs), _joined(lses), None

    def backward(
        self, grad: Tensor, qkv: Triple, out: Tensor, lse: Tensor, blocks: Blocks, softmax: Softmax, state: Any
    ) -> Triple:
        q, k, v = qkv
        dqs, dks, dvs = [], [], []
        if blocks.reach is not None:  # strips share keys
            dks, dvs = ([torch.zeros_like(x, dtype=lse.dtype)] for x in (k, v))
        for tile, causal, mask in self._calls(q, blocks):
            rows, columns = tile.queries, tile.keys
            by_query = [x[rows] for x in (grad, q, out, lse)]
            dq, dk, dv = _fused_backward(by_query, k[columns], v[columns], causal, mask, softmax.scale)
            dqs.append(dq)
            if blocks.reach is None:
                dks.append(dk)
                dvs.append(dv)
            else:
                dks[0][columns] += dk
                dvs[0][columns] += dv
        return _joined(dqs), _joined(dks), _joined(dvs)


def _batch(x: Tensor) -> Tensor:
    return x.transpose(0, 1)[None]


def _unbatch(x: Tensor) -> Tensor:
    return x[0].transpose(0, 1)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
