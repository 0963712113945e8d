"""Distillation: the KL divergence between a teacher and the model, over the whole vocabulary."""

from dataclasses import replace
from typing import Any

import torch

from shardwright.errors import ShardwrightError
from shardwright.kernels.criteria import Reversed
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import control
from shardwright.step import divergence, shares
from shardwright.step.objectives import Loss, Objective, Totals
from shardwright.step.schedule import HeadFn, Schedule
from shardwright.step.shares import Work


def verify_vocabulary(teacher: int, model: int) -> None:
    """Refuses a teacher whose vocabulary has another size than the model's."""
    if teacher != model:
        raise ShardwrightError(
            f"the teacher has {teacher:,} tokens and the model {model:,}, so their distributions cannot be compared; "
            "use a teacher with the same vocabulary, or resize the embeddings of one of them first"
        )


class Distillation(Objective):
    """The mean KL(teacher || model) of the labelled tokens. The teacher runs first, without gradients."""

    name = "sw.forward_backward with teacher"

    def __init__(self, state: ParallelState, teacher: ParallelState, may_be_padded: bool = False) -> None:
        """With `may_be_padded`, the caller knows that any tokens which only one of them has are unused."""
        if teacher is state:
            raise ShardwrightError("the teacher is the model itself; call sw.load again for it, with trainable=False")
        for one in (state, teacher):
            one.verify_language_model("distillation")
        if not may_be_padded:
            verify_vocabulary(teacher.head.outputs, state.head.outputs)
        ours, theirs = state.mesh.layout, teacher.mesh.layout
        if _token_axes(teacher) != _token_axes(state):
            raise ShardwrightError(
                f"the teacher is laid out as {theirs} and the model as {ours}, so a rank would hold different tokens "
                f"of each; load the teacher with the layout {replace(ours, ep=1)}"
            )
        self.models = [teacher]

    def prepare(self, state: ParallelState, work: Work) -> Loss:
        theirs = divergence.predictions(self.models[0], work, head := divergence.vocabulary_of(state))
        return Loss(lambda micro, hidden: head.score(micro.labelled(hidden), next(theirs), -1 / max(1, work.labelled)))

    def evaluate(self, state: ParallelState, batch: Any, micro_batch_size: int | None) -> Totals:
        sums = divergence.compare(state, self.models[0], batch, micro_batch_size)
        found = {"loss": sums.kl, "cross_entropy": sums.loss, "token_accuracy": sums.hits}
        return Totals({name: (total, int(sums.tokens)) for name, total in found.items()})


class ReverseDistillation(Distillation):
    """The mean KL(model || teacher) of the labelled tokens, with both at a temperature."""

    def __init__(self, state: ParallelState, teacher: ParallelState, temperature: float) -> None:
        super().__init__(state, teacher, may_be_padded=True)
        self._temperature = temperature

    def prepare(self, state: ParallelState, work: Work) -> Loss:
        return Loss(self._scorer(state, work, -1 / max(1, work.labelled)))

    def _scorer(self, state: ParallelState, work: Work, weight: float) -> HeadFn:
        head, teacher = divergence.vocabulary_of(state), self.models[0]
        theirs = divergence.predictions(teacher, work, head, self._temperature)
        common = max(0, teacher.head.outputs - head.own.start)
        return lambda micro, x: head.score(micro.labelled(x), Reversed(next(theirs), common), weight, self._temperature)

    @torch.no_grad()
    def evaluate(self, state: ParallelState, batch: Any, micro_batch_size: int | None) -> Totals:
        work = shares.divide("scoring", state, batch, micro_batch_size, others=self.models)
        found = Schedule(state, self._scorer(state, work, -1.0)).forward_only(work.micro_batches)
        mine = sum(map(float, found)) if state.mesh.tensor.index == 0 else 0.0
        return Totals(loss=(sum(control.gather("scoring", mine)), work.labelled))


def _token_axes(state: ParallelState) -> tuple[int, ...]:
    mesh = state.mesh
    groups = mesh.pipeline, mesh.data, mesh.ring, mesh.ulysses, mesh.tensor
    # Ulysses's pieces are padded to a multiple of the ranks between blocks.
    return *(group.size for group in groups), mesh.layout.between_blocks if mesh.ulysses.size > 1 else 1
