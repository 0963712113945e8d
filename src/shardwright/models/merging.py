"""Adds LoRA adapters to the weights that they adapt, a tensor at a time."""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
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
    """Refuses adapters that cannot become a part of an untied weight."""
    if not peft.configs(model):
        return
    holders = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    for name, module in model.named_modules():
        tied = module is model.get_output_embeddings() and getattr(
            model.config.get_text_config(), "tie_word_embeddings", False
        )
        tied = tied or holders[getattr(peft.plain(module), "weight", None)] > 1  # type: ignore[index]
        odd = any(getattr(module, part, None) for part in ("lora_embedding_A", "original_module"))
        variants = getattr(module, "lora_variant", {})
        odd = odd or any(not module.use_dora.get(adapter) or len(module.lora_A) > 1 for adapter in variants)
        odd = odd and (module is not score_layer(model) or len(peft.configs(model)) > 1)
        if odd or any(tied or b.bias is not None for _, b in peft.factors(module)):
            raise ShardwrightError(
                f"we merge only LoRA and DoRA on untied linear layers, which {name} is not; save the adapter, "
                f"and merge it with peft"
            )


def layers_on(model: Any, name: str) -> dict[str, Any]:
    """Finds the LoRA layers that adapt a tensor, by name. peft nests one for each matrix of fused experts."""
    *parents, leaf = name.split(".")
    paths = (".".join(parents[:depth]) for depth in range(len(parents)) if parents[depth] == "base_layer")
    layers = {path: model.get_submodule(path) for path in paths}
    return {path: layer for path, layer in layers.items() if getattr(layer, "parameter_name", "weight") == leaf}


def parts(layer: Any, adapter: str) -> list[str]:
    """Returns the names, within a layer, of an adapter's two factors, and under DoRA of its magnitudes."""
    kinds = [kind for kind in ("lora_A", "lora_B", "lora_magnitude_vector") if adapter in getattr(layer, kind)]
    return [f"{kind}.{adapter}.weight" for kind in kinds]


def merge(layer: Any, adapter: str, weight: Tensor, tensors: Sequence[Tensor]) -> None:
    """Adds to the whole `weight`, given the whole tensors of the adapter's `parts`."""
    a, b, *magnitudes = tensors
    if not hasattr(layer, "parameter_name"):
        rows = weight.T if isinstance(peft.plain(layer), Conv1D) else weight
        rows.addmm_(b, a, alpha=layer.scaling[adapter])
        for magnitude in magnitudes:
            rows *= (magnitude.flatten() / rows.norm(dim=1))[:, None]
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
                merge(layer, adapter, weight, [attrgetter(name)(layer) for name in parts(layer, adapter)])
        out.copy_(stochastic.rounded(weight, self.dtype, self.name)[box])
