"""A short causal convolution over packed documents that are spread over ranks.

The family's own function runs on the row as it lies. That is wrong only for the first few tokens of each run of
consecutive ones. Those are computed again from their true predecessors, which are all that moves between ranks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.families import faster
from shardwright.families.context import current


def convolve(own: Callable[..., Tensor], x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Runs the family's causal convolution `own` within each packed document. x and the result are (1, C, T')."""
    if len(x) != 1:
        raise ShardwrightError("it convolves something besides the row of tokens")
    own = faster.convolution(own, x, weight, *args, **kwargs)
    rows, reach = x[0].T, (weight.shape[-1] - 1) * kwargs.get("dilation", 1)
    out, halo = own(x, weight, *args, **kwargs), current().tokens(rows).halo(reach)
    if halo is None:
        return out
    windows = halo.fetch(rows)
    if not len(windows):  # this rank's part in the backward's exchange hangs on its result all the same
        return out + windows.sum()
    mended = own(windows.flatten(0, 1).T[None], weight, *args, **kwargs)[:, :, reach :: reach + 1]
    return torch.index_copy(out, 2, halo.slots, mended)
