"""Quantizes one block in one pass. Each layer is solved for the input that it gets from layers already quantized.

Every micro-batch pauses just before a layer that is not yet solved. When all have arrived, the layer is solved and
swapped in, and they go on. A micro-batch that there is no room to keep paused starts over.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from shardwright.config.recipe import Smoothing
from shardwright.config.rounding import Rounding
from shardwright.errors import ShardwrightError
from shardwright.families import internals
from shardwright.families.internals import Conv1D
from shardwright.families.spec import is_stacked
from shardwright.formats.activations import Rounder
from shardwright.formats.matrices import Quantized
from shardwright.jobs.quantize import CALL, experts, feeds, sensitivity, smoothing, solver, stages
from shardwright.jobs.quantize.matrix import Matrices
from shardwright.jobs.quantize.moments import Inputs, missing_from
from shardwright.jobs.quantize.passes import Arrival, Flow, Pass, tapped
from shardwright.jobs.quantize.report import LayerReport
from shardwright.jobs.quantize.stack import Stack
from shardwright.jobs.quantize.targets import Targets, matches, weights_of
from shardwright.jobs.quantize.wiring import Trace
from shardwright.runtime.comm import collectives, control, job
from shardwright.runtime.memory.store import OffloadStore


class Block:
    """One transformer block while it is quantized: its original weights, its current ones, and the results so far."""

    def __init__(
        self, stack: Stack, targets: Targets, index: int, tensors: dict[str, Tensor], store: OffloadStore
    ) -> None:
        self._stack, self._targets, self._index, self._store = stack, targets, index, store
        self._prefix, self._module = list(stack.spec.blocks.items())[index]
        self._layers, self._attentions = (
            {name: module for name, module in some.items() if name.startswith(f"{self._prefix}.")}
            for some in (targets.modules, targets.attentions)
        )
        self._tensors, self._dtypes = tensors, {name: x.dtype for name, x in tensors.items()}
        self._original = stack.slots(tensors)
        self._current = dict(self._original)
        self._reference = self._original  # for held-out samples, and so never smoothed
        self._paused: dict[int, list[Pass]] = {}
        self._branches: dict[str, list[str]] = {}
        self._heads: dict[str, Tensor] = {}  # the Hessians over each projection's rows
        self.rounders: dict[str, Rounder] = {}  # as `passes.Rounders`; and for experts, by `<weight>.input`
        self.results: dict[str, list[Quantized]] = {}  # by weight; one for each expert
        self.reports: list[LayerReport] = []
        self.smoothed: list[str] = []  # the producers

    def unquantized(self) -> dict[str, Tensor]:
        """Returns the block's tensors that were not quantized, smoothed if they were, in their stored types."""
        return {name: x.to(self._dtypes[name]) for name, x in self._tensors.items() if name not in self.results}

    def restore(self, dequantized: dict[str, Tensor], rounders: dict[str, Rounder]) -> None:
        """Takes the results that an interrupted run had written, in place of solving again."""
        self._current.update(self._stack.slots(dequantized))
        self.rounders.update(rounders)

    def advance(self, flows: list[Flow]) -> None:
        """Runs the micro-batches through the quantized block, and keeps its outputs as the next block's inputs."""
        with tapped(self._layers, self._attentions, {}):
            for flow in (flow for flow in flows if flow.calibrates):
                self._advance(flow)
            if self._targets.dense:
                self._round_as_loaded()
            for flow in (flow for flow in flows if not flow.calibrates):
                self._advance(flow)

    def losses(self, probe: Flow) -> dict[str, float]:
        """Quantizes one layer at a time in the original block, and measures its output's change. All ranks call it.

        It is the root mean square, over tokens, of the change's norm as a share of the output's.
        """
        mine = [name for name in self._layers if self.results][job.rank() :: job.size()]

        def output(name: str | None) -> Tensor:
            weights = self._original | {
                slot: x for slot, x in self._current.items() if slot[0] is self._layers.get(name or "")
            }
            rounders = {key: x for key, x in self.rounders.items() if key == f"{name}.input"}
            return Pass(
                self._stack, self._index, probe.samples, probe.hidden(), weights, rounders, probe.calls[0]
            ).output()

        with tapped(self._layers, self._attentions, {}):
            changed, exact = [output(name) for name in mine], output(None)  # the last leaves what later blocks share
        probe.hidden, squares = self._store.put(exact), exact.float().square().sum(-1).clamp(min=1e-30)
        shares = [float(((x.float() - exact).square().sum(-1) / squares).mean().sqrt()) for x in changed]
        every = control.gather(CALL, dict(zip(mine, shares, strict=True)), patient=True)
        return {name: share for theirs in every for name, share in theirs.items()}

    def _advance(self, flow: Flow) -> None:
        first, *others = self._paused.pop(id(flow), None) or self._passes(flow)
        flow.hidden = self._store.put(first.output())
        flow.unquantized = self._store.put(others[0].output()) if others else None

    def _round_as_loaded(self) -> None:
        """With `dequantize`, transformers decodes a weight in its stored type, even for a wider model."""
        for path in (path for layer in self._layers.items() for path in weights_of(*layer)):
            name, _, leaf = path.rpartition(".")
            weight = self._current[slot := (self._layers[name], leaf)]
            self._current[slot] = weight.to(self._dtypes[path]).to(weight.dtype)

    def _passes(self, flow: Flow) -> list[Pass]:
        """Held-out samples pass through the original as it is stored, and the result as transformers loads it."""
        passes, rounds = [], flow.calibrates or not self._targets.dense
        for kept, weights, rounders, calls in (
            (flow.hidden, self._current, self.rounders if rounds else {}, flow.calls[0]),
            (flow.unquantized, self._original if flow.calibrates else self._reference, {}, flow.calls[1]),
        ):
            if kept:
                one = Pass(self._stack, self._index, flow.samples, hidden := kept(), weights, rounders, calls)
                passes.append(one.following(hidden) if self._branches else one)
        return passes

    def _output(self, flow: Flow, changed: feeds.Tensors) -> Tensor:
        weights = self._current | self._stack.slots(dict(changed))
        return Pass(self._stack, self._index, flow.samples, flow.hidden(), weights, {}, flow.calls[0]).output()

    def _trace(self, trial: Flow, changed: feeds.Tensors) -> Trace:
        run = partial(self._output, trial, changed)
        return Trace.of(self._prefix, self._module, self._attentions, trial.hidden(), run)

    def quantize(self, flows: list[Flow], trial: Flow, loops: solver.Loops) -> None:
        """Smooths the block, and then solves its layers in the order of their use. All ranks call it.

        `trial` is a few tokens that all ranks have. Running them shows how the layers are connected.
        """
        if self._targets.recipe.smoothing and not all(flow.calibrates for flow in flows):
            self._reference = dict(self._original)
        flows, groups = [flow for flow in flows if flow.calibrates], self._targets.groups
        for step in self._targets.recipe.smoothing if self._layers else ():
            self._smooth(step, flows, trial)
        trace = self._trace(trial, {})
        if unseen := [name for name in self._attentions if name not in trace.inputs]:
            raise ShardwrightError(f"{unseen[0]} keeps its keys in a way that we cannot see; leave out the KV cache")
        kinds: dict[str, object] = {
            name: (groups[name], self._dtypes[f"{name}.weight"]) if isinstance(module, nn.Linear) else None
            for name, module in self._layers.items()
        }
        branches = trace.branches(self._prefix, self._module) if self._targets.recipe.solves else {}
        seen = trace.sites(kinds | dict.fromkeys(self._attentions)), branches, list(trace.inputs)
        sites, self._branches, used = control.gather(CALL, seen, patient=True)[0]
        self._heads = self._sensitivities(used, [flow for flow in flows if flow.senses])
        numbers = {name: site for site, names in enumerate(sites) for name in names}
        with tapped(self._layers, self._attentions, numbers, map(self._stack.spec.model.get_submodule, self._branches)):
            for site, names in enumerate(sites):
                if names[0] in self._attentions:
                    self._calibrate_cache(names[0], site, flows)
                elif is_stacked(self._layers[names[0]]):
                    self._solve_experts(names[0], site, flows, loops)
                else:
                    self._solve_linears(names, site, flows, loops)

    def _sensitivities(self, used: list[str], flows: list[Flow]) -> dict[str, Tensor]:
        spec, groups = self._stack.spec, self._targets.groups
        layers = {name: layer for name, layer in self._layers.items() if stages.suit(groups[name])}
        wanted = sensitivity.projections(spec, layers, used)
        return sensitivity.measure(wanted, flows, lambda flow: self._output(flow, {}))

    def _smooth(self, step: Smoothing, flows: list[Flow], trial: Flow) -> None:
        spec = self._stack.spec
        found = feeds.find(spec, self._tensors, self._layers, partial(self._trace, trial))
        found = [f for f in found if not step.layers or any(matches(name, f.producer) for name in step.layers)]
        if len({repr(names) for names in control.gather(CALL, [f.producer for f in found], patient=True)}) > 1:
            raise ShardwrightError(
                f"the ranks disagree on what feeds the layers of {self._prefix}; try --dtype float32"
            )

        def run() -> None:
            for flow in flows:
                self._output(flow, {})

        for feed, inputs in zip(found, smoothing.observe(spec.model, found, run), strict=True):
            groups = {
                key: self._targets.groups[name]
                for key, name in zip(feed.readers, feed.layers, strict=True)
                if name in self._layers
            }
            changed = feed.folded(self._tensors, smoothing.scales(step, feed, inputs, self._tensors, groups))
            # A weight that will be quantized is not rounded twice.
            solved = {weight for layer in self._layers.items() for weight in weights_of(*layer)}
            changed = {key: x if key in solved else x.to(self._dtypes[key]) for key, x in changed.items()}
            self._tensors.update(changed)
            self._original.update(self._stack.slots(changed))
            self.smoothed.append(feed.producer)
        self._current.update(self._original)

    def _arrivals(self, site: int, flows: list[Flow]) -> Iterator[tuple[Arrival, Arrival | None, Flow]]:
        """In the quantized model, and in the original."""
        for flow in flows:
            passes = self._paused.get(id(flow)) or self._passes(flow)
            arrival, *others = (one.until(site) for one in passes)
            if flow.pauses:
                self._paused[id(flow)] = passes
            else:
                for one in passes:
                    one.abandon()
            if arrival is not None:
                yield arrival, others[0] if others else None, flow

    def _calibrate_cache(self, name: str, site: int, flows: list[Flow]) -> None:
        dtype = next(dtype for key, dtype in self._dtypes.items() if key.startswith(f"{name}."))
        rounding = self._targets.recipe.kv_cache
        assert rounding is not None
        for index, kind in enumerate("kv"):
            values = (arrival.args[index] for arrival, *_ in self._arrivals(site, flows))
            self.rounders[f"{name}.{kind}"] = _calibrated(name, rounding, values, dtype)

    def _solve_linears(self, names: list[str], site: int, flows: list[Flow], loops: solver.Loops) -> None:
        group, dtype, rounder = self._targets.groups[names[0]], self._dtypes[f"{names[0]}.weight"], None
        weights = {name: self._tensors[f"{name}.weight"] for name in names}
        transposed = isinstance(self._layers[names[0]], Conv1D)
        heads = [self._heads[name] for name in names] if self._heads.keys() >= set(names) else []
        matrices = Matrices(weights, transposed, group, dtype, collectives.everyone(), heads)
        if group.inputs:
            values = (arrival.args[0] for arrival, *_ in self._arrivals(site, flows))
            rounder = _calibrated(names[0], group.inputs, values, dtype)
        adds = len(names) == 1 and any(names[0] in inner for inner in self._branches.values())

        def inputs() -> Iterator[Inputs]:
            for ours, theirs, flow in self._arrivals(site, flows):
                original, missing = theirs.args[0] if theirs else None, None
                if adds and theirs and theirs.stream is not None and ours.stream is not None:
                    missing = missing_from(ours.stream, theirs.stream, list(map(len, flow.samples.documents)))
                yield _rounded(Inputs(ours.args[0], original, missing, flow.samples.emphasis), rounder)

        matrices.observe(inputs(), adds)
        for name, (result, report) in zip(names, matrices.solve(loops), strict=True):
            slot = self._layers[name], "weight"
            self._current[slot] = result.dequantized(self._current[slot].dtype)
            self.results[f"{name}.weight"] = [result]
            self.reports.append(report)
            if rounder:
                self.rounders[f"{name}.input"] = rounder

    def _solve_experts(self, name: str, site: int, flows: list[Flow], loops: solver.Loops) -> None:
        module: Any = self._layers[name]
        group = self._targets.groups[name]
        paths = weights_of(name, module)
        arrivals = (
            (ours.args[:2], theirs.args[0] if theirs else None, flow.samples.emphasis)
            for ours, theirs, flow in self._arrivals(site, flows)
        )
        routed = control.together(CALL, lambda: experts.Routed(len(self._tensors[paths[0]]), arrivals, self._store))
        up, down = ((module, path.rpartition(".")[2]) for path in paths)
        activate, bias = internals.expert_activation(module), self._current.get((module, f"{up[1]}_bias"))

        def by_rows(stack: Tensor) -> Tensor:
            return stack.mT if module.is_transposed else stack

        def inside(x: Tensor, stack: Tensor, expert: int) -> Tensor:
            return activate(linear(x, by_rows(stack)[expert], None if bias is None else bias[expert]))

        def inputs(inner: bool, rounder: Rounder | None, expert: int) -> Iterator[Inputs]:
            for x, y, _, emphasis in routed.inputs(expert):
                if inner:
                    x = inside(x, self._current[up], expert)
                    y = None if y is None else inside(y, self._original[up], expert)
                yield _rounded(Inputs(x, y, None, emphasis), rounder)

        for path, slot in zip(paths, (up, down), strict=True):
            stack, dtype, rounder = by_rows(self._tensors[path]), self._dtypes[path], None
            if group.inputs:  # a server has one scale for the inputs of all experts
                values = (one.x for expert in range(len(stack)) for one in inputs(slot is down, None, expert))
                rounder = self.rounders[f"{path}.input"] = _calibrated(path, group.inputs, values, dtype)
            self._current[slot], self.results[path] = torch.empty_like(self._current[slot]), []
            solved = experts.quantize(path, stack, partial(inputs, slot is down, rounder), group, dtype, loops)
            for expert, (result, report) in enumerate(solved):
                by_rows(self._current[slot])[expert] = result.dequantized(self._current[slot].dtype)
                self.results[path].append(result)
                self.reports.append(report)


def _rounded(inputs: Inputs, rounder: Rounder | None) -> Inputs:
    """The solve then aims at the output of the input that was not rounded."""
    if rounder is None:
        return inputs
    return inputs._replace(x=rounder(inputs.x), original=inputs.x if inputs.original is None else inputs.original)


def _calibrated(name: str, rounding: Rounding, values: Iterable[Tensor], dtype: torch.dtype) -> Rounder:
    """All ranks call it. Its range covers the values of all."""
    if not rounding.is_calibrated:
        return Rounder(rounding, {})
    zeros = torch.zeros(2, device=job.join().device)
    ends = control.together(CALL, lambda: torch.cat([zeros, *(torch.stack(x.aminmax()) for x in values if x.numel())]))
    least, greatest = collectives.all_gather(torch.stack(ends.aminmax()), collectives.everyone()).aminmax()
    if not (greatest - least).isfinite():
        raise ShardwrightError(f"the input of {name} is not finite on these samples; try --dtype float32")
    return Rounder.calibrated(rounding, least, greatest, dtype)
