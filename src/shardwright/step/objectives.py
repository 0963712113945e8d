"""Objectives: the loss that a step minimises, and the figures that are reported of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import collectives, control, mappings
from shardwright.step import divergence, scoring
from shardwright.step.schedule import FinishFn, HeadFn
from shardwright.step.shares import MicroBatch, Work

PART = "\0"


@dataclass(frozen=True)
class Loss:
    """Two functions that in turn give a micro-batch's part of the whole batch's loss. Parts are only ever summed."""

    head: HeadFn
    finish: FinishFn = lambda _, part: part


class Totals(dict[str, tuple[float, int]]):
    """For each figure, a sum and the count that it is to be divided by."""

    def __add__(self, more: "Totals") -> "Totals":
        both = {name: (self.get(name, (0.0, 0)), more.get(name, (0.0, 0))) for name in self | more}
        return Totals({name: (a[0] + b[0], a[1] + b[1]) for name, (a, b) in both.items()})

    @classmethod
    def of(cls, values: Mapping[str, np.ndarray]) -> "Totals":
        """Sums the values of each figure that has any."""
        return cls({name: (float(x.sum()), len(x)) for name, x in values.items() if len(x)})

    def means(self) -> dict[str, float]:
        """Returns each figure's mean. One that has parts, each named after it and PART, is the mean of theirs."""
        parts: dict[str, list[float]] = {}
        for name, (total, count) in self.items():
            parts.setdefault(name.partition(PART)[0], []).append(total / max(1, count))
        return {name: sum(values) / len(values) for name, values in parts.items()}


class Objective:
    """A loss for `training.forward_backward`. All ranks call each of its methods."""

    name = "sw.forward_backward"  # ranks that disagree on it are refused
    models: Sequence[ParallelState] = ()  # that it runs besides the one that is trained
    columns: Sequence[str] = ()  # that it reads from the batch, besides the labels

    def prepare(self, state: ParallelState, work: Work) -> Loss:
        """Returns the loss of one step's micro-batches. It comes before the first forward, and may run its own."""
        raise NotImplementedError

    def figures(self) -> Totals:
        """Returns the figures of the step that has run, besides its loss. Call it at most once a step."""
        return Totals()

    def evaluate(self, state: ParallelState, batch: Any, micro_batch_size: int | None) -> Totals:
        """Returns the figures of a batch, "loss" among them, without gradients."""
        raise NotImplementedError


@dataclass
class CrossEntropy(Objective):
    """The mean negative log-probability of the labels."""

    count: float | None = None  # that the sum is divided by. By default, of the labelled tokens of all ranks

    def prepare(self, state: ParallelState, work: Work) -> Loss:
        return Loss(partial(scoring.label_scores, state, weights=-1 / (self.count or max(1, work.labelled))))

    def evaluate(self, state: ParallelState, batch: Any, micro_batch_size: int | None) -> Totals:
        sums = divergence.measure(state, batch, micro_batch_size)
        return Totals(loss=(sums.loss, int(sums.tokens)), token_accuracy=(sums.hits, int(sums.tokens)))


@dataclass
class ByTokens(Objective):
    """The mean over labelled tokens of a loss that each has by itself, such as a clipped policy gradient.

    `losses_of(logprobs, **columns)` gets some tokens' entries, and returns their losses. It takes one pass in any
    layout, and each chunk of logits is computed once.
    """

    losses_of: Callable[..., Tensor]
    columns: Sequence[str] = ()

    def prepare(self, state: ParallelState, work: Work) -> Loss:
        def head(micro: MicroBatch, hidden: Tensor) -> Tensor:
            columns = {name: micro.column(work.batch.columns[name]) for name in self.columns}

            def losses(scores: Tensor, part: slice) -> Tensor:
                return self.losses_of(scores, **{name: x[part] for name, x in columns.items()}) / max(1, work.labelled)

            return scoring.label_scores(state, micro, hidden, losses)

        return Loss(head)


def straight_through(part: Tensor, value: Tensor | float) -> Tensor:
    """Returns a tensor that has the gradient of `part`, and the value `value`."""
    return part - part.detach() + value


@dataclass
class OfLogprobs(Objective):
    """Any function of the whole table of log-probabilities, or of scores. Its gradient gives each token a weight.

    The first backward needs the whole table, which takes a pass of its own unless there is one micro-batch on one
    stage. Both passes run the same micro-batches with the same seeds, and so drop the same activations.
    """

    loss_fn: Callable[[Tensor], Any]
    name = "sw.forward_backward with loss_fn"

    def prepare(self, state: ParallelState, work: Work) -> Loss:
        places = scoring.places(state, work.batch)
        if len(work.micro_batches) == state.mesh.pipeline.size == 1:

            def finish(micro: MicroBatch, scores: Tensor) -> Tensor:
                value, weights = self._differentiate(state, work, [scores.detach()])
                return straight_through((scores * weights[micro.column(places)]).sum(), value)

            return Loss(partial(scoring.label_scores, state), finish)
        with torch.no_grad():
            found = scoring.all_scores(state, work)
        value, weights = self._differentiate(state, work, found)
        return Loss(
            lambda micro, hidden: scoring.label_scores(state, micro, hidden, weights[micro.column(places)]),
            lambda micro, part: straight_through(part, value if micro is work.micro_batches[0] else 0.0),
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
        return value if is_counted else 0.0, table.grad if state.head.pools else table.grad.flatten()


class ByRows(Objective):
    """The mean of a loss that each row has by itself, from the summed log-probability or the score of its documents.

    A row is never divided between micro-batches, so it takes one pass in any layout.
    """

    def losses(self, sums: Tensor) -> Tensor:
        """Returns the rows' losses (B,) from the sums of all documents, of which other micro-batches' are zero."""
        raise NotImplementedError

    def describe(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the values that each figure is the mean of."""
        raise NotImplementedError

    def prepare(self, state: ParallelState, work: Work) -> Loss:
        batch, mesh = work.batch, state.mesh
        self._world = mesh.world
        # A long answer's sum is in the thousands, and the order of its terms must not show in a margin.
        self._sums = torch.zeros(int(batch.starts.sum()), dtype=torch.float64, device=mesh.device)

        def finish(micro: MicroBatch, scores: Tensor) -> Tensor:
            documents = micro.column(batch.documents)
            mine = torch.zeros_like(self._sums).index_add(0, documents, scores.double().flatten())
            if mesh.tensor.index == 0:
                self._sums += mine.detach()
            sums = mappings.reduce_from_tensor_parallel(mine, mesh.sequence)
            rows = np.unique(batch.places[micro.span.start : micro.span.stop] // batch.shape[1])
            part = self.losses(sums)[micro.on_device(rows)].sum() / batch.shape[0]
            return part if mesh.sequence.index == 0 else straight_through(part, 0.0)

        return Loss(partial(scoring.label_scores, state), finish)

    def figures(self) -> Totals:
        return Totals.of(self.describe(collectives.all_reduce(self._sums, self._world).wait().cpu().numpy()))

    def evaluate(self, state: ParallelState, batch: Any, micro_batch_size: int | None) -> Totals:
        return self.totals(scoring.document_sums(state, batch, micro_batch_size))

    def totals(self, sums: np.ndarray) -> Totals:
        """Returns the loss and the other figures of documents with these sums."""
        return Totals.of({"loss": self.losses(torch.from_numpy(sums)).numpy()} | self.describe(sums))
