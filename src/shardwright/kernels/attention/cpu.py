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


def _halves(rows: slice) -> Iterator[tuple[slice, slice]]:
    """A causal document as (queries, keys): squares on the diagonal, each before the rectangles that share its rows."""
    length = rows.stop - rows.start
    if length < 2 * HALF:
        yield rows, rows
        return
    middle = rows.start + length // (2 * HALF) * HALF
    early, late = slice(rows.start, middle), slice(middle, rows.stop)
    yield from _halves(early)
    yield from _halves(late)
    yield late, early


def _is_halved(q: Tensor, causal: bool) -> bool:
    """In half precision each merge would round again."""
    return causal and not q.is_meta and q.element_size() >= 4 and len(q) >= 2 * HALF


def _call(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    out, lse = private.cpu_attention(_batch(q), _batch(k), _batch(v), 0.0, causal, attn_mask=mask, scale=scale)
    return _unbatch(out), _unbatch(lse)


def _fused(q: Tensor, k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, scale: float) -> tuple[Tensor, Tensor]:
    if not _is_halved(q, causal):
        return _call(q, k, v, causal, mask, scale)
    out, lse = q.new_empty(q.shape), q.new_empty(q.shape[:2])
    for rows, keys in _halves(slice(0, len(q))):
        part, part_lse = _call(q[rows], k[keys], v[keys], rows == keys, None, scale)
        if rows == keys:
            out[rows], lse[rows] = part, part_lse
        else:
            out[rows].lerp_(part, torch.sigmoid(part_lse - lse[rows])[..., None])
            lse[rows] = torch.logaddexp(lse[rows], part_lse)
    return out, lse


def _call_backward(
    by_query: list[Tensor], k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, scale: float
) -> Any:
    """`by_query` are the output's gradient, q, the output and its log-sum-exp."""
    grad, q, out, lse = by_query
    inputs = map(_batch, (grad, q, k, v, out, lse))
    return tuple(map(_unbatch, private.cpu_attention_backward(*inputs, 0.0, causal, attn_mask=mask, scale=scale)))


def _fused_backward(
    by_query: list[Tensor], k: Tensor, v: Tensor, causal: bool, mask: Tensor | None, scale: float
) -> Any:
    if not _is_halved(q := by_query[1], causal):
        return _call_backward(by_query, k, v, causal, mask, scale)
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    for rows, keys in _halves(slice(0, len(q))):
        parts = _call_backward([x[rows] for x in by_query], k[keys], v[keys], rows == keys, None, scale)
        for total, part in zip((dq[rows], dk[keys], dv[keys]), parts, strict=True):
            (total.copy_ if rows == keys else total.add_)(part)
        del parts, part  # or they would live on beside the next call's
    return dq, dk, dv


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
