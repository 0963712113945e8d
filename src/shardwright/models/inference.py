"""Loads a model to run it, and not to train it."""

from dataclasses import dataclass
from typing import Any

import torch

from shardwright.config.layout import parse
from shardwright.errors import ShardwrightError
from shardwright.families import peft
from shardwright.models import activations, loading
from shardwright.models.blueprint import Blueprint
from shardwright.runtime.comm import job


@dataclass(frozen=True)
class Placing:
    """How a model is loaded for inference: its layout, its compute type and any offload."""

    layout: str
    dtype: str | None
    offload: str | None
    max_memory: str | None

    def verify(self, blueprint: Blueprint) -> None:
        """Refuses a layout that cannot quantize the model's activations, before any weights are read."""
        activations.wanted(blueprint, parse(self.layout, job.size()))

    def load(self, blueprint: Blueprint) -> Any:
        """Loads the model frozen.

        On the CPU the default type is float32, since a score or a text should not depend on which processor made it.
        """
        if self.max_memory is not None and self.offload != "auto":
            raise ShardwrightError("--max-memory is the budget of --offload auto; pass that too")
        default = torch.float32 if job.join().device.type == "cpu" else None
        options = loading.options(self.layout, self.dtype, default, offload=self.offload)
        budget: Any = self.max_memory
        if budget is not None and "=" in budget:
            budget = {key.strip(): size for key, _, size in (item.partition("=") for item in budget.split(","))}
        return peft.unwrapped(loading.load(blueprint, options, trainable=False, budget=budget))
