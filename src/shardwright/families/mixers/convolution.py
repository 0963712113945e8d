"""A short causal convolution over packed documents that are spread over ranks.

The family's own function runs on the row as it lies. That is wrong only for the first few tokens of each run of
consecutive ones. Those are computed again from their true predecessors, which are all that moves between ranks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.families.context import Past, current
from shardwright.families.faster import functions
from shardwright.kernels import fused


def convolve(own: Callable[..., Tensor], x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Runs the family's causal convolution `own` within each packed document. x and the result are (1, C, T')."""
    if len(x) != 1:
        raise ShardwrightError("it convolves something besides the row of tokens")
    ours = functions.convolution(own, x, weight, *args, **kwargs)

    def run(rows: Tensor, unused: Tensor | None = None) -> Tensor:
        if ours is None:
            return own(rows.T[None], weight, *args, **kwargs).squeeze(0).T
        return ours(rows, unused, weight, *args, **kwargs)

    rows, reach = x.squeeze(0).T, (weight.shape[-1] - 1) * kwargs.get("dilation", 1)
    if (past := current().past) is not None:
        return _go_on(past, run, rows, reach).T[None]
    if (halo := current().tokens(rows).halo(reach)) is None:
        return run(rows).T[None]
    rows, windows = halo.fetch(rows)
    # A rank with no such token takes part in the backward's exchange all the same.
    mended = run(windows.flatten(0, 1))[reach :: reach + 1] if len(windows) else windows.sum(1)
    unused = halo.mask if ours is not None and fused.available(x.device) else None
    return _Overwrite.apply(run(rows, unused), halo.slots, mended, unused is not None).T[None]


def _go_on(past: Past, run: Callable[[Tensor], Tensor], rows: Tensor, reach: int) -> Tensor:
    """In the sampler, a sequence's state is its last `reach` inputs."""
    states, outs = past.states((reach, rows.shape[1]), rows.dtype), []
    for chunk in past.chunks:
        joined = torch.cat([states[chunk.source], rows[chunk.rows]])
        states[chunk.slot] = joined[len(joined) - reach :]
        outs.append(run(joined)[reach:])
    if len(past.slots):
        windows = torch.cat([states.index_select(0, past.sources), rows[past.decoding, None]], 1)
        states.index_copy_(0, past.slots, windows[:, 1:])
        outs.append(run(windows.flatten(0, 1))[reach :: reach + 1])
    return torch.cat(outs)


class _Overwrite(torch.autograd.Function):
    """Overwrites some rows in place, which keeps the layout in memory. Their old values get no gradient, so it does
    not matter if the convolution has saved them.
    """

    @staticmethod
    def forward(ctx: Any, out: Tensor, slots: Tensor, rows: Tensor, is_ignored: bool) -> Tensor:
        ctx.slots, ctx.is_ignored = slots, is_ignored
        return out.data.index_copy_(0, slots, rows.to(out.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad if ctx.is_ignored else grad.index_fill(0, ctx.slots, 0), None, grad.index_select(0, ctx.slots), None
