"""Tokenizes and labels what a row says."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from shardwright.data import shapes, tokenizing
from shardwright.data.chat.labels import Labeller
from shardwright.data.chat.messages import Message
from shardwright.data.examples import Chat, Completion, Example, Text, TokenIds
from shardwright.data.fields import Notes, key_of, parsed
from shardwright.data.images.expanding import Expander
from shardwright.data.images.processing import Processing
from shardwright.errors import ShardwrightError
from shardwright.families.vision.images import like, types_of

E = TypeVar("E")
LABELS = 3  # the version of the rules that turn rows into tokens and labels, which stored runs record


@dataclass(frozen=True)
class Document:
    """The tokens of one example, which attend only to each other, with their labels."""

    tokens: np.ndarray  # int32: a token's id, or the id's complement where it is not a label
    continuous: bool = False  # running text, whose later windows make sense without its start
    value: Any = None  # for a classifier: its label, or its pair's margin


@dataclass(frozen=True)
class Reading:
    """The options that decide a row's tokens, besides the tokenizer."""

    vocabulary: int
    column: str | None = None
    answers_only: bool = True
    per_turn: bool = False
    stops: Collection[int] = ()  # the tokens that end the model's generation
    objective: str = "sft"
    images: Processing | None = None  # if the model takes them
    label_column: str | None = None

    def with_images(self, max_pixels: int | None, fetch: bool) -> "Reading":
        """Returns it with the user's options for images."""
        return replace(self, images=self.images and replace(self.images, max_pixels=max_pixels, fetch=fetch))


def as_context(messages: list[Message]) -> list[Message]:
    """Marks messages as context, which is not trained on."""
    return [replace(message, trained=False) for message in messages]


class Encoder:
    """Turns rows into labelled documents."""

    def __init__(self, tokenizer: Callable[[], Any], reading: Reading) -> None:
        """The tokenizer is asked for only when there is text."""
        self._tokenizer, self.reading = tokenizer, reading
        self.column = reading.column and key_of(reading.column)
        self.columns = (self.column,) if self.column else shapes.COLUMNS
        purpose = "sft" if reading.objective == "classify" else reading.objective  # a label is taken out before
        self.reader = shapes.Reader(lambda: bool(self.tokenizer.chat_template), purpose, self.column)

    @cached_property
    def tokenizer(self) -> Any:
        return self._tokenizer()

    @cached_property
    def labeller(self) -> Labeller:
        return self._labeller(self.tokenizer)

    def _labeller(self, tokenizer: Any) -> Labeller:
        stops = [stop for stop in self.reading.stops if 0 <= stop < len(tokenizer)]
        return Labeller(tokenizer, {*tokenizer.convert_ids_to_tokens(stops), tokenizer.eos_token} - {None})

    @cached_property
    def _expander(self) -> Expander:
        if self.reading.images is None:
            raise ShardwrightError(
                "the row has an image, and this model takes none, so it would answer without that; use a "
                "vision-language model, or remove the images"
            )
        return Expander(self.reading.images, self.tokenizer, self._labeller)

    def labeller_of(self, chat: Chat) -> Labeller:
        """Returns what renders this chat."""
        return self._expander.labeller if chat.images else self.labeller

    def with_images(self, example: E, folder: Path) -> E:
        """Reads and checks an example's images, if it has any. Relative paths are from `folder`."""
        return self._expander.read(example, folder) if isinstance(example, Chat) and example.images else example  # type: ignore[return-value]

    def row(self, row: Any, notes: Notes, folder: Path = Path()) -> list[Document]:
        """Tokenizes and labels one row, and counts in `notes` what the user should hear of."""
        read = self.reader.read(row, notes)
        documents = self._documents(shapes.Row(self.with_images(read.example, folder), read.is_good), notes)
        for tokens in (document.tokens for document in documents):
            self.verify(np.maximum(tokens, ~tokens)[types_of(tokens) == 0])
        return documents

    def verify(self, ids: np.ndarray) -> None:
        """Refuses token ids that are outside the model's vocabulary."""
        if (outside := ids[(ids < 0) | (ids >= self.reading.vocabulary)]).size:
            raise ShardwrightError(
                f"token {outside[0]} is outside the model's {self.reading.vocabulary}; use this model's tokenizer"
            )

    def prompt(self, example: Chat | Completion) -> np.ndarray:
        """Returns the tokens that come before the example's answer. Its images must have been read."""
        if isinstance(example, Chat) and example.images:
            stored = self._expander.stored(example, self._expander.labeller.prompt(example), [])
            return like(stored, np.maximum(stored, ~stored).astype(np.int32))
        text = tokenizing.encodable(self.labeller.prompt(example) if isinstance(example, Chat) else example.prompt)
        ids = self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        ids = np.array(ids if isinstance(example, Chat) else [*self._start(ids[:1]), *ids], np.int32)
        return self._without_images(ids, ids)

    def _without_images(self, tokens: np.ndarray, context: np.ndarray) -> np.ndarray:
        """Refuses a prompt that has an image's place, and no image."""
        if (images := self.reading.images) and images.placeholder in context:
            raise ShardwrightError(
                f"the text has {self.tokenizer.convert_ids_to_tokens(images.placeholder)}, which stands for an image, "
                "and the row has no image; give it one in a field images, or remove that"
            )
        return tokens

    def _documents(self, row: shapes.Row, notes: Notes) -> list[Document]:
        example: Example | None = row.example
        if isinstance(example, Chat):
            is_context = self.reading.answers_only and not example.trains_history
            prompt = as_context(example.prompt) if is_context else example.prompt
            return self._chat(example, prompt + example.answers[0], notes)
        if isinstance(example, Completion):
            return [self._completion(example.prompt, example.answers[0])]
        if isinstance(example, TokenIds):
            return self._ready(example.columns)
        return self._text(example.text) if isinstance(example, Text) else []

    def _chat(self, chat: Chat, messages: list[Message], notes: Notes) -> list[Document]:
        documents = []
        labelled = self.labeller_of(chat).label(chat, messages, self.reading.per_turn, notes)
        for one in labelled:
            spans = one.spans
            if not self.reading.answers_only:
                edges = [0, *(at for span in one.context for at in span), len(one.text)]
                spans = list(zip(edges[::2], edges[1::2], strict=True))
            # The template writes every special token, so the tokenizer must add none.
            if chat.images:
                tokens = self._expander.stored(chat, one.text, spans, is_whole=len(labelled) == 1)
            else:
                tokens = self._without_images(stored := tokenizing.stored(self.tokenizer, one.text, spans), ~stored)
            documents.append(Document(tokens))
        return documents

    def _completion(self, prompt: str, completion: str) -> Document:
        span = len(prompt) if self.reading.answers_only else 0, len(prompt) + len(completion)
        return Document(self._ended(tokenizing.stored(self.tokenizer, prompt + completion, [span]), not span[0]))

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

    def _start(self, first: list[int]) -> list[int]:
        """The special tokens to put before a text that begins with the token `first`, which may be one of them."""
        before = self._frame[0]
        return before[:-1] if before[-1:] == first == [self.tokenizer.bos_token_id] else before

    def _ended(self, tokens: np.ndarray, starts_labelled: bool) -> np.ndarray:
        """One start token, however many the text and the tokenizer gave, and an end token that is trained on."""
        after, end = self._frame[1], self.tokenizer.eos_token_id
        first, last = ([max(x, ~x) for x in part.tolist()] for part in (tokens[:1], tokens[-1:]))
        before = self._start(first)
        after = after if end is None or (last + after)[-1:] == [end] else [*after, end]
        made = np.concatenate(
            [[x if starts_labelled else ~x for x in before], tokens, after], dtype="<i4", casting="unsafe"
        )
        made[-1:] = np.maximum(made[-1:], ~made[-1:])
        return made

    def _ready(self, values: dict[str, Any]) -> list[Document]:
        """Rows that are tokenized already, and perhaps packed."""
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
        masks = [arrays[name] != 0 for name in shapes.MASKS if name in arrays and self.reading.answers_only]
        ids = ids.astype("<i4")
        tokens = np.where(np.logical_and.reduce([labels != -100, *masks]), ids, ~ids)
        starts = np.diff(arrays.get("position_ids", np.arange(len(ids))), prepend=1 << 62) <= 0
        if lengths is not None:
            if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or lengths.min() < 1 or lengths.sum() != len(ids):
                raise ShardwrightError("seq_lengths must add up to the length of input_ids; mend the row")
            starts[np.cumsum(lengths)[:-1]] = True
        parts = np.split(tokens[real], np.flatnonzero(starts[real][1:]) + 1)
        return [Document(part, continuous="labels" not in arrays and not masks) for part in parts]
