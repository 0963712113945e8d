"""Chooses a scale for each channel of an input, as SmoothQuant (Xiao et al., 2023) or AWQ (Lin et al., 2024) does."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwright.config.recipe import Group, Smoothing
from shardwright.errors import ShardwrightError
from shardwright.formats.numbers import Scaling
from shardwright.jobs.quantize import CALL, grid
from shardwright.jobs.quantize.feeds import Feed, Tensors
from shardwright.runtime.comm import collectives, control

STRENGTHS = [step / 10 for step in range(1, 10)]  # that AWQ tries, besides none
BEFORE_SOLVING = 0.2  # the search judges by rounding to nearest, and so suits no solver
SEARCHED_ROWS = 96  # of each weight
WIDEST = 64  # no channel is scaled by more than this beside the typical one, so that half types hold the result


class Channels(NamedTuple):
    """The sum of squares and the largest magnitude of each input channel, over all samples."""

    squares: Tensor
    peaks: Tensor


def observe(model: nn.Module, feeds: list[Feed], run: Callable[[], None]) -> list[Channels]:
    """Measures the channels of each feed's input, while every rank runs its samples. All ranks call it."""
    found = [torch.zeros(2, len(feed.channels), device=feed.channels.device) for feed in feeds]

    def add(totals: Tensor, _: nn.Module, args: tuple[Any, ...]) -> None:
        if len(x := args[0].flatten(0, -2).float()):
            totals[1] = totals[1].maximum(x.abs().amax(0))
            totals[0] += x.square().sum(0)

    with ExitStack() as hooks:
        for feed, totals in zip(feeds, found, strict=True):
            hooks.enter_context(model.get_submodule(feed.layers[0]).register_forward_pre_hook(partial(add, totals)))
        control.together(CALL, run)
    every = [collectives.all_gather(totals, collectives.everyone()) for totals in found]
    for feed, totals in zip(feeds, every, strict=True):
        if not totals.isfinite().all():
            raise ShardwrightError(f"the input of {feed.layers[0]} is not finite on these samples; try --dtype float32")
    return [Channels(totals[:, 0].sum(0), totals[:, 1].amax(0)) for totals in every]


def scales(step: Smoothing, feed: Feed, inputs: Channels, tensors: Tensors, groups: dict[str, Group]) -> Tensor:
    """Chooses a scale for each of the producer's channels. `groups` has the scheme of each quantized reader."""
    weights = {key: tensors[key].movedim(feed.readers[key], -1).flatten(0, -2) for key in groups}

    def pooled(x: Tensor, how: Any) -> Tensor:
        """Over the inputs that one channel makes, and then beside the typical channel."""
        x = how(x[feed.channels.argsort(stable=True)].view(feed.count, -1), 1)
        typical = x.sort().values[len(x) // 2].clamp(min=1e-20)
        return (x / typical).clamp(WIDEST**-2, WIDEST**2)

    def bounded(x: Tensor) -> Tensor:
        return x.clamp(1 / WIDEST, WIDEST)

    if step.method == "smoothquant":
        largest = torch.stack([w.abs().amax(0).float() for w in weights.values()]).amax(0)
        x, w = pooled(inputs.peaks, torch.amax), pooled(largest, torch.amax)
        return bounded(x**step.strength / w ** (1 - step.strength))

    samples = {key: w[:: -(-len(w) // SEARCHED_ROWS)].float() for key, w in weights.items()}
    # Each row counts alike, since each has scales of its own.
    shares = [
        (w / w.norm(dim=1, keepdim=True).clamp(min=1e-20)).square().sum(0) for w in map(Tensor.float, weights.values())
    ]
    x, w = (pooled(squares, torch.sum).sqrt() for squares in (inputs.squares, torch.stack(shares).sum(0)))
    if all(group.method != "rtn" for group in groups.values()):
        return bounded((x / w) ** BEFORE_SOLVING)

    def error(tried: Tensor) -> Tensor:
        total = tried.new_zeros(())
        for key, rows in samples.items():
            scaled, group = rows * tried[feed.channels], replace(groups[key], searched=False)
            size = group.weights.size if feed.readers[key] == -1 else None
            scaling = Scaling.of([scaled], group.weights, torch.float32)
            found = grid.fit(scaled, None, (1, size or rows.shape[1]), group, scaling)
            errors = (found.fake_quantize(scaled) - scaled) / tried[feed.channels]
            total += len(weights[key]) * errors.square_().mean(0) @ inputs.squares
        return total

    tries = torch.stack([bounded(x**a / w**b) for a in (0, *STRENGTHS) for b in (0, 0.5)])
    return tries[torch.stack(list(map(error, tries))).argmin()]
