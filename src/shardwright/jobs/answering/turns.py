"""The turns of held-out rows at which the model is asked for its own answer."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from shardwright.data import corpus, questions
from shardwright.data.chat.messages import Message
from shardwright.data.examples import Chat, Completion, Example
from shardwright.data.fields import Notes
from shardwright.data.questions import Question
from shardwright.data.rows import Encoder
from shardwright.data.source import Source
from shardwright.errors import ShardwrightError
from shardwright.families.vision.images import images_of

OPENING_TOKENS = 48  # of a running text, that the model goes on from


def of_rows(given: Any, encoder: Encoder, with_calls: bool) -> Iterator[Question]:
    """Yields each row's last answer, and `with_calls` each earlier one that calls a tool."""
    for place, row, folder, is_text in Source.open(given, held_out=True).entries(encoder.columns, encoder.column):
        if is_text:
            continue
        try:
            read = encoder.reader.read(row, Notes())
            turns = () if read.is_good is False else _turns(read.example, with_calls)
            for asked, reference, is_last in turns:
                asked = encoder.with_images(asked, folder)
                if len(ids := encoder.prompt(asked)):
                    yield Question(place, asked, questions.columns_of(row), ids, reference, is_last)
        except ShardwrightError as error:
            raise ShardwrightError(f"{place}: {error}") from None


def _turns(example: Example | None, with_calls: bool) -> Iterator[tuple[Chat | Completion, Message, bool]]:
    if isinstance(example, Completion) and example.prompt:
        yield Completion(example.prompt, []), Message("assistant", example.answers[0]), True
    if not isinstance(example, Chat):
        return
    messages = [*example.prompt, *example.answers[0]]
    answers = [at for at, message in enumerate(messages) if at and message.role == "assistant" and message.trained]
    for at in answers:
        if at == answers[-1] or (with_calls and messages[at].calls):
            images = example.images[: sum(len(message.images) for message in messages[:at])]
            yield replace(example, prompt=messages[:at], answers=[], images=images), messages[at], at == answers[-1]


def of_documents(data: corpus.Corpus, tokenizer: Any) -> Iterator[Question]:
    """Yields the start of each document, for data whose rows have no prompt."""
    for part in corpus.sources_of(data):
        for number, stored in enumerate((x for x in part.in_file_order() if len(x) > 1 and not images_of(x)), 1):
            ids, start = np.maximum(stored, ~stored), int(np.argmax(stored >= 0))
            start = start if start > 1 else min(OPENING_TOKENS, len(ids) // 2)
            asked, rest = tokenizer.decode(ids[:start]), tokenizer.decode(ids[start : start + OPENING_TOKENS])
            yield Question(f"{part.name}, document {number}", Completion(asked, []), {}, ids[:start], Message("", rest))
