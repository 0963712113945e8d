"""Reads the small files that people write by hand: YAML, TOML and JSON. None of them can run code."""

import json
import tomllib
from pathlib import Path
from typing import Any

import yaml

from shardwright.errors import ShardwrightError, brief

MOST_BYTES = 1 << 24
MOST_VALUES = 1 << 20  # YAML's aliases can make a few lines stand for billions


class _Loader(yaml.SafeLoader):
    """Takes a value with a Python tag for the plain data that it wraps, and refuses a key that is given twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        _unique([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)


def _untagged(loader: _Loader, tag: str, node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        items = loader.construct_sequence(node, deep=True)
        return items[0] if len(items) == 1 and tag.startswith("object") else items  # an enum, and its value
    return loader.construct_mapping(node, deep=True) if isinstance(node, yaml.MappingNode) else node.value or tag


_Loader.add_multi_constructor("tag:yaml.org,2002:python/", _untagged)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key} is given twice")
        found[key] = value
    return found


def read(file: Path) -> Any:
    """Parses a file as TOML or JSON by its suffix, and otherwise as YAML. A key that is given twice is refused."""
    try:
        with file.open("rb") as stream:
            raw = stream.read(MOST_BYTES + 1)
    except OSError as error:
        raise ShardwrightError(f"{file} cannot be read ({error.strerror}); check the path") from None
    kind = {".toml": "TOML", ".json": "JSON"}.get(file.suffix.lower(), "YAML")
    try:
        if len(raw) > MOST_BYTES:
            raise ValueError("it is over 16 MB")
        text = raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").replace("\r", "\n")
        if kind == "JSON":
            return json.loads(text, object_pairs_hook=_unique)
        if kind == "TOML":
            return tomllib.loads(text)
        parts = [part for part in yaml.load_all(text, _Loader) if part is not None]
        return _bounded(parts[0] if len(parts) == 1 else parts or None)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        way = "replace its no-break spaces with plain ones" if "\N{NO-BREAK SPACE}" in text else "mend it"
        raise ShardwrightError(f"{file}{line}: this is not valid YAML ({error.problem}); {way}") from None
    except (ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise ShardwrightError(f"{file} is not valid {kind} ({brief(error)}); mend it") from None


def _bounded(content: Any) -> Any:
    waiting, count = [content], 0
    while waiting:
        node = waiting.pop()
        inner = list(node.values()) if isinstance(node, dict) else node if isinstance(node, list) else []
        waiting += inner
        if (count := count + len(inner)) > MOST_VALUES:
            raise ValueError("its aliases stand for over a million values")
    return content
