"""The reference model of DPO and KTO, whose losses are in `step/preferences.py`.

The reference is the model as the run begins. Its log-probability of each document is computed before the first step,
and checkpoints keep them, so there is never a second model.
"""

import copy
import hashlib
import math
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from shardwright.config.inference import EvalOptions
from shardwright.config.train import TrainOptions
from shardwright.data import corpus
from shardwright.data.corpus import Corpus
from shardwright.errors import ShardwrightError
from shardwright.families.vision.images import content
from shardwright.jobs import held_out
from shardwright.models.blueprint import Blueprint
from shardwright.parallel.state import ParallelState
from shardwright.runtime.logs import log
from shardwright.step import scoring
from shardwright.step.objectives import Objective
from shardwright.step.preferences import Dpo, Kto

BETA = 0.1
PROGRESS_SECONDS = 10.0
Sequences = list[list[np.ndarray]]  # of documents


def _keys(rows: Sequences) -> list[int]:
    digests = (hashlib.blake2b(content(document), digest_size=8).digest() for row in rows for document in row)
    return [int.from_bytes(digest, "little", signed=True) for digest in digests]


class Reference:
    """The reference model's log-probability of each document, from which each batch's DPO or KTO objective is made."""

    def __init__(
        self, state: ParallelState, settings: TrainOptions | EvalOptions, frozen: ParallelState | None = None
    ) -> None:
        """The reference is `frozen`, or else the model itself, as it is when `refer` is called."""
        self.state, self.settings, self.beta = state, settings, settings.beta or BETA
        self._frozen, self._is_needed = frozen or state, settings.needs_reference(settings.objective)
        self._reference: dict[int, float] = {}

    def objective_for(self, data: Corpus, indices: Sequence[int]) -> Objective:
        """Returns the objective of the batch of these sequences. For KTO, that scores their mismatched answers."""
        rows, *mismatched = self._scored(data, indices)
        settings = self.settings
        if not mismatched:
            counts = np.array([(document[1:] >= 0).sum() for row in rows for document in row], np.float64)
            reference = self._referred(rows) if self._is_needed else 0 * counts
            form = settings.losses("dpo"), settings.label_smoothing, settings.simpo_gamma
            return Dpo(self.beta, reference, counts, *form)
        rewards = self.beta * (self._sums(mismatched[0], self.state) - self._referred(*mismatched))
        good = np.array([source.are_good[own] for source, own in (corpus.locate(data, index) for index in indices)])
        weights = settings.desirable_weight, settings.undesirable_weight
        return Kto(self.beta, self._referred(rows), good, max(0.0, float(rewards.mean())), weights)

    def _scored(self, data: Corpus, indices: Sequence[int]) -> list[Sequences]:
        """The batches that these sequences need the reference for."""
        rows, located = [data.documents(index) for index in indices], (corpus.locate(data, index) for index in indices)
        if self.settings.objective == "kto":
            return [rows, [[source.mismatched(own)] for source, own in located]]
        return [rows]

    def refer(
        self, needed: list[tuple[Corpus, Sequence[int]]], stored: dict[str, Tensor], same_type: bool = True
    ) -> dict[str, Tensor]:
        """Scores what `stored` lacks, and returns the whole. The model must still be as it began.

        Scores from another compute type are all taken again, since their rounding would pass for a reward.
        """
        if not self._is_needed:
            return stored
        if stored:
            self._reference = dict(zip(stored["keys"].tolist(), stored["values"].tolist(), strict=True))
        if stored and not same_type:
            self._verify_start(needed, same_type)
            self._reference, stored = {}, {}
        batches = [
            (data, some) for data, indices in needed for some in held_out.batches(indices, self.settings.batch_size)
        ]
        is_trusted, told = not stored, -math.inf
        for done, (data, some) in enumerate(batches):
            for rows in self._scored(data, some):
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

    def _sums(self, rows: Sequences, state: ParallelState | None = None) -> np.ndarray:
        size = getattr(self.settings, "micro_batch_size", None)
        return scoring.document_sums(state or self._frozen, corpus.as_batch(rows), size)

    def _referred(self, rows: Sequences) -> np.ndarray:
        return np.array([self._reference[key] for key in _keys(rows)])


def with_router_loss(blueprint: Blueprint) -> Blueprint:
    """Turns on a mixture's load-balancing loss, which TRL adds by the config's coefficient, unless --set decides."""
    config = copy.deepcopy(blueprint.config)
    text, is_set = config.get_text_config(), any(key.endswith("output_router_logits") for key in blueprint.overrides)
    if hasattr(text, "output_router_logits") and getattr(text, "router_aux_loss_coef", None) and not is_set:
        text.output_router_logits = True
    return replace(blueprint, config=config)
