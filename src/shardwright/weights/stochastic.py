"""Stochastic rounding of float32 weights to 16 bits.

A fine-tune often moves a weight by less than half the gap between two bfloat16 values, so rounding to the nearest one
gives back the weight that training began with. Rounding up with a probability equal to the distance covered keeps the
update in expectation, and the errors of a row's weights cancel in its products.
"""

import numpy as np
import torch
from torch import Tensor

from shardwright.runtime import seeds

SLAB = 1 << 17  # values at a time, which stay in the processor's cache
EXPONENT_BITS = 0x7F800000


def rounded(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Rounds a whole tensor on the host to `dtype`. Values that the type holds exactly do not change.

    Each value's random number depends only on `name` and its index, so the result is the same under any layout.
    """
    if dtype not in (torch.bfloat16, torch.float16) or tensor.dtype == dtype:
        return tensor.to(dtype)
    out, info = torch.empty(tensor.shape, dtype=dtype, device="cpu"), torch.finfo(dtype)
    stream = np.random.PCG64(seeds.derive("rounding", name))
    for given, result in zip(tensor.reshape(-1).split(SLAB), out.view(-1).split(SLAB), strict=True):
        values = given.float()
        power = (values.view(torch.int32) & EXPONENT_BITS).view(torch.float32)
        gap = power.clamp_(info.smallest_normal, 2.0**127).mul_(info.eps)  # between neighbours in `dtype`
        steps = values.abs().div_(gap)
        below = steps.floor()
        draws = stream.random_raw(-(-len(values) // 4)).astype("<u8", copy=False).view("<u2")[: len(values)]
        goes_up = torch.from_numpy(draws.astype(np.float32)) < steps.sub_(below).mul_(1 << 16)
        result.copy_(below.add_(goes_up).mul_(gap).copysign_(values))
    return out
