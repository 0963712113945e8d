"""Finds the parameters that `--freeze` names."""

import re
from collections.abc import Sequence
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.families import peft
from shardwright.families.spec import ModelSpec
from shardwright.runtime.logs import log


def _expression(pattern: str) -> re.Pattern[str]:
    """A run of whole parts of a name, with * for anything and [0-7] for a digit; or `re:` and what it starts with."""
    glob = re.sub(
        r"\[[\w-]+\]|.", lambda found: {"*": ".*", "?": "."}.get(found[0]) or _literal(found[0]), pattern.strip(".")
    )
    try:
        return re.compile(pattern[3:] if pattern.startswith("re:") else rf"(.*\.)?{glob}(\.|$)")
    except re.error as error:
        raise ShardwrightError(f"--freeze {pattern} is not a pattern ({error}); correct it") from None


def _literal(text: str) -> str:
    return text if len(text) > 1 else re.escape(text)


def matching(model: Any, patterns: Sequence[str]) -> set[str]:
    """By the first of their names. A tied parameter is frozen by any of them."""
    names, frozen = {p: name for name, p in model.named_parameters()}, set()
    towers = ModelSpec.of(model).towers
    for pattern in patterns:
        test = _expression(pattern).match
        found = {
            p for name, p in model.named_parameters(remove_duplicate=False) if test(name) or test(peft.plain_name(name))
        }
        if not found and not any(test(f"{tower}.weight") for tower in towers):
            example = peft.plain_name(list(names.values())[min(1, len(names) - 1)])
            raise ShardwrightError(f"--freeze {pattern} matches no parameter; they have names such as {example}")
        frozen |= found
    trained = [p for p in names if p.requires_grad]
    if patterns and frozen >= set(trained):
        raise ShardwrightError("--freeze leaves nothing to train; name less")
    if patterns:
        count, total = (sum(p.numel() for p in some) for some in (frozen & set(trained), trained))
        log.info(f"--freeze takes {count:,} of the {total:,} parameters out of training")
    return {names[p] for p in frozen}
