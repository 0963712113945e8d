"""How far one model's predictions are from another's, a chunk of tokens at a time."""

from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from shardwright.parallel.direct import whole_vocabulary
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
    weight: Tensor
    bias: Tensor | None

    def logprobs(self, part: slice) -> Tensor:
        assert self.state.trunk.transform is not None
        logits = whole_vocabulary(self.state, linear(self.hidden[part], self.weight, self.bias))
        return self.state.trunk.transform(logits.float()).log_softmax(-1)


def _predict(state: ParallelState, micro_batches: list[MicroBatch]) -> list[_Predictions]:
    found: list[_Predictions] = []
    head = state.spec.head

    def keep(micro: MicroBatch, hidden: Tensor) -> Tensor:
        chosen, tokens = micro.labelled(hidden)
        chosen = chosen.to(head.weight.dtype)
        weight = found[0].weight if found else head.weight
        found.append(_Predictions(state, chosen, micro.on_device(micro.batch.targets[tokens]), weight, head.bias))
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
