"""Makes a loaded model quantize its activations and its cache, as its config of compressed-tensors says."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.config.layout import Layout
from shardwright.config.rounding import Rounding
from shardwright.errors import ShardwrightError
from shardwright.families.hooks import change_cached, change_input
from shardwright.formats.activations import Rounder, suffixes
from shardwright.models.blueprint import Blueprint
from shardwright.runtime.comm import control, job
from shardwright.weights import files


def rounders(call: str, wanted: Mapping[str, Rounding], scales: Mapping[str, files.Readable]) -> dict[str, Rounder]:
    """Makes a rounder of rank 0's `scales` for each `<layer>.input`, `<attention>.k` or `.v`. All ranks call it."""

    def read() -> dict[str, dict[str, float]]:
        found: dict[str, dict[str, float]] = {name: {} for name in wanted}
        for name, suffix in ((name, suffix) for name, rounding in wanted.items() for suffix in suffixes(rounding)):
            if (source := scales.get(f"{name}_{suffix}")) is None or source.shape.numel() != 1:
                raise ShardwrightError(f"the checkpoint lacks the one {name}_{suffix} of its config; fetch it again")
            found[name][suffix] = float(files.read(source))
        return found

    device = job.join().device
    return {
        name: Rounder(wanted[name], {suffix: torch.tensor([x], device=device) for suffix, x in values.items()})
        for name, values in control.from_first(call, read).items()
    }


def wanted(blueprint: Blueprint, layout: Layout) -> dict[str, Rounding]:
    """Finds the activations that plain transformers would quantize, which leaves out the inputs of fused experts."""
    scheme = blueprint.scheme
    if scheme.method != "compressed-tensors" or not scheme.rounds_activations or scheme.config.get("dequantize"):
        return {}
    from compressed_tensors.quantization.lifecycle.initialize import is_cached_attention_module
    from compressed_tensors.utils import is_match, match_targets

    groups = {target: group for group in scheme.groups() for target in group.get("targets") or ()}
    cache, found = scheme.config.get("kv_cache_scheme"), {}
    try:
        for name, module in blueprint.build(torch.float32).named_modules():
            if isinstance(module, nn.Linear) and is_match(
                name, module, list(groups), scheme.config.get("ignore") or ()
            ):
                if inputs := groups[match_targets(name, module, list(groups))[0]].get("input_activations"):
                    found[f"{name}.input"] = Rounding.of_activations(inputs)
            elif cache and is_cached_attention_module(module):
                found |= dict.fromkeys((f"{name}.k", f"{name}.v"), Rounding.of_activations(cache))
    except ShardwrightError as error:
        raise ShardwrightError(f"we cannot quantize the activations of {blueprint.name} as it asks: {error}") from None
    if found and layout.tp * layout.tpsp * layout.odysseus > 1:
        raise ShardwrightError(
            f"{blueprint.name} quantizes its activations, whose channels {layout} would split; use ddp, fsdp, "
            "ulysses, ring or pp"
        )
    return found


def install(model: Any, roundings: Mapping[str, Rounding], scales: Mapping[str, files.Readable]) -> None:
    """Hooks the roundings into a frozen model. All ranks call it."""
    if not roundings:
        return
    found = rounders("sw.load", roundings, scales)

    def round_cache(name: str, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return found[f"{name}.k"](k), found[f"{name}.v"](v)

    modules = dict(model.named_modules())
    for (name, _, kind), rounder in ((key.rpartition("."), rounder) for key, rounder in found.items()):
        if kind == "input" and name in modules:  # a stage has only its own
            change_input(modules.get(f"{name}.base_layer", modules[name]), rounder)
        elif kind == "k" and name in modules:
            change_cached(modules[name], partial(round_cache, name))
