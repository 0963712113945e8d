"""llm-compressor's recipes: read without running their tags, and written."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from shardwright.errors import ShardwrightError, some
from shardwright.quantize.settings import CHANNEL, METHODS, Recipe, parse_group_size, parse_scheme
from shardwright.runtime import documents, paths

MODIFIERS = {"GPTQModifier": "gptq", "QuantizationModifier": "rtn"}
# They steer how that tool works, and not what it makes.
MECHANICS = {
    *("block_size", "batched_quantization", "offload_hessians", "sequential_targets", "sequential_update"),
    *("requires_calibration_data", "bypass_divisibility_checks", "index", "group", "start", "end", "update"),
    *("initialized_", "finalized_", "started_", "ended_", "quantize", "zp_dtype"),
}
OBSERVERS = ("minmax", "memoryless_minmax", "static_minmax", "mse", "memoryless_mse")


def resolve(
    file: str | Path | None, method: str | None, scheme: str | None, group_size: object, ignore: Sequence[str]
) -> Recipe:
    """The options that are given take the place of the file's, and `ignore` adds to it."""
    recipe = Recipe() if file is None else read(paths.given(file))
    if method is not None:
        if method.lower() not in METHODS:
            raise ShardwrightError(f"the method is {method!r}; use one of {', '.join(METHODS)}")
        recipe = replace(recipe, method=method.lower(), searched=method.lower() != "rtn")
    if scheme is not None:
        bits, symmetric = parse_scheme(scheme)
        recipe = replace(recipe, bits=bits, symmetric=symmetric)
    if group_size is not None:
        recipe = replace(recipe, group_size=parse_group_size(group_size))
    return replace(recipe, ignore=(*recipe.ignore, *ignore))


def read(file: Path) -> Recipe:
    content = documents.read(file)
    try:
        modifiers = list(_modifiers(content))
        if lacking := [name for name, _ in modifiers if name not in MODIFIERS]:
            raise ShardwrightError(f"we lack {some(lacking)}; keep one {' or '.join(MODIFIERS)}")
        if len(modifiers) != 1:
            raise ShardwrightError(f"it has {len(modifiers)} modifiers; give one {' or '.join(MODIFIERS)}")
        return _recipe(*modifiers[0])
    except ShardwrightError as error:
        raise ShardwrightError(f"{file}: {error}") from None


def _modifiers(node: Any) -> Iterator[tuple[str, Any]]:
    for item in node if isinstance(node, list) else [node]:
        if isinstance(item, dict):
            for key, value in item.items():
                yield from [(key, value)] if str(key).endswith("Modifier") else _modifiers(value)


def _mapping(value: Any, what: str) -> dict[str, Any]:
    if value is not None and not isinstance(value, dict):
        raise ShardwrightError(f"{what} is {value!r}; it must be a mapping of options")
    return {str(key): item for key, item in (value or {}).items()}


def _names(value: Any, what: str) -> tuple[str, ...]:
    names = [value] if isinstance(value, str) else value or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise ShardwrightError(f"{what} is {value!r}; it must be a list of names")
    return tuple(names)


def _refuse_rest(options: dict[str, Any]) -> None:
    if lacking := [
        key for key, value in options.items() if key not in MECHANICS and value not in (None, False, {}, [])
    ]:
        raise ShardwrightError(f"we lack the option {some(lacking)}; remove it")


def _recipe(name: str, given: Any) -> Recipe:
    options, method = _mapping(given, name), MODIFIERS[name]
    targets = _names(options.pop("targets", None), "targets") or Recipe.targets
    scheme, groups = options.pop("scheme", None), _mapping(options.pop("config_groups", None), "config_groups")
    if isinstance(scheme, dict):
        groups |= {"scheme": scheme} if "weights" in scheme else scheme
    elif not groups:
        if scheme is None:
            raise ShardwrightError(f"{name} has no scheme; add one, such as scheme: W4A16")
        groups = {scheme if isinstance(scheme, str) else repr(scheme): list(targets)}
    found = [_group(key, group, targets, method) for key, group in groups.items()]
    if len({replace(one, targets=()) for one in found}) != 1:
        raise ShardwrightError(f"we lack mixed schemes, and {some(groups)} of config_groups differ; keep one")
    recipe = replace(found[0], targets=tuple(dict.fromkeys(target for one in found for target in one.targets)))
    observer = options.pop("weight_observer", None) or _mapping(options.pop("observer", None), "observer").get(
        "weights"
    )
    damping = options.pop("dampening_frac", None)
    try:
        damping = Recipe.damping if damping is None else float(damping)  # YAML 1.1 reads 1e-2 as text
    except (TypeError, ValueError):
        damping = math.nan
    if not 0 <= damping < math.inf:
        raise ShardwrightError("dampening_frac must be a number, 0 or more, such as 0.01")
    recipe = replace(
        recipe,
        ignore=_names(options.pop("ignore", None), "ignore"),
        damping=damping,
        ordered=_is_ordered(options.pop("actorder", "static")),
        searched=_searches(observer) or recipe.searched,
    )
    _refuse_rest(options)
    return recipe


def _group(key: str, given: Any, targets: tuple[str, ...], method: str) -> Recipe:
    if isinstance(given, list | str):  # a preset, and its targets
        bits, symmetric = parse_scheme(key)
        return Recipe(
            method, bits, symmetric, CHANNEL if bits == 8 else None, _names(given, key), searched=method != "rtn"
        )
    group = _mapping(given, key)
    weights = _mapping(group.pop("weights", None), "weights")
    if not weights:
        raise ShardwrightError(f"{key} has no weights, and we quantize nothing else; add them")
    size = weights.pop("group_size", None)
    chosen = {
        "num_bits": (width := str(weights.pop("num_bits", 8)), ("4", "8")),
        "type": (str(weights.pop("type", "int")).lower(), ("int",)),
        "symmetric": (symmetric := weights.pop("symmetric", True), (True, False)),
        "strategy": (
            strategy := str(weights.pop("strategy", None) or ("group" if size else "tensor")).lower(),
            ("group", CHANNEL),
        ),
        "format": (group.pop("format", None) or "pack-quantized", ("pack-quantized",)),
    }
    for option, (value, known) in chosen.items():
        if value not in known:
            raise ShardwrightError(f"we lack {option}: {value}; use {' or '.join(map(str, known))}")
    _is_ordered(weights.pop("actorder", None))
    searched = _searches(weights.pop("observer", None)) or method != "rtn"
    size = CHANNEL if strategy == CHANNEL else parse_group_size(size)
    targets = _names(group.pop("targets", None), "targets") or targets
    _refuse_rest(weights | group)
    return Recipe(method, int(width), bool(symmetric), size, targets, searched=searched)


def _is_ordered(value: Any) -> bool:
    if value and str(value).lower() not in ("static", "weight"):
        raise ShardwrightError(f"we lack actorder: {value}, whose g_idx the format no longer has; use static")
    return bool(value)


def _searches(observer: Any) -> bool:
    if observer is not None and observer not in OBSERVERS:
        raise ShardwrightError(f"we lack observer: {observer}; use minmax or mse")
    return "mse" in str(observer)


def weight_arguments(recipe: Recipe) -> dict[str, Any]:
    """Only keys that every release of compressed-tensors knows, since servers pin old ones."""
    grouped = recipe.group_size != CHANNEL
    return {
        "num_bits": recipe.bits,
        "type": "int",
        "symmetric": recipe.symmetric,
        "strategy": "group" if grouped else CHANNEL,
        "group_size": recipe.group_size if grouped else None,
        "dynamic": False,
        "observer": "mse" if recipe.searched else "minmax",
    }


def text(recipe: Recipe, ignore: Sequence[str]) -> str:
    group = {"targets": list(recipe.targets), "weights": weight_arguments(recipe)}
    options: dict[str, Any] = {"config_groups": {"group_0": group}, "ignore": list(ignore)}
    if recipe.method != "rtn":
        options |= {"dampening_frac": recipe.damping, "actorder": "static" if recipe.ordered else None}
    modifier = {"QuantizationModifier" if recipe.method == "rtn" else "GPTQModifier": options}
    remark = "# This format cannot say gptaq. To repeat the run, add --method gptaq.\n"
    body = yaml.safe_dump({"default_stage": {"default_modifiers": modifier}}, sort_keys=False)
    return remark + body if recipe.method == "gptaq" else body
