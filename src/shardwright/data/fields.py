"""Reads a field's value the same whatever held it: a CSV cell is a string, where JSON has lists, numbers and truth."""

import ast
import json
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

from shardwright.errors import ShardwrightError

Notes = Counter[str]  # how often each thing happened that the user should hear of
# These start the notes that are no warnings: a field's name, a token that ends answers, and the form of a row.
UNREAD, STOP, FORM = "?", "!", "="
SKIPPED = "a row is left out, since "  # starts the note of one that a stream could not read
_MEDIA = re.compile(r"(image|img|picture|video|audio)s?(_(url|path|file|bytes|base64)s?)?|pixel_values\w*")
_RECORDS = re.compile(r"""\s*\[\s*\{\s*["']""")


def key_of(name: object) -> str:
    """Normalizes a field's name, so that letter case and surrounding spaces do not count."""
    return str(name).strip().casefold()


def fields_of(record: Mapping[Any, Any]) -> dict[str, Any]:
    """Returns a row's fields under normalized names, without the nulls."""
    found: dict[str, Any] = {}
    for name, value in record.items():
        if value is not None and found.setdefault(key_of(name), value) is not value:
            raise ShardwrightError(f"two fields are named {key_of(name)}; rename one")
    return found


def is_blank(value: Any) -> bool:
    """Whether a value is null or empty, also as a table's cell writes that."""
    return value is None or (isinstance(value, str | list | dict) and value in ("", "[]", "{}", [], {}))


def parsed(value: Any, name: str) -> Any:
    """Parses a list or an object that a cell holds as JSON or, if pandas wrote it, as Python prints it."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            found = ast.literal_eval(re.sub(r"\}\n \{", "}, {", value.strip()))  # numpy leaves out these commas
        return json.loads(json.dumps(found))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise ShardwrightError(f"{name} is not valid JSON; mend the row") from None


def as_turns(value: Any) -> list[Any] | None:
    """Returns the value as a list of messages, or None if it is something else."""
    if isinstance(value, str):
        try:
            value = parsed(value, "") if _RECORDS.match(value) else None
        except ShardwrightError:
            return None
        keys = {key_of(key) for key in value[0]} if isinstance(value, list) else set()
        return value if keys & {"role", "from"} else None
    value = parsed(value, "")
    return list(value) if isinstance(value, list | tuple) and value and isinstance(value[0], Mapping | str) else None


def verify_no_media(fields: Mapping[str, Any], holder: str) -> None:
    """Refuses unread fields with images, video or audio. `holder` names their row or message in the error."""
    for name in (name for name, value in fields.items() if _MEDIA.fullmatch(name) and not is_blank(value)):
        if re.match("video|audio|pixel", name):
            cause = "we read only text and image files from rows"
        else:
            cause = "images are read only beside a question or a chat, from the row's fields or the messages' parts"
        raise ShardwrightError(
            f"{holder} has {name}, and {cause}, so the model would answer without that; remove such rows, or remove "
            "the field if the text does not need it"
        )


def truth(value: Any) -> bool | None:
    """Parses true, false, 1 or 0. Returns None for any other value."""
    return {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}.get(key_of(value))


def string(value: Any, name: str) -> str:
    """Returns the value of the field `name`, and refuses one that is not a string."""
    if not isinstance(value, str):
        raise ShardwrightError(f"{name} must be a string, and is of type {type(value).__name__}; mend the row")
    return value
