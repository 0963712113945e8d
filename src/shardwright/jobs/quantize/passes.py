"""A micro-batch's way through one block, as a coroutine that pauses just before each layer that is not yet solved."""

import contextvars
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

from greenlet import getcurrent, greenlet
from torch import Tensor, nn

from shardwright.families.hooks import Arguments, Slots, change_cached, first_of
from shardwright.formats.activations import Rounder
from shardwright.jobs.quantize.stack import Calls, Samples, Stack
from shardwright.runtime.memory.store import Handle

Rounders = Mapping[str, Rounder]  # by `<layer>.input`, `<attention>.k` and `<attention>.v`


@dataclass
class Flow:
    """A micro-batch's hidden states between two blocks."""

    samples: Samples
    hidden: Handle
    unquantized: Handle | None  # the same, in the original model
    calibrates: bool = True
    pauses: bool = False
    calls: tuple[Calls | None, Calls | None] = (None, None)  # for those two, where blocks share their arguments
    senses: bool = False  # whether it also measures the attention's sensitivity


class Arrival(NamedTuple):
    """What a paused pass is about to give a layer. `site` is that layer's place in the order of use."""

    site: int
    args: tuple[Tensor, ...]  # a layer's; or an attention's keys and values
    stream: Tensor | None  # the block's input, and all that has been added to it


class _Coroutine(greenlet):
    rounders: Rounders
    stream: Tensor | None


class Pass:
    """One micro-batch's forward through one block, which can be paused before a layer and resumed."""

    def __init__(
        self,
        stack: Stack,
        index: int,
        samples: Samples,
        hidden: Tensor,
        weights: Slots,
        rounders: Rounders,
        calls: Calls | None,
    ) -> None:
        self._running = partial(stack.running, samples, weights)
        with self._running():
            self._coroutine = _Coroutine(stack.block(index, samples, hidden.clone(), calls))  # it may be written to
            self._coroutine.gr_context = contextvars.copy_context()
        self._coroutine.rounders, self._coroutine.stream = rounders, None
        self._latest: Any = Arrival(-1, (), None)

    def following(self, stream: Tensor) -> "Pass":
        """Makes the pass track the residual stream, which starts as `stream`, and report it in each arrival."""
        self._coroutine.stream = stream
        return self

    def until(self, site: float) -> Arrival | None:
        """Runs up to a site and returns the arrival there, or None if this pass does not come by it."""
        with self._running():
            while not self._coroutine.dead and self._latest.site < site:
                self._latest = None
                self._latest = self._coroutine.switch()
        return None if self._coroutine.dead or self._latest.site != site else self._latest

    def output(self) -> Tensor:
        """Runs to the end of the block, and returns its output."""
        self.until(float("inf"))
        return self._latest

    def abandon(self) -> None:
        """Stops a paused pass and frees its activations."""
        if self._coroutine:
            self._coroutine.throw()


@contextmanager
def tapped(
    layers: Mapping[str, nn.Module],
    attentions: Mapping[str, nn.Module],
    sites: Mapping[str, int],
    branches: Iterable[nn.Module] = (),
) -> Iterator[None]:
    """Hooks a block so that passes pause before the layers of `sites`, and quantize the activations that they should.

    The outputs of `branches` are added to each pass's residual stream.
    """

    def arrive(name: str, args: tuple[Tensor, ...]) -> Rounders:
        current: Any = getcurrent()
        if name in sites:
            current.parent.switch(Arrival(sites[name], args, current.stream))
        return current.rounders

    def before_layer(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        bound = signature(module.forward).bind(*args, **kwargs).args if kwargs else args
        rounder = arrive(name, bound).get(f"{name}.input")
        return None if rounder is None else ((rounder(bound[0]),), {})

    def before_cache(name: str, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        rounders = arrive(name, (k, v))
        return (rounders[f"{name}.k"](k), rounders[f"{name}.v"](v)) if f"{name}.k" in rounders else (k, v)

    def after_branch(_: nn.Module, args: Any, output: Any) -> None:
        current: Any = getcurrent()
        if current.stream is not None:
            current.stream = current.stream + first_of(output)

    with ExitStack() as hooks:
        for name, module in layers.items():
            hooks.enter_context(module.register_forward_pre_hook(partial(before_layer, name), with_kwargs=True))
        for name, module in attentions.items():
            hooks.enter_context(change_cached(module, partial(before_cache, name)))
        for module in branches:
            hooks.enter_context(module.register_forward_hook(after_branch))
        yield
