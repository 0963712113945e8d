"""Adds LoRA adapters to the weights that they adapt, a tensor at a time."""

import copy
from collections import Counter
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.families import peft
from shardwright.families.classifier import score_layer
from shardwright.families.internals import Conv1D
from shardwright.formats import stochastic
from shardwright.weights import files
from shardwright.weights.files import Box


def verify_mergeable(model: Any) -> None:
    """Refuses adapters that are not a plain low-rank sum on an untied weight."""
    if not peft.configs(model):
        return
    holders = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    for name, module in model.named_modules():
        tied = module is model.get_output_embeddings() and getattr(
            model.config.get_text_config(), "tie_word_embeddings", False
        )
        tied = tied or holders[getattr(peft.plain(module), "weight", None)] > 1  # type: ignore[index]
        odd = any(getattr(module, part, None) for part in ("lora_variant", "lora_embedding_A", "original_module"))
        odd = odd and (module is not score_layer(model) or len(peft.configs(model)) > 1)
        if odd or any(tied or b.bias is not None for _, b in peft.factors(module)):
            raise ShardwrightError(
                f"we merge only plain LoRA on untied linear layers, which {name} is not; save the adapter, "
                f"and merge it with peft"
            )


def layers_on(model: Any, name: str) -> dict[str, Any]:
    """Finds the LoRA layers that adapt a tensor, by name. peft nests one for each matrix of fused experts."""
    *parents, leaf = name.split(".")
    paths = (".".join(parents[:depth]) for depth in range(len(parents)) if parents[depth] == "base_layer")
    layers = {path: model.get_submodule(path) for path in paths}
    return {path: layer for path, layer in layers.items() if getattr(layer, "parameter_name", "weight") == leaf}


def merge(layer: Any, adapter: str, weight: Tensor, a: Tensor, b: Tensor) -> None:
    """Adds to the whole `weight`, given the whole factors."""
    if not hasattr(layer, "parameter_name"):
        (weight.T if isinstance(peft.plain(layer), Conv1D) else weight).addmm_(b, a, alpha=layer.scaling[adapter])
        return
    whole = copy.copy(layer)  # peft knows how it lays the experts out in the factors
    factors = {"lora_A": {adapter: SimpleNamespace(weight=a)}, "lora_B": {adapter: SimpleNamespace(weight=b)}}
    vars(whole).update(factors, get_param=lambda: weight)
    weight += whole.get_delta_weight(adapter)


@dataclass(frozen=True, eq=False)
class Merged(files.Cast):
    """A weight with its adapters, whose factors are whole and on the host, rounded stochastically to `dtype`."""

    name: str
    layers: list[Any]

    @torch.no_grad()
    def read_into(self, out: Tensor, box: Box) -> None:
        weight = torch.empty(self.shape, dtype=torch.float32, device="cpu")
        self.source.read_into(weight, files.whole(self.shape))
        for layer in self.layers:
            for adapter in layer.active_adapters:
                merge(layer, adapter, weight, layer.lora_A[adapter].weight, layer.lora_B[adapter].weight)
        out.copy_(stochastic.rounded(weight, self.dtype, self.name)[box])
