"""GRPO's clipped policy gradient (Shao et al., 2024), as TRL computes it, in one pass under any layout.

With r = exp(logprob - old), a token's loss is

    weight * (-correction * min(r * advantage, clip(r) * advantage) + beta * KL)

KL is (exp(d) - d - 1) * r, where d = reference - logprob. `old` is the log-probability before the batch's first update.
The correction is the ratio of that to the sampler's, within a bound.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.kernels.attention.tiled import wide
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import collectives
from shardwright.step import scoring
from shardwright.step.batch import IGNORED, Batch
from shardwright.step.objectives import Loss, Objective
from shardwright.step.shares import MicroBatch, Work

# The batch's columns. The first update has no OLD, and without a KL term there is no REFERENCE.
ADVANTAGE, WEIGHT, SAMPLED, OLD, REFERENCE = COLUMNS = "advantage", "weight", "sampled", "old", "reference"
MOST_CORRECTION = 3.0  # as in TRL


def advantages(rewards: np.ndarray, scale: str) -> np.ndarray:
    """Returns (reward - its group's mean) / (deviation + 1e-4) for rewards (groups, generations). NaN gets 0."""
    scored = np.ma.masked_invalid(rewards)
    # Equal rewards must give exact zeros, which their mean may not.
    centred = (scored - scored.mean(1, keepdims=True)) * (scored.max(1) != scored.min(1))[:, None]
    if scale != "none" and centred.any():
        centred = centred / (scored.std(1 if scale == "group" else None, ddof=1, keepdims=True) + 1e-4)
    return np.ma.filled(centred, 0.0)


@dataclass
class PolicyGradient(Objective):
    """The sum of the tokens' losses. Afterwards, `logprobs` gives what it found for each."""

    clip: tuple[float, float] = (0.2, 0.2)
    beta: float = 0.0
    by_sequence: bool = False  # r is the geometric mean of its row's ratios, as in GSPO
    correction: str = "truncate"  # or mask, or none
    temperature: float = 1.0
    name = "a step of GRPO"

    def prepare(self, state: ParallelState, work: Work) -> Loss:
        batch, mesh = work.batch, state.mesh
        self._world = mesh.world
        self._table = torch.zeros(batch.shape[0] * batch.shape[1], dtype=wide(state.options.dtype), device=mesh.device)
        scores = partial(scoring.label_scores, state, temperature=self.temperature)

        def columns(micro: MicroBatch) -> dict[str, Tensor]:
            return {name: micro.column(x) for name, x in batch.columns.items() if name in COLUMNS}

        def note(micro: MicroBatch, logprobs: Tensor) -> None:
            if mesh.tensor.index == 0:
                self._table.index_copy_(0, micro.column(batch.places), logprobs.detach())

        def head(micro: MicroBatch, hidden: Tensor) -> Tensor:
            given = columns(micro)

            def losses(logprobs: Tensor, part: slice) -> Tensor:
                if part == slice(None):
                    note(micro, logprobs)
                return self._losses(logprobs, None, **{name: x[part] for name, x in given.items()})

            return scores(micro, hidden, losses)

        def finish(micro: MicroBatch, logprobs: Tensor) -> Tensor:
            given, rows = columns(micro), micro.column(batch.places // batch.shape[1])
            gains = torch.stack([logprobs.detach() - given[OLD], torch.ones_like(logprobs)], 1).double()
            sums = collectives.all_reduce(gains.new_zeros(batch.shape[0], 2).index_add_(0, rows, gains), mesh.sequence)
            means = sums.wait()[rows].unbind(1)
            note(micro, logprobs)
            return self._losses(logprobs, (means[0] / means[1]).to(logprobs.dtype), **given).sum()

        # A row's ratio needs all its tokens first, unless it is known to be 1.
        return Loss(scores, finish) if self.by_sequence and OLD in batch.columns else Loss(head)

    def _losses(
        self,
        logprobs: Tensor,
        of_row: Tensor | None,
        advantage: Tensor,
        weight: Tensor,
        sampled: Tensor,
        old: Tensor | None = None,
        reference: Tensor | None = None,
    ) -> Tensor:
        old = logprobs.detach() if old is None else old
        own = (logprobs - old).exp()
        # The mean's gradient, summed over the row's tokens, is each token's own.
        ratio = own if of_row is None else (of_row + logprobs - logprobs.detach()).exp()
        losses = -torch.minimum(ratio * advantage, ratio.clamp(1 - self.clip[0], 1 + self.clip[1]) * advantage)
        if self.correction != "none":
            gap = (old - sampled).exp()
            losses = losses * torch.where(gap > MOST_CORRECTION, MOST_CORRECTION * (self.correction != "mask"), gap)
        if reference is not None:
            losses = losses + self.beta * _kl(reference - logprobs, torch) * own
        return losses * weight

    def logprobs(self, batch: Batch) -> np.ndarray:
        """Returns the column of the step's log-probabilities, for the batch as it was given. Call it once."""
        return collectives.all_reduce(self._table, self._world).wait().cpu().numpy()[batch.places]

    def describe(self, batch: Batch, logprobs: np.ndarray) -> dict[str, float]:
        """Returns the figures of a step that found these."""
        labelled = batch.targets != IGNORED
        given, found = {name: x[labelled] for name, x in batch.columns.items()}, logprobs[labelled]
        gaps = given.get(OLD, found) - given[SAMPLED]
        figures = {"sampler_gap": np.abs(gaps).mean(), "sampler_gap_max": np.abs(gaps).max()}
        figures["beyond_correction"] = (gaps > np.log(MOST_CORRECTION)).mean()
        if REFERENCE in given:
            figures["kl"] = _kl(given[REFERENCE] - found, np).mean()
        if OLD in given:
            gains, rows = found - given[OLD], batch.places[labelled] // batch.shape[1]
            ratios = np.exp(np.bincount(rows, gains)[rows] / np.bincount(rows)[rows] if self.by_sequence else gains)
            bounds = np.where(given[ADVANTAGE] > 0, ratios - 1 - self.clip[1], 1 - self.clip[0] - ratios)
            figures["clipped"] = ((bounds > 0) & (given[ADVANTAGE] != 0)).mean()
        return {name: float(value) for name, value in figures.items()}


def _kl(gap: Any, library: Any) -> Any:
    return library.expm1(gap) - gap
