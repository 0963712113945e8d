"""torch's fused CPU attention, behind the kernels' interface."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from shardwright.kernels.attention import tiled
from shardwright.kernels.attention.geometry import Blocks
from shardwright.kernels.attention.tiled import Softmax, Tile, Triple, tiles
from shardwright.runtime import private


class Cpu:
    """torch's fused CPU kernel. It has no sliding windows, so those run in strips of queries, each with a mask."""

    def _calls(self, q: Tensor, blocks: Blocks) -> Iterator[tuple[Tile, bool, Tensor | None]]:
        whole = blocks.reach is None
        for tile in tiles(blocks, blocks.queries.longest if whole else tiled.WINDOW_TILE_ROWS):
            hidden = None if whole else tile.hidden(q.device)
            mask = None if hidden is None else q.new_zeros(hidden.shape).masked_fill_(hidden, -torch.inf)
            yield tile, whole and blocks.causal, mask

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, softmax: Softmax) -> tuple[Tensor, Tensor, Any]:
        outs, lses = [], []
        for tile, causal, mask in self._calls(q, blocks):
            inputs = map(_batch, (q[tile.queries], k[tile.keys], v[tile.keys]))
            out, lse = private.cpu_attention(*inputs, 0.0, causal, attn_mask=mask, scale=softmax.scale)
            outs.append(_unbatch(out))
            lses.append(_unbatch(lse))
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
            inputs = map(_batch, (grad[rows], q[rows], k[columns], v[columns], out[rows], lse[rows]))
            grads = private.cpu_attention_backward(*inputs, 0.0, causal, attn_mask=mask, scale=softmax.scale)
            dq, dk, dv = map(_unbatch, grads)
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
