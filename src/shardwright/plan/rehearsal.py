"""Runs the real training step as one rank of a pretended job, on meta tensors, and counts its memory and traffic.

A deep model is run at two small depths, and a step of many micro-batches with a few. Both costs are linear in each.
"""

import copy
import logging
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
import torch

from shardwright.families.hooks import first_of
from shardwright.families.spec import ModelSpec
from shardwright.models.blueprint import Blueprint, override
from shardwright.parallel import pipeline
from shardwright.parallel.layout import Layout
from shardwright.parallel.options import Options
from shardwright.parallel.parallelize import parallelize
from shardwright.parallel.state import ParallelState
from shardwright.plan.choices import Choice, Job
from shardwright.plan.tracker import Tracker
from shardwright.runtime import devices
from shardwright.runtime.comm import collectives, job
from shardwright.runtime.logs import log
from shardwright.step import training
from shardwright.step.batch import Batch

MOST_NEIGHBOURS = 4
DEPTHS = (3, 4)  # weights are fetched a layer ahead, and gradients leave two behind
_blank_batch = lru_cache(maxsize=2)(Batch.blank)
forget = _blank_batch.cache_clear


@dataclass(frozen=True)
class Figures:
    memory: dict[str, int]
    bytes_sent: int


def cut(blueprint: Blueprint, layers: int) -> Blueprint:
    config = copy.deepcopy(blueprint.config)
    override(config, "num_hidden_layers", layers)
    return replace(blueprint, config=config)


def rehearse(blueprint: Blueprint, spec: ModelSpec, asked: Job, layout: Layout, choice: Choice, device: str) -> Figures:
    """Of the stage that needs most. The first has the most micro-batches in flight, the last the head."""
    shares = pipeline.balance(spec, layout.pp) if layout.pp > 1 else [range(len(spec.blocks))]
    level, counted = log.level, (collectives.bytes_sent.copy(), collectives.calls.copy())
    log.setLevel(logging.ERROR)
    try:
        chosen, inner = {0, min(1, layout.pp - 1), layout.pp - 1}, layout.ulysses * layout.tensor
        # Where heads do not divide, neighbours send different amounts.
        uneven = any(attention.kv_heads % inner for attention in spec.attentions)
        places = product(chosen, range(min(inner, MOST_NEIGHBOURS) if uneven and inner > 2 else 1))
        found = [
            _Stage(blueprint, asked, layout, choice, device, *place).figures(len(shares[place[0]])) for place in places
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
    blueprint: Blueprint
    asked: Job
    layout: Layout
    choice: Choice
    device: str
    stage: int
    neighbour: int

    def figures(self, layers: int) -> Figures:
        with job.faking(
            self.stage * self.layout.ranks // self.layout.pp + self.neighbour, self.layout.ranks, self.device
        ):
            runs = [self._at_depth(depth) for depth in (DEPTHS if layers > DEPTHS[1] else [layers])]
        stored, sent, *peaks = runs[-1] + (runs[-1] - runs[0]) * (layers - DEPTHS[1])
        resident = 0 if self.choice.cpu_offload and self.device != "cpu" else stored
        # Gradients are all there at the end of a backward, and from then on.
        several = self.choice.micro_batch_size * self.layout.data < self.asked.batch_size
        gradients = min(max(peaks), resident) if several or peaks[1] > peaks[0] else 0
        memory = {
            "weights": resident,
            "gradients": gradients,
            "optimizer": 2 * resident,
            "activations": max(peaks) - gradients,
        }
        return Figures({kind: int(size) for kind, size in memory.items()}, int(sent))

    def _at_depth(self, depth: int) -> np.ndarray:
        """Bytes of weights, bytes sent, and the peak above the weights before and in the first layer's backward."""
        state, size = self._laid_out(depth), self.choice.micro_batch_size
        rows = -(-self.asked.batch_size // self.layout.data)
        # One more than are ever in flight, so that the peak has the gradients of an earlier one.
        few = (max(2, self.layout.pp - self.stage + 1) - 1) * size + (rows - 1) % size + 1
        sent, *peaks = self._step(state, min(rows, few + size if rows <= few + size else few))
        if rows > few + size:
            sent += (self._step(state, few + size)[0] - sent) * (rows - few) // size
        return np.array([sum(w.parameter.nbytes for w in state.params), sent, *peaks])

    def _laid_out(self, depth: int) -> ParallelState:
        layout, choice, dtype = self.layout, self.choice, devices.DTYPES[self.asked.dtype]
        blueprint = cut(self.blueprint, depth + layout.pp - 1)
        rope = getattr(blueprint.config.get_text_config(), "rope_parameters", None) or {}
        if rope.get("rope_type") in ("dynamic", "longrope"):  # they read the positions' values
            rope["rope_type"] = "default"
        counts = [depth if stage == self.stage else 1 for stage in range(layout.pp)]
        shares = [range(sum(counts[:stage]), sum(counts[: stage + 1])) for stage in range(layout.pp)]
        values = {key: value for key, value in vars(choice).items() if key != "micro_batch_size"}
        state = parallelize(ModelSpec.of(blueprint.build(dtype)), Options(layout, dtype, **values), shares)
        for weight in state.params:
            weight.store(torch.empty(weight.local_shape, dtype=weight.codec.stored, device="meta"))
        return state

    def _step(self, state: ParallelState, rows: int) -> tuple[int, int, int]:
        tracker, model = Tracker(), state.spec.model
        for tensor in (*model.parameters(), *model.buffers()):
            tracker.ignore(tensor)

        def before_first_layer(_: object, args: object, output: Any) -> None:
            tracker.phase = 0
            first_of(output).register_hook(lambda _: setattr(tracker, "phase", 1))

        def to_host(parameter: torch.Tensor) -> None:
            if parameter.grad is not None:  # replicas have none until the last micro-batch
                tracker.ignore(parameter.grad)

        hooks = [next(iter(state.blocks.values())).register_forward_hook(before_first_layer)]
        if self.choice.cpu_offload and self.device != "cpu":
            hooks += [p.register_post_accumulate_grad_hook(to_host) for p in model.parameters() if p.requires_grad]
        batch, before = _blank_batch(rows, self.asked.length), collectives.bytes_sent.total()
        with tracker.watching(), torch.enable_grad():
            training.forward_backward(state, batch, self.choice.micro_batch_size, local=True)
        model.zero_grad()
        for hook in hooks:
            hook.remove()
        return collectives.bytes_sent.total() - before, tracker.peaks.get(0, 0), tracker.peaks.get(1, 0)
