"""A row's opening: its first question, or all its text. Rows with the same one are held out together."""

import hashlib
from contextlib import suppress
from typing import Any

from shardwright.data import shapes
from shardwright.data.examples import Chat, Completion, Text
from shardwright.data.fields import Notes
from shardwright.errors import ShardwrightError


def of(row: Any, column: str | None) -> int:
    """Returns a hash of a row's opening, with its first image."""
    opening = row
    with suppress(ShardwrightError):  # training will say what is wrong with it
        example = shapes.Reader(lambda: True, "prompt", column).read(row, Notes()).example
        if isinstance(example, Chat):
            asked = next((message.content for message in example.messages if message.role == "user"), None)
            images = [image.tobytes() if hasattr(image, "tobytes") else image for image in example.images[:1]]
            opening = row if asked is None else (asked.strip(), *images)
        elif isinstance(example, Completion | Text):
            opening = ((example.text if isinstance(example, Text) else example.prompt or str(row)).strip(),)
    return int.from_bytes(hashlib.blake2b(repr(opening).encode(errors="replace"), digest_size=8).digest(), "little")
