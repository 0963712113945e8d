"""Chooses the weights to quantize, and refuses what plain transformers could not load afterwards."""

import copy
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError, some
from shardwright.families import internals
from shardwright.families.internals import LINEAR, Conv1D
from shardwright.families.spec import ModelSpec, is_stacked
from shardwright.quantize.settings import CHANNEL, Recipe
from shardwright.runtime.logs import log

GROUP_SIZES = (128, 64, 32, 16, 8)  # servers' kernels take powers of two


def weights_of(name: str, module: nn.Module) -> list[str]:
    """In the order of their use."""
    leaves = ["weight"]
    if is_stacked(module):
        leaves = sorted((leaf for leaf, p in module.named_parameters(recurse=False) if p.ndim == 3), reverse=True)
        leaves.sort(key=lambda leaf: leaf == "down_proj")
    return [f"{name}.{leaf}" for leaf in leaves]


def stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Under the keys of this family's published checkpoints, where each expert has matrices of its own."""
    return internals.revert_weight_conversion(model, tensors)


@dataclass(frozen=True)
class Targets:
    recipe: Recipe  # with its group size settled
    modules: dict[str, nn.Module]
    ignore: list[str]  # every other layer that a loader might take for a target
    dense: bool  # transformers must be told to dequantize as it loads


def _matching(pattern: str, modules: dict[str, nn.Module], keys: dict[str, list[str]]) -> set[str]:
    """A pattern is a class, a run of whole parts of a name, or `re:` and what the name starts with."""
    try:
        test = re.compile(pattern[3:] if pattern.startswith("re:") else rf"(.*\.)?{re.escape(pattern)}(\.|$)").match
    except re.error as error:
        raise ShardwrightError(f"{pattern} is not a regular expression ({error}); correct it") from None
    return {
        name
        for name, module in modules.items()
        if pattern in ("Linear", type(module).__name__) or any(map(test, [name, *keys[name]]))
    }


def choose(spec: ModelSpec, recipe: Recipe, strict: Iterable[str]) -> Targets:
    model, inside = spec.model, tuple(f"{name}." for name in spec.blocks)
    routers = {name for layer in spec.layers.values() for name in layer.routers}
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, LINEAR) or is_stacked(module) or "Router" in type(module).__name__
    }
    keys = {name: _keys(model, name, module) for name, module in layers.items()}
    wanted = {name for pattern in recipe.targets for name in _matching(pattern, layers, keys)}
    if any(_matching(pattern, layers, keys) == {spec.head_name} for pattern in recipe.targets):
        raise ShardwrightError(f"we lack the quantization of the head; remove {spec.head_name} from the targets")
    for pattern in recipe.ignore:
        wanted -= (found := _matching(pattern, layers, keys))
        others = any(name == pattern or name.endswith(f".{pattern}") for name, _ in model.named_modules())
        if not found and not others and pattern != "lm_head":
            if pattern in strict:
                raise ShardwrightError(
                    f"--ignore {pattern} matches no layer; they have names such as {next(iter(layers))}"
                )
            log.warning(f"the recipe ignores {pattern}, which matches no layer")
    experts = [name for name, module in layers.items() if is_stacked(module) and name.startswith(inside)]
    modules = {name: m for name, m in layers.items() if name in wanted - routers and name.startswith(inside)}
    if not modules:
        raise ShardwrightError(f"no layer of {spec.family} is left to quantize; check --ignore and the targets")
    _verify_loadable(spec, recipe, modules, experts, keys)
    ignore = [key for name in layers if name not in modules for key in dict.fromkeys([name, *keys[name]])]
    widths = {w: model.get_parameter(w).shape[-1] for name, module in modules.items() for w in weights_of(name, module)}
    return Targets(
        replace(recipe, group_size=_group_size(recipe.group_size, widths)),
        modules,
        ignore,
        _needs_dense(model, modules),
    )


def _needs_dense(model: Any, modules: dict[str, nn.Module]) -> bool:
    """transformers loads a packed Conv1D with no error and wrong. It fails where a family's setup reads a weight."""
    if any(isinstance(module, Conv1D) for module in modules.values()):
        return True
    blank = copy.deepcopy(model)
    for layer in (blank.get_submodule(name) for name, module in modules.items() if not is_stacked(module)):
        del layer.weight
    try:
        blank.apply(partial(internals.init_weights, blank))
    except AttributeError:
        return True
    return False


def _keys(model: Any, name: str, module: nn.Module) -> list[str]:
    """The layers that stand for this module in a checkpoint; none unless each is a whole matrix of it."""
    try:
        tensors = {w: torch.empty_like(model.get_parameter(w), device="meta") for w in weights_of(name, module)}
        count, shapes = sum(x.numel() for x in tensors.values()), {x.shape[-1] for x in tensors.values()}
        found = stored(model, tensors)
    except (AttributeError, RuntimeError, ValueError, IndexError, KeyError, TypeError):  # it needs its neighbours
        return []
    whole = all(key.endswith(".weight") and x.ndim == 2 and x.shape[1] in shapes for key, x in found.items())
    if not whole or sum(x.numel() for x in found.values()) != count or (len(found) > 1 and not is_stacked(module)):
        return []
    return [key.removesuffix(".weight") for key in found]


def _verify_loadable(
    spec: ModelSpec, recipe: Recipe, modules: dict[str, nn.Module], experts: list[str], keys: dict[str, list[str]]
) -> None:
    cannot = f"plain transformers could not load a quantized {spec.family}"
    for name, module in modules.items():
        odd = is_stacked(module) and (
            not hasattr(module, "is_transposed")
            or any(getattr(module, flag, False) for flag in ("is_transposed", "has_bias"))
        )
        if odd or not keys[name]:
            raise ShardwrightError(
                f"{cannot}, because its checkpoints do not store {name} as plain matrices; use the model as it is"
            )
    for rule in internals.conversion_rules(spec.model, add_legacy=False):
        if isinstance(rule, internals.WeightConverter) and "expert" not in (fused := rule.target_patterns[0]):
            raise ShardwrightError(f"{cannot}, because its checkpoints cut or join {fused}; use the model as it is")
    if experts and not recipe.symmetric:
        raise ShardwrightError(f"{cannot} whose experts have zero points; use W4A16 or W8A16")
    if left := [name for name in experts if name not in modules]:
        raise ShardwrightError(f"{cannot} whose experts are left out ({some(left, 2)}); do not ignore them")


def _group_size(asked: int | str | None, widths: dict[str, int]) -> int | str:
    if asked == CHANNEL:
        return CHANNEL
    size = int(asked or GROUP_SIZES[0])
    misfit = next((name for name, width in widths.items() if width % size), None)
    if misfit is None:
        return size
    fitting: list[int | str] = [*(size for size in GROUP_SIZES if math.gcd(*widths.values()) % size == 0), CHANNEL]
    problem = f"group size {size} does not divide the {widths[misfit]} columns of {misfit.removesuffix('.weight')}"
    if asked is not None:
        raise ShardwrightError(f"{problem}; use {' or '.join(map(str, fitting[:2]))}")
    log.info(f"{problem}, so we use {'one scale a channel' if fitting[0] == CHANNEL else fitting[0]}")
    return fitting[0]
