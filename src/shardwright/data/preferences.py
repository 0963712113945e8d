"""Rows of preferences, as TRL and LlamaFactory have them. Each becomes two documents: a good answer and a bad one.

A row with one labelled answer leaves the other document empty. All that follows the prompt is labelled, as in TRL.
"""

from collections.abc import Sequence

import numpy as np

from shardwright.data import cache, shapes
from shardwright.data.examples import Chat, Completion, TokenIds
from shardwright.data.fields import Notes
from shardwright.data.rows import Document, Encoder, as_context
from shardwright.data.sequences import Fit, Tokenized
from shardwright.errors import ShardwrightError
from shardwright.families.vision.images import like

NONE = Document(np.zeros(0, "<i4"))


class PreferenceEncoder(Encoder):
    """Tokenizes a row of preferences into two documents: the chosen answer and the rejected one."""

    def _documents(self, row: shapes.Row, notes: Notes) -> list[Document]:
        example, said = row.example, Notes()
        if isinstance(example, TokenIds):
            prompt, *rest = (
                self._ready({"input_ids": x})[0].tokens for x in (example.columns["input_ids"], *example.answers)
            )
            found = [Document(np.concatenate([~prompt, answer])) for answer in rest]
        elif isinstance(example, Chat):
            chats = [self._chat(example, as_context(example.prompt) + answer, said) for answer in example.answers]
            if any(len(documents) != 1 for documents in chats):
                raise ShardwrightError(
                    "an answer has several turns, and the chat template drops the reasoning of all but the last; move "
                    "the earlier ones into the prompt"
                )
            found = _from_where_they_part([documents[0] for documents in chats])
        elif isinstance(example, Completion):
            found = _from_where_they_part([self._completion(example.prompt, answer) for answer in example.answers])
        else:
            return [NONE, NONE]
        notes.update(said.keys())
        return found if row.is_good is None else [*found, NONE] if row.is_good else [NONE, *found]


def _from_where_they_part(documents: list[Document]) -> list[Document]:
    """Labels each to its end, from the first token that is a label of either or in which the two differ.

    So both are scored after the same tokens, also where only one opens its reasoning, or where an answer's first token
    takes in the end of the prompt.
    """
    ids = [np.maximum(document.tokens, ~document.tokens) for document in documents]
    firsts = [int(np.append(document.tokens >= 0, True).argmax()) for document in documents]
    shortest = min(map(len, ids))
    start = min(*firsts, int(np.append(ids[0][:shortest] != ids[-1][:shortest], True).argmax()))
    labelled = (np.where(np.arange(len(x)) >= start, x, ~x) for x in ids)
    return [Document(like(document.tokens, x)) for document, x in zip(documents, labelled, strict=True)]


class Pairs(Tokenized):
    """A corpus for DPO: a sequence is a chosen and a rejected document, each of at most `length` tokens."""

    def __init__(self, name: str, cached: cache.Cached, length: int, fit: Fit) -> None:
        super().__init__(_of_rows(name, cached), cached, length, fit)
        self._offsets, self.capacity = self._offsets[::2], len(self._owner) * length

    def _wanted(self, useful: np.ndarray) -> np.ndarray:
        """Leaves out a pair if either answer has no token within the length, or if the two are the same within it."""
        whole, sizes = useful[::2] & useful[1::2], np.minimum(self.lengths, self.length).reshape(-1, 2)
        starts = (self.cached.documents["stop"] - self.lengths).reshape(-1, 2)
        has_label = (self.cached.documents["first_label"] > 0).reshape(-1, 2)
        self._empty, self._same = int((has_label.sum(1) == 1).sum()), 0
        for pair in np.flatnonzero(whole & (sizes[:, 0] == sizes[:, 1])):
            chosen, rejected = (self._copy(start, sizes[pair, 0]) for start in starts[pair])
            if np.array_equal(chosen, rejected):
                whole[pair], self._same = False, self._same + 1
        if self._same:  # a resumed run must take the same pairs
            self.digest += f" less {self._same}"
        return whole.repeat(2)

    def warnings(self) -> list[str]:
        same = f"whose answers are the same in their first {self.length:,} tokens, and so teach nothing"
        counts = {"with an empty answer": self._empty, same: self._same}
        left_out = [f"{self.name} has {n:,} pairs {why}; they are left out" for why, n in counts.items() if n]
        return left_out + super().warnings()


class Unpaired(Tokenized):
    """A corpus for KTO: a sequence is one document, whose answer is labelled good or bad."""

    def __init__(self, name: str, cached: cache.Cached, length: int, fit: Fit) -> None:
        super().__init__(_of_rows(name, cached), cached, length, fit)
        self.unlabelled -= int((self.lengths == 0).sum())
        self.are_good = self._owner % 2 == 0
        cycle, self._partners = np.random.default_rng(0).permutation(len(self)), np.empty(len(self), np.int64)
        self._partners[cycle] = np.roll(cycle, 1)

    def mismatched(self, index: int) -> np.ndarray:
        """Joins a row's prompt to another row's answer, to estimate the KL as KTO does.

        It is always the same row, so the reference's score can be kept.
        """
        own, other = self._read(index), self._read(self._partners[index])
        return like(own, np.concatenate([own[own < 0], other[other >= 0]])[: self.length])


def imbalance(parts: Sequence[Tokenized], weights: Sequence[float] | None) -> list[str]:
    """Returns a warning if one kind of labelled answer is drawn more than twice as often as the other."""
    shares = zip(parts, weights or map(len, parts), strict=True)
    judged = [(float(part.are_good.mean()), weight) for part, weight in shares if isinstance(part, Unpaired)]
    if not judged or 1 / 3 <= (good := np.average([x for x, _ in judged], weights=[w for _, w in judged])) <= 2 / 3:
        return []
    return [
        f"{good:.0%} of the answers are good and {1 - good:.0%} are bad, and they count alike; to balance them, give "
        "each kind as its own --data, with --data-weights 1,1"
    ]


def _of_rows(name: str, cached: cache.Cached) -> str:
    if cached.is_text or len(cached.documents) != 2 * cached.rows:
        raise ShardwrightError(f"{name} has no preferences, or has plain text too; give rows with chosen and rejected")
    return name


SOURCES = {"dpo": Pairs, "kto": Unpaired}
