"""torch's fused CPU attention, behind the kernels' interface."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwright.kernels.attention import tiled
from shardwright.kernels.attention.geometry import Blocks
from shardwright.kernels.attention.merge import merge
from shardwright.kernels.attention.tiled import Softmax, Tile, Triple, tiles
from shardwright.runtime import private

HALF = 128  # tokens in the shortest half
LONGEST_HALVED = 2048  # tokens. Past that the halves gain little, and their gradients would raise the peak of memory


def halves(rows: slice) -> Iterator[tuple[slice, slice]]:
    """Cuts a causal document into (queries, keys): squares on the diagonal, each before the rectangles of its rows."""
    length = rows.stop - rows.start
    if length < 2 * HALF:
        yield rows, rows
        return
    middle = rows.start + round(length / (2 * HALF)) * HALF
    early, late = slice(rows.start, middle), slice(middle, rows.stop)
    yield from halves(early)
    yield from halves(late)
    yield late, early


def is_halved(q: Tensor, causal: bool) -> bool:
    """Returns whether a document runs in halves. In half precision, each of their merges would round again."""
    return causal and q.itemsize >= 4 and 2 * HALF <= len(q) <= LONGEST_HALVED


def _forward(qkv: Triple, causal: bool, mask: Tensor | None, scale: float) -> tuple[Tensor, ...]:
    return tuple(map(_unbatch, private.cpu_attention(*map(_batch, qkv), 0.0, causal, attn_mask=mask, scale=scale)))


def _forward_in_halves(qkv: Triple, scale: float) -> tuple[Tensor, ...]:
    q, k, v = qkv
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2])
    for rows, keys in halves(slice(0, len(q))):
        part, part_lse = _forward((q[rows], k[keys], v[keys]), rows == keys, None, scale)
        if rows == keys:
            out[rows], lse[rows] = part, part_lse
        else:
            merge(out, lse, part, part_lse, rows)
    return out, lse


def _backward(qkv: Triple, after: Triple, causal: bool, mask: Tensor | None, scale: float) -> tuple[Tensor, ...]:
    """`after` holds the output's gradient, the output and its log-sum-exp."""
    inputs = map(_batch, (after[0], *qkv, *after[1:]))
    return tuple(map(_unbatch, private.cpu_attention_backward(*inputs, 0.0, causal, attn_mask=mask, scale=scale)))


def _backward_in_halves(qkv: Triple, after: Triple, scale: float) -> tuple[Tensor, ...]:
    (q, k, v), (grad, out, lse) = qkv, after
    dq, dk, dv = (x.new_zeros(x.shape) for x in qkv)
    for rows, keys in halves(slice(0, len(q))):
        parts = _backward((q[rows], k[keys], v[keys]), (grad[rows], out[rows], lse[rows]), rows == keys, None, scale)
        for total, part in zip((dq[rows], dk[keys], dv[keys]), parts, strict=True):
            total.add_(part)
    return dq, dk, dv


class Cpu:
    """torch's fused CPU kernel. It has no sliding windows, so those run in strips of queries, each with a mask.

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
            qkv, scale = (q[tile.queries], k[tile.keys], v[tile.keys]), softmax.scale
            out, lse = (
                _forward_in_halves(qkv, scale) if is_halved(qkv[0], causal) else _forward(qkv, causal, mask, scale)
            )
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
            own, after = (q[rows], k[columns], v[columns]), (grad[rows], out[rows], lse[rows])
            if is_halved(own[0], causal):
                dq, dk, dv = _backward_in_halves(own, after, softmax.scale)
            else:
                dq, dk, dv = _backward(own, after, causal, mask, softmax.scale)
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
