"""FlexAttention, for what the variable-length kernels lack: soft caps, and windows in float32 or on very wide heads.

It is compiled for each shape, so both lengths are padded to one power of two. The block mask skips the padding.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask

from shardwright.kernels.attention.geometry import Blocks
from shardwright.kernels.attention.tiled import Softmax, Triple
from shardwright.runtime import accelerators, private
from shardwright.runtime.memory import transfer

BLOCK = 128  # queries and keys in a block of the mask
MOST_SHAPES = 512  # torch stops compiling a function after eight


def _key_ranges(blocks: Blocks, size: int) -> np.ndarray:
    """(2, size): the first and the last key of each query. Padding has none."""
    ranges = np.repeat(np.array([[size], [-1]], np.int32), size, 1)
    q_offsets, k_offsets = blocks.queries.offsets, blocks.keys.offsets
    for q0, q1, k0, k1 in zip(q_offsets, q_offsets[1:], k_offsets, k_offsets[1:], strict=False):
        level = np.arange(k0, k0 + q1 - q0)
        ranges[0, q0:q1] = k0 if blocks.reach is None else np.maximum(k0, level - blocks.reach)
        ranges[1, q0:q1] = level if blocks.causal else k1 - 1
    return ranges


def _listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks of each row are chosen, and their indices first."""
    chosen = chosen.to(torch.int32)[None, None]
    return chosen.sum(-1, dtype=torch.int32), chosen.argsort(dim=-1, descending=True, stable=True).to(torch.int32)


def block_mask(blocks: Blocks, device: torch.device) -> BlockMask:
    """Returns FlexAttention's mask, made from each block's extremes. `create_block_mask` would try every pair."""
    if "flex" not in blocks.masks:
        size = max(BLOCK, 1 << (max(blocks.queries.offsets[-1], blocks.keys.offsets[-1]) - 1).bit_length())
        first, last = (transfer.upload(row, device) for row in _key_ranges(blocks, size))
        (earliest, common_first), (common_last, latest) = (
            x.view(-1, BLOCK).aminmax(dim=1, keepdim=True) for x in (first, last)
        )
        starts = torch.arange(0, size, BLOCK, device=device)
        full = (starts >= common_first) & (starts + BLOCK - 1 <= common_last)
        partial = (starts + BLOCK > earliest) & (starts <= latest) & ~full
        blocks.masks["flex"] = BlockMask.from_kv_blocks(
            *_listed(partial),
            *_listed(full),
            BLOCK_SIZE=BLOCK,
            mask_mod=lambda row, head, query, key: (key >= first[query]) & (key <= last[query]),
            seq_lengths=(size, size),
        )
    return blocks.masks["flex"]


class Flex:
    """FlexAttention behind the kernels' interface.

    It takes no dropout. Its backward runs the forward again, since the public call takes no outside log-sum-exp.
    """

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, softmax: Softmax) -> tuple[Tensor, Tensor, Any]:
        mask, cap = block_mask(blocks, q.device), softmax.softcap
        padded = [torch.nn.functional.pad(x, (0, 0, 0, 0, 0, mask.seq_lengths[0] - len(x))) for x in (q, k, v)]
        compiled = accelerators.of(q.device.type).flex_attention
        assert compiled is not None
        with private.compiling_up_to(MOST_SHAPES):
            out, extra = compiled()(
                *(x.contiguous().transpose(0, 1)[None] for x in padded),
                score_mod=(lambda score, row, head, query, key: torch.tanh(score / cap) * cap) if cap else None,
                block_mask=mask,
                scale=softmax.scale,
                enable_gqa=True,
                return_aux=AuxRequest(lse=True),
            )
        return out[0].transpose(0, 1)[: len(q)], extra.lse[0].T[: len(q)], None

    def backward(
        self, grad: Tensor, qkv: Triple, out: Tensor, lse: Tensor, blocks: Blocks, softmax: Softmax, state: Any
    ) -> Triple:
        q, k, v = (x.detach().requires_grad_() for x in qkv)
        with torch.enable_grad():
            part, part_lse, _ = self.forward(q, k, v, blocks, softmax)
        # The whole output is the sum over such parts of part * exp(part_lse - lse).
        shared = grad * (part_lse.detach() - lse).exp()[..., None]
        dlse = (shared * (part.detach().to(lse.dtype) - out)).sum(-1)
        dq, dk, dv = torch.autograd.grad([part, part_lse], [q, k, v], [shared.to(part.dtype), dlse])
        return dq, dk, dv
