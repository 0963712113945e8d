"""Cross-entropy and KL divergence of a chunk of logits, with their gradients, over a vocabulary that ranks may split.

Logits are (T, V'), this rank's part of the vocabulary, and are overwritten.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from shardwright.runtime.comm import collectives
from shardwright.runtime.comm.collectives import ALONE, Group


class Criterion(Protocol):
    """What a chunk of logits is scored against."""

    @property
    def buffers(self) -> int:
        """How many times as much memory a token needs as it would for a label."""

    def compare(self, logits: Tensor, part: slice, with_errors: bool) -> tuple[Tensor, Tensor | None]:
        """Returns the scores of the tokens `part`, and on request the gradient of their negative by the logits."""


@dataclass(frozen=True)
class Labels:
    """Scores each token by its label's log-probability."""

    targets: Tensor
    group: Group  # splits the vocabulary
    own: range
    buffers = 1

    def compare(self, logits: Tensor, part: slice, with_errors: bool) -> tuple[Tensor, Tensor | None]:
        shifted = self.targets[part, None] - self.own.start
        columns, held = shifted.clamp(0, len(self.own) - 1), (shifted >= 0) & (shifted < len(self.own))
        picked, peak = logits.gather(1, columns) * held, logits.amax(1, keepdim=True)
        # One fused pass over the logits gives the probabilities, and the largest of them gives the log-sum-exp.
        chances = torch.softmax(logits, 1, out=logits)
        if chances.is_cpu:  # its softmax adds up in a row, and loses two digits over a real vocabulary
            chances /= chances.sum(1, keepdim=True)
        # It is kept apart from the peak: GPT-2's logits are in the hundreds, and their sum would lose digits.
        excess = -chances.amax(1, keepdim=True).log()
        if self.group.size > 1:
            gathered = collectives.all_gather(torch.stack([peak, excess, picked]), self.group)
            peaks, excesses, picks = gathered.unbind(1)
            peak, picked = peaks.amax(0), picks.sum(0)
            masses = peaks - peak + excesses
            excess = masses.logsumexp(0)
            chances.mul_((masses[self.group.index] - excess).exp())
        errors = chances.scatter_add_(1, columns, -held.to(chances.dtype)) if with_errors else None
        return (picked - peak - excess)[:, 0], errors


@dataclass(frozen=True)
class Distribution:
    """Scores each token by -KL(teacher || model), over the whole vocabulary."""

    teacher: Callable[[slice], Tensor]  # its logits
    group: Group
    buffers = 3

    def compare(self, logits: Tensor, part: slice, with_errors: bool) -> tuple[Tensor, Tensor | None]:
        divergences, errors = kl_divergence(self.teacher(part).to(logits.dtype), logits, self.group, with_errors)
        return -divergences, errors


def kl_divergence(p: Tensor, q: Tensor, group: Group = ALONE, with_grad: bool = False) -> tuple[Tensor, Tensor | None]:
    """Returns each token's KL(softmax(p) || softmax(q)), and on request its gradient with respect to q.

    Both are logits (T, V') in float32 or wider, and are overwritten. `group` splits the vocabulary.
    """
    peaks = collectives.all_gather(torch.stack([x.amax(1, keepdim=True) for x in (q, p)]), group).amax(0)
    gaps = p.sub_(peaks[1]) - q.sub_(peaks[0])
    sums = torch.stack([x.sum(1, keepdim=True) for x in (q.exp_(), p.exp_(), gaps.mul_(p))])
    q_mass, p_mass, gap = collectives.all_reduce(sums, group).wait()
    grad = q.div_(q_mass).addcdiv_(p, p_mass, value=-1) if with_grad else None
    return (gap / p_mass - (p_mass / q_mass).log())[:, 0], grad
