"""Stochastic rounding of float32 weights to 16 bits.

A fine-tune often moves a weight by less than half the gap between two bfloat16 values, so rounding to the nearest one
gives back the weight that training began with. Rounding up with a probability equal to the distance covered keeps the
update in expectation, and the errors of a row's weights cancel in its products.
"""

import numpy as np
import torch
from torch import Tensor

from shardwright.runtime import seeds

SLAB = 1 << 16  # values at a time, which stay in the processor's cache


def rounded(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Rounds a whole tensor on the host to `dtype`. Values that the type holds exactly do not change.

    Each value's random number depends only on `name` and its index, so the result is the same under any layout.
    """
    if dtype not in (torch.bfloat16, torch.float16) or tensor.dtype == dtype:
        return tensor.to(dtype)
    # In NumPy, since torch's threads would meet after each small operation, while the other ranks hold the cores.
    values, stream = tensor.detach().float().reshape(-1).numpy(), np.random.PCG64(seeds.derive("rounding", name))
    bits, round_slab = np.empty(len(values), np.uint16), _to_bfloat16 if dtype == torch.bfloat16 else _to_float16
    for start in range(0, len(values), SLAB):
        slab = values[start : start + SLAB]
        draws = stream.random_raw(-(-len(slab) // 4)).astype("<u8", copy=False).view("<u2")[: len(slab)]
        bits[start : start + SLAB] = round_slab(slab, draws)
    return torch.from_numpy(bits).view(dtype).view(tensor.shape)


def _to_bfloat16(values: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """bfloat16 is the upper half of a float32, into which the lower half carries with just the right probability."""
    return np.where(np.isnan(values), np.uint32(0x7FC00000), values.view(np.uint32) + draws) >> 16


def _to_float16(values: np.ndarray, draws: np.ndarray) -> np.ndarray:
    info = np.finfo(np.float16)
    power = (values.view(np.uint32) & 0x7F800000).view(np.float32)  # of two, at or below each value's size
    gap = power.clip(np.float32(info.smallest_normal), np.float32(info.max)) * np.float32(info.eps)
    fraction, below = np.modf(np.abs(values) / gap)
    return np.copysign((below + (draws < fraction * 65536)) * gap, values).astype(np.float16).view(np.uint16)
