"""DPO (Rafailov et al., 2023) and KTO (Ethayarajh et al., 2024) for one batch, with TRL's losses.

A document's reward is beta * (its log-probability - the reference model's). Losses with no reference take the
mean log-probability of its tokens.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from shardwright.runtime.memory import transfer
from shardwright.step.objectives import ByRows

TAU = 0.05  # of DiscoPOP


def wins(margins: np.ndarray) -> np.ndarray:
    """A tie counts as half, so a run begins at 0.5. Sums that differ by rounding alone are tied."""
    return (np.sign(margins.round(5)) + 1) / 2


@dataclass
class Dpo(ByRows):
    """Each row has a chosen and a rejected document. Its usual loss is -log sigmoid(their rewards' difference)."""

    beta: float
    reference: np.ndarray  # each document's log-probability, or 0 if no loss needs it
    counts: np.ndarray  # of each document's labels
    weights: Mapping[str, float]  # of the losses that are summed
    smoothing: float = 0.0
    gamma: float = 0.0

    def losses(self, sums: Tensor) -> Tensor:
        reference, counts = transfer.upload(np.stack([self.reference, self.counts]), sums.device)
        return sum(weight * self._loss(name, sums, sums - reference, counts) for name, weight in self.weights.items())  # type: ignore[return-value]

    def _loss(self, name: str, sums: Tensor, ratios: Tensor, counts: Tensor) -> Tensor:
        beta, flips = self.beta, self.smoothing
        good, bad = beta * ratios[::2], beta * ratios[1::2]
        lead, mean_lead = good - bad, (ratios / counts)[::2] - (ratios / counts)[1::2]
        means = (sums / counts).clamp(max=-1e-30)  # those of other micro-batches are 0, and must have a finite loss
        odds = means - torch.log(-torch.expm1(means))
        forms: dict[str, Callable[[], Any]] = {
            "sigmoid": lambda: -logsigmoid(lead),
            "sigmoid_norm": lambda: -logsigmoid(beta * mean_lead),
            "hinge": lambda: (1 - lead).relu(),
            "ipo": lambda: (mean_lead - 0.5 / beta).square(),
            "robust": lambda: (flips * logsigmoid(-lead) - (1 - flips) * logsigmoid(lead)) / (1 - 2 * flips),
            "exo_pair": lambda: sum(
                x.sigmoid() * (logsigmoid(x) - math.log(share)) for x, share in ((lead, 1 - flips), (-lead, flips))
            ),
            "nca_pair": lambda: -logsigmoid(good) - (logsigmoid(-good) + logsigmoid(-bad)) / 2,
            "bco_pair": lambda: -logsigmoid(good) - logsigmoid(-bad),
            "sppo_hard": lambda: ((good - 0.5).square() + (bad + 0.5).square()) / beta**2,
            "apo_zero": lambda: (-good).sigmoid() + bad.sigmoid(),
            "apo_down": lambda: good.sigmoid() + (-lead).sigmoid(),
            "discopop": lambda: torch.lerp(-logsigmoid(lead), (-lead).clamp(max=700).exp(), (lead / TAU).sigmoid()),
            "sft": lambda: -sums[::2] / counts[::2].mean(),
            "simpo": lambda: -logsigmoid(beta * (means[::2] - means[1::2]) - self.gamma),
            "orpo": lambda: -means[::2] - beta * logsigmoid(odds[::2] - odds[1::2]),
        }
        return forms[name]()

    def describe(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        ratios = sums - self.reference if self.reference.any() else sums / self.counts
        chosen, rejected = (self.beta * ratios).reshape(-1, 2).T
        margins = chosen - rejected
        return {"accuracy": wins(margins), "margin": margins, "chosen_reward": chosen, "rejected_reward": rejected}


@dataclass
class Kto(ByRows):
    """Each row is one good or bad document, and its loss is 1 - sigmoid(±(its reward - baseline))."""

    beta: float
    reference: np.ndarray  # each document's log-probability
    good: np.ndarray
    baseline: float  # the batch's mean reward for mismatched answers, which estimates the KL
    weights: tuple[float, float] = (1.0, 1.0)  # of good answers, and of bad ones

    def losses(self, sums: Tensor) -> Tensor:
        columns = self.reference, np.where(self.good, 1.0, -1.0), np.where(self.good, *self.weights)
        reference, signs, weights = transfer.upload(np.stack(columns), sums.device)
        return weights * (1 - torch.sigmoid(signs * (self.beta * (sums - reference) - self.baseline)))

    def describe(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        rewards, good = self.beta * (sums - self.reference), self.good
        accuracy = wins(np.where(good, rewards, -rewards))
        return {"accuracy": accuracy, "chosen_reward": rewards[good], "rejected_reward": rewards[~good]}
