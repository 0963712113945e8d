"""torch's CUDA attention kernels, behind the kernels' interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn import attention

from shardwright.kernels.attention.geometry import Blocks
from shardwright.kernels.attention.tiled import Softmax, Triple
from shardwright.runtime import private

ROUND_LENGTH = 1024


def _lengths(blocks: Blocks, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    queries, keys = blocks.queries, blocks.keys
    return queries.device_offsets(device), keys.device_offsets(device), queries.longest, keys.longest


def _activate(implementation: str | None) -> None:
    if implementation != attention.current_flash_attention_impl():
        if implementation is None:
            attention.restore_flash_attention_impl()
        else:
            attention.activate_flash_attention_impl(implementation)


class Flash:
    """FlashAttention 2, in half precision only, in one call for all documents. It takes windows, dropout and GQA."""

    implementation: str | None = None

    @contextmanager
    def _active(self) -> Iterator[None]:
        """torch's switch holds for the whole process, whose other attention may need dropout, so it is set back."""
        before = attention.current_flash_attention_impl()
        try:
            _activate(self.implementation)
            yield
        finally:
            _activate(before)

    def _options(self, blocks: Blocks, softmax: Softmax) -> dict[str, Any]:
        if blocks.reach is None:
            return {"scale": softmax.scale}
        right = 0 if blocks.causal else -1
        return {"scale": softmax.scale, "window_size_left": blocks.reach, "window_size_right": right}

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, softmax: Softmax) -> tuple[Tensor, Tensor, Any]:
        sizes, options = _lengths(blocks, q.device), self._options(blocks, softmax)
        with self._active():
            out, lse, *state, _ = private.flash_attention(
                q, k, v, *sizes, softmax.dropout, blocks.causal, False, **options
            )
        return out, lse.T, state

    def backward(
        self, grad: Tensor, qkv: Triple, out: Tensor, lse: Tensor, blocks: Blocks, softmax: Softmax, state: Any
    ) -> Triple:
        tensors = grad.contiguous(), *qkv, out.contiguous(), lse.T.contiguous()
        sizes, options = _lengths(blocks, grad.device), self._options(blocks, softmax)
        with self._active():
            return private.flash_attention_backward(*tensors, *sizes, softmax.dropout, blocks.causal, *state, **options)


class Flash3(Flash):
    """FlashAttention 3, for Hopper. It takes no dropout."""

    implementation = "FA3"


class Flash4(Flash):
    """FlashAttention 4, for Hopper and Blackwell. It takes no dropout."""

    implementation = "FA4"


class Cudnn:
    """cuDNN's attention, a document at a time, since torch does not use its variable-length form. No windows."""

    @staticmethod
    def suits(blocks: Blocks) -> bool:
        """It builds a plan for each new shape, so it gets only lengths that will come again."""
        return not any(len(run) % ROUND_LENGTH for run in (*blocks.queries.runs, *blocks.keys.runs))

    def _documents(self, blocks: Blocks) -> Iterator[tuple[slice, slice]]:
        for rows, columns in zip(pairwise(blocks.queries.offsets), pairwise(blocks.keys.offsets), strict=True):
            yield slice(*rows), slice(*columns)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, softmax: Softmax) -> tuple[Tensor, Tensor, Any]:
        outs, lses, states = [], [], []
        for rows, columns in self._documents(blocks):
            inputs = map(_batch, (q[rows], k[columns], v[columns]))
            out, lse, *sizes, seed, offset, _ = private.cudnn_attention(
                *inputs, None, True, 0.0, blocks.causal, False, scale=softmax.scale
            )
            outs.append(out)
            lses.append(lse.flatten(2))
            states.append((lse.shape, seed, offset, None, *sizes))
        return _unbatched(outs), _unbatched(lses), states

    def backward(
        self, grad: Tensor, qkv: Triple, out: Tensor, lse: Tensor, blocks: Blocks, softmax: Softmax, state: Any
    ) -> Triple:
        (q, k, v), grads = qkv, []
        for (rows, columns), (shape, *rest) in zip(self._documents(blocks), state, strict=True):
            inputs = map(_batch, (grad[rows], q[rows], k[columns], v[columns], out[rows]))
            sums = lse[rows].T.contiguous().view(shape)
            grads.append(
                private.cudnn_attention_backward(*inputs, sums, *rest, 0.0, blocks.causal, scale=softmax.scale)
            )
        dq, dk, dv = map(_unbatched, map(list, zip(*grads, strict=True)))
        return dq, dk, dv


def _batch(x: Tensor) -> Tensor:
    """Contiguous, since cuDNN wants the same strides for the output and for its gradient."""
    return x.contiguous().transpose(0, 1)[None]


def _unbatched(parts: list[Tensor]) -> Tensor:
    parts = [x[0].transpose(0, 1) for x in parts]
    return parts[0] if len(parts) == 1 else torch.cat(parts)


class Efficient:
    """Memory-efficient attention, for float32, wide heads and old GPUs. It takes no windows, and repeats KV heads.

    Its backward allocates a workspace as if every document of a call were as long as the longest. So documents of
    like length go together, in calls that each need at most the workspace of twice all the tokens.
    """

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, softmax: Softmax) -> tuple[Tensor, Tensor, Any]:
        if len(calls := blocks.by_length()) == 1:
            return self._forward(q, k, v, blocks, softmax)
        out, lse, states = q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32), []
        for call in calls:
            rows, columns = call.queries.selector(q.device), call.keys.selector(q.device)
            out[rows], lse[rows], state = self._forward(q[rows], k[columns], v[columns], call, softmax)
            states.append(state)
        return out, lse, states

    def backward(
        self, grad: Tensor, qkv: Triple, out: Tensor, lse: Tensor, blocks: Blocks, softmax: Softmax, state: Any
    ) -> Triple:
        if grad.is_meta:
            return self._dry_run(grad, qkv, blocks)
        if len(calls := blocks.by_length()) == 1:
            return self._backward(grad, qkv, out, lse, blocks, softmax, state)
        (q, k, v), (dq, dk, dv) = qkv, (x.new_empty(x.shape) for x in qkv)
        for call, its_state in zip(calls, state, strict=True):
            rows, columns = call.queries.selector(q.device), call.keys.selector(q.device)
            inputs = grad[rows], (q[rows], k[columns], v[columns]), out[rows], lse[rows]
            dq[rows], dk[columns], dv[columns] = self._backward(*inputs, call, softmax, its_state)
        return dq, dk, dv

    def _dry_run(self, grad: Tensor, qkv: Triple, blocks: Blocks) -> Triple:
        """Allocates the most that a backward can, since a dry run does not know the documents."""
        accumulators = 3 if grad.itemsize == 2 and grad.shape[2] > 128 else 1  # of dq; or of dk and dv too
        _workspace = grad.new_empty(accumulators, blocks.padded_limit, *grad.shape[1:], dtype=torch.float32)
        _copies = grad.new_empty(8, *grad.shape)  # a call's five inputs, with KV heads repeated, and its three results
        dq, dk, dv = (x.new_empty(x.shape) for x in qkv)
        return dq, dk, dv

    def _inputs(self, q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
        repeats = q.shape[1] // k.shape[1]
        return [q.contiguous()[None], *(x.repeat_interleave(repeats, 1)[None] for x in (k, v))]

    def _places(self, blocks: Blocks, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Each query's place in the kernel's log-sum-exp, which is (documents, H, padded length)."""
        offsets = blocks.queries.device_offsets(device).long()
        rows = torch.arange(count, device=device)
        documents = torch.bucketize(rows, offsets, right=True) - 1
        return documents, rows - offsets[documents]

    def _forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, softmax: Softmax) -> tuple[Tensor, Tensor, Any]:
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

    def _backward(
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
