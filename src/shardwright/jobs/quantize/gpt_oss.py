"""gpt-oss's own format, the only one in which transformers loads its experts: they alone are in MXFP4."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.config.recipe import Group, Recipe
from shardwright.errors import ShardwrightError
from shardwright.formats.matrices import Quantized
from shardwright.runtime.logs import log

STORAGE, SCHEME = "mxfp4-blocks", "MXFP4A16"


def is_experts(module: nn.Module) -> bool:
    """Whether a module is gpt-oss's stacked experts."""
    return type(module).__name__ == "GptOssExperts"  # which is how transformers finds them


def narrowed(modules: dict[str, nn.Module], groups: Mapping[str, Group], recipe: Recipe) -> dict[str, nn.Module]:
    """Keeps only the experts of the chosen layers, if gpt-oss's are among them. Its format quantizes nothing else."""
    if not (experts := {name: module for name, module in modules.items() if is_experts(module)}):
        return modules
    if any(groups[name].scheme != SCHEME for name in experts) or recipe.kv_cache:
        raise ShardwrightError(
            f"plain transformers loads the experts of gpt_oss in {SCHEME} alone, and then no quantized cache; "
            f"use --scheme {SCHEME}, or quantize the rest with --ignore experts"
        )
    log.info("the result is in gpt-oss's own format, in which only the experts are quantized")
    return experts


def config(ignore: list[str]) -> dict[str, Any]:
    """Returns the `quantization_config` of gpt-oss's format."""
    return {"quant_method": "mxfp4", "modules_to_not_convert": ignore}


def tensors(name: str, experts: list[Quantized]) -> dict[str, Tensor]:
    """Returns the experts' packed blocks (experts, outputs, groups, 16 bytes), and their scales' exponents."""
    parts = [one.tensors("", "mxfp4-pack-quantized") for one in experts]
    packed, scales = (torch.stack([part[suffix] for part in parts]) for suffix in ("_packed", "_scale"))
    return {f"{name}_blocks": packed.view(*scales.shape, -1), f"{name}_scales": scales}
