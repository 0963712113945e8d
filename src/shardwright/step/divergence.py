"""How far one model's predictions are from another's, a chunk of tokens at a time."""

from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwright.families.head import VocabularyHead
from shardwright.kernels.attention.tiled import wide
from shardwright.kernels.criteria import ABSENT, IDENTITY, Compared, Distribution, Labels, LogitTransform, kl_divergence
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import collectives, control
from shardwright.step import shares
from shardwright.step.schedule import Schedule
from shardwright.step.shares import MicroBatch, Work


@dataclass(frozen=True)
class Sums:
    """A count of labelled tokens, and the sums over them of what `compare` measures."""

    tokens: float = 0
    loss: float = 0.0
    other_loss: float = 0.0
    kl: float = 0.0
    agreements: float = 0
    hits: float = 0  # labels that are the likeliest token
    other_hits: float = 0

    def __add__(self, more: "Sums") -> "Sums":
        return Sums(*(a + b for a, b in zip(astuple(self), astuple(more), strict=True)))


def vocabulary_of(state: ParallelState) -> VocabularyHead:
    """Returns the head of a language model."""
    assert isinstance(state.head, VocabularyHead)
    return state.head


@torch.no_grad()
def predictions(
    state: ParallelState, work: Work, other: VocabularyHead, temperature: float = 1.0
) -> Iterator[Distribution]:
    """Runs a model on another's micro-batches, and returns its distributions at the labelled tokens of each in turn.

    Only the head and its input are kept. Logits are made from those a chunk at a time, when they are asked for. They
    have the columns of the head `other`, whose vocabulary may be padded to another size.
    """
    projections, device = list[Callable[[Tensor], Tensor]](), state.mesh.device
    # So that the device's memory does not grow with the count of micro-batches.
    home = device if len(work.micro_batches) == 1 else torch.device("cpu")

    def keep(micro: MicroBatch, hidden: Tensor) -> Tensor:
        projections[:] = [vocabulary_of(state).projection()]
        return micro.labelled(hidden).to(home)

    def distribution(hidden: Tensor) -> Distribution:
        head, transform = vocabulary_of(state), vocabulary_of(state).transform.at(temperature)
        teacher = torch.no_grad()(lambda part: projections[0](hidden[part]))
        if head.outputs == other.outputs:
            return Distribution(teacher, transform, head.group)

        def aligned(part: slice) -> Tensor:
            held = transform.widened(head.gathered(teacher(part))[:, other.own.start : other.own.stop])
            return pad(held, (0, len(other.own) - held.shape[1]), value=ABSENT)

        return Distribution(aligned, IDENTITY, head.group)

    kept = Schedule(state, keep).forward_only(work.for_model(state))
    return (distribution(kept.pop(0).to(device)) for _ in range(len(kept)))


def _likeliest(logits: Tensor, head: VocabularyHead) -> Tensor:
    """The argmax over the whole vocabulary. A token's number is exact as a float32."""
    peaks, tokens = logits.max(1)
    peaks, tokens = collectives.all_gather(
        torch.stack([peaks.to(wide(peaks.dtype)), tokens + head.own.start]), head.group
    ).unbind(1)
    return tokens.gather(0, peaks.argmax(0, keepdim=True))[0]


@dataclass(frozen=True)
class _Counting:
    """Scores labels, and notes which of them are the likeliest token."""

    labels: Labels
    head: VocabularyHead
    hits: list[Tensor]
    buffers = 1

    def compare(self, logits: Tensor, transform: LogitTransform, part: slice, with_errors: bool) -> Compared:
        self.hits.append(_likeliest(logits, self.head) == self.labels.targets[part])
        return self.labels.compare(logits, transform, part, with_errors)


@torch.no_grad()
def measure(state: ParallelState, batch: Any, micro_batch_size: int | None = None) -> Sums:
    """Returns one model's cross-entropy, and how many of the labels are its likeliest token."""
    work, head, hits = shares.divide("scoring", state, batch, micro_batch_size), vocabulary_of(state), list[Tensor]()

    def score(micro: MicroBatch, hidden: Tensor) -> Tensor:
        labels = Labels(micro.column(work.batch.targets), head.group, head.own)
        return head.score(micro.labelled(hidden), _Counting(labels, head, hits))

    found = Schedule(state, score).forward_only(work.micro_batches)
    mine = Sums(0, -sum(float(x.cpu().double().sum()) for x in found), hits=sum(int(x.sum()) for x in hits))
    return sum(control.gather("scoring", Sums() if head.group.index else mine), Sums(work.labelled))


@torch.no_grad()
def compare(state: ParallelState, other: ParallelState, batch: Any, micro_batch_size: int | None = None) -> Sums:
    """Returns KL(other || model), both cross-entropies and the top tokens' agreement, for models under one layout."""
    work, head = shares.divide("scoring", state, batch, micro_batch_size, others=[other]), vocabulary_of(state)
    theirs = predictions(other, work, head)

    def measure(micro: MicroBatch, hidden: Tensor) -> Tensor:
        hidden, project, given = micro.labelled(hidden), head.projection(), next(theirs)
        labels, found = Labels(micro.column(work.batch.targets), head.group, head.own), []
        for part in head.chunks(hidden, Distribution.buffers):
            q = head.transform.widened(project(hidden[part]))
            p = given.transform.widened(given.teacher(part)).to(q.dtype)
            ours, others, targets = _likeliest(q, head), _likeliest(p, head), labels.targets[part]
            counts = ours == others, ours == targets, others == targets
            losses = [-labels.compare(x.clone(), IDENTITY, part, False)[0] for x in (q, p)]
            found.append(torch.stack([*losses, kl_divergence(p, q, head.group), *counts]))
        return torch.cat(found, 1)

    found = Schedule(state, measure).forward_only(work.micro_batches)
    mine = (Sums(x.shape[1], *x.cpu().double().sum(1).tolist()) for x in found if head.group.index == 0)
    return sum(control.gather("scoring", sum(mine, Sums())), Sums())
