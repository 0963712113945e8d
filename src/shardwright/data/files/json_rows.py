"""Rows from JSON and JSONL files."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from shardwright.data.fields import key_of
from shardwright.data.files import decoding
from shardwright.data.files.decoding import Readable
from shardwright.errors import ShardwrightError, brief

MOST_NESTING = 100
_SPACE = re.compile(r"[\s\ufeff]*")


def _nests_too_deep(value: Any, room: int = MOST_NESTING) -> bool:
    inner = value.values() if isinstance(value, dict) else value
    return not room or any(_nests_too_deep(item, room - 1) for item in inner if isinstance(item, dict | list))


class _JsonText:
    """Feeds `json`'s decoder a file in chunks, so that an array of any size takes the memory of one row."""

    def __init__(self, path: Readable) -> None:
        self._path, self._chunks, self._decoder = path, decoding.chunks(path), json.JSONDecoder()
        self._text, self._at, self._line = "", 0, 1

    @property
    def place(self) -> str:
        return f"{self._path}, line {self._line}"

    def refusal(self, reason: str) -> ShardwrightError:
        return ShardwrightError(f"{self.place}: {reason}")

    def _more(self) -> bool:
        """Doubles what is held, so that a long row is parsed a few times and not once a chunk."""
        rest = self._text[self._at :]
        if len(rest) > decoding.MOST_CHARACTERS:
            raise decoding.too_long(self.place)
        self._text, self._at = "".join([rest, *islice(self._chunks, 1 + len(rest) // decoding.CHUNK)]), 0
        return len(self._text) > len(rest)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._more():
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> tuple[str, Any]:
        self.peek()
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                brackets = sum(self._text.count(bracket, self._at, end) for bracket in "[{")
                if brackets > MOST_NESTING and isinstance(value, dict | list) and _nests_too_deep(value):
                    raise RecursionError
                break
            except json.JSONDecodeError as error:
                # No token spans lines, so an error that a line end follows is not from the chunk's end.
                if self._text.find("\n", error.pos) >= 0 or not self._more():
                    raise self.refusal(f"this is not valid JSON ({error.msg}); mend or remove the row") from None
            except RecursionError:
                raise self.refusal(f"the row nests more than {MOST_NESTING} deep; flatten it") from None
            except ValueError as error:
                raise self.refusal(f"{brief(error)}; mend or remove the row") from None
        place = self.place
        if end - self._at > decoding.MOST_CHARACTERS:
            raise decoding.too_long(place)
        self._advance(end)
        return place, value


def rows(path: Readable, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yields each row with its place for messages.

    The file is one array of rows, or rows one after another, on a line each or spread over several.
    """
    text, is_first = _JsonText(path), True
    while first := text.peek():
        if first == "[":
            text.skip("[")
            while not text.skip("]"):
                yield text.value()
                if not text.skip(",") and text.peek() != "]":
                    raise text.refusal("the array needs a comma or a closing bracket here; mend the file")
            continue
        place, value = text.value()
        inner = _unwrapped(value, columns) if isinstance(value, dict) and is_first and not text.peek() else None
        if inner is None:
            yield place, value
        else:
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(inner, 1))
        is_first = False


def _unwrapped(whole: dict[str, Any], columns: Collection[str]) -> list[Any] | None:
    """The rows of a file that is one object: {"data": [...]}, or a table as pandas writes it."""
    values = list(whole.values())
    if values and all(isinstance(v, dict) for v in values):
        if all(v.keys() == values[0].keys() for v in values) and "role" not in values[0] and _names(whole, columns):
            return [{name: column[label] for name, column in whole.items()} for label in values[0]]
        return values if _names(values[0], columns) and not _names(whole, columns) else None
    if _names(whole, columns):
        return None
    if isinstance(names := whole.get("columns"), list) and isinstance(data := whole.get("data"), list):
        return [dict(zip(map(str, names), row, strict=False)) if isinstance(row, list) else row for row in data]
    lists = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
    return lists[0] if len(lists) == 1 else None


def _names(row: dict[str, Any], columns: Collection[str]) -> bool:
    return any(key_of(key) in columns for key in row)


def starts_with_a_row(path: Readable, columns: Collection[str]) -> bool:
    """Whether a file is JSON rows although its name does not say so.

    It is if its first object has a known field, or nothing but objects follow.
    """
    with closing(decoding.chunks(path)) as chunks:
        if not re.match(r'\s*(\[\s*)?\{\s*"', next(chunks, "")):
            return False
    with suppress(ShardwrightError):
        first = next(found := rows(path, columns))[1]
        return isinstance(first, dict) and (_names(first, columns) or isinstance(next(found, ("", {}))[1], dict))
    return False
