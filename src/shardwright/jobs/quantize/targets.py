"""Chooses the layers to quantize, and the scheme of each."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.config.recipe import Group, Recipe
from shardwright.config.rounding import BLOCK, CHANNEL, GROUP
from shardwright.errors import ShardwrightError, some
from shardwright.families import internals
from shardwright.families.internals import LINEAR
from shardwright.families.spec import ModelSpec, is_stacked
from shardwright.jobs.quantize import gpt_oss, loaders, servers
from shardwright.runtime.logs import log

GROUP_SIZES = (128, 64, 32, 16, 8)  # servers' kernels take powers of two


def weights_of(name: str, module: nn.Module) -> list[str]:
    """Returns the names of a layer's matrices, in the order of their use. Stacked experts have several."""
    leaves = ["weight"]
    if is_stacked(module):
        leaves = sorted((leaf for leaf, p in module.named_parameters(recurse=False) if p.ndim == 3), reverse=True)
        leaves.sort(key=lambda leaf: leaf == "down_proj")
    return [f"{name}.{leaf}" for leaf in leaves]


def stored(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Converts tensors to the keys of the family's published checkpoints, where each expert has matrices of its own."""
    return internals.revert_weight_conversion(model, tensors)


@dataclass(frozen=True)
class Targets:
    """The layers that will be quantized, with the scheme, the storage and the checkpoint's keys of each."""

    recipe: Recipe  # with its group sizes settled
    modules: dict[str, nn.Module]
    groups: dict[str, Group]  # for each of those
    storages: dict[str, str]  # likewise
    keys: dict[str, list[str]]  # the layers that stand for each in a checkpoint
    attentions: dict[str, nn.Module]  # whose cache is quantized
    ignore: list[str]  # every other layer that a loader might take for a target
    dense: bool  # transformers must be told to dequantize as it loads
    loads_in_transformers: bool


def matches(pattern: str, name: str) -> bool:
    """Whether a layer's name matches a pattern: a run of whole parts of it, or `re:` and what it starts with."""
    try:
        return bool(re.match(pattern[3:] if pattern.startswith("re:") else rf"(.*\.)?{re.escape(pattern)}(\.|$)", name))
    except re.error as error:
        raise ShardwrightError(f"{pattern} is not a regular expression ({error}); correct it") from None


class _Layers:
    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec
        self.modules = {
            name: module
            for name, module in spec.model.named_modules()
            if isinstance(module, LINEAR) or is_stacked(module) or "Router" in type(module).__name__
        }
        self.keys = {name: _keys(spec.model, name, module) for name, module in self.modules.items()}

    def named(self, pattern: str) -> set[str]:
        return {name for name, keys in self.keys.items() if any(matches(pattern, key) for key in (name, *keys))}

    def matching(self, pattern: str) -> set[str]:
        """By name or by class. The embedding is meant only by its class or its whole name."""
        if pattern in ("Embedding", self._spec.embedding_name):
            return {self._spec.embedding_name}
        return self.named(pattern) | {n for n, m in self.modules.items() if pattern in ("Linear", type(m).__name__)}

    def ignored(self, pattern: str, is_strict: bool) -> set[str]:
        found, embedding = self.matching(pattern), self._spec.embedding_name
        found |= {embedding} if matches(pattern, embedding) else set()
        others = any(name == pattern or name.endswith(f".{pattern}") for name, _ in self._spec.model.named_modules())
        if not found and not others and pattern != "lm_head":
            if is_strict:
                raise ShardwrightError(
                    f"--ignore {pattern} matches no layer; they have names such as {next(iter(self.modules))}"
                )
            log.warning(f"the recipe ignores {pattern}, which matches no layer")
        return found

    def assign(self, groups: tuple[Group, ...], strict: Iterable[str]) -> dict[str, int]:
        """Each layer's group. One that names it goes before one that takes its class, and a later before an earlier."""
        patterns = dict.fromkeys(pattern for group in groups for pattern in group.ignore)
        ignored, by_class, by_name = {pattern: self.ignored(pattern, pattern in strict) for pattern in patterns}, {}, {}
        for index, group in enumerate(groups):
            left_out = {name for pattern in group.ignore for name in ignored[pattern]}
            for pattern in group.targets:
                if (found := self.matching(pattern)) == {self._spec.head_name}:
                    raise ShardwrightError(f"we lack the quantization of the head; remove {pattern} from the targets")
                by_class.update(dict.fromkeys(found - left_out, index))
                by_name.update(dict.fromkeys(self.named(pattern) - left_out, index))
        return by_class | by_name


def choose(spec: ModelSpec, recipe: Recipe, strict: Iterable[str], for_servers: bool = True) -> Targets:
    """Applies a recipe to a model, and refuses a result that transformers or vLLM could not load.

    `for_servers` is off only to finish a run whose first blocks were written without regard to their kernels.
    """
    loaders.settle_keys(spec, recipe)
    layers, inside = _Layers(spec), tuple(f"{name}." for name in spec.blocks)
    routers = {name for layer in spec.layers.values() for name in layer.routers}
    # These make a few gates, as routers do. transformers would also take such a name for a tensor's.
    routers |= {name for name in layers.modules if name.endswith("weight")}
    chosen, keys = layers.assign(recipe.groups, strict), layers.keys
    modules = {n: m for n, m in layers.modules.items() if n in chosen and n not in routers and n.startswith(inside)}
    if spec.embedding_name in chosen:
        modules[spec.embedding_name] = spec.embedding
        keys[spec.embedding_name] = _keys(spec.model, spec.embedding_name, spec.embedding)
    asked = {name: recipe.groups[chosen[name]] for name in modules}
    modules = gpt_oss.narrowed(modules, asked, recipe)
    in_blocks = {name: module for name, module in layers.modules.items() if name.startswith(inside)}
    modules = _servable(spec, in_blocks, modules, asked, for_servers)
    if recipe.groups and not modules:
        raise ShardwrightError(f"no layer of {spec.family} is left to quantize; check --ignore and the targets")
    if separated := loaders.separate_experts(spec, modules, keys):
        keys |= {name: _keys(spec.model, name, modules[name]) for name in separated}
        log.warning(
            f"vLLM and shardwright will load this {spec.family}, but plain transformers cannot read its quantized "
            "experts; for a model that it loads, pass --ignore experts"
        )
    loaders.verify_transformers(spec, {name: asked[name] for name in modules}, keys)
    if for_servers:
        servers.verify(spec, {name: asked[name] for name in modules})
    settled = []
    for index, group in enumerate(recipe.groups):
        weights = [w for name, module in modules.items() if chosen[name] == index for w in weights_of(name, module)]
        if not weights:
            raise ShardwrightError(f"no layer is left for the targets {some(group.targets)}; correct or remove them")
        settled.append(_sized(group, {w: _columns(spec.model, w) for w in weights}))
    groups = {name: settled[chosen[name]] for name in modules}
    if spec.embedding_name in groups:  # its inputs are tokens
        groups[spec.embedding_name] = replace(groups[spec.embedding_name], method="rtn", inputs=None)
    attentions = loaders.cached_attentions(spec) if recipe.kv_cache else {}
    dense, storages = loaders.needs_dense(spec, groups, bool(attentions)), loaders.storages(spec, groups)
    servers.warn(spec, in_blocks, groups, storages)
    ignore = [key for name in layers.modules if name not in modules for key in dict.fromkeys([name, *keys[name]])]
    if spec.embedding_name in groups:  # the config names it by its class, which tables of positions share
        tables = {n: m for n, m in spec.model.named_modules() if isinstance(m, nn.Embedding) and n not in groups}
        ignore += [key for n, m in tables.items() for key in dict.fromkeys([n, *_keys(spec.model, n, m)])]
    recipe = replace(recipe, groups=tuple(settled))
    return Targets(recipe, modules, groups, storages, keys, attentions, ignore, dense, not separated)


def _servable(
    spec: ModelSpec,
    layers: dict[str, nn.Module],
    modules: dict[str, nn.Module],
    asked: dict[str, Group],
    for_servers: bool,
) -> dict[str, nn.Module]:
    """`modules`, without those that a server's kernels would refuse."""
    groups = {name: asked[name] for name in modules}
    unfit = servers.unfit(spec, layers, groups)
    if not for_servers:
        if (
            cause := f"its kernels do not fit {servers.kinds(unfit)}"
            if unfit
            else servers.experts_refusal(spec, groups)
        ):
            log.warning(
                f"an earlier release began this run, and it goes on with the same layers. vLLM may refuse the result "
                f"({cause}); to avoid that, start again with --overwrite and no --resume"
            )
        return modules
    if unfit:
        log.info(
            f"{len(unfit)} layers stay unquantized, as their shapes fit no server's kernels: {servers.kinds(unfit)}"
        )
    return {name: module for name, module in modules.items() if name not in unfit}


def _columns(model: Any, weight: str) -> int:
    is_transposed = getattr(model.get_submodule(weight.rpartition(".")[0]), "is_transposed", False)
    return model.get_parameter(weight).shape[-2 if is_transposed else -1]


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


def _sized(group: Group, widths: dict[str, int]) -> Group:
    """With a size for its groups that divides every weight's columns."""
    weights, is_open = group.weights, group.weights.strategy == GROUP and not group.weights.size
    sizes = [GROUP_SIZES[0] if is_open else weights.size, group.inputs and group.inputs.size]
    size, misfit = next(((n, name) for n in sizes if n for name, width in widths.items() if width % n), (0, None))
    if misfit is None:
        return group.sized(GROUP_SIZES[0]) if is_open else group
    fitting: list[int | str] = [*(size for size in GROUP_SIZES if math.gcd(*widths.values()) % size == 0), CHANNEL]
    problem = f"group size {size} does not divide the {widths[misfit]} columns of {misfit.removesuffix('.weight')}"
    if weights.floating or size != sizes[0]:
        smaller = f"--group-size {fitting[0]} or " if weights.strategy == BLOCK and len(fitting) > 1 else ""
        raise ShardwrightError(f"{problem}; use {smaller}the scheme FP8_DYNAMIC, or ignore such layers")
    if not is_open:
        raise ShardwrightError(f"{problem}; use {' or '.join(map(str, fitting[:2]))} as --group-size")
    log.info(f"{problem}, so we use {'one scale a channel' if fitting[0] == CHANNEL else fitting[0]}")
    return group.sized(fitting[0])
