"""What a step minimises. An objective is an argument of `training.forward_backward`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import collectives, control, mappings
from shardwright.step import scoring
from shardwright.step.schedule import FinishFn, HeadFn
from shardwright.step.shares import MicroBatch, Work


@dataclass(frozen=True)
class Loss:
    """Together they give a micro-batch's part of the whole batch's loss. Parts are only ever summed."""

    head: HeadFn
    finish: FinishFn = lambda _, part: part


class Objective:
    name = "sw.forward_backward"  # ranks that disagree on it are refused
    models: Sequence[ParallelState] = ()  # that it runs besides the one that is trained

    def prepare(self, state: ParallelState, work: Work) -> Loss:
        """Called on all ranks, once a step and before its first forward. It may run passes of its own."""
        raise NotImplementedError


@dataclass
class CrossEntropy(Objective):
    count: float | None = None  # that the sum is divided by. By default, of the labelled tokens of all ranks

    def prepare(self, state: ParallelState, work: Work) -> Loss:
        return Loss(partial(scoring.label_scores, state, weights=-1 / (self.count or max(1, work.labelled))))


def _valued(part: Tensor, value: Tensor | float) -> Tensor:
    """With the gradient of the first, and the value of the second."""
    return part - part.detach() + value


@dataclass
class OfLogprobs(Objective):
    """Any function of the whole table of log-probabilities. Its gradient gives each token a weight.

    The first backward needs the whole table, which takes a pass of its own unless there is one micro-batch on one
    stage. Both passes run the same micro-batches with the same seeds, and so drop the same activations.
    """

    loss_fn: Callable[[Tensor], Any]
    name = "sw.forward_backward with loss_fn"

    def prepare(self, state: ParallelState, work: Work) -> Loss:
        if len(work.micro_batches) == state.mesh.pipeline.size == 1:

            def finish(micro: MicroBatch, scores: Tensor) -> Tensor:
                value, weights = self._differentiate(state, work, [scores.detach()])
                return _valued((scores * weights[scoring.label_places(micro)]).sum(), value)

            return Loss(partial(scoring.label_scores, state), finish)
        with torch.no_grad():
            found = scoring.all_scores(state, work)
        value, weights = self._differentiate(state, work, found)
        return Loss(
            lambda micro, hidden: scoring.label_scores(state, micro, hidden, weights[scoring.label_places(micro)]),
            lambda micro, part: _valued(part, value if micro is work.micro_batches[0] else 0.0),
        )

    def _differentiate(self, state: ParallelState, work: Work, found: list[Tensor]) -> tuple[float, Tensor]:
        """This rank's part of the loss, and the gradient of the flattened table."""
        table, mesh = scoring.table_of(state, work, found).detach().requires_grad_(), state.mesh
        loss = self.loss_fn(table.clone())  # which it may write to
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            kind = f"a tensor of shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise ShardwrightError(f"loss_fn returned {kind}; return a tensor of one number, such as a mean")
        if loss.requires_grad:
            loss.backward()
        owner, value = mesh.data.index * work.local, float(loss.detach())
        every = control.gather(self.name, (owner, value, table.grad is None))
        firsts = {theirs: first for theirs, first, _ in reversed(every)}
        for rank, (theirs, other, is_constant) in enumerate(every):
            if is_constant:
                raise ShardwrightError(
                    "what loss_fn returned does not depend on its argument; do not detach the log-probabilities, "
                    "or take them out of torch"
                )
            if math.isfinite(other) and not math.isclose(other, firsts[theirs], rel_tol=1e-4, abs_tol=1e-6):
                raise ShardwrightError(
                    f"loss_fn gave {other:.6g} on rank {rank} and {firsts[theirs]:.6g} on another that has the same "
                    "batch; give them the same rewards and random numbers"
                )
        assert table.grad is not None
        is_counted = mesh.sequence.index == 0 and (work.local or mesh.data.index == 0)
        return value if is_counted else 0.0, table.grad.flatten()


class ByRows(Objective):
    """The mean of a loss that each row has by itself, from the summed log-probability of each of its documents.

    A row is never divided between micro-batches, so one pass does in any layout. `losses_of` takes the sums of all
    the batch's documents, of which those of other micro-batches are zero, and returns (rows,).
    """

    def __init__(self, losses_of: Callable[[Tensor], Tensor]) -> None:
        self._losses_of = losses_of

    def prepare(self, state: ParallelState, work: Work) -> Loss:
        batch, mesh = work.batch, state.mesh
        self._world = mesh.world
        # A long answer's sum is in the thousands, and the order of its terms must not show in a margin.
        self._sums = torch.zeros(int(batch.starts.sum()), dtype=torch.float64, device=mesh.device)

        def finish(micro: MicroBatch, scores: Tensor) -> Tensor:
            documents = micro.on_device(batch.documents[micro.slots(labelled=True)[1]])
            mine = torch.zeros_like(self._sums).index_add(0, documents, scores.double())
            if mesh.tensor.index == 0:
                self._sums += mine.detach()
            sums = mappings.reduce_from_tensor_parallel(mine, mesh.sequence)
            rows = np.unique(batch.places[micro.span.start : micro.span.stop] // batch.shape[1])
            part = self._losses_of(sums)[micro.on_device(rows)].sum() / batch.shape[0]
            return part if mesh.sequence.index == 0 else _valued(part, 0.0)

        return Loss(partial(scoring.label_scores, state), finish)

    def sums(self) -> Tensor:
        """Each document's, in the step that has run. All ranks call it, once."""
        return collectives.all_reduce(self._sums, self._world).wait()
