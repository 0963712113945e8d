"""Reads the tool calls in a model's answer. Their syntax is learned from how the chat template writes made-up calls.

A template writes a call in one of three ways: as a JSON object with its name and its arguments; as a name, and then a
JSON object of arguments; or as a name, and then each key and value between delimiters.
"""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from shardwright.data.chat.messages import Call, Message
from shardwright.data.chat.template import ANSWER, ASKED, CALL, USER, Template

NAME, OTHER, WORD = "Qtool", "Qother", r"([\w.-]+)"
ID = CALL.calls[0].id or ""
ARGUMENTS = ("arguments", "parameters", "args")
Types = Mapping[str, Mapping[str, Any]]  # for each tool, the JSON type of each of its arguments
_decoder = json.JSONDecoder(strict=False)


def _loose(text: str) -> str:
    """A pattern for a template's own text, with any white space and any call's id."""
    parts = re.findall(rf"{ID}|\d+|\w+|\S", text)
    return r"\s*".join(["", *(r"[\w.:-]*" if x == ID or x.isdigit() else re.escape(x) for x in parts)])


def _common(a: str, b: str) -> str:
    return "".join(x for x, _ in takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False)))


def _between(text: str, first: str, last: str) -> str:
    return text.partition(first)[2].partition(last)[0]


@dataclass(frozen=True)
class _Value:
    """What stands around one kind of value: from its key to it, and from it to the next key."""

    before: str
    after: str
    closing: str  # that begins `after`, and also what follows the last value


@dataclass(frozen=True)
class CallSyntax:
    """How one template writes tool calls."""

    opening: str  # before the first call's name, or before its object
    between: str  # the same for a later call
    is_object: bool
    to_first_key: str = ""  # from the name. Empty where the arguments are JSON
    values: tuple[_Value, ...] = ()  # a string's, then any other's

    @classmethod
    def of(cls, template: Template, tools: Sequence[Any]) -> "CallSyntax | None":
        """Returns the template's syntax, if it then reads the template's own rendering of a call."""

        def shown(*calls: Call) -> str:
            message = replace(CALL, calls=calls) if calls else ANSWER
            return template.attempt([USER, message], tools=tools).rpartition(ASKED)[2]

        for ident in (None, ID):
            strings, numbers = (shown(Call(NAME, {"Qa": a, "Qb": b}, ident)) for a, b in (("Qx", "Qy"), (7171, 7272)))
            if NAME not in strings or "Qy" not in strings:
                continue
            head = re.sub(r"(<[^<>]*|Q)\Z", "", _common(shown(), strings))
            twice = shown(Call(NAME, {"Qa": "Qx"}, ident), Call(OTHER, {"Qa": "Qy"}, ident))
            made = cls._derived(strings.removeprefix(head), numbers, twice)
            both = Call(NAME, {"Qa": "one, two", "Qb": 3}, ident), Call(OTHER, {"Qa": "four"}, ident)
            calls, types = both[: 1 + (OTHER in twice)], {NAME: {"Qa": "string", "Qb": "integer"}}
            if made.read(shown(*calls).removeprefix(head), types).calls == tuple(replace(x, id=None) for x in calls):
                return made
        return None

    @classmethod
    def _derived(cls, strings: str, numbers: str, twice: str) -> "CallSyntax":
        if strings.count(NAME) == 2:  # a message's header names the tool too
            strings = strings.partition(NAME)[2]
        opening, between = strings.partition(NAME)[0], twice.partition("Qx")[2].rpartition(OTHER)[0]
        for start in (index for index, letter in enumerate(strings) if letter == "{" and index < len(opening)):
            with suppress(ValueError):
                if _as_call(_decoder.raw_decode(strings, start)[0]):
                    return cls(opening[:start], "", is_object=True)
        between = _common(opening[::-1], between[::-1])[::-1]
        if re.search(r'\{\s*"Qa"\s*:\s*"Qx"', strings):
            return cls(opening, between, False)

        def around(text: str, first: str, second: str) -> _Value:
            after = _between(text, first, "Qb")
            return _Value(_between(text, "Qa", first), after, _common(after, text.partition(second)[2]))

        values = around(strings, "Qx", "Qy"), around(numbers, "7171", "7272")
        return cls(opening, between, False, _between(strings, NAME, "Qa"), values)

    def read(self, text: str, types: Types) -> Message:
        """Returns an answer as a message. What is not a whole call stays in its content."""
        first = re.compile(_loose(self.opening) if self.opening.strip() else r"\A").search(text)
        calls, at = list[Call](), first and first.end()
        while at is not None and (found := self._call(text, at, types)):
            calls.append(found[0])
            if self.is_object:
                at = text.find("{", found[1]) if "{" in text[found[1] :] else None
            else:
                later = re.compile(_loose(self.between) if self.between.strip() else r"\W*").search(text, found[1])
                at = later and later.end()
        return Message("assistant", text[: first.start()] if first and calls else text, calls=tuple(calls))

    def _call(self, text: str, at: int, types: Types) -> tuple[Call, int] | None:
        with suppress(ValueError, RecursionError):
            if self.is_object:
                value, end = _decoder.raw_decode(text, len(text) - len(text[at:].lstrip()))
                return (call, end) if (call := _as_call(value)) else None
            if (name := re.compile(rf"\s*{WORD}").match(text, at)) and not self.values:
                arguments, end = _decoder.raw_decode(text, text.index("{", name.end()))
                return Call(name[1], arguments), end
            if name:
                return self._keyed(text, name, types.get(name[1], {}))
        return None

    def _keyed(self, text: str, name: re.Match[str], types: Mapping[str, Any]) -> tuple[Call, int] | None:
        arguments, at, lead = dict[str, Any](), name.end(), self.to_first_key
        while key := re.compile(rf"{_loose(lead)}\s*{WORD}").match(text, at):
            kinds = (kind for kind in self.values if text.startswith(kind.before, key.end()))
            if (kind := max(kinds, key=lambda kind: len(kind.before), default=None)) is None:
                break
            start = key.end() + len(kind.before)
            at = text.index(kind.closing, start) if kind.closing.strip() else _end_of_literal(text, start)
            is_quoted = kind is self.values[0] and kind.before != self.values[1].before
            is_text = is_quoted or (kind.before == self.values[0].before and types.get(key[1], "string") == "string")
            arguments[key[1]], lead = text[start:at] if is_text else _literal(text[start:at]), kind.after
        # With no delimiter before it, any word would pass for a name.
        is_call = (
            arguments
            or not self.to_first_key.strip()
            or (at < len(text) and text[at].strip() in self.to_first_key + "<")
        )
        return (Call(name[1], arguments), at) if is_call else None


def _as_call(value: Any) -> Call | None:
    if not isinstance(value, dict):
        return None
    inner = value["function"] if isinstance(value.get("function"), dict) else value
    name = inner.get("name", inner.get("tool_name"))
    arguments: Any = next((inner[x] for x in ARGUMENTS if x in inner), {})
    return Call(name, arguments) if isinstance(name, str) and isinstance(arguments, dict) else None


def _end_of_literal(text: str, start: int) -> int:
    """Where a bare value ends: at the first comma or bracket outside its own brackets."""
    depth = 0
    for index in range(start, len(text)):
        depth += (text[index] in "[{(") - (text[index] in "]})")
        if depth < 0 or (not depth and text[index] == ","):
            return index
    raise ValueError("the value has no end")


def _literal(text: str) -> Any:
    """A value as JSON or as Python writes it. Neither parser runs code."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return parse(text.strip())
    return text
