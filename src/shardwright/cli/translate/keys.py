"""Keeps account of a foreign config's keys: each is honoured, or has no effect here, or is refused."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any


@dataclass
class Translation:
    """What a file comes to."""

    tool: str
    file: Path
    given: Collection[str]  # the options on the command line, which win
    values: dict[str, Any] = field(default_factory=dict)
    idle: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # keys, by why they have no effect
    refused: list[str] = field(default_factory=list)


class Keys:
    """One mapping of the file. A key leaves it once it is accounted for, and an empty one counts as absent."""

    def __init__(self, content: Mapping[Any, Any], result: Translation, prefix: str = "") -> None:
        self._left = {str(key): value for key, value in content.items() if value is not None}
        self.result, self._prefix, self._known, self._last = result, prefix, set[str](), ""

    def peek(self, key: str, default: Any = None) -> Any:
        """Returns a key's value, and leaves it to be accounted for."""
        self._last = key
        return self._left.get(key, default)

    def take(self, key: str, default: Any = None) -> Any:
        """Returns the value of a key that is honoured."""
        self._known.add(key)
        self._last = key
        return self._left.pop(key, default)

    def set(self, **values: Any) -> None:
        """Sets options. None leaves one alone."""
        self.result.values |= {name: value for name, value in values.items() if value is not None}

    def copy(self, **keys: str) -> None:
        """Sets each option to the value of a key that means the same."""
        self.set(**{name: self.take(key) for name, key in keys.items()})

    def choose(self, key: str, choices: Mapping[str, Any], default: Any = None, option: str | None = None) -> Any:
        """Returns what a key's value stands for, or refuses a value that is none of the choices."""
        if (value := self.take(key, default)) is not None and str(value).lower() not in choices:
            self.refuse(key, f"we lack {value}; use one of {', '.join(choices)}", option)
        return None if value is None else choices.get(str(value).lower())

    def ignore(self, why: str, patterns: str) -> None:
        """Lists keys as having no effect."""
        for key in self._matching(patterns):
            self.note(key, why)

    def note(self, key: str, why: str) -> None:
        """Lists one key as having no effect."""
        self.take(key)
        self.result.idle[why].append(self._prefix + key)

    def lack(self, way_out: str, patterns: str, harmless: Collection[Any] = ()) -> None:
        """Refuses keys that ask for something, unless they turn it off or have a `harmless` value."""
        for key in self._matching(patterns):
            if (value := self.take(key)) not in (harmless or (False, "", [], {}, "none", "no")):
                self.refuse(key, f"we lack this ({value!r:.60}); {way_out}")

    def refuse(self, key: str, why: str, option: str | None = None) -> None:
        """Refuses a key, unless the command line gives the `option` that takes its place."""
        self.take(key)
        if option in self.result.given:
            self.note(key, "the command line overrides it")
        else:
            other = f", or pass --{option.replace('_', '-')}" if option else ""
            self.result.refused.append(f"{self._prefix}{key}: {why}{other}")

    def _matching(self, patterns: str) -> list[str]:
        self._known.update(patterns.split())
        return [key for key in self._left if any(fnmatchcase(key, pattern) for pattern in patterns.split())]

    @contextmanager
    def inner(self, name: str, content: Mapping[Any, Any], option: str | None = None) -> Iterator["Keys"]:
        """Yields a mapping within this one. At the end, its keys that are left are refused."""
        keys = Keys(content, self.result, f"{self._prefix}{name}.")
        yield keys
        keys.finish(option)

    def apply(self, *parts: Callable[["Keys"], None]) -> None:
        """Runs the parts of a translation. One that meets a value of the wrong type refuses that key."""
        for part in parts:
            failed = set[str]()
            while True:  # again, so that the part's other keys are accounted for
                try:
                    part(self)
                    break
                except (TypeError, ValueError, AttributeError, KeyError, ArithmeticError):
                    if self._last in failed:
                        break
                    failed.add(self._last)
                    self.refuse(self._last, f"this is not a value that {self.result.tool} takes; correct it")

    def finish(self, option: str | None = None) -> None:
        """Refuses the keys that are left."""
        for key in list(self._left):
            close = difflib.get_close_matches(key, self._known - {key}, 1, 0.85)
            advice = f"did you mean {close[0]}?" if close else "remove it if the run does not depend on it"
            self.refuse(key, f"we do not know what this does; {advice}", option)


def listed(value: Any) -> list[Any]:
    """Returns a list, or a text's parts between commas."""
    return [] if value is None else value if isinstance(value, list) else [x.strip() for x in value.split(",")]


def with_view(name: str, view: Mapping[str, Any]) -> str:
    """Returns the name of some data, with what is read of it after a #."""
    entries = ",".join(f"{key}={value}" for key, value in view.items() if value)
    return f"{name}#{entries}" if entries else name
