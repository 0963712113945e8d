"""What plain transformers could not load of a quantized model, and how it is stored so that it can."""

import copy
import re
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from shardwright.config.recipe import Group, Recipe
from shardwright.config.rounding import BLOCK, TENSOR, TENSOR_GROUP, storage
from shardwright.errors import ShardwrightError, some
from shardwright.families import internals
from shardwright.families.internals import LINEAR, Conv1D
from shardwright.families.spec import ModelSpec, is_stacked
from shardwright.jobs.quantize import gpt_oss
from shardwright.runtime.logs import log
from shardwright.weights import experts, initial


def _cannot(spec: ModelSpec) -> str:
    return f"plain transformers could not load a quantized {spec.family}"


def _are_mixed(groups: Iterable[Group]) -> bool:
    return len({group.roundings for group in groups}) > 1


def settle_keys(spec: ModelSpec, recipe: Recipe) -> None:
    """Chooses the result's keys: the family's usual ones, except for tensors that those would cut or join.

    Beside quantized weights transformers drops these, unless they are plain and the others FP8. It also finds them
    under their modules' own names.
    """
    linears = [f"{name}.weight" for name, module in spec.model.named_modules() if isinstance(module, LINEAR)]
    weights = [f"{name}.weight" for name, _ in spec.model.named_modules()]
    is_fp8 = all(group.weights.floating and group.weights.bits == 8 for group in recipe.groups)

    def is_lost(rule: Any) -> bool:
        pattern = rule.target_patterns[0]
        if not isinstance(rule, internals.WeightConverter) or "expert" in pattern:
            return False
        is_carried, is_weight = _is_in_towers(spec, pattern), rule.source_patterns[0].endswith(".weight")
        is_dropped = is_carried and not is_fp8 and any(re.search(pattern, name) for name in weights)
        if is_weight and (is_dropped or len(rule.target_patterns) > 1):
            raise ShardwrightError(
                f"{_cannot(spec)}, because its checkpoints split or fuse {pattern}; use the model as it is"
            )
        if is_carried:
            return False
        return not is_fp8 or any(re.search(pattern, name) for name in linears)

    rules = internals.usual_conversions(spec.model)
    lost = [rule for rule in rules if is_lost(rule)]
    internals.set_conversions(spec.model, [rule for rule in rules if rule not in lost] if lost else None)
    if lost:
        log.warning(
            f"vLLM may refuse this model, since transformers loads it only if {lost[0].target_patterns[0]} is not cut "
            "or joined as in the original's files"
        )


def separate_experts(spec: ModelSpec, chosen: Mapping[str, nn.Module], keys: Mapping[str, list[str]]) -> list[str]:
    """Gives each expert keys of its own, where the family's checkpoints stack them. Returns those modules' names.

    vLLM loads quantized experts in that form alone. transformers loads them in none.
    """
    stacked = {name: module for name, module in chosen.items() if is_stacked(module) and not keys[name]}
    for module in stacked.values():
        is_plain = getattr(module, "is_transposed", None) is False and getattr(module, "is_concatenated", True)
        if not is_plain or {name for name, _ in module.named_parameters()} != experts.PARTS.keys():
            return []
    if stacked:
        rules = [rule for rule in internals.conversions(spec.model) if not experts.are_stacked_by(rule)]
        internals.set_conversions(spec.model, [*rules, *experts.converters()])
    return list(stacked)


def verify_transformers(spec: ModelSpec, groups: dict[str, Group], keys: dict[str, list[str]]) -> None:
    """Refuses a choice of layers and schemes that plain transformers could not load."""
    cannot = _cannot(spec)
    for name, group in groups.items():
        module = spec.model.get_submodule(name)
        if gpt_oss.is_experts(module):
            continue
        odd = is_stacked(module) and (
            not hasattr(module, "is_transposed")
            or any(getattr(module, flag, False) for flag in ("is_transposed", "has_bias"))
        )
        if odd or not keys[name]:
            raise ShardwrightError(
                f"{cannot}, because its checkpoints do not store {name} as plain matrices; "
                f"quantize the rest with --ignore {name.rpartition('.')[2]}"
            )
        if isinstance(module, Conv1D) and (group.weights.floating or group.inputs or group.weights.strategy == TENSOR):
            raise ShardwrightError(f"{cannot} in {group.scheme}, as it stores {name} transposed; use W4A16 or W8A16")
        if is_stacked(module):
            _verify_experts(cannot, group)
    if spec.embedding_name in groups and type(spec.embedding) is not nn.Embedding:
        raise ShardwrightError(f"{cannot} whose embedding is quantized; remove Embedding from the targets")
    stacks = [name for layer in spec.layers.values() for name, m in layer.experts.items() if is_stacked(m)]
    is_converted = any(keys.get(name) or name in groups for name in stacks)
    if groups and is_converted and (left := [name for name in stacks if name not in groups]):
        raise ShardwrightError(f"{cannot} whose experts are left out ({some(left, 2)}); do not ignore them")
    if _are_mixed(groups[name] for name in stacks if name in groups):
        raise ShardwrightError(f"{cannot} whose experts have several schemes; give them one")


def _is_in_towers(spec: ModelSpec, pattern: str) -> bool:
    return bool(spec.towers) and not any(re.search(pattern, name) for name, _ in spec.model.named_parameters())


def _verify_experts(cannot: str, group: Group) -> None:
    """It decodes them as it loads, from nothing but their codes and one grid of scales."""
    weights, way_out = group.weights, "use W4A16, W8A16, FP8, FP8_DYNAMIC or MXFP4"
    lacking = {
        "zero points": not weights.symmetric,
        "a global scale": weights.strategy == TENSOR_GROUP,
        "scales by block": weights.strategy == BLOCK,
        "integers that are not packed": storage(weights, group.inputs) == "int-quantized",
    }
    for what in (what for what, has in lacking.items() if has):
        raise ShardwrightError(f"{cannot} whose experts have {what}; {way_out}")


def cached_attentions(spec: ModelSpec) -> dict[str, nn.Module]:
    """Finds the attention modules for which compressed-tensors will expect KV cache scales."""
    from compressed_tensors.quantization.lifecycle.initialize import is_cached_attention_module

    def cached(model: nn.Module) -> dict[str, nn.Module]:
        return {name: module for name, module in model.named_modules() if is_cached_attention_module(module)}

    if not (found := cached(spec.model)):
        raise ShardwrightError(f"compressed-tensors finds no cache in {spec.family}; leave out the KV cache")
    with torch.device("meta"):
        whole = internals.from_config(type(spec.model), copy.deepcopy(spec.model.config)) if spec.towers else spec.model
    if unseen := [name for name in cached(whole) if name.startswith(tuple(spec.towers))]:
        raise ShardwrightError(f"text gives no scales for the cache of {unseen[0]}; leave out the KV cache")
    return found


def storages(spec: ModelSpec, groups: dict[str, Group]) -> dict[str, str]:
    """Chooses each layer's storage, by compressed-tensors' name for it.

    A packed embedding loads only with `dequantize`, which knows one scheme. Beside others, it stays in bytes.
    """
    found = {name: storage(*group.roundings) for name, group in groups.items()}
    found |= {name: gpt_oss.STORAGE for name in groups if gpt_oss.is_experts(spec.model.get_submodule(name))}
    if found.get(spec.embedding_name) == "pack-quantized" and _are_mixed(groups.values()):
        found[spec.embedding_name] = "naive-quantized"
    return found


def _reads_packed_weights(spec: ModelSpec, groups: dict[str, Group]) -> bool:
    """Whether the family's initialization asks for the `weight` of a layer that has `weight_packed` in its place."""
    blank = copy.deepcopy(spec.model)
    named = (blank.get_submodule(name) for name, how in storages(spec, groups).items() if "pack" in how)
    packed = [layer for layer in named if not is_stacked(layer)]
    for layer in packed:
        del layer.weight
    try:
        if packed:
            initial.initialize(blank)
    except AttributeError as error:
        if error.name != "weight" or error.obj not in packed:
            raise
        return True
    return False


def needs_dense(spec: ModelSpec, groups: dict[str, Group], has_cache: bool) -> bool:
    """Whether the config must tell transformers to dequantize the weights as it loads them.

    transformers loads a packed Conv1D with no error and wrong. It fails where a family's setup reads a weight.
    """
    is_transposed = any(isinstance(spec.model.get_submodule(name), Conv1D) for name in groups)
    dense = is_transposed or _reads_packed_weights(spec, groups)
    if dense and _are_mixed(groups.values()):
        raise ShardwrightError(f"{_cannot(spec)} with several schemes; use one")
    if dense and (has_cache or any(group.inputs for group in groups.values())):
        log.warning(
            f"plain transformers will load the weights of this {spec.family}, but quantize no activation, "
            "and so neither does --held-out"
        )
    return dense
