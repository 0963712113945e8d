"""Finds the parameters that `--freeze` names."""

import re
from collections.abc import Sequence
from typing import Any

from shardwright.errors import ShardwrightError
from shardwright.families import peft
from shardwright.families.spec import ModelSpec
from shardwright.runtime.logs import log


def _expression(pattern: str) -> re.Pattern[str]:
    """A run of whole parts of a name, with * for anything and [0-15] for a number; or `re:` and what it starts with."""
    glob = re.sub(r"\[(\d{1,4})-(\d{1,4})\]|\[[\w-]+\]|.", _translated, pattern.strip("."))
    try:
        return re.compile(pattern[3:] if pattern.startswith("re:") else rf"(.*\.)?{glob}(\.|$)")
    except re.error as error:
        raise ShardwrightError(f"--freeze {pattern} is not a pattern ({error}); correct it") from None


def _translated(found: re.Match[str]) -> str:
    if found[1]:
        return f"({'|'.join(map(str, range(int(found[1]), int(found[2]) + 1)))})"
    return found[0] if len(found[0]) > 1 else {"*": ".*", "?": "."}.get(found[0], re.escape(found[0]))


def matching(model: Any, patterns: Sequence[str]) -> set[str]:
    """Returns the names of the parameters that these patterns match.

    A tied parameter matches by any of its names, and is returned under the first.
    """
    if not patterns:
        return set()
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
    if frozen >= set(trained):
        raise ShardwrightError("--freeze leaves nothing to train; name less")
    count, total = (sum(p.numel() for p in some) for some in (frozen & set(trained), trained))
    log.info(f"--freeze takes {count:,} of the {total:,} parameters out of training")
    return {names[p] for p in frozen}
