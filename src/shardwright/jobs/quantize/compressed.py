"""The tensors and the config of a checkpoint in the format of compressed-tensors."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.families.spec import is_stacked
from shardwright.formats.activations import Rounder
from shardwright.formats.matrices import Quantized
from shardwright.jobs.quantize import gpt_oss, recipe
from shardwright.jobs.quantize.targets import Targets, stored


def config(targets: Targets) -> dict[str, Any]:
    """Returns the `quantization_config` of the result's config.json."""
    if gpt_oss.STORAGE in targets.storages.values():
        return gpt_oss.config(targets.ignore)
    members: dict[object, list[str]] = defaultdict(list)
    for name, group in targets.groups.items():
        members[group.roundings, targets.storages[name]].append(name)
    tables = {name for name, module in targets.modules.items() if isinstance(module, nn.Embedding)}
    is_mixed = sum(bool(set(names) - tables) for names in members.values()) > 1
    groups = []
    for names in members.values():
        layers = [name for name in names if name not in tables]
        patterns = [p for name in layers for p in (_patterns(targets, name) if is_mixed else ["Linear"])]
        patterns += ["Embedding"] * (len(layers) < len(names))  # vLLM builds it with no name, and matches its class
        arguments = recipe.scheme_arguments(targets.groups[names[0]]) | {"output_activations": None}
        groups.append({"targets": list(dict.fromkeys(patterns)), **arguments, "format": targets.storages[names[0]]})
    formats = list(dict.fromkeys(group["format"] for group in groups)) or ["dense"]
    if len(formats) == 1:  # older releases do not know the key
        groups = [{key: value for key, value in group.items() if key != "format"} for group in groups]
    found = {
        "quant_method": "compressed-tensors",
        "format": formats[0] if len(formats) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{index}": group for index, group in enumerate(groups)},
        "ignore": targets.ignore,
    }
    if targets.recipe.kv_cache:
        found["kv_cache_scheme"] = targets.recipe.kv_cache.arguments()
    return found | {"dequantize": True} if targets.dense else found


def _patterns(targets: Targets, name: str) -> list[str]:
    """Loaders differ in which name they look for. transformers finds the experts' scheme by a regular expression."""
    if not is_stacked(targets.modules[name]):
        return [name, *targets.keys[name]]
    # vLLM has other names for what holds the blocks, and translates no expression. So ours start at the blocks' list.
    parents = (re.sub(r"^.*?(?=\b\w+\.\d+\.)", "", path) for path in (name, targets.keys[name][0].rsplit(".", 2)[0]))
    return [rf"re:(.*\.)?{re.escape(parent)}\..*" for parent in parents]


def tensors(
    model: Any, targets: Targets, results: Mapping[str, list[Quantized]], rounders: Mapping[str, Rounder]
) -> dict[str, Tensor]:
    """Returns the checkpoint's tensors for these quantized weights, and for the scales of inputs and KV caches."""
    found: dict[str, Tensor] = {}
    for name, parts in results.items():
        layer = name.rpartition(".")[0]
        if targets.storages[layer] == gpt_oss.STORAGE:
            found |= gpt_oss.tensors(name, parts)
            continue
        rounder = rounders.get(f"{layer}.input") or rounders.get(f"{name}.input")
        if model.get_parameter(name).ndim == 2:
            by_key = {f"{targets.keys[layer][0]}.weight": parts[0]}
        else:
            codes = stored(model, {name: torch.stack([part.codes for part in parts])})
            scales = stored(model, {name: torch.stack([part.scales for part in parts])})
            by_key = {key: replace(parts[0], codes=codes[key], scales=scales[key]) for key in codes}
        for key, part in by_key.items():
            found |= part.tensors(key, targets.storages[layer])
            found |= _scales(f"{key.removesuffix('weight')}input", rounder)
    for name in (f"{attention}.{kind}" for attention in targets.attentions for kind in "kv"):
        if name in rounders:
            found |= stored(model, _scales(name, rounders[name]))
    return found


def _scales(prefix: str, rounder: Rounder | None) -> dict[str, Tensor]:
    return {f"{prefix}_{suffix}": x.to("cpu", copy=True) for suffix, x in (rounder.tensors if rounder else {}).items()}
