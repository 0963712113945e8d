"""The prompts of a run that samples its own answers, each with the columns that its rewards get."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.config.data import InMemory
from shardwright.data import prompts, shapes
from shardwright.data.chat.messages import Message, as_dict, messages_of
from shardwright.data.examples import Chat, Completion
from shardwright.data.fields import Notes, is_blank, key_of, verify_no_media
from shardwright.data.images.placing import image_fields
from shardwright.data.images.processing import loader_of
from shardwright.errors import ShardwrightError, some
from shardwright.families.vision.images import content

REFERENCES = (
    "answer",
    "solution",
    "ground_truth",
    "reference",
    *shapes.ANSWERS,
)  # columns with a prompt's right answer


@dataclass(frozen=True)
class Question:
    """One row."""

    place: str
    example: Chat | Completion
    columns: dict[str, Any]  # all but the prompt
    ids: np.ndarray
    reference: Message | None = None  # the row's own answer
    is_last: bool = True  # of the row's turns

    @property
    def prompt(self) -> Any:
        """As TRL gives it to a reward: a string, or a list of messages."""
        return list(map(as_dict, self.example.prompt)) if isinstance(self.example, Chat) else self.example.prompt

    def given(self) -> dict[str, Any]:
        """Returns its columns as rewards get them: a picture's path is absolute, and any other picture is decoded."""
        found = dict(self.columns)
        for name in (name for name, x in found.items() if image_fields({key_of(name): x}) and "_" not in name):
            is_list, loaders = (
                isinstance(found[name], list),
                [loader_of(x) for x, _ in getattr(self.example, "images", ())],
            )
            is_text = isinstance(found[name][0] if is_list else found[name], str)
            made = [str(x.source) if is_text and isinstance(x.source, Path) else x.picture() for x in loaders]
            found[name] = made if is_list or len(made) != 1 else made[0]
        return found


class Questions:
    """A corpus of prompts. `length` is the most tokens that a prompt and its answer may have."""

    endless = False

    def __init__(self, rows: list[Question], length: int) -> None:
        self.rows, self.length = rows, length
        self.names = list(dict.fromkeys(name for row in rows for name in row.columns))
        hashed = hashlib.sha256()
        for row in rows:
            columns = sorted(item for item in row.columns.items() if not image_fields({key_of(item[0]): item[1]}))
            hashed.update(repr((content(row.ids), columns)).encode(errors="backslashreplace"))
        self.digest = hashed.hexdigest()

    def __len__(self) -> int:
        return len(self.rows)

    def documents(self, index: int) -> list[np.ndarray]:
        return [~self.rows[index].ids]


def read(
    names: Sequence[str | InMemory],
    has_template: bool,
    read_images: Callable[[Chat | Completion, Path], Chat | Completion],
    encode: Callable[[Chat | Completion, dict[str, Any]], np.ndarray],
    held_out: bool = False,
    may_be_empty: bool = False,
) -> list[Question]:
    """Reads rows of prompts. `encode` gets each one's example and columns. With `may_be_empty`, a row needs none."""
    found = []
    for name in names:
        for place, row, folder in prompts.rows_of(name, held_out):
            try:
                example, columns, reference = _parsed(row, has_template, may_be_empty)
                example = read_images(example, folder)
                found.append(Question(place, example, columns, encode(example, columns), reference))
            except ShardwrightError as error:
                raise ShardwrightError(f"{place}: {error}") from None
    if not found:
        raise ShardwrightError(f"{some(map(str, names))} has no prompts; give it a row with a prompt for each")
    return found


def _parsed(
    row: Any, has_template: bool, may_be_empty: bool
) -> tuple[Chat | Completion, dict[str, Any], Message | None]:
    """As in TRL, a `prompt` is the whole prompt, and a string there is plain text. Other columns are for rewards."""
    if isinstance(row, str):
        row = {"prompt": [{"role": "user", "content": row}] if has_template else row}
    if not isinstance(row, Mapping):
        raise ShardwrightError(f"a row must be an object with a prompt, and this is of type {type(row).__name__}")
    given = {key_of(name): value for name, value in row.items() if not is_blank(value)}
    images = image_fields(given)
    verify_no_media({name: value for name, value in given.items() if name not in images}, "the row")
    if may_be_empty and not given.keys() & {"prompt", "text", *shapes.CHATS, *shapes.QUESTIONS}:
        given["prompt"] = [{"role": "user", "content": ""}]
    known = next((given[name] for name in REFERENCES if name in given), None)
    if "prompt" in given:
        given = {name: value for name, value in given.items() if name in ("prompt", *shapes.SETTING, *images)}
        has_template &= not isinstance(given["prompt"], str) or len(given) > 1
    example = shapes.Reader(lambda: has_template, "prompt").read(given, Notes()).example
    if not isinstance(example, Chat | Completion) or not example.prompt:
        raise ShardwrightError("the conversation has nothing before its answer; give it a question")
    asked = replace(example, answers=[]) if isinstance(example, Chat) else Completion(example.prompt, [])
    said = next((answer for answer in example.answers if answer), known)
    return asked, columns_of(row), _as_message(said)


def columns_of(row: Any) -> dict[str, Any]:
    """Returns the columns of a row that rewards and metrics get by name."""
    items = row.items() if isinstance(row, Mapping) else ()
    return {str(name): value for name, value in items if key_of(name) != "prompt"}


def _as_message(answer: Any) -> Message | None:
    if isinstance(answer, str | int | float):
        return Message("assistant", str(answer))
    with suppress(ShardwrightError):
        if isinstance(answer, list) and answer:
            return answer[-1] if isinstance(answer[-1], Message) else messages_of(answer, Notes())[-1]
    return None
