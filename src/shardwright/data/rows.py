"""One row of data, of any known shape, to tokens."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from shardwright.data import chat
from shardwright.data.tables import key_of
from shardwright.errors import ShardwrightError, some

COLUMNS = ("input_ids", "messages", "conversations", "prompt", "completion", "instruction", "input", "output", "text")
OVERLAP = 2048  # characters of context on both sides of a seam between chunks of a text


@dataclass(frozen=True)
class Tokens:
    ids: np.ndarray
    labelled: np.ndarray
    continuous: bool  # running text, whose later windows make sense without its start

    @classmethod
    def of(cls, ids: Any, labelled: Any = None, continuous: bool = False) -> "Tokens":
        array = np.asarray(ids, np.int64)
        return cls(array, np.ones(len(array), bool) if labelled is None else np.asarray(labelled, bool), continuous)


class Encoder:
    def __init__(self, tokenizer: Callable[[], Any], column: str | None, answers_only: bool) -> None:
        """The tokenizer is asked for only when there is text."""
        self._tokenizer, self.column, self.answers_only = tokenizer, column and key_of(column), answers_only
        self.columns = (self.column,) if self.column else COLUMNS

    @cached_property
    def tokenizer(self) -> Any:
        return self._tokenizer()

    def row(self, row: Any) -> Tokens:
        if isinstance(row, str):
            return self._text(row)
        if not isinstance(row, Mapping):
            raise ShardwrightError(
                f'a row must be an object, such as {{"text": ...}}, and this is a {type(row).__name__}'
            )
        fields = {key_of(key): value for key, value in row.items() if value is not None}
        if self.column:
            if self.column not in fields:
                raise ShardwrightError(f"the row has no {self.column!r}, only {some(fields)}; correct --column")
            value = fields[self.column]
            name = (
                "text"
                if isinstance(value, str)
                else "messages"
                if len(value) and isinstance(value[0], dict)
                else "input_ids"
            )
            fields = fields if self.column in COLUMNS[:3] else {name: value}
            fields = {key: v for key, v in fields.items() if key not in COLUMNS or key in (self.column, name)}
        if "input_ids" in fields:
            return _ready(fields)
        for key in ("messages", "conversations"):
            if key in fields:
                return self._chat(chat.messages_of(_parsed(fields[key])), fields)
        if "prompt" in fields and "completion" in fields:
            if isinstance(fields["prompt"], list):
                return self._chat(chat.messages_of(fields["prompt"]) + chat.messages_of(fields["completion"]), fields)
            return self._completion(_string(fields, "prompt"), _string(fields, "completion"))
        if "instruction" in fields and "output" in fields:
            asked = "\n\n".join(
                filter(None, (_string(fields, key) for key in ("instruction", "input") if key in fields))
            )
            if not self.tokenizer.chat_template:
                return self._completion(f"### Instruction:\n{asked}\n\n### Response:\n", _string(fields, "output"))
            return self._chat(
                [{"role": "user", "content": asked}, {"role": "assistant", "content": _string(fields, "output")}],
                fields,
            )
        if "text" in fields:
            return self._text(_string(fields, "text"))
        raise ShardwrightError(
            f"the row has {some(fields) or 'no values'}; it needs text, messages, conversations, "
            "prompt and completion, "
            "instruction and output, or input_ids, or name its text with --column"
        )

    def _ended(self, ids: list[int], labelled: Any, continuous: bool) -> Tokens:
        """One start token, however many the text and the tokenizer gave, and an end token that is trained on."""
        start, end = self.tokenizer.bos_token_id, self.tokenizer.eos_token_id
        first = int(ids[:2] == [start, start])
        tail = [] if end is None or ids[-1:] == [end] else [end]
        marks = np.append(labelled, [True] * len(tail)).astype(bool)
        marks[-1:] = True
        return Tokens.of((ids + tail)[first:], marks[first:], continuous)

    def _text(self, text: str) -> Tokens:
        if not text.strip():
            return Tokens.of([])
        ids = self.tokenizer(_encodable(text), verbose=False)["input_ids"]
        return self._ended(ids, np.ones(len(ids), bool), continuous=True)

    def _completion(self, prompt: str, completion: str) -> Tokens:
        text = _encodable(prompt + completion)
        span = (len(prompt) if self.answers_only else 0, len(text))
        return self._ended(*chat.mark(self.tokenizer, text, [span], special_tokens=True), continuous=False)

    def _chat(self, messages: list[chat.Message], fields: dict[str, Any]) -> Tokens:
        if isinstance(fields.get("system"), str) and fields["system"] and messages and messages[0]["role"] != "system":
            messages = [{"role": "system", "content": fields["system"]}, *messages]
        for message in messages:
            _encodable(message["content"])
        return Tokens.of(
            *chat.encode(self.tokenizer, messages, _parsed(fields.get("tools") or None), self.answers_only)
        )

    def running_text(self, chunks: Iterator[str]) -> Iterator[np.ndarray]:
        """The tokens that the whole text has, a chunk at a time.

        Chunks overlap, and a seam is made only where both sides agree on the tokens around it.
        """
        if not self.tokenizer.is_fast:
            yield np.array(self.tokenizer("".join(chunks), add_special_tokens=False, verbose=False)["input_ids"])
            return
        text, done = "", 0  # tokens that start before `done` have been given out
        for chunk in chunks:
            text += chunk
            seam = len(text) - OVERLAP
            if seam - OVERLAP <= done:
                continue
            ids, starts = self._with_starts(text)
            tail_ids, tail_starts = self._with_starts(text[seam - OVERLAP :])
            if np.array_equal(ids[starts >= seam - OVERLAP // 2], tail_ids[tail_starts >= OVERLAP // 2]):
                yield ids[(starts >= done) & (starts < seam)]
                text, done = text[seam - OVERLAP :], OVERLAP
        ids, starts = self._with_starts(text)
        yield ids[starts >= done]

    def _with_starts(self, text: str) -> tuple[np.ndarray, np.ndarray]:
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return np.array(encoded["input_ids"], np.int64), np.array(
            [start for start, _ in encoded["offset_mapping"]], np.int64
        )


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ShardwrightError("the text holds half of a surrogate pair, which is no character; mend the row") from None
    return text


def _string(fields: dict[str, Any], key: str) -> str:
    if not isinstance(fields[key], str):
        raise ShardwrightError(f"{key} must be a string, and is a {type(fields[key]).__name__}; mend the row")
    return str(fields[key])


def _parsed(value: Any) -> Any:
    """A CSV cell holds a list as JSON."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        raise ShardwrightError("a cell that must hold a list is not valid JSON; mend the row") from None


def _ready(fields: dict[str, Any]) -> Tokens:
    try:
        arrays = {
            key: np.asarray(_parsed(fields[key])) for key in ("input_ids", "labels", "attention_mask") if key in fields
        }
    except ValueError:
        arrays = {"input_ids": np.zeros(())}
    ids = arrays["input_ids"]
    if any(x.ndim != 1 or x.shape != ids.shape or (x.size and x.dtype.kind not in "iub") for x in arrays.values()):
        raise ShardwrightError(
            "input_ids, labels and attention_mask must be lists of whole numbers, of one length; mend the row"
        )
    labels, real = arrays.get("labels", ids), arrays.get("attention_mask", np.ones_like(ids)) != 0
    if ((labels != ids) & (labels != -100) & real).any():
        raise ShardwrightError("labels must be the input_ids, unshifted, or -100; mend the row")
    return Tokens.of(ids[real], (labels != -100)[real], continuous="labels" not in arrays)
