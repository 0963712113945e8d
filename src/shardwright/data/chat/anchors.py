"""Where a template puts each piece of each message.

The chat is rendered a second time with a numbered mark at the borders of every piece. So places come from the template
itself, whatever the pieces say, in two renderings however long the chat is. A piece whose mark is gone was dropped.
"""

import difflib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

# A template may test whether a text starts or ends with a tag, as Qwen's does for <tool_response>. Marks go inside it.
_FIRST_TAG, _LAST_TAG = re.compile(r"<[^<>\s]{1,40}>"), re.compile(r"<[^<>\s]{1,40}>$")

Mark = Callable[[str, int, str], str]  # (text, its message's index, which piece it is) to what the template is given


class Anchor(NamedTuple):
    """The offset in a rendered chat at which a piece of a message starts or ends."""

    at: int
    message: int
    piece: str  # "content", "reasoning" or "call"


@dataclass(frozen=True)
class Located:
    """A rendered chat, with the offsets of its pieces and the pieces that the template dropped."""

    text: str
    anchors: list[Anchor]  # in the order of the text
    dropped: list[tuple[int, str]]  # (message, piece)


def unmarked(text: str, message: int, piece: str) -> str:
    """The `Mark` that leaves the text as it is."""
    return text


def locate(render: Callable[[Mark], str]) -> Located:
    """Renders a chat with and without marks, and finds where each piece of each message is."""
    text, nonce = render(unmarked), "zq7wx"
    while nonce in text:
        nonce += "k"
    marks: list[tuple[int, str, str, str]] = []  # message, piece, and the tag that the mark is after, or before
    needed: dict[int, tuple[int, str]] = {}

    def new(message: int, piece: str, after: str, before: str, matters: bool) -> str:
        if matters:
            needed[len(marks)] = message, piece
        marks.append((message, piece, after, before))
        return f"{nonce}{len(marks) - 1}j"

    def mark(value: str, message: int, piece: str) -> str:
        if piece == "call" or not value.strip():
            return value + new(message, piece, "", "", piece == "call")
        start, stop = len(value) - len(value.lstrip()), len(value.rstrip())  # so that trimming acts as it would
        first = found.group() if (found := _FIRST_TAG.match(value, start)) else ""
        last = found.group() if (found := _LAST_TAG.search(value[max(start + len(first), stop - 42) : stop])) else ""
        start, stop = start + len(first), stop - len(last)
        opening, closing = new(message, piece, first, "", True), new(message, piece, "", last, True)
        return "".join((value[:start], opening, value[start:stop], closing, value[stop:]))

    parts = re.split(rf"{nonce}(\d+)j", render(mark))
    places = _aligned(np.cumsum([len(part) for part in parts[:-1:2]], dtype=int), "".join(parts[::2]), text)
    anchors, seen = [], set()
    for at, number in zip(places, map(int, parts[1::2]), strict=True):
        if number not in seen and number < len(marks):  # a call's name comes again above its result
            seen.add(number)
            message, piece, after, before = marks[number]
            moved = len(before) if text.startswith(before, at) else 0
            anchors.append(Anchor(at + moved - (len(after) if text.endswith(after, 0, at) else 0), message, piece))
    return Located(text, anchors, list(dict.fromkeys(piece for n, piece in needed.items() if n not in seen)))


def _aligned(places: np.ndarray, marked: str, text: str) -> list[int]:
    """The places in `text`. It differs from `marked` where a template looks into a piece, or skips an empty one."""
    if marked == text:
        return places.tolist()
    head = len(os.path.commonprefix([marked, text]))  # noqa: RUF071
    tail = len(os.path.commonprefix([marked[head:][::-1], text[head:][::-1]]))  # noqa: RUF071
    words = [re.findall(r"\w+|\W", x[head : len(x) - tail]) for x in (marked, text)]
    old, new = (np.cumsum([head, *map(len, each)]) for each in words)
    blocks = difflib.SequenceMatcher(None, words[0], words[1]).get_matching_blocks()
    pairs = [(0, 0), (head, head), *((old[a + k], new[b + k]) for a, b, size in blocks for k in (0, size))]
    known, meant = zip(*pairs, (len(marked), len(text)), strict=True)
    return np.interp(places, known, meant).round().astype(int).tolist()
