"""One row of data, of any known shape, to documents of tokens."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from shardwright.data import tokenizing
from shardwright.data.chat.labels import Labeller
from shardwright.data.chat.messages import Message, messages_of, tools_of
from shardwright.data.fields import UNREAD, Notes, as_turns, fields_of, is_blank, key_of, parsed, string, truth
from shardwright.errors import ShardwrightError, some

LABELS = 2  # the version of the rules that turn rows into tokens and labels, which stored runs record
CHATS = ("messages", "conversations", "conversation")
COLUMNS = ("input_ids", *CHATS, "prompt", "completion", "chosen", "instruction", "input", "output", "text")
MASKS = ("completion_mask", "assistant_masks", "loss_mask")
# Fields that would change what a row means. Where its shape has no use for one, that is a warning.
MEANINGFUL = {
    *"system history context tools functions documents label kto_tag labels weight rejected".split(),
    *"image images video videos audio audios reasoning reasoning_content thinking".split(),
    *MASKS,
}
Fields = dict[str, Any]  # what has not been read of a row


@dataclass(frozen=True)
class Document:
    tokens: np.ndarray  # int32: a token's id, or the id's complement where it is not a label
    continuous: bool = False  # running text, whose later windows make sense without its start


@dataclass(frozen=True)
class Reading:
    """What decides a row's tokens, besides the tokenizer."""

    vocabulary: int
    column: str | None = None
    answers_only: bool = True
    per_turn: bool = False
    stops: Collection[int] = ()  # the tokens that end the model's generation
    objective: str = "sft"


class Encoder:
    def __init__(self, tokenizer: Callable[[], Any], reading: Reading) -> None:
        """The tokenizer is asked for only when there is text."""
        self._tokenizer, self.reading = tokenizer, reading
        self.column = reading.column and key_of(reading.column)
        self.columns = (self.column,) if self.column else COLUMNS

    @cached_property
    def tokenizer(self) -> Any:
        return self._tokenizer()

    @cached_property
    def labeller(self) -> Labeller:
        stops = [stop for stop in self.reading.stops if 0 <= stop < len(self.tokenizer)]
        return Labeller(
            self.tokenizer, {*self.tokenizer.convert_ids_to_tokens(stops), self.tokenizer.eos_token} - {None}
        )

    def row(self, row: Any, notes: Notes) -> list[Document]:
        if not isinstance(row, str | Mapping):
            raise ShardwrightError(
                f'a row must be an object, such as {{"text": ...}}, and this is of type {type(row).__name__}'
            )
        fields = {self.column or "text": row} if isinstance(row, str) else fields_of(row)
        documents = self._column(fields, notes) if self.column else self._shaped(fields, notes)
        for name in (name for name, value in fields.items() if not is_blank(value) and documents):
            notes[f"the field {name} is ignored in a row of this shape" if name in MEANINGFUL else UNREAD + name] += 1
        for document in documents:
            self.verify(np.where(document.tokens < 0, ~document.tokens, document.tokens))
        return documents

    def verify(self, ids: np.ndarray) -> None:
        if (outside := ids[(ids < 0) | (ids >= self.reading.vocabulary)]).size:
            raise ShardwrightError(
                f"token {outside[0]} is outside the model's {self.reading.vocabulary}; use this model's tokenizer"
            )

    def _column(self, fields: Fields, notes: Notes) -> list[Document]:
        if self.column not in fields:
            raise ShardwrightError(f"the row has no {self.column!r}, only {some(fields)}; correct --column")
        if self.column in ("chosen", "rejected"):
            fields.pop("rejected" if self.column == "chosen" else "chosen", None)
            return self._answer(fields, self.column, notes)
        value = fields.pop(self.column)
        if self.column in CHATS or as_turns(value):
            return self._chat(messages_of(parsed(value, self.column), notes), fields, notes)
        if isinstance(value, str) and (self.column == "text" or not re.fullmatch(r"\s*\[[\d,\s]+\]\s*", value)):
            return self._text(value)
        if not isinstance(value := parsed(value, self.column), list | tuple):
            raise ShardwrightError(
                f"{self.column} is of type {type(value).__name__}; give --column one with text, messages or token ids"
            )
        return self._ready(value, fields)

    def _shaped(self, fields: Fields, notes: Notes) -> list[Document]:
        # In a table, a row has an empty cell for each field of the other rows' shapes.
        has = {name for name, value in fields.items() if not is_blank(value)}
        for names in (has, fields.keys()):
            if "input_ids" in names:
                return self._ready(fields.pop("input_ids") if "input_ids" in has else [], fields)
            if chat := next((name for name in CHATS if name in names), None):
                turns = parsed(fields.pop(chat), chat) if chat in has else []
                if isinstance(fields.get("chosen"), Mapping):  # LlamaFactory's preferences
                    turns = [*turns, fields.pop("chosen")]
                return self._chat(messages_of(turns, notes), fields, notes)
            if "completion" in fields and "prompt" in fields and ("prompt" in names or "completion" in names):
                return self._answer(fields, "completion", notes)
            if "instruction" in names and (
                name := next((n for n in ("output", "response", "chosen") if n in fields), "")
            ):
                return self._alpaca(fields, name, notes)
            if "chosen" in names:
                return self._answer(fields, "chosen", notes)
            if "text" in names:
                value = fields.pop("text")
                if isinstance(value, str) and (turns := as_turns(value)):
                    return self._chat(messages_of(turns, notes), fields, notes)
                return self._text(string(value, "text"))
        raise ShardwrightError(
            f"the row has {some(fields) or 'no values'}; it needs text, messages, conversations, "
            "prompt and completion, instruction and output, or input_ids, or name its text with --column"
        )

    def _answer(self, fields: Fields, name: str, notes: Notes) -> list[Document]:
        """A prompt and what follows it, as strings or as messages. A preferred answer may repeat the prompt."""
        values = fields.pop("prompt", ""), fields.pop(name)
        asked, answered = map(as_turns, values)
        if not (asked or answered):
            prompt, answer = string(values[0], "prompt"), string(values[1], name)
            return self._completion(
                prompt, answer if name == "completion" else answer.removeprefix(prompt), fields, notes
            )
        prompts = messages_of(asked or [{"role": "user", "content": values[0]}], notes) if values[0] else []
        answers = messages_of(answered or [{"role": "assistant", "content": values[1]}], notes)
        if name != "completion" and answers[0].role != "assistant":
            prompts, answers = answers[:-1], answers[-1:]
        if self.reading.answers_only:
            prompts = [replace(message, trained=False) for message in prompts]
        return self._chat(prompts + answers, fields, notes)

    def _alpaca(self, fields: Fields, name: str, notes: Notes) -> list[Document]:
        parts = [string(fields.pop(key), key) for key in ("instruction", "input", "context") if key in fields]
        history = [] if is_blank(history := fields.pop("history", None)) else parsed(history, "history")
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise ShardwrightError("history must be a list of [question, answer] pairs; mend the row")
        pairs = [[string(x, "history") for x in pair] for pair in history]
        pairs.append(["\n\n".join(filter(None, parts)), string(fields.pop(name), name)])
        if self.tokenizer.chat_template:
            turns = [
                {"role": r, "content": x} for pair in pairs for r, x in zip(("user", "assistant"), pair, strict=True)
            ]
            return self._chat(messages_of(turns, notes), fields, notes)
        system = string(fields.pop("system", ""), "system")
        turns_text = [f"### Instruction:\n{asked}\n\n### Response:\n{answer}" for asked, answer in pairs]
        text = "\n\n".join(filter(None, [system, *turns_text]))
        return self._completion(text.removesuffix(pairs[-1][1]), pairs[-1][1], fields, notes)

    def _is_wanted(self, fields: Fields, notes: Notes) -> bool:
        for name in ("label", "kto_tag", "weight"):
            # A label of 0 may be a class, of which the answer gives the name.
            is_class = name == "label" and key_of(fields.get(name)) not in ("true", "false")
            if (wanted := truth(fields.get(name))) is not None and not is_class:
                del fields[name]
                if not wanted:
                    notes[f"a row whose {name} says that it is not to be learned is left out"] += 1
                    return False
        return True

    def _chat(self, messages: list[Message], fields: Fields, notes: Notes) -> list[Document]:
        if not messages or not self._is_wanted(fields, notes):
            return []
        if not is_blank(fields.get("system")) and messages[0].role != "system":
            messages = [Message("system", string(fields.pop("system"), "system")), *messages]
        elif fields.get("system") == messages[0].content:
            del fields["system"]
        given = {
            "tools": tools_of(fields.pop("tools", None)) + tools_of(fields.pop("functions", None)),
            "documents": parsed(fields.pop("documents", None) or [], "documents"),
        }
        options = parsed(fields.pop("chat_template_kwargs", None) or {}, "chat_template_kwargs")
        if not isinstance(options, Mapping):
            raise ShardwrightError("chat_template_kwargs must be an object; mend the row")
        options = {key: value for key, value in options.items() if value is not None}
        given = {name: value for name, value in given.items() if value}
        documents = []
        for chat in self.labeller.label(messages, options, given, self.reading.per_turn, notes):
            spans = chat.spans
            if not self.reading.answers_only:
                borders = [0, *(at for span in chat.context for at in span), len(chat.text)]
                spans = list(zip(borders[::2], borders[1::2], strict=True))
            # The template writes every special token, so the tokenizer must add none.
            documents.append(Document(tokenizing.stored(self.tokenizer, chat.text, spans)))
        return documents

    def _completion(self, prompt: str, completion: str, fields: Fields, notes: Notes) -> list[Document]:
        if not self._is_wanted(fields, notes):
            return []
        span = len(prompt) if self.reading.answers_only else 0, len(prompt) + len(completion)
        return [Document(self._ended(tokenizing.stored(self.tokenizer, prompt + completion, [span]), not span[0]))]

    def _text(self, text: str) -> list[Document]:
        if not text.strip():
            return [Document(np.zeros(0, "<i4"))]
        if len(text) > tokenizing.WINDOW and self.tokenizer.is_fast:
            ids = tokenizing.stored(self.tokenizer, text, [(0, len(text) + 1)])
        else:
            ids = self.tokenizer(tokenizing.encodable(text), add_special_tokens=False, verbose=False)["input_ids"]
        return [Document(self._ended(np.asarray(ids, "<i4"), True), continuous=True)]

    @cached_property
    def _frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and after it."""
        bare, whole = (self.tokenizer("a", add_special_tokens=added)["input_ids"] for added in (False, True))
        at = next((i for i in range(len(whole)) if whole[i : i + len(bare)] == bare), 0)
        return whole[:at], whole[at + len(bare) :]

    def _ended(self, tokens: np.ndarray, starts_labelled: bool) -> np.ndarray:
        """One start token, however many the text and the tokenizer gave, and an end token that is trained on."""
        (before, after), end = self._frame, self.tokenizer.eos_token_id
        first, last = ([max(x, ~x) for x in part.tolist()] for part in (tokens[:1], tokens[-1:]))
        before = before[:-1] if before[-1:] == first == [self.tokenizer.bos_token_id] else before
        after = after if end is None or (last + after)[-1:] == [end] else [*after, end]
        made = np.concatenate(
            [[x if starts_labelled else ~x for x in before], tokens, after], dtype="<i4", casting="unsafe"
        )
        made[-1:] = np.maximum(made[-1:], ~made[-1:])
        return made

    def _ready(self, given: Any, fields: Fields) -> list[Document]:
        """Rows that are tokenized already, and perhaps packed."""
        names = ("labels", "attention_mask", "position_ids", "seq_lengths", *MASKS)
        values = {name: value for name in names if not is_blank(value := fields.pop(name, None))} | {"input_ids": given}
        try:
            arrays = {name: np.asarray(parsed(value, name)) for name, value in values.items()}
        except ValueError:
            arrays = {"input_ids": np.zeros(())}
        ids, lengths = arrays["input_ids"], arrays.pop("seq_lengths", None)
        if any(x.ndim != 1 or x.shape != ids.shape or (x.size and x.dtype.kind not in "iub") for x in arrays.values()):
            raise ShardwrightError(
                "input_ids, labels and masks must be lists of whole numbers, of one length; mend the row"
            )
        labels, real = arrays.get("labels", ids), arrays.get("attention_mask", np.ones_like(ids)) != 0
        if ((labels != ids) & (labels != -100) & real).any():
            raise ShardwrightError("labels must be the input_ids, unshifted, or -100; mend the row")
        self.verify(ids[real])
        masks = [arrays[name] != 0 for name in MASKS if name in arrays and self.reading.answers_only]
        ids = ids.astype("<i4")
        tokens = np.where(np.logical_and.reduce([labels != -100, *masks]), ids, ~ids)
        starts = np.diff(arrays.get("position_ids", np.arange(len(ids))), prepend=1 << 62) <= 0
        if lengths is not None:
            if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or lengths.min() < 1 or lengths.sum() != len(ids):
                raise ShardwrightError("seq_lengths must add up to the length of input_ids; mend the row")
            starts[np.cumsum(lengths)[:-1]] = True
        parts = np.split(tokens[real], np.flatnonzero(starts[real][1:]) + 1)
        return [Document(part, continuous="labels" not in arrays and not masks) for part in parts]
