"""KL(teacher || model) over the whole vocabulary. Of the teacher, only its head and that head's input are kept."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import control
from shardwright.step import loss, scoring, shares
from shardwright.step.criteria import Distribution
from shardwright.step.objectives import Loss, Objective
from shardwright.step.schedule import Schedule
from shardwright.step.shares import MicroBatch, Work


def verify_vocabulary(teacher: int, model: int) -> None:
    if teacher != model:
        raise ShardwrightError(
            f"the teacher has {teacher:,} tokens and the model {model:,}, so their distributions cannot be compared; "
            "use a teacher with the same vocabulary, or resize the embeddings of one of them first"
        )


class Distillation(Objective):
    name = "sw.forward_backward with teacher"

    def __init__(self, state: ParallelState, teacher: ParallelState) -> None:
        if teacher is state:
            raise ShardwrightError("the teacher is the model itself; call sw.load again for it, with trainable=False")
        verify_vocabulary(teacher.vocabulary, state.vocabulary)
        ours, theirs = state.mesh.layout, teacher.mesh.layout
        if _token_axes(teacher) != _token_axes(state):
            raise ShardwrightError(
                f"the teacher is laid out as {theirs} and the model as {ours}, so a rank would hold different tokens "
                f"of each; load the teacher with the layout {replace(ours, ep=1)}"
            )
        self._teacher, self.models = teacher, [teacher]

    def prepare(self, state: ParallelState, work: Work) -> Loss:
        criterion_of = self._criteria(work)

        def head(micro: MicroBatch, hidden: Tensor) -> Tensor:
            return loss.score(state, micro.labelled(hidden)[0], criterion_of(micro), -1 / max(1, work.labelled))

        return Loss(head)

    def _criteria(self, work: Work) -> Callable[[MicroBatch], Distribution]:
        """Runs the teacher. The result is to be asked for each micro-batch once, in order."""
        teacher, heads = self._teacher, list[Callable[[Tensor], Tensor]]()
        # So that the device's memory does not grow with the count of micro-batches.
        home = teacher.mesh.device if len(work.micro_batches) == 1 else torch.device("cpu")

        def keep(micro: MicroBatch, hidden: Tensor) -> Tensor:
            heads[:] = [loss.projection(teacher)]
            return micro.labelled(hidden)[0].to(home)

        with torch.no_grad():
            kept = Schedule(teacher, keep).forward_only([micro.for_model(teacher) for micro in work.micro_batches])

        def criterion_of(micro: MicroBatch) -> Distribution:
            hidden = kept.pop(0).to(micro.device)
            return Distribution(torch.no_grad()(lambda part: heads[0](hidden[part])), teacher.mesh.tensor)

        return criterion_of

    @torch.no_grad()
    def sums(self, state: ParallelState, batch: Any, micro_batch_size: int | None) -> tuple[float, float, int]:
        """The KL and the cross-entropy, each summed over the batch's labels, and their count."""
        work = shares.divide("scoring", state, batch, micro_batch_size, others=self.models)
        criterion_of = self._criteria(work)

        def head(micro: MicroBatch, hidden: Tensor) -> Tensor:
            divergences = loss.score(state, micro.labelled(hidden)[0], criterion_of(micro))
            return -torch.stack([divergences, scoring.label_scores(state, micro, hidden)]).cpu().double().sum(1)

        found = Schedule(state, head).forward_only(work.micro_batches)
        mine = [part.tolist() for part in found if state.mesh.tensor.index == 0]
        kl, entropy = map(
            sum, zip(*(part for theirs in control.gather("scoring", mine) for part in theirs), strict=True)
        )
        return kl, entropy, work.labelled


def _token_axes(state: ParallelState) -> tuple[int, ...]:
    mesh = state.mesh
    groups = mesh.pipeline, mesh.data, mesh.ring, mesh.ulysses, mesh.tensor
    # Ulysses's pieces are padded to a multiple of the ranks between blocks.
    return *(group.size for group in groups), mesh.layout.between_blocks if mesh.ulysses.size > 1 else 1
