"""DPO (Rafailov et al., 2023) and KTO (Ethayarajh et al., 2024), with TRL's losses.

The reference is the model as the run begins. Its log-probability of each document is computed before the first step,
and checkpoints keep them, so there is never a second model.
"""

import copy
import hashlib
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from shardwright.config.train import Settings
from shardwright.data import corpus
from shardwright.data.corpus import Corpus
from shardwright.errors import ShardwrightError
from shardwright.jobs.train.objectives import Figures, Supervised, Totals
from shardwright.models.blueprint import Blueprint
from shardwright.parallel.state import ParallelState
from shardwright.runtime.logs import log
from shardwright.runtime.memory import transfer
from shardwright.step import scoring, training
from shardwright.step.objectives import ByRows

BETA = 0.1
PROGRESS_SECONDS = 10.0
Rows = list[list[np.ndarray]]  # of documents


def _keys(rows: Rows) -> list[int]:
    digests = (hashlib.blake2b(document.tobytes(), digest_size=8).digest() for row in rows for document in row)
    return [int.from_bytes(digest, "little", signed=True) for digest in digests]


class Preferring(Supervised):
    has_dropout = False  # as in TRL: the noise would drown the ratio to the reference

    def __init__(self, state: ParallelState, settings: Settings) -> None:
        super().__init__(state, settings)
        self.beta = settings.beta or BETA
        self._reference: dict[int, float] = {}

    def scored(self, data: Corpus, indices: Sequence[int]) -> list[Rows]:
        """The batches that these sequences need the reference for."""
        return [[data.documents(index) for index in indices]]

    def losses(self, data: Corpus, indices: Sequence[int], device: torch.device) -> Callable[[Tensor], Tensor]:
        """From the documents' rewards to the rows' losses."""
        raise NotImplementedError

    def describe(self, data: Corpus, indices: Sequence[int], rewards: np.ndarray) -> dict[str, np.ndarray]:
        """The values that each figure is the mean of."""
        raise NotImplementedError

    def refer(
        self, needed: list[tuple[Corpus, Sequence[int]]], stored: dict[str, Tensor], same_type: bool = True
    ) -> dict[str, Tensor]:
        """Scores what `stored` lacks, and returns the whole. The model must still be as it began.

        Scores from another compute type are all taken again, since their rounding would pass for a reward.
        """
        if stored:
            self._reference = dict(zip(stored["keys"].tolist(), stored["values"].tolist(), strict=True))
        if stored and not same_type:
            self._verify_start(needed, same_type)
            self._reference, stored = {}, {}
        batches = [(data, some) for data, indices in needed for some in self.batches(indices)]
        is_trusted, told = not stored, -math.inf
        for done, (data, some) in enumerate(batches):
            for rows in self.scored(data, some):
                if all(key in self._reference for key in _keys(rows)):
                    continue
                if not is_trusted:
                    self._verify_start(needed, same_type)
                    is_trusted = True
                if time.monotonic() - told > PROGRESS_SECONDS:
                    told = time.monotonic()
                    log.info(f"scoring the reference, once: batch {done + 1:,} of {len(batches):,}")
                for key, value in zip(_keys(rows), self._sums(rows).tolist(), strict=True):
                    self._reference.setdefault(key, value)
        values = torch.tensor(list(self._reference.values()), dtype=torch.float64, device="cpu")
        return {"keys": torch.tensor(list(self._reference), device="cpu"), "values": values}

    def _verify_start(self, needed: list[tuple[Corpus, Sequence[int]]], same_type: bool) -> None:
        """Scores a row again whose reference is known, to show that this is the model that the run began with."""
        every = ([data.documents(index)] for data, indices in needed for index in indices)
        rows = next((rows for rows in every if all(key in self._reference for key in _keys(rows))), None)
        tolerance = 1e-4 if self.state.options.dtype == torch.float32 and same_type else 2e-2
        if rows and not np.allclose(self._sums(rows), self._referred(rows), rtol=tolerance, atol=tolerance):
            raise ShardwrightError(
                "the run needs its reference for more rows, and this model does not score as that did; "
                "name the model that the run began with"
            )

    def _sums(self, rows: Rows) -> np.ndarray:
        return scoring.document_sums(self.state, corpus.as_batch(rows), self.settings.micro_batch_size)

    def _referred(self, rows: Rows) -> np.ndarray:
        return np.array([self._reference[key] for key in _keys(rows)])

    def rewards(self, rows: Rows) -> np.ndarray:
        return self.beta * (self._sums(rows) - self._referred(rows))

    def step(self, data: Corpus, indices: Sequence[int], batch: dict[str, Tensor]) -> tuple[Tensor, Figures]:
        device, reference = self.state.mesh.device, self._referred([data.documents(index) for index in indices])
        losses, on_device = self.losses(data, indices, device), transfer.upload(reference, device)
        objective = ByRows(lambda sums: losses(self.beta * (sums - on_device)))
        loss = training.forward_backward(self.state, batch, self.settings.micro_batch_size, objective=objective)
        described = self.describe(data, indices, self.beta * (objective.sums().cpu().numpy() - reference))
        return loss, {name: float(values.mean()) for name, values in described.items() if len(values)}

    def totals(self, data: Corpus, indices: Sequence[int]) -> dict[str, tuple[float, int]]:
        rewards = self.rewards([data.documents(index) for index in indices])
        losses = self.losses(data, indices, torch.device("cpu"))(torch.from_numpy(rewards)).numpy()
        described = {"loss": losses} | self.describe(data, indices, rewards)
        return {name: (float(values.sum()), len(values)) for name, values in described.items() if len(values)}


def _wins(margins: np.ndarray) -> np.ndarray:
    """A tie counts as half, so a run begins at 0.5. Sums that differ by rounding alone are tied."""
    return (np.sign(margins.round(5)) + 1) / 2


class Dpo(Preferring):
    def losses(self, data: Corpus, indices: Sequence[int], device: torch.device) -> Callable[[Tensor], Tensor]:
        return lambda rewards: -logsigmoid(rewards[::2] - rewards[1::2])

    def describe(self, data: Corpus, indices: Sequence[int], rewards: np.ndarray) -> dict[str, np.ndarray]:
        chosen, rejected = rewards[::2], rewards[1::2]
        margins = chosen - rejected
        return {"accuracy": _wins(margins), "margin": margins, "chosen_reward": chosen, "rejected_reward": rejected}


class Kto(Preferring):
    """An answer gains by its reward above the batch's mean reward for mismatched answers, which estimates the KL."""

    def scored(self, data: Corpus, indices: Sequence[int]) -> list[Rows]:
        located = (corpus.locate(data, index) for index in indices)
        return [*super().scored(data, indices), [[source.mismatched(own)] for source, own in located]]

    def _are_good(self, data: Corpus, indices: Sequence[int]) -> np.ndarray:
        return np.array([source.are_good[own] for source, own in (corpus.locate(data, index) for index in indices)])

    def losses(self, data: Corpus, indices: Sequence[int], device: torch.device) -> Callable[[Tensor], Tensor]:
        baseline = max(0.0, float(self.rewards(self.scored(data, indices)[1]).mean()))
        signs = transfer.upload(np.where(self._are_good(data, indices), 1.0, -1.0), device)
        return lambda rewards: 1 - torch.sigmoid(signs * (rewards - baseline))

    def describe(self, data: Corpus, indices: Sequence[int], rewards: np.ndarray) -> dict[str, np.ndarray]:
        good = self._are_good(data, indices)
        accuracy = _wins(np.where(good, rewards, -rewards))
        return {"accuracy": accuracy, "chosen_reward": rewards[good], "rejected_reward": rewards[~good]}

    def means(self, totals: Totals) -> Figures:
        found = super().means(totals)
        if {"chosen_reward", "rejected_reward"} <= found.keys():
            found["margin"] = found["chosen_reward"] - found["rejected_reward"]
        return found


def with_router_loss(blueprint: Blueprint) -> Blueprint:
    """Turns on a mixture's load-balancing loss, which TRL adds by the config's coefficient, unless --set decides."""
    config = copy.deepcopy(blueprint.config)
    text, is_set = config.get_text_config(), any(key.endswith("output_router_logits") for key in blueprint.overrides)
    if hasattr(text, "output_router_logits") and getattr(text, "router_aux_loss_coef", None) and not is_set:
        text.output_router_logits = True
    return replace(blueprint, config=config)


KINDS = {"dpo": Dpo, "kto": Kto}
