"""A reward model. It is laid out as the policy is, and scores a batch's answers once they are all sampled."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.data import corpus
from shardwright.data.rows import Reading
from shardwright.data.scored import ScoredEncoder
from shardwright.errors import Interrupted, ShardwrightError, brief
from shardwright.families import peft
from shardwright.families.spec import position_limit
from shardwright.models import loading
from shardwright.models.blueprint import Blueprint
from shardwright.parallel.state import ParallelState, state_of
from shardwright.step import scoring


class Judge:
    """One `--reward` that is a model. All ranks make it, and call `load` and `scores` together."""

    def __init__(self, name: str, trust_remote_code: bool) -> None:
        try:
            self._blueprint = blueprint = Blueprint.read(name, None, trust_remote_code)
        except ShardwrightError as error:
            raise ShardwrightError(f"--reward takes a model, or a function as FILE.py:NAME, and {error}") from None
        if not blueprint.classifies or blueprint.config.num_labels != 1:
            raise ShardwrightError(
                f"--reward {name} is not a classifier with one output; make one with train --objective reward"
            )
        self.name, self._tokenizer = Path(name).resolve().name, blueprint.tokenizer()
        self._encoder = ScoredEncoder(lambda: self._tokenizer, Reading(blueprint.vocabulary))

    def load(self, policy: ParallelState, micro_batch_size: int | None) -> None:
        """Reads its weights."""
        layout, own = loading.layout_beside(self._blueprint, policy.options), policy.options
        options = loading.options(layout, own.dtype, cpu_offload=own.cpu_offload)
        self._state = state_of(peft.unwrapped(loading.load(self._blueprint, options, trainable=False)))
        self._size = micro_batch_size

    def tokens(self, prompt: Any, completion: Any, row: str) -> np.ndarray:
        """Returns what it reads of one answer, in the form that it was trained on: a chat, or plain text."""
        if isinstance(whole := prompt + completion, str):
            return self._fitting(self._encoder.answered(whole), row)
        try:
            text = self._tokenizer.apply_chat_template(whole, tokenize=False)
        except Exception as error:  # a template is a program, and can raise anything
            raise Interrupted(
                f"the reward model {self.name} cannot render the chat of {row} ({brief(error)})"
            ) from None
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        return self._fitting(np.array(ids, np.int32), row)

    def _fitting(self, ids: np.ndarray, row: str) -> np.ndarray:
        if not 0 < len(ids) <= (limit := position_limit(self._blueprint.config) or len(ids)):
            raise Interrupted(
                f"an answer to {row} has {len(ids):,} tokens with its prompt, and the reward model {self.name} has "
                f"{limit:,} positions; lower --max-new-tokens"
            )
        return ids

    def scores(self, documents: Sequence[np.ndarray]) -> np.ndarray:
        """Returns each document's reward. A group's prompt is computed once."""
        batch = corpus.as_batch([[document] for document in documents]) | {"labels": None}
        if not np.isfinite(found := scoring.document_sums(self._state, batch, self._size)).all():
            raise Interrupted(f"the reward model {self.name} gave a score that is not finite; use --dtype float32")
        return found
