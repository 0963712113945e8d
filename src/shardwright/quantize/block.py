"""Quantizes one block in one pass. Each layer is solved for the input that it gets from layers already quantized.

Every micro-batch is a coroutine that pauses just before a layer that is not yet solved. When all have arrived, the
layer is solved and swapped in, and they go on. A micro-batch that there is no room to keep paused starts over.
"""

import contextvars
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor, nn
from torch.nn.functional import linear

from shardwright.families import internals
from shardwright.families.hooks import Slots
from shardwright.families.internals import Conv1D
from shardwright.families.spec import is_stacked
from shardwright.quantize import matrix, solver
from shardwright.quantize.settings import LayerReport
from shardwright.quantize.stack import Samples, Stack
from shardwright.quantize.targets import Targets, weights_of
from shardwright.runtime.comm import control
from shardwright.runtime.memory.store import Handle, OffloadStore
from shardwright.weights.formats import Quantized


@dataclass
class Flow:
    """A micro-batch's hidden states between two blocks."""

    samples: Samples
    hidden: Handle
    unquantized: Handle | None  # the same, in the original model
    calibrates: bool = True
    pauses: bool = False


class _Pass:
    def __init__(self, stack: Stack, index: int, samples: Samples, hidden: Handle, weights: Slots) -> None:
        self._running = partial(stack.running, samples, weights)
        with self._running():
            self._coroutine = greenlet(stack.block(index, samples, hidden().clone()))  # a block may write to it
            self._coroutine.gr_context = contextvars.copy_context()
        self._latest: Any = (-1, ())

    def until(self, site: float) -> tuple[Tensor, ...] | None:
        """The arguments of that site, or None if this pass does not come by it."""
        with self._running():
            while not self._coroutine.dead and self._latest[0] < site:
                self._latest = None
                self._latest = self._coroutine.switch()
        return None if self._coroutine.dead or self._latest[0] != site else self._latest[1]

    def output(self) -> Tensor:
        self.until(float("inf"))
        return self._latest

    def abandon(self) -> None:
        if self._coroutine:
            self._coroutine.throw()


class Block:
    def __init__(
        self, stack: Stack, targets: Targets, index: int, tensors: dict[str, Tensor], store: OffloadStore
    ) -> None:
        self._stack, self._recipe, self._index = stack, targets.recipe, index
        self._tensors, self._store = tensors, store
        prefix = f"{list(stack.spec.blocks)[index]}."
        self._modules = {name: module for name, module in targets.modules.items() if name.startswith(prefix)}
        self._original = stack.slots(tensors)
        self._current = dict(self._original)
        self._paused: dict[int, list[_Pass]] = {}
        self.results: dict[str, list[Quantized]] = {}  # by weight; one for each expert
        self.reports: list[LayerReport] = []

    def restore(self, dequantized: dict[str, Tensor]) -> None:
        self._current.update(self._stack.slots(dequantized))

    def advance(self, flows: list[Flow]) -> None:
        """Takes the flows to the other side of the block."""
        for flow in flows:
            first, *others = self._paused.pop(id(flow), None) or self._passes(flow)
            flow.hidden = self._store.put(first.output())
            flow.unquantized = self._store.put(others[0].output()) if others else None

    def _passes(self, flow: Flow) -> list[_Pass]:
        sides = [(flow.hidden, self._current), (flow.unquantized, self._original)]
        return [_Pass(self._stack, self._index, flow.samples, kept, weights) for kept, weights in sides if kept]

    def quantize(self, flows: list[Flow], trial: Flow, loops: solver.Loops) -> None:
        """All ranks call it. `trial` is a few tokens that all have, and shows which layers share an input."""
        sites = control.gather("sw.quantize", self._sites(trial), patient=True)[0]
        with ExitStack() as hooks:
            for site, names in enumerate(sites):
                for module in (self._modules[name] for name in names):
                    hooks.enter_context(module.register_forward_pre_hook(partial(_pause, site), with_kwargs=True))
            for site, names in enumerate(sites):
                arrivals = self._arrivals(site, [flow for flow in flows if flow.calibrates])
                if is_stacked(self._modules[names[0]]):
                    self._solve_experts(names[0], arrivals, loops)
                else:
                    self._solve_linears(names, arrivals, loops)

    def _sites(self, trial: Flow) -> list[list[str]]:
        """The layers in the order of their use, with those of one input together."""
        seen: dict[str, Tensor | None] = {}

        def record(name: str, module: nn.Module, args: tuple[Any, ...]) -> None:
            seen.setdefault(name, args[0] if args and isinstance(module, nn.Linear) else None)

        with ExitStack() as hooks:
            for name, module in self._modules.items():
                hooks.enter_context(module.register_forward_pre_hook(partial(record, name)))
            self._passes(trial)[0].output()
        sites: dict[object, list[str]] = {}
        for name, x in seen.items():
            sites.setdefault(name if x is None else (id(x), self._tensors[f"{name}.weight"].dtype), []).append(name)
        order, after = list(sites.values()), 0
        for name in self._modules:  # one that the trial did not reach follows the one that is defined before it
            if name not in seen:
                order.insert(after, [name])
            after = 1 + next(index for index, names in enumerate(order) if name in names)
        return order

    def _arrivals(self, site: int, flows: list[Flow]) -> Iterator[tuple[tuple[Tensor, ...], Tensor | None]]:
        for flow in flows:
            passes = self._paused.get(id(flow)) or self._passes(flow)
            args, *others = (one.until(site) for one in passes)
            if flow.pauses:
                self._paused[id(flow)] = passes
            else:
                for one in passes:
                    one.abandon()
            if args is not None:
                yield args, others[0][0] if others and others[0] else None

    def _solve_linears(self, names: list[str], arrivals: Iterator[Any], loops: solver.Loops) -> None:
        weights = {name: self._tensors[f"{name}.weight"] for name in names}
        inputs = ((args[0], unquantized) for args, unquantized in arrivals)
        results = matrix.quantize(weights, isinstance(self._modules[names[0]], Conv1D), inputs, self._recipe, loops)
        for name, (result, report) in zip(names, results, strict=True):
            slot = self._modules[name], "weight"
            self._current[slot] = result.dequantized(self._current[slot].dtype)
            self.results[f"{name}.weight"] = [result]
            self.reports.append(report)

    def _solve_experts(self, name: str, arrivals: Iterator[Any], loops: solver.Loops) -> None:
        """An expert at a time, on the tokens that are routed to it, so that one Hessian exists at once."""
        module: Any = self._modules[name]
        put = self._store.put
        routed = control.together(
            "sw.quantize",
            lambda: [
                (put(args[0].flatten(0, -2)), None if y is None else put(y.flatten(0, -2)), args[1].flatten(0, -2))
                for args, y in arrivals
            ],
        )
        paths = weights_of(name, module)
        up, down = ((module, path.rpartition(".")[2]) for path in paths)
        activate = internals.expert_activation(module)

        def inputs(expert: int, inner: bool) -> Iterator[tuple[Tensor, Tensor | None]]:
            for hidden, unquantized, chosen in routed:
                if len(rows := (chosen == expert).any(1).nonzero()[:, 0]):
                    x, y = hidden()[rows], None if unquantized is None else unquantized()[rows]
                    if inner:
                        x = activate(linear(x, self._current[up][expert]))
                        y = None if y is None else activate(linear(y, self._original[up][expert]))
                    yield x, y

        for path, slot in zip(paths, (up, down), strict=True):
            self._current[slot], self.results[path] = torch.empty_like(self._current[slot]), []
            for expert, weight in enumerate(self._tensors[path]):
                weights = {f"{name}.{expert}.{slot[1]}": weight}
                ((result, report),) = matrix.quantize(weights, False, inputs(expert, slot is down), self._recipe, loops)
                self._current[slot][expert] = result.dequantized(self._current[slot].dtype)
                self.results[path].append(result)
                self.reports.append(report)


def _pause(site: int, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    parent = getcurrent().parent
    assert parent is not None
    parent.switch((site, signature(module.forward).bind(*args, **kwargs).args if kwargs else args))
