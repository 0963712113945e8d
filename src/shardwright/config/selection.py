"""The data that a command is given. It imports nothing heavy, so mistakes are refused before ranks start."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shardwright.errors import ShardwrightError


@dataclass(frozen=True)
class Selection:
    names: tuple[str, ...]
    weights: tuple[float, ...] | None = None
    chat_template: str | None = None  # a file or a model
    per_turn: bool = False

    @classmethod
    def of(
        cls,
        data: str | Sequence[str],
        weights: str | None = None,
        chat_template: str | None = None,
        per_turn: bool = False,
    ) -> "Selection":
        names = (data,) if isinstance(data, str) else tuple(data)
        if not names or not all(name.strip() for name in names):
            raise ShardwrightError("the data's name is empty; give a file, a folder, a pattern or a hub data set")
        if "random" in names and len(names) > 1:
            raise ShardwrightError("--data random has no end, so it cannot be mixed; give it alone")
        if chat_template is not None and not chat_template.strip():
            raise ShardwrightError("--chat-template is empty; give a file or a model, or leave it out")
        return cls(names, None if weights is None else _weights(weights, len(names)), chat_template, per_turn)

    @classmethod
    def if_any(cls, data: Sequence[str] | None, weights: str | None, chat_template: str | None) -> "Selection | None":
        if not data and (weights is not None or chat_template is not None):
            raise ShardwrightError("--data-weights and --chat-template need --data; give that too")
        return cls.of(data, weights, chat_template) if data else None


def _weights(text: str, count: int) -> tuple[float, ...]:
    try:
        weights = tuple(map(float, text.replace(",", " ").split()))
    except ValueError:
        weights = ()
    if len(weights) != count or not all(weight >= 0 for weight in weights) or not 0 < sum(weights) < math.inf:
        raise ShardwrightError(
            f"--data-weights is {text!r}; give one number for each --data, none negative and not all 0, such as "
            + ",".join(["3", *["1"] * (count - 1)])
        )
    return weights


def tokens_of(given: Sequence[str] | None) -> list[str]:
    """The values of `--add-tokens`."""
    tokens = [token.strip() for item in given or () for token in item.split(",")]
    if not all(tokens):
        raise ShardwrightError("--add-tokens has an empty token; write them like '<plan>,</plan>'")
    return list(dict.fromkeys(tokens))
