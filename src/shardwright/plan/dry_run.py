"""Runs the real training step as one rank of a pretended job, on meta tensors, and counts its memory and traffic.

A deep model is run at two small depths, and a step of many micro-batches with a few. Both costs are linear in each.
"""

import logging
import math
from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import torch

from shardwright.config.layout import Layout
from shardwright.families import classifier
from shardwright.families.hooks import first_of
from shardwright.families.spec import ModelSpec
from shardwright.parallel import pipeline
from shardwright.parallel.options import Options
from shardwright.parallel.parallelize import parallelize
from shardwright.parallel.state import ParallelState
from shardwright.plan.choices import Choice, Job
from shardwright.plan.model import PlannedModel
from shardwright.plan.tracker import Tracker
from shardwright.runtime import devices
from shardwright.runtime.comm import collectives, job
from shardwright.runtime.logs import log
from shardwright.step import training
from shardwright.step.batch import Batch

MOST_NEIGHBOURS = 4
_blank_batch = lru_cache(maxsize=2)(Batch.blank)
forget = _blank_batch.cache_clear


@dataclass(frozen=True)
class Figures:
    """A rank's peak memory by kind, and the bytes that it sends in a step."""

    memory: dict[str, int]
    bytes_sent: int


@dataclass(frozen=True)
class Depths:
    """Two runs of layers that stand for a stage's. The longer adds some of each kind that is left, in proportion."""

    before: int  # layers of earlier stages
    runs: list[int]
    times: float = 0  # that the added layers are repeated, so that no kind is counted too seldom
    times_by_size: float = 0

    @classmethod
    def of(cls, spec: ModelSpec, share: range, stage: int, on_host: bool = False) -> "Depths":
        """Chooses the runs for a stage that holds the layers `share`."""
        every: list[tuple[Any, ...]] = [
            (layer.parameters, *(mixer.kind for mixer in layer.mixers)) for layer in spec.layers.values()
        ]
        kinds = every[share.start : share.stop]
        usual = Counter(kinds).most_common(1)[0][0]
        # Weights are fetched a layer ahead, and gradients leave two behind. Those for the host pile up for one more.
        first = max(kinds.index(usual) + 3 + on_host, *(kinds.index(kind) + 1 for kind in kinds))
        runs, times, by_size, left = [len(kinds)], 0.0, 0.0, Counter(kinds[first:])
        for second in range(first + 1, len(kinds)):
            added = Counter(kinds[first:second])
            most = max(count / added[kind] if added[kind] else math.inf for kind, count in left.items())
            if most * added.total() <= 1.15 * left.total():
                sizes = [sum(size for size, *_ in some.elements()) for some in (left, added)]
                runs, times, by_size = [first, second], most - 1, sizes[0] / max(1, sizes[1]) - 1
                break
        starts = range(stage, share.start + 1)
        return cls(next(at for at in starts if every[at : at + runs[-1]] == kinds[: runs[-1]]), runs, times, by_size)


def run(subject: PlannedModel, spec: ModelSpec, asked: Job, layout: Layout, choice: Choice, device: str) -> Figures:
    """Dry-runs a step, and returns the figures of the pipeline stage that needs most.

    The first stage has the most micro-batches in flight, and the last has the head.
    """
    shares = pipeline.balance(spec, layout.pp) if layout.pp > 1 else [range(len(spec.blocks))]
    layers = list(spec.layers.values())
    largest = max(range(layout.pp), key=lambda stage: (sum(layers[i].parameters for i in shares[stage]), stage == 1))
    level, counted = log.level, (collectives.bytes_sent.copy(), collectives.calls.copy())
    log.setLevel(logging.ERROR)
    try:
        chosen, inner = {0, min(1, layout.pp - 1), largest, layout.pp - 1}, layout.ulysses * layout.tensor
        # Where heads do not divide, neighbours send different amounts.
        uneven = any(attention.kv_heads % inner for attention in spec.attentions)
        places = product(chosen, range(min(inner, MOST_NEIGHBOURS) if uneven and inner > 2 else 1))
        found = [
            _Stage(subject, asked, layout, choice, device, stage, neighbour).figures(
                Depths.of(spec, shares[stage], stage, choice.cpu_offload)
            )
            for stage, neighbour in places
        ]
    finally:
        log.setLevel(level)
        for counter, before in zip((collectives.bytes_sent, collectives.calls), counted, strict=True):
            counter.clear()
            counter.update(before)
    return Figures(
        max((f.memory for f in found), key=lambda memory: sum(memory.values())), max(f.bytes_sent for f in found)
    )


@dataclass(frozen=True)
class _Stage:
    subject: PlannedModel
    asked: Job
    layout: Layout
    choice: Choice
    device: str
    stage: int
    neighbour: int

    def figures(self, depths: Depths) -> Figures:
        with job.faking(
            self.stage * self.layout.ranks // self.layout.pp + self.neighbour, self.layout.ranks, self.device
        ):
            runs = [self._at_depth(depths.before, depth) for depth in depths.runs]
        times = np.array([*[depths.times_by_size] * 3, depths.times, depths.times])
        stored, trained, sent, *peaks = runs[-1] + (runs[-1] - runs[0]) * times
        if self.choice.cpu_offload and self.device != "cpu":
            stored = trained = 0
        # Gradients are all there at the end of a backward, and from then on.
        several = self.choice.micro_batch_size * self.layout.data < self.asked.batch_size
        gradients = min(max(peaks), trained) if several or peaks[1] > peaks[0] else 0
        memory = {
            "weights": stored,
            "gradients": gradients,
            "optimizer": 2 * trained,
            "activations": max(peaks) - gradients,
        }
        return Figures({kind: int(size) for kind, size in memory.items()}, int(sent))

    def _at_depth(self, before: int, depth: int) -> np.ndarray:
        """Bytes stored, trained and sent, and the peak above the weights before and in the first layer's backward."""
        state, size = self._laid_out(before, depth), self.choice.micro_batch_size
        rows = -(-self.asked.batch_size // self.layout.data)
        # One more than are ever in flight, so that the peak has the gradients of an earlier one.
        few = (max(2, self.layout.pp - self.stage + 1) - 1) * size + (rows - 1) % size + 1
        sent, *peaks = self._step(state, min(rows, few + size if rows <= few + size else few))
        if rows > few + size:
            sent += (self._step(state, few + size)[0] - sent) * (rows - few) // size
        trained = sum(w.local.nbytes for w in state.params if w.parameter.requires_grad)
        return np.array([sum(w.local.nbytes for w in state.params), trained, sent, *peaks])

    def _laid_out(self, before: int, depth: int) -> ParallelState:
        layout, choice, dtype = self.layout, self.choice, devices.DTYPES[self.asked.dtype]
        counts = [depth if stage == self.stage else 1 for stage in range(layout.pp)]
        counts[0] += before - self.stage
        subject = self.subject.cut(sum(counts))
        rope = getattr(subject.blueprint.config.get_text_config(), "rope_parameters", None) or {}
        if rope.get("rope_type") in ("dynamic", "longrope"):  # they read the positions' values
            rope["rope_type"] = "default"
        shares = [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(layout.pp)]
        values = {key: value for key, value in vars(choice).items() if key != "micro_batch_size"}
        spec, byte_layouts = subject.build(dtype)
        state = parallelize(spec, Options(layout=layout, dtype=dtype, **values), shares, byte_layouts)
        for weight in state.params:
            weight.store(torch.empty(weight.local_shape, dtype=weight.codec.stored, device="meta"))
        return state

    def _step(self, state: ParallelState, rows: int) -> tuple[int, int, int]:
        tracker, model = Tracker(), state.spec.model
        for tensor in (*(weight.local for weight in state.params), *model.buffers()):
            tracker.ignore(tensor)

        def before_first_layer(_: object, args: object, output: Any) -> None:
            tracker.phase = 0
            if first_of(output).requires_grad:
                first_of(output).register_hook(lambda _: setattr(tracker, "phase", 1))

        def to_host(parameter: torch.Tensor) -> None:
            if parameter.grad is not None:  # replicas have none until the last micro-batch
                tracker.ignore(parameter.grad)

        hooks = [next(iter(state.blocks.values())).register_forward_hook(before_first_layer)]
        if self.choice.cpu_offload and self.device != "cpu":
            hooks += [p.register_post_accumulate_grad_hook(to_host) for p in model.parameters() if p.requires_grad]
        batch, before = _blank_batch(rows, self.asked.length), collectives.bytes_sent.total()
        if state.head.pools:
            batch = batch.for_classifier(model.config, classifier.made_up_labels(rows, model.config))
        with tracker.watching(), torch.enable_grad():
            training.forward_backward(state, batch, self.choice.micro_batch_size, local=True)
        model.zero_grad()
        for hook in hooks:
            hook.remove()
        return collectives.bytes_sent.total() - before, tracker.peaks.get(0, 0), tracker.peaks.get(1, 0)
