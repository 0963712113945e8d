"""Paths as users give them."""

import os
from pathlib import Path

from shardwright.errors import ShardwrightError

LONGEST_NAME, LONGEST_PATH = 255, 4095  # bytes


def given(name: "str | os.PathLike[str]") -> Path:
    """Turns a user's path into a `Path`, with `~` expanded. What no file system could hold is refused."""
    text = os.fspath(name)
    expanded = os.path.expanduser(text)
    if not text.strip():  # as from a shell variable that is not set. It would mean the current folder
        raise ShardwrightError("a path is empty; name one, or write . for the current folder")
    if expanded.startswith("~") and not os.path.lexists(expanded.partition("/")[0]):
        raise ShardwrightError(f"{text} is in the home of a user who does not exist; write ~/ for your own")
    raw = expanded.encode(errors="replace")
    if b"\0" in raw or len(raw) > LONGEST_PATH or max(map(len, raw.split(b"/"))) > LONGEST_NAME:
        raise ShardwrightError(f"{text[:80]!r} is too long for a path, or has a null character; name another")
    return Path(expanded)
