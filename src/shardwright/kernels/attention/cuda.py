"""torch's variable-length CUDA kernels: one call for all the documents of a micro-batch."""

from typing import Any

import torch
from torch import Tensor

from shardwright.kernels.attention.geometry import Blocks
from shardwright.kernels.attention.tiled import Softmax, Triple
from shardwright.runtime import private


def _lengths(blocks: Blocks, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    queries, keys = blocks.queries, blocks.keys
    return queries.device_offsets(device), keys.device_offsets(device), queries.longest, keys.longest


class Flash:
    """Flash attention, in half precision only. It takes windows, dropout and grouped heads as they are."""

    def _options(self, blocks: Blocks, softmax: Softmax) -> dict[str, Any]:
        if blocks.reach is None:
            return {"scale": softmax.scale}
        right = 0 if blocks.causal else -1
        return {"scale": softmax.scale, "window_size_left": blocks.reach, "window_size_right": right}

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, softmax: Softmax) -> tuple[Tensor, Tensor, Any]:
        out, lse, *state, _ = private.flash_attention(
            q,
            k,
            v,
            *_lengths(blocks, q.device),
            softmax.dropout,
            blocks.causal,
            False,
            **self._options(blocks, softmax),
        )
        return out, lse.T, state

    def backward(
        self, grad: Tensor, qkv: Triple, out: Tensor, lse: Tensor, blocks: Blocks, softmax: Softmax, state: Any
    ) -> Triple:
        return private.flash_attention_backward(
            grad.contiguous(),
            *qkv,
            out.contiguous(),
            lse.T.contiguous(),
            *_lengths(blocks, grad.device),
            softmax.dropout,
            blocks.causal,
            *state,
            **self._options(blocks, softmax),
        )


class Efficient:
    """Memory-efficient attention, for float32 and old GPUs. It takes no windows, and repeats grouped KV heads."""

    def _inputs(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        repeats = q.shape[1] // k.shape[1]
        return [q.contiguous()[None], *(x.repeat_interleave(repeats, 1)[None] for x in (k, v))]

    def _places(self, blocks: Blocks, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Each query's place in the kernel's log-sum-exp, which is (documents, H, padded length)."""
        offsets = blocks.queries.device_offsets(device).long()
        rows = torch.arange(count, device=device)
        documents = torch.bucketize(rows, offsets, right=True) - 1
        return documents, rows - offsets[documents]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, softmax: Softmax) -> tuple[Tensor, Tensor, Any]:
        out, lse, seed, offset, *_ = private.efficient_attention(
            *self._inputs(q, k, v),
            None,
            *_lengths(blocks, q.device),
            0.0,
            int(blocks.causal),
            True,
            scale=softmax.scale,
        )
        documents, rows = self._places(blocks, len(q), q.device)
        return out[0], lse[documents, :, rows], (lse.shape, seed, offset)

    def backward(
        self, grad: Tensor, qkv: Triple, out: Tensor, lse: Tensor, blocks: Blocks, softmax: Softmax, state: Any
    ) -> Triple:
        shape, seed, offset = state
        padded = lse.new_full(shape, torch.inf)
        documents, rows = self._places(blocks, len(grad), grad.device)
        padded[documents, :, rows] = lse
        dq, dk, dv, _ = private.efficient_attention_backward(
            grad.contiguous()[None],
            *self._inputs(*qkv),
            None,
            out.contiguous()[None],
            *_lengths(blocks, grad.device),
            padded,
            0.0,
            seed,
            offset,
            int(blocks.causal),
            False,
            scale=softmax.scale,
        )
        groups = (qkv[1].shape[1], -1)
        return dq[0], dk[0].unflatten(1, groups).sum(2), dv[0].unflatten(1, groups).sum(2)
