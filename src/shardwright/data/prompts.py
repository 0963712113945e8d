"""Prompts as token ids: from text, from a file with one on each line, or from rows as training reads them."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.data import shapes
from shardwright.data.chat.messages import Message
from shardwright.data.examples import Chat, Completion, Example
from shardwright.data.fields import Notes
from shardwright.data.images.processing import Processing
from shardwright.data.rows import Encoder, Reading
from shardwright.data.source import Source
from shardwright.errors import ShardwrightError


class Prompter:
    """Tokenizes prompts for generation. With `raw`, it leaves out the chat template."""

    def __init__(self, tokenizer: Any, raw: bool, images: Processing | None = None) -> None:
        self._raw, self._encoder = raw, Encoder(lambda: tokenizer, Reading(len(tokenizer), images=images))
        self._reader = shapes.Reader(lambda: bool(tokenizer.chat_template) and not raw, "raw" if raw else "prompt")

    def read(self, name: str) -> Iterator[tuple[str, Any, np.ndarray]]:
        """Reads a file, a folder or a hub data set of prompts.

        Yields each one's place for messages, its row or its line, and its tokens.
        """
        place = None
        for place, row, folder in rows_of(name):
            try:
                ids = self.ids(row, folder)
            except ShardwrightError as error:
                raise ShardwrightError(f"{place}: {error}") from None
            yield place, row, ids
        if place is None:
            raise ShardwrightError(f"{name} has no prompts; give it one on each line")

    def ids(self, row: Any, folder: Path = Path()) -> np.ndarray:
        """Returns the tokens that training would put before the row's last answer.

        A string is one message of the user.
        """
        if isinstance(row, str):
            example: Example | None = (
                Chat([Message("user", row)], []) if self._reader.has_template() else Completion(row, [])
            )
        else:
            example = self._reader.read(row, Notes()).example
        if isinstance(example, Chat) and self._raw:
            raise ShardwrightError("a conversation needs the chat template; leave out --raw")
        if not isinstance(example, Chat | Completion) or example.prompt == []:
            raise ShardwrightError("the conversation has nothing before its answer; give it a question")
        if not len(ids := self._encoder.prompt(self._encoder.with_images(example, folder))):
            raise ShardwrightError("the prompt has no tokens; give it some text")
        return ids


def rows_of(given: Any, held_out: bool = False) -> Iterator[tuple[str, Any, Path]]:
    """Yields the rows, or the lines of plain text, of a value of `--data`, each with its place.

    The third value is the folder that the row's paths are relative to.
    """
    for place, content, folder, is_text in Source.open(given, held_out).entries(shapes.COLUMNS):
        if not is_text:
            yield place, content, folder
            continue
        for number, line in enumerate("".join(content).split("\n"), 1):
            if line.strip():
                yield f"{place}, line {number}", line.removesuffix("\r"), folder
