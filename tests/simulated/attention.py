"""CUDA's attention operators and FlexAttention, stated directly, with the limits and layouts of the real ones."""

from itertools import pairwise
from types import SimpleNamespace

import torch

HALVES = (torch.bfloat16, torch.float16)


def _launch(name, *tensors):
    for x in tensors:
        assert not x.is_cpu, f"{name} needs its tensors on the device"
        assert x.stride(-1) == 1 or x.shape[-1] == 1, f"{name} needs a dense last dim"
    torch.ops.simulated.declare(f"kernel aten::{name}", list(tensors), [])
    return [torch.ops.simulated.on_host(x) for x in tensors]


def _result(value, like, dtype=None):
    made = like.new_empty(value.shape, dtype=dtype)
    torch.ops.simulated.declare("result", [], [made])
    torch.ops.simulated.on_host(made).copy_(value)
    return made


def _documents(q, k, q_borders, k_borders, most_q, most_k):
    assert q_borders.dtype == k_borders.dtype == torch.int32
    assert (q_borders[-1], k_borders[-1]) == (len(q), len(k))
    assert q_borders.diff().max() <= most_q and k_borders.diff().max() <= most_k
    for rows, columns in zip(pairwise(q_borders.tolist()), pairwise(k_borders.tolist()), strict=True):
        yield slice(*rows), slice(*columns)


class _Softmax:
    """`corner` is the key that a rectangle's diagonal goes through: the last for flash, and else the first."""

    def __init__(self, scale, left, right, corner, dropout=0.0, seed=0):
        self.scale, self.left, self.right, self.corner, self.dropout = scale, left, right, corner, dropout
        self.random = torch.Generator().manual_seed(seed)

    def scores(self, q, k):
        scores = torch.einsum("qhd,khd->hqk", q, k) * self.scale
        ahead = torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q)) * (self.corner == "last")
        if self.left is not None and self.left >= 0:
            scores.masked_fill_(ahead < -self.left, -torch.inf)
        if self.right is not None and self.right >= 0:
            scores.masked_fill_(ahead > self.right, -torch.inf)
        if not self.dropout:
            return scores, 1.0
        return scores, (torch.rand(scores.shape, generator=self.random) >= self.dropout) / (1 - self.dropout)

    def forward(self, q, k, v, documents):
        q, k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
        out, lse = torch.empty(q.shape), torch.empty(q.shape[1], len(q))
        for rows, columns in documents:
            scores, kept = self.scores(q[rows], k[columns])
            out[rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1) * kept, v[columns])
            lse[:, rows] = scores.logsumexp(-1)
        return out, lse

    def backward(self, grad, q, k, v, out, lse, documents):
        groups = k.shape[1]
        grad, out, q, k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (grad, out, q, k, v))
        dq, dk, dv = (torch.empty(x.shape) for x in (q, k, v))
        for rows, columns in documents:
            scores, kept = self.scores(q[rows], k[columns])
            weights = (scores - lse[:, rows, None]).exp()
            dv[columns] = torch.einsum("hqk,qhd->khd", weights * kept, grad[rows])
            dweights = torch.einsum("qhd,khd->hqk", grad[rows], v[columns]) * kept
            dscores = weights * (dweights - (grad[rows] * out[rows]).sum(-1).T[..., None]) * self.scale
            dq[rows] = torch.einsum("hqk,khd->qhd", dscores, k[columns])
            dk[columns] = torch.einsum("hqk,qhd->khd", dscores, q[rows])
        return dq, *(x.unflatten(1, (groups, -1)).sum(2) for x in (dk, dv))


def _flash_softmax(q, dropout, causal, seed, scale=None, window_size_left=None, window_size_right=None):
    assert q.dtype in HALVES, "FlashAttention only supports fp16 and bf16"
    assert q.shape[-1] <= 256 and q.shape[-1] % 8 == 0, "FlashAttention needs a head size of 8, 16, ... or 256"
    return _Softmax(scale, window_size_left, 0 if causal else window_size_right, "last", dropout, seed)


def _flash_forward(query, key, value, q_borders, k_borders, most_q, most_k, dropout, causal, debug, **options):
    q, k, v, *borders = _launch("_flash_attention_forward", query, key, value, q_borders, k_borders)
    seed = torch.randint(1 << 31, (2,), generator=torch.sim.generator) if dropout else torch.zeros(2, dtype=torch.long)
    softmax = _flash_softmax(q, dropout, causal, int(seed[0]), **options)
    out, lse = softmax.forward(q, k, v, _documents(q, k, *borders, most_q, most_k))
    state = _result(seed, query, torch.long)
    return _result(out, query), _result(lse, query, torch.float32), state, state.new_empty(()), query.new_empty(0)


def _flash_backward(*arguments, **options):
    *tensors, most_q, most_k, dropout, causal, state, _ = arguments
    grad, q, k, v, out, lse, *borders, seed = _launch("_flash_attention_backward", *tensors, state)
    assert lse.shape == (q.shape[1], len(q)) and lse.is_contiguous() and lse.dtype == torch.float32
    assert grad.dtype == out.dtype == q.dtype
    softmax = _flash_softmax(q, dropout, causal, int(seed[0]), **options)
    grads = softmax.backward(grad, q, k, v, out, lse, _documents(q, k, *borders, most_q, most_k))
    return tuple(_result(x, tensors[0]) for x in grads)


def _efficient_softmax(q, k, dropout, mask_type, scale):
    assert len(q) == 1 and q.shape[2] == k.shape[2], "it takes one row, and a KV head for each query head"
    assert q.dtype in (*HALVES, torch.float32) and q.stride(2) * q.itemsize % 16 == 0, "no kernel found to launch"
    assert not dropout, "its dropout is not simulated"
    return _Softmax(scale, None, 0 if mask_type else None, "last" if mask_type == 2 else "first")


def _efficient_forward(query, key, value, bias, q_borders, k_borders, most_q, most_k, dropout, mask_type, _, *, scale):
    q, k, v, *borders = _launch("_efficient_attention_forward", query, key, value, q_borders, k_borders)
    documents = list(_documents(q[0], k[0], *borders, most_q, most_k))
    out, lse = _efficient_softmax(q, k, dropout, mask_type, scale).forward(q[0], k[0], v[0], documents)
    padded = torch.full((len(documents), len(lse), -(-most_q // 32) * 32), torch.inf)
    for index, (rows, _) in enumerate(documents):
        padded[index, :, : rows.stop - rows.start] = lse[:, rows]
    seed = torch.zeros((), dtype=torch.long)
    return _result(out[None], query), _result(padded, query, torch.float32), seed, seed.clone(), most_q, most_k


def _efficient_backward(*arguments, scale):
    *inputs, _, output, q_borders, k_borders, most_q, most_k, sums, dropout, _, _, mask_type, _ = arguments
    grad, q, k, v, out, *borders, padded = _launch(
        "_efficient_attention_backward", *inputs, output, q_borders, k_borders, sums
    )
    assert out.is_contiguous() and padded.stride(1) % 8 == 0
    documents = list(_documents(q[0], k[0], *borders, most_q, most_k))
    # It sums dq in float32, and for wide heads in half precision dk and dv too, as if each document were the longest.
    lengths = [most_q, *[most_k] * 2 * (q.dtype in HALVES and q.shape[3] > 128)]
    rows = len(documents) * sum(-(-length // 128) * 128 for length in lengths)
    _workspace = output.new_empty(rows, *q.shape[2:], dtype=torch.float32)
    lse = torch.cat([padded[index, :, : rows.stop - rows.start] for index, (rows, _) in enumerate(documents)], 1)
    grads = _efficient_softmax(q, k, dropout, mask_type, scale).backward(
        grad[0], q[0], k[0], v[0], out[0], lse, documents
    )
    return *(_result(x[None], output) for x in grads), output.new_empty(0)


def _cudnn_softmax(q, k, v, dropout, causal, scale):
    assert q.dtype in HALVES and q.shape[-1] <= 128 and q.shape[-1] % 8 == 0 and not dropout and len(q) == 1
    return _Softmax(scale, None, 0 if causal else None, "first"), [(slice(None), slice(None))]


def _cudnn_forward(query, key, value, bias, with_lse, dropout=0.0, causal=False, debug=False, *, scale):
    q, k, v = _launch("_scaled_dot_product_cudnn_attention", query, key, value)
    softmax, whole = _cudnn_softmax(q, k, v, dropout, causal, scale)
    out, lse = softmax.forward(*(x[0].transpose(0, 1) for x in (q, k, v)), whole)
    seed, lse = query.new_zeros((), dtype=torch.long), _result(lse[None, :, :, None], query, torch.float32)
    return _result(out[None], query).transpose(1, 2), lse, None, None, q.shape[2], k.shape[2], seed, seed + 0, None


def _cudnn_backward(*arguments, scale):
    *tensors, lse = _launch("_scaled_dot_product_cudnn_attention_backward", *arguments[:6])
    assert tensors[0].stride() == tensors[4].stride() and lse.is_contiguous() and lse.ndim == 4
    softmax, whole = _cudnn_softmax(*tensors[1:4], *arguments[-2:], scale)
    grads = softmax.backward(*(x[0].transpose(0, 1) for x in tensors), lse[0, :, :, 0], whole)
    return tuple(_result(x[None], arguments[0]).transpose(1, 2) for x in grads)


OPERATORS = {
    "_scaled_dot_product_cudnn_attention": _cudnn_forward,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "_flash_attention_forward": _flash_forward,
    "_flash_attention_backward": _flash_backward,
    "_efficient_attention_forward": _efficient_forward,
    "_efficient_attention_backward": _efficient_backward,
}


def _listed(counts, indices):
    """(blocks, blocks), true where a block is among the first `counts` of its row."""
    assert counts.dtype == indices.dtype == torch.int32 and indices.is_contiguous()
    first = torch.arange(indices.shape[-1], device=counts.device) < counts[0, 0, :, None]
    return torch.zeros_like(first).scatter_(1, indices[0, 0].long(), first)


def flex(query, key, value, *, score_mod, block_mask, scale, enable_gqa, return_aux):
    """As the compiled kernel does, it visits only the blocks that are listed, and masks none that is called full."""
    width, mask = query.shape[-1], block_mask
    assert width >= 16 and query.dtype != torch.float64 and enable_gqa and return_aux.lse
    assert mask.seq_lengths == (query.shape[2], key.shape[2])
    torch.ops.simulated.declare("kernel flex_attention", [query, key, value], [])
    partial, full = _listed(mask.kv_num_blocks, mask.kv_indices), _listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    # The backward goes by the transposed lists.
    faults = (partial & full) | (partial != _listed(mask.q_num_blocks, mask.q_indices).T)
    faults |= full != _listed(mask.full_q_num_blocks, mask.full_q_indices).T
    assert not torch.ops.simulated.on_host(faults).any(), "the block mask contradicts itself"
    rows, columns = (torch.arange(x.shape[2], device=x.device) for x in (query, key))
    rows, zero, (height, breadth) = rows[:, None], rows.new_zeros(()), mask.BLOCK_SIZE
    partial, full = (blocks[rows // height, columns // breadth] for blocks in (partial, full))
    seen = full | (partial & mask.mask_mod(zero, zero, rows, columns))
    k, v = (x.float().repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = query.float() @ k.mT * scale
    scores = scores if score_mod is None else score_mod(scores, zero, zero, rows, columns)
    blind = ~seen.any(-1, keepdim=True)
    scores = scores.masked_fill(~seen & ~blind, -torch.inf)
    out = (scores.softmax(-1) @ v).masked_fill(blind, 0).to(query.dtype)
    return out, SimpleNamespace(lse=scores.logsumexp(-1).masked_fill(blind[:, 0], -torch.inf))
