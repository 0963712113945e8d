"""Prompts as token ids: from text, from a file with one on each line, or from rows as training reads them."""

from collections.abc import Iterator
from typing import Any

from shardwright.data import shapes, sources
from shardwright.data.chat.messages import Message
from shardwright.data.examples import Chat, Completion, Example
from shardwright.data.fields import Notes
from shardwright.data.files import decoding
from shardwright.data.rows import Encoder, Reading
from shardwright.errors import ShardwrightError


class Prompter:
    """Tokenizes prompts for generation. With `raw`, it leaves out the chat template."""

    def __init__(self, tokenizer: Any, raw: bool) -> None:
        self._raw, self._encoder = raw, Encoder(lambda: tokenizer, Reading(len(tokenizer)))
        self._reader = shapes.Reader(lambda: bool(tokenizer.chat_template) and not raw, "raw" if raw else "prompt")

    def read(self, name: str) -> Iterator[tuple[str, Any, list[int]]]:
        """Reads a file, a folder or a hub data set of prompts.

        Yields each one's place for messages, its row or its line, and its tokens.
        """
        place = None
        for place, row in rows_of(name):
            try:
                ids = self.ids(row)
            except ShardwrightError as error:
                raise ShardwrightError(f"{place}: {error}") from None
            yield place, row, ids
        if place is None:
            raise ShardwrightError(f"{name} has no prompts; give it one on each line")

    def ids(self, row: Any) -> list[int]:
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
        if not (ids := self._encoder.prompt(example)):
            raise ShardwrightError("the prompt has no tokens; give it some text")
        return ids


def rows_of(name: str, held_out: bool = False) -> Iterator[tuple[str, Any]]:
    """Yields the rows, or the lines of plain text, of a file, a folder or a hub data set, each with its place."""
    if (files := sources.files_of(name, held_out)) is None:
        yield from sources.rows_in(sources.hub_dataset(name, held_out))
    for file in files or ():
        if (rows := sources.rows_of(file, shapes.COLUMNS, False)) is not None:
            yield from rows
            continue
        for number, line in enumerate("".join(decoding.chunks(file)).split("\n"), 1):
            if line.strip():
                yield f"{file}, line {number}", line.removesuffix("\r")
