"""The model that is planned for, with its adapters and quantized weights, on meta and at any depth."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardwright.families.spec import ModelSpec
from shardwright.models import lora, quantized
from shardwright.models.blueprint import Blueprint
from shardwright.models.overrides import override
from shardwright.weights.quantized.readables import ByteLayout


@dataclass(frozen=True)
class PlannedModel:
    """The model that a plan is for, with the adapters that it will train and the weights that will stay quantized."""

    blueprint: Blueprint
    adapter: Callable[[Any], Any] | None = None  # gives the config of new adapters
    packed: str | None = None
    words: tuple[str, ...] = ()  # the options that ask `train` for those
    sees: bool = False  # the data has images

    def cut(self, layers: int) -> "PlannedModel":
        """Returns the same model with so many layers."""
        config = copy.deepcopy(self.blueprint.config)
        override(config, "num_hidden_layers", layers)
        return replace(self, blueprint=replace(self.blueprint, config=config))

    @property
    def is_adapted(self) -> bool:
        return bool(self.adapter or self.blueprint.adapter)

    def build(self, dtype: torch.dtype) -> tuple[ModelSpec, dict[str, ByteLayout]]:
        """Builds the model and its adapters on meta, and predicts the bytes of each weight that stays quantized."""
        model, own = replace(self.blueprint, holds_towers=False).build(dtype), self.blueprint.adapter
        byte_layouts = quantized.foreseen(ModelSpec.of(model), self.blueprint, self.packed or self.blueprint.packed)
        if self.is_adapted:
            with torch.device("meta"):  # or peft would draw every adapter's values on the host
                lora.inject(model, own.config if own else self.adapter(model))  # type: ignore[misc]
        return ModelSpec.of(model), byte_layouts
