"""DPO (Rafailov et al., 2023) and KTO (Ethayarajh et al., 2024) for one batch, with TRL's losses.

A document's reward is beta * (its log-probability - the reference model's).
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from shardwright.runtime.memory import transfer
from shardwright.step.objectives import ByRows


def wins(margins: np.ndarray) -> np.ndarray:
    """A tie counts as half, so a run begins at 0.5. Sums that differ by rounding alone are tied."""
    return (np.sign(margins.round(5)) + 1) / 2


@dataclass
class Dpo(ByRows):
    """Each row has a chosen and a rejected document, and its loss is -log sigmoid(the difference of their rewards)."""

    beta: float
    reference: np.ndarray  # each document's log-probability

    def losses(self, sums: Tensor) -> Tensor:
        rewards = self.beta * (sums - transfer.upload(self.reference, sums.device))
        return -logsigmoid(rewards[::2] - rewards[1::2])

    def describe(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        chosen, rejected = (self.beta * (sums - self.reference)).reshape(-1, 2).T
        margins = chosen - rejected
        return {"accuracy": wins(margins), "margin": margins, "chosen_reward": chosen, "rejected_reward": rejected}


@dataclass
class Kto(ByRows):
    """Each row is one good or bad document, and its loss is 1 - sigmoid(±(its reward - baseline))."""

    beta: float
    reference: np.ndarray  # each document's log-probability
    good: np.ndarray
    baseline: float  # the batch's mean reward for mismatched answers, which estimates the KL

    def losses(self, sums: Tensor) -> Tensor:
        reference, signs = transfer.upload(np.stack([self.reference, np.where(self.good, 1.0, -1.0)]), sums.device)
        return 1 - torch.sigmoid(signs * (self.beta * (sums - reference) - self.baseline))

    def describe(self, sums: np.ndarray) -> dict[str, np.ndarray]:
        rewards, good = self.beta * (sums - self.reference), self.good
        accuracy = wins(np.where(good, rewards, -rewards))
        return {"accuracy": accuracy, "chosen_reward": rewards[good], "rejected_reward": rewards[~good]}
