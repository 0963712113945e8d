"""Loads a model to run it, and not to train it."""

from typing import Any

import torch

from shardwright.config.inference import InferenceOptions
from shardwright.families import peft
from shardwright.models import loading
from shardwright.models.blueprint import Blueprint
from shardwright.runtime.comm import job


def load(blueprint: Blueprint, options: InferenceOptions) -> Any:
    """Loads the model frozen.

    On the CPU the default type is float32, since a score or a text should not depend on which processor made it.
    """
    default = torch.float32 if job.join().device.type == "cpu" else None
    resolved = loading.options(options.layout, options.dtype, default, offload=options.offload)
    budget: Any = options.max_memory
    if budget is not None and "=" in budget:
        budget = {key.strip(): size for key, _, size in (item.partition("=") for item in budget.split(","))}
    return peft.unwrapped(loading.load(blueprint, resolved, trainable=False, budget=budget))
