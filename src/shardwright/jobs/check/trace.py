"""Finds the first module that departs from the reference.

Both sides run the batch again with a hook on every module. A hook keeps a sketch of its tensor: each token's product
with a few fixed random vectors. Sketches are small, and can be matched token by token whichever rank made them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwright.families.classifier import score_layer
from shardwright.families.hooks import with_hidden
from shardwright.jobs.check import reference
from shardwright.jobs.check.compare import Distance
from shardwright.jobs.check.reference import Batch, Reference, Rows, Truth
from shardwright.jobs.check.report import Comparison, Departure
from shardwright.jobs.check.subjects import ParallelSubject, Subject, plain_name
from shardwright.parallel.state import ParallelState
from shardwright.parallel.tensor.split import NEEDS
from shardwright.runtime.comm import control
from shardwright.runtime.partition import pick
from shardwright.runtime.patching import replace_attributes
from shardwright.step import prefixes
from shardwright.step.shares import PADDING, MicroBatch

VECTORS = 8
OUTPUT, OUTPUT_GRADIENT, INPUT_GRADIENT = "its output", "the gradient of its output", "the gradient of its input"
Columns = tuple[range, ...] | None  # those of the whole tensor that a rank has; None for all


@dataclass(frozen=True)
class Point:
    """A tensor that is traced: a module's output, or the gradient of its output or input."""

    module: str
    kind: str
    columns: Columns
    width: int


def _sketch(x: Tensor) -> Tensor:
    vectors = torch.randn(x.shape[-1], VECTORS, generator=torch.Generator().manual_seed(0))
    return (x.detach().flatten(0, -2).float() @ vectors.to(x.device)).cpu()


Record = Callable[[Tensor], None]


@contextmanager
def _hooked(model: nn.Module, recorder: Callable[[str, nn.Module, str, Tensor], Record | None]) -> Iterator[None]:
    """`recorder` is asked about each tensor as it is made, and what it returns gets the tensor or its gradient."""

    def suits(x: Any) -> bool:
        return isinstance(x, Tensor) and x.is_floating_point() and x.ndim in (2, 3)

    def before(name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        x: Any = args[0] if args else kwargs.get("hidden_states")
        if not suits(x) or not x.requires_grad or (record := recorder(name, module, INPUT_GRADIENT, x)) is None:
            return None
        own = x.view_as(x)  # whose gradient is this module's part alone
        own.register_hook(record)
        return with_hidden(args, kwargs, own)

    def after(name: str, module: nn.Module, _: Any, output: Any) -> None:
        x = output[0] if isinstance(output, tuple | list) and output else output
        if suits(x) and (record := recorder(name, module, OUTPUT, x)):
            record(x)
            if x.requires_grad and (record := recorder(name, module, OUTPUT_GRADIENT, x)):
                x.register_hook(record)

    head = _head(model)
    with ExitStack() as hooks:
        for name, module in model.named_modules():
            if name and module is not head:
                hooks.enter_context(
                    module.register_forward_pre_hook(partial(before, plain_name(name)), with_kwargs=True, prepend=True)
                )
                hooks.enter_context(module.register_forward_hook(partial(after, plain_name(name))))
        yield


def _head(model: Any) -> nn.Module:
    return score_layer(model) or model.get_output_embeddings()


def _is_comparable(state: ParallelState, name: str, module: nn.Module, kind: str) -> bool:
    """False where this rank skips another stage's module, or a partial sum that has no twin on one device."""
    if state.context is None or not torch.is_grad_enabled():  # a recomputation, or the routers' tally
        return False
    blocks = state.spec.blocks
    block = next((block for path, block in blocks.items() if f"{name}.".startswith(f"{path}.")), None)
    if block is None:
        own = [f"{name}.{leaf}" for leaf, _ in module.named_parameters(recurse=False)]
        return state.mesh.pipeline.size == 1 or any(state.mesh.pipeline.index in state.stages_of(leaf) for leaf in own)
    if block not in state.blocks.values():
        return False
    for region in state.regions:
        if region.attention or state.mesh.layout.odysseus == 1:
            if name == f"{region.name}.{region.row}":
                return kind != INPUT_GRADIENT
            if name == region.entry and hasattr(module, NEEDS):
                return kind == OUTPUT
            if name.startswith(f"{region.entry}."):
                return kind == OUTPUT and hasattr(module, NEEDS)
    return True


def _trace_subject(subject: Subject, batch: Batch) -> dict[Point, tuple[np.ndarray, Tensor]]:
    """Each point's tokens, numbered as the batch's real ones, and their sketches."""
    parts: dict[Point, dict[int, tuple[np.ndarray, Tensor]]] = {}
    mask = Rows.of(batch).mask.flatten()
    slots = [np.where(mask, mask.cumsum(0) - 1, PADDING)]  # of each forward so far
    state = subject.state if isinstance(subject, ParallelSubject) else None

    def recorder(name: str, module: nn.Module, kind: str, x: Tensor) -> Record | None:
        tokens, forward = slots[-1], len(slots)
        if state is not None:
            if not _is_comparable(state, name, module, kind):
                return None
            pieces = state.mesh.layout.between_blocks
            if x.shape[:-1].numel() * pieces == len(tokens):
                tokens = tokens.reshape(pieces, -1)[state.mesh.tensor.index % pieces]
        if x.shape[:-1].numel() != len(tokens):
            return None
        point, real = Point(name, kind, getattr(module, NEEDS, None), x.shape[-1]), tokens != PADDING

        def record(value: Tensor | None) -> None:
            if value is not None:
                parts.setdefault(point, {}).setdefault(forward, (tokens[real], _sketch(value)[real]))

        return record

    inputs = MicroBatch.inputs

    def noting_tokens(micro: MicroBatch) -> dict[str, Tensor]:
        as_given = np.append(micro.batch.places.argsort().argsort(), PADDING)  # its rows may be in another order
        slots.append(as_given[micro.tokens.ravel()])
        return inputs(micro)

    with (
        _hooked(subject.model, recorder),
        replace_attributes(MicroBatch, inputs=noting_tokens),
        replace_attributes(prefixes, is_exact=lambda _: False),  # a shared token's gradient is that of several
    ):
        subject.forward_backward(batch)
    return {
        point: (np.concatenate([t for t, _ in found.values()]), torch.cat([s for _, s in found.values()]))
        for point, found in parts.items()
    }


def _trace_reference(model: Any, rows: Rows, points: set[Point], device: torch.device) -> dict[Point | str, Tensor]:
    """Sketches at these points, in the order that they happen. A parameter's name marks when its gradient is done."""
    events: dict[Point | str, Tensor] = {}
    real = rows.mask.flatten().bool()
    wanted = defaultdict(list)
    for point in points:
        wanted[point.module, point.kind].append(point)

    def record(places: list[Point], value: Tensor | None) -> None:
        if value is None:
            return
        for point in places:
            part = value if point.columns is None else torch.cat([pick(value, -1, run) for run in point.columns], -1)
            if part.shape[-1] == point.width:
                events.setdefault(point, _sketch(part)[real])

    def recorder(name: str, _: nn.Module, kind: str, x: Tensor) -> Record | None:
        return partial(record, wanted[name, kind]) if x.shape[:-1].numel() == len(real) else None

    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            parameter.register_post_accumulate_grad_hook(lambda _, name=name: events.update({name: torch.empty(0)}))
    with _hooked(model, recorder):
        reference.run(model, rows, device).loss.backward()
    return events


def locate(subject: Subject, batch: Batch, truth: Reference, failures: list[Comparison], limit: float) -> Departure:
    """Runs the batch on both sides with hooks, and returns the first module that differs. All ranks call it."""
    traces = control.gather("sw.check", _trace_subject(subject, batch), patient=True)
    head = next(name for name, m in subject.model.named_modules() if m is _head(subject.model))
    return control.from_first(
        "sw.check", lambda: _first(traces, Rows.of(batch), truth, {c.what: c for c in failures}, head, limit)
    )


def _first(
    traces: list[dict[Point, tuple[np.ndarray, Tensor]]],
    rows: Rows,
    truth: Reference,
    failed: dict[str, Comparison],
    head: str,
    limit: float,
) -> Departure:
    points = {point for trace in traces for point in trace}
    events, *roughs = (_trace_reference(model, rows, points, truth.device) for model in truth.models())
    found = None
    for event in events:
        if isinstance(event, str):
            found = of_comparison(failed[event]) if event in failed else None
        elif event.kind != OUTPUT and "logits" in failed:
            break
        else:
            # Under a tensor axis each rank has its own columns of one tensor, and so its own point.
            twins = [p for p in events if isinstance(p, Point) and (p.module, p.kind) == (event.module, event.kind)]
            found = _at_points({p: _truth(p, events[p], roughs) for p in twins}, traces, limit)
        if found:
            break
    if found is None or found.direction == "backward":
        # Every module's output was right, so wrong logits or a wrong loss come from the head.
        for what in ("logits", "loss"):
            if what in failed:
                ranks = found.ranks if found else failed[what].ranks
                return Departure(
                    head, "forward", f"the {what}", ranks[0], ranks, failed[what].ratio if what == "logits" else None
                )
    return found or of_comparison(next(iter(failed.values())))


def _truth(point: Point, value: Tensor, roughs: list[dict[Point | str, Tensor]]) -> Truth:
    truth = Truth.of(value)
    for rough in roughs:
        truth.widen(rough.get(point, value))
    return truth


def _at_points(
    truths: dict[Point, Truth], traces: list[dict[Point, tuple[np.ndarray, Tensor]]], limit: float
) -> Departure | None:
    factors = {}
    for rank, trace in enumerate(traces):
        for point, truth in truths.items():
            if point in trace:
                distance = Distance.of(trace[point][1], truth.value[trace[point][0]])
                if distance.error > limit * truth.noise:
                    factors[rank] = distance.factor(limit * truth.noise)
    if not factors:
        return None
    ranks, direction = list(factors), "forward" if point.kind == OUTPUT else "backward"
    return Departure(point.module, direction, point.kind, ranks[0], ranks, factors[ranks[0]])


def of_comparison(failure: Comparison) -> Departure:
    """Returns a failed comparison of a parameter's gradient as a departure at its module."""
    module, _, leaf = failure.what.rpartition(".")
    what = f"the gradient of its {leaf}" if module else failure.what
    note = f": {failure.note}" if failure.note else ""
    return Departure(module or "the model", "backward", what + note, failure.ranks[0], failure.ranks, failure.ratio)
