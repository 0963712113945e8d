"""Rows of preferences, as TRL and LlamaFactory have them. Each becomes two documents: a good answer and a bad one.

A row with one labelled answer leaves the other document empty. All that follows the prompt is labelled, as in TRL.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np

from shardwright.data import cache
from shardwright.data.chat.messages import Message, messages_of
from shardwright.data.fields import Notes, as_turns, is_blank, parsed, string, truth
from shardwright.data.rows import CHATS, Document, Encoder, Fields
from shardwright.data.sequences import Tokenized
from shardwright.errors import ShardwrightError, some

NONE = Document(np.zeros(0, "<i4"))


class PreferenceEncoder(Encoder):
    def _shaped(self, fields: Fields, notes: Notes) -> list[Document]:
        suffix = "" if is_blank(fields.get("prompt_ids")) else "_ids"
        pair = [f"chosen{suffix}", f"rejected{suffix}"]
        if all(name in fields for name in pair) and not all(is_blank(fields[name]) for name in pair):
            documents = self._answers(fields, [fields.pop(name) for name in pair], notes)
            if documents and np.array_equal(documents[0].tokens, documents[1].tokens):
                notes["the chosen answer is the rejected one, so the pair teaches nothing"] += 1
            return documents or [NONE, NONE]
        tag = next((name for name in ("label", "kto_tag") if not is_blank(fields.get(name))), None)
        name = next(
            (n for n in (f"completion{suffix}", "output", "response", *CHATS) if not is_blank(fields.get(n))), ""
        )
        if self.reading.objective == "dpo" or not (tag and name):
            other = "; for answers with a label, use --objective kto" if self.reading.objective == "dpo" else ""
            raise ShardwrightError(
                f"the row has {some(fields) or 'no values'}; it needs chosen and rejected"
                + (other or ", or a completion and a label")
            )
        if (is_good := truth(label := fields.pop(tag))) is None:
            raise ShardwrightError(f"{tag} is {label!r}; use true for a good answer and false for a bad one")
        (document,) = self._answers(fields, [fields.pop(name)], notes) or [NONE]
        return [document, NONE] if is_good else [NONE, document]

    def _answers(self, fields: Fields, answers: list[Any], notes: Notes) -> list[Document]:
        if not self._is_wanted(fields, notes):
            return []
        if not is_blank(fields.get("prompt_ids")):
            return self._of_ids(fields, answers)
        if is_blank(fields.get("instruction")) and is_blank(fields.get("prompt")) and "question" in fields:
            fields["instruction"] = fields.pop("question")
        given = [fields.pop(name) for name in ("prompt", *CHATS) if not is_blank(fields.get(name))]
        prompt, turns = next(iter(given), ""), list(map(_turns, answers))
        copies, said = [dict(fields) for _ in answers], Notes()
        if any(turns) or as_turns(prompt):
            prompt = prompt or fields.pop("instruction", "")
            chats = _chats(prompt, [one or _said("assistant", x) for one, x in zip(turns, answers, strict=True)], said)
            found = [Encoder._chat(self, chat, own, said) for chat, own in zip(chats, copies, strict=True)]
        elif not prompt and not is_blank(fields.get("instruction")):
            for own, answer in zip(copies, answers, strict=True):
                own["output"] = string(answer, "an answer")
            found = [self._alpaca(own, "output", said) for own in copies]
        else:
            prompt, texts = _texts(string(prompt, "prompt"), [string(answer, "an answer") for answer in answers])
            found = [self._completion(prompt, text, own, said) for text, own in zip(texts, copies, strict=True)]
        notes.update(said.keys())
        for name in fields.keys() - copies[0].keys():
            del fields[name]
        return _to_the_end([document.tokens for (document,) in found])

    def _chat(self, messages: list[Message], fields: Fields, notes: Notes) -> list[Document]:
        """An instruction's history is context."""
        return super()._chat([*_as_context(messages[:-1]), messages[-1]], fields, notes)

    def _of_ids(self, fields: Fields, answers: list[Any]) -> list[Document]:
        for name in ("prompt", "chosen", "rejected", "completion"):  # TRL keeps the text beside its tokens
            fields.pop(name, None)
        prompt, *rest = (self._ready(ids, {})[0].tokens for ids in (fields.pop("prompt_ids"), *answers))
        return [Document(np.concatenate([~prompt, answer])) for answer in rest]


def _said(role: str, content: Any) -> list[dict[str, Any]]:
    return [{"role": role, "content": content}]


def _turns(answer: Any) -> list[Any] | None:
    """LlamaFactory's answer is one message, which a table's cell holds as text."""
    if isinstance(answer, str) and answer.lstrip().startswith("{"):
        with suppress(ShardwrightError):
            found = parsed(answer, "")
            answer = found if isinstance(found, Mapping) and found.keys() & {"role", "from"} else answer
    return [answer] if isinstance(answer, Mapping) else as_turns(answer)


def _common(sides: Sequence[Sequence[Any]]) -> int:
    return len(list(takewhile(lambda column: column[0] == column[-1], zip(*sides, strict=False))))


def _as_context(messages: list[Message]) -> list[Message]:
    return [replace(message, trained=False) for message in messages]


def _chats(prompt: Any, answers: list[list[Any]], notes: Notes) -> list[list[Message]]:
    """Answers that are whole conversations imply their prompt: the messages that they begin with alike."""
    sides = [messages_of(turns, notes) for turns in answers]
    if any(side[-1].role != "assistant" for side in sides):
        raise ShardwrightError("an answer does not end with a message of the assistant; mend the row")
    if sides[0][0].role == "assistant":
        if not prompt:
            raise ShardwrightError("the row has answers, and no prompt; give it one")
        asked = messages_of(as_turns(prompt) or _said("user", prompt), notes)
        return [_as_context(asked) + side for side in sides]
    shared = _common([side[:-1] for side in sides])
    if any(side[shared].role != "assistant" for side in sides):
        raise ShardwrightError("chosen and rejected have different prompts; make them differ in an answer first")
    return [_as_context(side[:shared]) + side[shared:] for side in sides]


def _texts(prompt: str, answers: list[str]) -> tuple[str, list[str]]:
    if not prompt and len(answers) > 1:
        prompt = answers[0][: _common(answers)].removesuffix(" ")
    repeats = len(answers) > 1 and all(answer.startswith(prompt) for answer in answers)
    return prompt, [answer.removeprefix(prompt) if repeats else answer for answer in answers]


def _to_the_end(documents: list[np.ndarray]) -> list[Document]:
    """Where one answer's first token takes in the end of the prompt, the other's labels begin there too."""
    firsts = [int(np.append(tokens >= 0, True).argmax()) for tokens in documents]
    ids = [np.maximum(tokens, ~tokens) for tokens in documents]
    return [Document(np.where(np.arange(len(x)) >= min(firsts), x, ~x)) for x in ids]


class Pairs(Tokenized):
    """A sequence is a chosen and a rejected document, each of at most `length` tokens."""

    def __init__(self, name: str, cached: cache.Cached, length: int) -> None:
        super().__init__(_of_rows(name, cached), cached, length, None, None)
        self._borders, self.capacity = self._borders[::2], len(self._owner) * length

    def _wanted(self, useful: np.ndarray) -> np.ndarray:
        return useful.reshape(-1, 2).all(1).repeat(2)


class Judged(Tokenized):
    """A sequence is one document, whose answer is good or bad."""

    def __init__(self, name: str, cached: cache.Cached, length: int) -> None:
        super().__init__(_of_rows(name, cached), cached, length, None, None)
        self.unlabelled -= int((self.lengths == 0).sum())
        self.are_good = self._owner % 2 == 0
        cycle, self._partners = np.random.default_rng(0).permutation(len(self)), np.empty(len(self), np.int64)
        self._partners[cycle] = np.roll(cycle, 1)

    def mismatched(self, index: int) -> np.ndarray:
        """Its prompt, and another row's answer. It is always the same row, so the reference's score can be kept."""
        own, other = self._read(index), self._read(self._partners[index])
        return np.concatenate([own[own < 0], other[other >= 0]])[: self.length]

    def warnings(self) -> list[str]:
        good, found = int(self.are_good.sum()), super().warnings()
        if min(good, len(self) - good) * 2 < max(good, len(self) - good):
            found.append(
                f"{self.name} has {good:,} good answers and {len(self) - good:,} bad ones, which count alike; "
                "to balance them, give each kind as its own --data, with --data-weights 1,1"
            )
        return found


def _of_rows(name: str, cached: cache.Cached) -> str:
    if cached.is_text or len(cached.documents) != 2 * cached.rows:
        raise ShardwrightError(f"{name} has no preferences, or has plain text too; give rows with chosen and rejected")
    return name


SOURCES = {"dpo": Pairs, "kto": Judged}
