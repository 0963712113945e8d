"""Distillation: KL(teacher || model) over the whole vocabulary, at the labelled tokens."""

from dataclasses import replace
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.parallel.state import ParallelState
from shardwright.step import divergence
from shardwright.step.objectives import Loss, Objective, Totals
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

    def __init__(self, state: ParallelState, teacher: ParallelState) -> None:
        if teacher is state:
            raise ShardwrightError("the teacher is the model itself; call sw.load again for it, with trainable=False")
        verify_vocabulary(teacher.head.outputs, state.head.outputs)
        ours, theirs = state.mesh.layout, teacher.mesh.layout
        if _token_axes(teacher) != _token_axes(state):
            raise ShardwrightError(
                f"the teacher is laid out as {theirs} and the model as {ours}, so a rank would hold different tokens "
                f"of each; load the teacher with the layout {replace(ours, ep=1)}"
            )
        self.models = [teacher]

    def prepare(self, state: ParallelState, work: Work) -> Loss:
        head, theirs = divergence.vocabulary_of(state), divergence.predictions(self.models[0], work)
        return Loss(lambda micro, hidden: head.score(micro.labelled(hidden), next(theirs), -1 / max(1, work.labelled)))

    def evaluate(self, state: ParallelState, batch: Any, micro_batch_size: int | None) -> Totals:
        sums = divergence.compare(state, self.models[0], batch, micro_batch_size)
        return Totals(loss=(sums.kl, int(sums.tokens)), cross_entropy=(sums.loss, int(sums.tokens)))


def _token_axes(state: ParallelState) -> tuple[int, ...]:
    mesh = state.mesh
    groups = mesh.pipeline, mesh.data, mesh.ring, mesh.ulysses, mesh.tensor
    # Ulysses's pieces are padded to a multiple of the ranks between blocks.
    return *(group.size for group in groups), mesh.layout.between_blocks if mesh.ulysses.size > 1 else 1
