"""llm-compressor's recipes: read without running their tags, and written."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from shardwright.config.quantize import QuantizeOptions
from shardwright.config.recipe import KV_CACHES, METHODS, Group, Recipe, Smoothing, parse_group_size, parse_scheme
from shardwright.config.rounding import BLOCK, CHANNEL, GROUP, READ, TENSOR, TENSOR_GROUP, Rounding
from shardwright.errors import ShardwrightError, some
from shardwright.runtime import documents, paths

QUANTIZERS = {"GPTQModifier": "gptq", "QuantizationModifier": "rtn"}
SMOOTHERS = {"AWQModifier": "awq", "SmoothQuantModifier": "smoothquant"}
PRUNERS = ("SparseGPT", "Wanda", "Pruning")
# They steer how that tool works, and not what it makes.
MECHANICS = {
    *("block_size", "batched_quantization", "offload_hessians", "sequential_targets", "sequential_update"),
    *("requires_calibration_data", "bypass_divisibility_checks", "index", "group", "start", "end", "update"),
    *("initialized_", "finalized_", "started_", "ended_", "quantize", "zp_dtype"),
    *("duo_scaling", "n_grid", "offload_device", "num_calibration_steps"),
}
OBSERVERS = ("minmax", "memoryless_minmax", "static_minmax", "mse", "memoryless_mse", "imatrix_mse")


def resolve(options: QuantizeOptions) -> Recipe:
    """Makes the recipe that the options ask for. They override those of `--recipe`, and `--ignore` adds to it."""
    recipe = Recipe() if options.recipe is None else read(paths.given(options.recipe))
    method, scheme, group_size, kv_cache = options.method, options.scheme, options.group_size, options.kv_cache
    groups = recipe.groups or ((Group("rtn", searched=False),) if scheme else ())
    if method is not None:
        if (name := method.lower()) not in METHODS:
            raise ShardwrightError(f"the method is {method!r}; use one of {', '.join(METHODS)}")
        solver = "rtn" if name == "awq" else name.removeprefix("awq+")
        groups = tuple(replace(group, method=solver, searched=name != "rtn") for group in groups)
        if name.startswith("awq") and not any(step.method == "awq" for step in recipe.smoothing):
            recipe = replace(recipe, smoothing=(*recipe.smoothing, Smoothing("awq")))
    if scheme is not None:
        groups = tuple(_with_scheme(group, scheme) for group in groups)
    if group_size is not None:
        groups = tuple(group.sized(parse_group_size(group_size)) for group in groups)
    if kv_cache is not None:
        if kv_cache.lower() not in KV_CACHES:
            raise ShardwrightError(f"the KV cache's format is {kv_cache!r}; use {' or '.join(KV_CACHES)}")
        recipe = replace(recipe, kv_cache=KV_CACHES[kv_cache.lower()])
    groups = tuple(replace(group, ignore=(*group.ignore, *(options.ignore or ()))) for group in groups)
    return replace(recipe, groups=groups)


def _with_scheme(group: Group, name: str) -> Group:
    """A scheme that leaves the size of its groups open keeps the recipe's."""
    (weights, inputs), before = parse_scheme(name), group.weights
    if (weights.strategy, weights.size) == (GROUP, None) and not before.floating and before.strategy != TENSOR:
        weights = replace(weights, strategy=before.strategy, size=before.size)
    return replace(group, weights=weights, inputs=inputs)


def read(file: Path) -> Recipe:
    """Reads an llm-compressor recipe, and refuses any modifier or option that we would not honour."""
    content, recipe, known = documents.read(file), Recipe(()), QUANTIZERS | SMOOTHERS
    try:
        modifiers = list(_modifiers(content))
        if pruning := [name for name, _ in modifiers if any(word in name for word in PRUNERS)]:
            raise ShardwrightError(f"{some(pruning)} prunes, and we only quantize; remove it")
        if lacking := [name for name, _ in modifiers if name not in known]:
            raise ShardwrightError(f"we lack {some(lacking)}; use {', '.join(known)}")
        for name, given in modifiers:
            options = _mapping(given, name)
            if name in SMOOTHERS:
                recipe = replace(recipe, smoothing=(*recipe.smoothing, _smoothing(SMOOTHERS[name], options)))
            if name in QUANTIZERS or options.get("scheme") or options.get("config_groups"):
                recipe = _with_quantizer(recipe, name, options)
            _refuse_rest({key: value for key, value in options.items() if key not in ("targets", "ignore")})
        if not (recipe.groups or recipe.kv_cache):
            raise ShardwrightError(f"it has {len(modifiers)} modifiers; add a {' or '.join(QUANTIZERS)}")
    except ShardwrightError as error:
        raise ShardwrightError(f"{file}: {error}") from None
    return recipe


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


def _number(options: dict[str, Any], key: str, default: float, most: float) -> float:
    given = options.pop(key, None)
    try:
        number = default if given is None else float(given)  # YAML 1.1 reads 1e-2 as text
    except (TypeError, ValueError):
        number = math.nan
    if not (0 <= number <= most and math.isfinite(number)):
        span = "0 or more" if math.isinf(most) else f"from 0 to {most:g}"
        raise ShardwrightError(f"{key} must be a number, {span}, such as {default}")
    return number


def _smoothing(method: str, options: dict[str, Any]) -> Smoothing:
    """A mapping names what is scaled. Which layers read that is found from the model, since all of them must follow."""
    layers, mappings = [], options.pop("mappings", None) or []
    for one in mappings if isinstance(mappings, list) else [None]:
        name = one.get("smooth_layer") if isinstance(one, dict) else one[-1] if isinstance(one, list) and one else None
        if not isinstance(name, str):
            raise ShardwrightError("each of mappings must name a smooth_layer; leave them out, and we find them")
        layers.append(name)
    return Smoothing(method, _number(options, "smoothing_strength", Smoothing.strength, 1), tuple(layers))


def _with_quantizer(recipe: Recipe, name: str, options: dict[str, Any]) -> Recipe:
    """It takes what it reads out of `options`."""
    method, targets = QUANTIZERS.get(name, "rtn"), _names(options.get("targets"), "targets") or Group.targets
    scheme, groups = options.pop("scheme", None), _mapping(options.pop("config_groups", None), "config_groups")
    if isinstance(scheme, dict):
        groups |= {"scheme": scheme} if "weights" in scheme else scheme
    elif scheme is not None and not groups:
        groups = {scheme if isinstance(scheme, str) else repr(scheme): list(targets)}
    if cache := _mapping(options.pop("kv_cache_scheme", None), "kv_cache_scheme"):
        if (rounding := _activations(cache)) not in KV_CACHES.values():
            raise ShardwrightError("we lack that kv_cache_scheme; use num_bits: 8, type: float and strategy: tensor")
        recipe = replace(recipe, kv_cache=rounding)
    earlier, found = recipe.groups, [_group(str(key), group, targets) for key, group in groups.items()]
    if not (found or cache):
        if not (earlier and method == "gptq"):
            raise ShardwrightError(f"{name} has no scheme; add one, such as scheme: W4A16")
        earlier, found = (), list(earlier)  # it solves for those of the modifier before it
    observer = options.pop("weight_observer", None)
    searched = _searches(observer or _mapping(options.pop("observer", None), "observer").get("weights"))
    damping = _number(options, "dampening_frac", Group.damping, math.inf)
    ignore, ordered = _names(options.get("ignore"), "ignore"), _is_ordered(options.pop("actorder", "static"))
    found = [
        replace(
            one,
            method=method,
            ignore=(*one.ignore, *ignore),
            damping=damping,
            ordered=ordered,
            searched=one.searched or searched or method != "rtn",
        )
        for one in found
    ]
    return replace(recipe, groups=(*earlier, *found))


def _group(key: str, given: Any, targets: tuple[str, ...]) -> Group:
    if isinstance(given, list | str):  # a preset, and its targets
        preset = Group("rtn", *parse_scheme(key), _names(given, key), searched=False)
        return preset.sized(CHANNEL) if key.upper().startswith("W8A16") else preset
    group = _mapping(given, key)
    if not (arguments := _mapping(group.pop("weights", None), "weights")):
        raise ShardwrightError(f"{key} has no weights, and we quantize no input without them; add them")
    is_float = str(arguments.get("type")).lower() == "float"
    strategies = (CHANNEL, TENSOR, BLOCK) if is_float else (GROUP, CHANNEL, TENSOR)
    is_fp4 = is_float and str(arguments.get("num_bits")) == "4"
    weights = Rounding.of(arguments, (TENSOR_GROUP, GROUP) if is_fp4 else strategies)
    inputs = _mapping(group.pop("input_activations", None), "input_activations")
    rounding = _activations(inputs) if inputs else None
    if rounding and (rounding.floating, rounding.bits) != (is_float, weights.bits if is_float else 8):
        raise ShardwrightError(
            f"we lack the inputs of {key} with its weights; use 8-bit integers with integers, or floats of one size"
        )
    _is_ordered(arguments.pop("actorder", None))
    searched = _searches(arguments.pop("observer", None))
    targets = _names(group.pop("targets", None), "targets") or targets
    group.pop("format", None)  # it follows from the rest
    _refuse_rest(_unread(arguments) | {"dynamic": weights.dynamic} | group)
    return Group("rtn", weights, rounding, targets, searched=searched)


def _activations(arguments: dict[str, Any]) -> Rounding:
    rest = _unread(arguments)
    if _searches(rest.pop("observer", None)):
        raise ShardwrightError("we lack a search for the scales of activations; use observer: static_minmax")
    _refuse_rest(rest)
    return Rounding.of_activations(arguments)


def _unread(arguments: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in arguments.items() if key not in READ}


def _is_ordered(value: Any) -> bool:
    if value and str(value).lower() not in ("static", "weight"):
        raise ShardwrightError(f"we lack actorder: {value}, whose g_idx the format no longer has; use static")
    return bool(value)


def _searches(observer: Any) -> bool:
    if observer is not None and observer not in OBSERVERS:
        raise ShardwrightError(f"we lack observer: {observer}; use minmax or mse")
    return "mse" in str(observer)


def scheme_arguments(group: Group) -> dict[str, Any]:
    """Returns a group's `weights` and `input_activations`, as compressed-tensors writes them."""
    weights = group.weights.arguments() | {"observer": "mse" if group.searched else "minmax"}
    return {"weights": weights, "input_activations": group.inputs and group.inputs.arguments()}


def text(recipe: Recipe) -> str:
    """Writes a recipe as llm-compressor's YAML. A stage holds a modifier only once, so each gets a stage."""
    modifiers: list[dict[str, Any]] = []
    for step in recipe.smoothing:
        options: dict[str, Any] = {"smoothing_strength": step.strength} if step.method != "awq" else {}
        options |= {"mappings": [{"smooth_layer": name} for name in step.layers]} if step.layers else {}
        modifiers.append({next(name for name, method in SMOOTHERS.items() if method == step.method): options})
    for group in recipe.groups:
        scheme = {"targets": list(group.targets)} | scheme_arguments(group)
        options = {"config_groups": {"group_0": scheme}, "ignore": list(group.ignore)}
        if group.method != "rtn":
            options |= {"dampening_frac": group.damping, "actorder": "static" if group.ordered else None}
        modifiers.append({"QuantizationModifier" if group.method == "rtn" else "GPTQModifier": options})
    if recipe.kv_cache:
        modifiers.append({"QuantizationModifier": {"kv_cache_scheme": recipe.kv_cache.arguments()}})
    stages = {f"{f'step_{i}' if i else 'default'}_stage": {"default_modifiers": one} for i, one in enumerate(modifiers)}
    remark = "# This format cannot say gptaq. To repeat the run, add --method gptaq.\n"
    return (remark if recipe.uses("gptaq") else "") + yaml.safe_dump(stages, sort_keys=False)
