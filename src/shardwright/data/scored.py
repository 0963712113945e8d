"""Rows for a classifier: pairs for a reward model, or documents with a label.

Each is tokenized whole, as plain transformers will tokenize it when the model is used.
"""

from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.data import cache, shapes, tokenizing
from shardwright.data.examples import Chat, Completion, Text, TokenIds
from shardwright.data.fields import UNREAD, Notes, fields_of, is_blank, key_of, string
from shardwright.data.labels import Coder, Label, label_of
from shardwright.data.preferences import NONE, Pairs
from shardwright.data.rows import Document, Encoder
from shardwright.data.sequences import Fit, Tokenized
from shardwright.errors import ShardwrightError, counted

PAIR_IDS = ("chosen_ids", "rejected_ids")


class ScoredEncoder(Encoder):
    """Tokenizes a pair with its margin, or a document with its label."""

    def row(self, row: Any, notes: Notes, folder: Path = Path()) -> list[Document]:
        fields, is_pair = fields_of(row) if isinstance(row, Mapping) else row, self.reading.objective == "reward"
        value: Label | None = None
        if isinstance(fields, dict):
            names = ["margin"] if is_pair else [x] if (x := self.reading.label_column) else ["label", "labels"]
            if name := next((key_of(name) for name in names if key_of(name) in fields), None):
                value = label_of(fields.pop(name), name)
            for name in fields.keys() & (() if is_pair else {"label", "kto_tag"}):  # which would leave a row out
                notes[UNREAD + name] += 1
                del fields[name]
        if is_pair and not isinstance(value, int | float | None):
            raise ShardwrightError(f"margin is {value!r:.40}; give a number, or leave it out")
        if is_pair and isinstance(fields, dict) and fields.keys() >= set(PAIR_IDS) and "prompt_ids" not in fields:
            documents = [self._whole({"input_ids": fields[name]}) for name in PAIR_IDS]
        elif not is_pair and isinstance(fields, dict) and not is_blank(second := fields.pop("text_pair", None)):
            super().row(fields, notes, folder)  # for its checks
            first = string(fields.get(self.column or "text"), "the text beside text_pair")
            documents = [Document(self._ids(first, True, tokenizing.encodable(string(second, "text_pair"))))]
        else:
            documents = super().row(fields, notes, folder)
        return [Document(document.tokens, value=value) for document in documents]

    def _whole(self, columns: dict[str, Any]) -> Document:
        if len(documents := self._ready(columns)) != 1:
            raise ShardwrightError("the row has several packed documents, and one label; give each its own row")
        return Document(np.maximum(documents[0].tokens, ~documents[0].tokens))

    def _documents(self, row: shapes.Row, notes: Notes) -> list[Document]:
        example, is_pair = row.example, self.reading.objective == "reward"
        if isinstance(example, TokenIds):
            first, *rest = (
                self._whole(x).tokens for x in (example.columns, *({"input_ids": x} for x in example.answers))
            )
            return [Document(np.concatenate([first, answer])) for answer in rest] or [Document(first)]
        if isinstance(example, Chat):
            texts = [self.labeller_of(example).whole(example, example.prompt + answer) for answer in example.answers]
            return [Document(self._rendered(example, text)) for text in texts]
        if not isinstance(example, Completion | Text) or not "".join(example.texts()).strip():
            return [NONE] * (1 + is_pair)
        if isinstance(example, Text):
            return [Document(self._ids(example.text, True))]
        return [Document(self.answered(text)) for text in example.texts()]

    def answered(self, text: str) -> np.ndarray:
        """Returns the tokens of a prompt with its answer, as plain text. As under TRL, they end in the stop token."""
        return self._ended(self._ids(text, False), True)

    def _ids(self, text: str, special: bool, pair: str | None = None) -> np.ndarray:
        ids = self.tokenizer(tokenizing.encodable(text), pair, add_special_tokens=special, verbose=False)["input_ids"]
        return self._without_images(made := np.array(ids, "<i4"), made)

    def _rendered(self, chat: Chat, text: str) -> np.ndarray:
        return self._expander.stored(chat, text, [(0, len(text))]) if chat.images else self._ids(text, False)


class Scored(Tokenized):
    """A corpus for a classifier. A sequence is a row, whose documents have a value besides their tokens."""

    @cached_property
    def values(self) -> list[tuple[str, Any]]:
        """Each sequence's place in its file, and its label or its margin."""
        every = self.cached.values()
        return [every[owner] for owner in self._owner[self._offsets[:-1]]]


class Ranked(Scored, Pairs):
    """A corpus for a reward model. As in TRL, a pair that is too long is left out: its end is what would be scored."""

    def _wanted(self, useful: np.ndarray) -> np.ndarray:
        fits = (self.lengths <= self.length).reshape(-1, 2).all(1)
        self._too_long = int((~fits).sum())
        return super()._wanted(useful & fits.repeat(2))

    def warnings(self) -> list[str]:
        pairs = counted(self._too_long, "pair")
        long = f"{self.name} has {pairs} of more than {self.length:,} tokens; such pairs are left out"
        return [long] * bool(self._too_long) + super().warnings()


class Classified(Scored):
    """A corpus of labelled documents. `targets` has their labels as the loss takes them, once `code` has run."""

    targets: np.ndarray | None = None

    def __init__(self, name: str, cached: cache.Cached, length: int, fit: Fit) -> None:
        if cached.is_text or len(cached.documents) != cached.rows or cached.documents["continuous"].any():
            raise ShardwrightError(f"{name} is plain text, or has some; give rows with a text or a chat, and a label")
        super().__init__(name, cached, length, fit)
        self.unlabelled = int((self.lengths == 0).sum())

    def _wanted(self, useful: np.ndarray) -> np.ndarray:
        return self.lengths > 0

    def given_labels(self) -> list[Label]:
        """Returns each row's label, and refuses a row that has none."""
        for place, _ in (entry for entry in self.values if entry[1] is None):
            raise ShardwrightError(f"{place}: the row has no label; give it one, or name its field with --label-column")
        return [label for _, label in self.values]

    def code(self, coder: Coder) -> None:
        """Sets `targets`, or refuses a label that the model does not have."""
        found = []
        for (place, _), label in zip(self.values, self.given_labels(), strict=True):
            try:
                found.append(coder(label))
            except ShardwrightError as error:
                raise ShardwrightError(f"{place}: {error}") from None
        self.targets = np.array(found)


SOURCES = {"reward": Ranked, "classify": Classified}
