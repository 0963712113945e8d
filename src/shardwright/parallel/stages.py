"""Pipeline stages: which blocks a rank holds, and how the model's own forward runs just those.

Every stage calls the whole model, so positions and masks come from the model's own code. Other stages' blocks pass
their input through, and other stages' parameters are replaced by zeros that take no memory.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.parallel.anatomy import Anatomy, first_of, hidden_of, with_hidden
from shardwright.parallel.mesh import share
from shardwright.parallel.regions import features
from shardwright.runtime import private


def balance(anatomy: Anatomy, stages: int) -> list[range]:
    """Blocks for each stage, so that the slowest does the least. Work is counted in weights that multiply a token."""
    blocks = list(anatomy.blocks.values())
    if stages == 1:
        return [range(len(blocks))]
    if len(blocks) < stages:
        raise ShardwrightError(
            f"pp={stages} needs a layer for each stage, and the model has {len(blocks)}; use fewer stages"
        )
    block = sum(p.numel() for b in blocks for p in b.parameters()) / len(blocks)
    inputs, outputs = features(anatomy.head)
    head = inputs * outputs / block

    def slowest(last: int) -> float:
        return max(last + head, -(-(len(blocks) - last) // (stages - 1)))

    last = min(range(len(blocks) - stages + 1, 0, -1), key=slowest)
    starts = [share(len(blocks) - last, stages - 1, index).start for index in range(stages - 1)]
    return [range(a, b) for a, b in pairwise([*starts, len(blocks) - last, len(blocks)])]


def hollow_out(
    owners: list[tuple[nn.Module, str]], dtype: torch.dtype, device: torch.device, shape: torch.Size
) -> None:
    for module, name in owners:
        del private.parameter_slots(module)[name]
        setattr(module, name, torch.zeros((), dtype=dtype, device=device).expand(shape))


def pass_through(block: nn.Module, outputs: int | None) -> None:
    """`outputs` is the length of the tuple that the block returns, or None for a bare tensor."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        hidden = hidden_of(args, kwargs)
        return hidden if outputs is None else (hidden, *[None] * (outputs - 1))

    block.forward = forward  # type: ignore[method-assign]


class StageDone(Exception):
    """Leaves the model's forward after a stage's last block."""

    def __init__(self, hidden: Tensor) -> None:
        self.hidden = hidden


@contextmanager
def between(blocks: list[nn.Module], received: Tensor | None, stop: bool) -> Iterator[None]:
    """Feeds `received` to the first of a stage's blocks, and if `stop`, raises StageDone after the last."""

    def feed(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        assert received is not None
        return with_hidden(args, kwargs, received.clone())  # a block may write to its input

    def leave(_: nn.Module, args: Any, output: Any) -> None:
        raise StageDone(first_of(output))

    with ExitStack() as hooks:
        if received is not None:
            hooks.enter_context(blocks[0].register_forward_pre_hook(feed, with_kwargs=True, prepend=True))
        if stop:
            hooks.enter_context(blocks[-1].register_forward_hook(leave))
        yield
