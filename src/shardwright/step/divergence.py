"""How far one model's predictions are from another's, a chunk of tokens at a time."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor

from shardwright.parallel.compat.direct import whole_vocabulary
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import control
from shardwright.step import loss, shares
from shardwright.step.schedule import Schedule
from shardwright.step.shares import MicroBatch


@dataclass(frozen=True)
class Sums:
    """Over labelled tokens."""

    tokens: float = 0
    loss: float = 0.0
    other_loss: float = 0.0
    kl: float = 0.0
    agreements: float = 0

    def __add__(self, more: "Sums") -> "Sums":
        return Sums(*(a + b for a, b in zip(astuple(self), astuple(more), strict=True)))


@dataclass(frozen=True)
class _Predictions:
    state: ParallelState
    hidden: Tensor
    targets: Tensor
    project: Callable[[Tensor], Tensor]

    def logprobs(self, part: slice) -> Tensor:
        return whole_vocabulary(self.state, self.project(self.hidden[part])).log_softmax(-1)


def _predict(state: ParallelState, micro_batches: list[MicroBatch]) -> list[_Predictions]:
    found: list[_Predictions] = []

    def keep(micro: MicroBatch, hidden: Tensor) -> Tensor:
        chosen, tokens = micro.labelled(hidden)
        project = found[0].project if found else loss.projection(state)
        found.append(_Predictions(state, chosen, micro.on_device(micro.batch.targets[tokens]), project))
        return chosen

    Schedule(state, keep).forward_only(micro_batches)
    return found


@torch.no_grad()
def compare(state: ParallelState, other: ParallelState, batch: Any) -> Sums:
    """KL(other || model), for two models under one layout."""
    sums, micro_batches = Sums(), shares.divide("scoring", state, batch, others=[other]).micro_batches
    both = _predict(state, micro_batches), _predict(other, [micro.for_model(other) for micro in micro_batches])
    for ours, theirs in zip(*both, strict=True):
        for part in loss.chunks(len(ours.targets), 2 * state.vocabulary, state.mesh.device):
            q, p, targets = ours.logprobs(part), theirs.logprobs(part), ours.targets[part, None]
            values = (
                -q.gather(1, targets),
                -p.gather(1, targets),
                (p.exp() * (p - q)).sum(1),
                p.argmax(1) == q.argmax(1),
            )
            sums += Sums(len(targets), *(float(x.cpu().double().sum()) for x in values))
    return sum(control.gather("scoring", Sums() if state.mesh.tensor.index else sums), Sums())
