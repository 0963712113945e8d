"""What a step minimises. An objective is an argument of `training.forward_backward`."""

from collections.abc import Callable

from torch import Tensor

from shardwright.parallel.state import ParallelState
from shardwright.step.scoring import label_scores
from shardwright.step.shares import MicroBatch, Work

# A micro-batch's part of the whole batch's loss, from the head's input (slots, C). Parts are only ever summed.
MicroBatchLoss = Callable[[MicroBatch, Tensor], Tensor]
# Called on all ranks, once a step and before its first forward. It may run passes of its own over the work.
Objective = Callable[[ParallelState, Work], MicroBatchLoss]


def cross_entropy(state: ParallelState, work: Work) -> MicroBatchLoss:
    """The mean over the labelled tokens of all ranks."""
    return lambda micro, hidden: label_scores(state, micro, hidden, weights=-1 / max(1, work.labelled))
