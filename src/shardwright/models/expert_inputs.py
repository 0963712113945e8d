"""Rounds the inputs of stacked experts, which a checkpoint of compressed-tensors stores as linear layers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwright.config.rounding import Rounding
from shardwright.families import internals
from shardwright.families.experts import run_all
from shardwright.formats.activations import Rounder
from shardwright.models import activations
from shardwright.models.blueprint import Blueprint
from shardwright.models.checkpoint import Checkpoint
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import control
from shardwright.runtime.patching import wrap_forward
from shardwright.weights import keys
from shardwright.weights.quantized.readables import is_quantized

CALL = "sw.load"
Found = Mapping[nn.Module, Mapping[str, list[Rounder]]]  # by stacked matrix, one for each of its linear layers


def find(model: Any, blueprint: Blueprint, checkpoint: Checkpoint, as_served: bool) -> Found:
    """Those that transformers rounds, or with `as_served` all that a server does. All ranks call it."""
    if not (groups := activations.groups_by_target(blueprint.scheme)):
        return {}
    from compressed_tensors.utils import match_targets

    @activations.explained(blueprint)
    def read() -> dict[str, tuple[list[str], Rounding]]:
        found, separate, linear = {}, internals.separate_experts(model), nn.Linear(1, 1, device="meta")
        for name, source in checkpoint.tensors.items():
            if len(source.shape) == 3 and is_quantized(source) and (as_served or name.rpartition(".")[0] in separate):
                parts: list[Any] = keys.parts_of(source)
                layers = [part.key.rpartition(".")[0] for part in parts]
                for target in match_targets(layers[0], linear, list(groups))[:1]:
                    if inputs := groups[target].get("input_activations"):
                        found[name] = [f"{layer}.input" for layer in layers], Rounding.of_activations(inputs)
        return found

    stacks = control.from_first(CALL, read)
    wanted = {key: rounding for layers, rounding in stacks.values() for key in layers}
    each, result = activations.rounders(CALL, wanted, checkpoint.stored), dict[nn.Module, dict[str, list[Rounder]]]()
    for name, (layers, _) in stacks.items():
        module, _, matrix = name.rpartition(".")
        result.setdefault(model.get_submodule(module), {})[matrix] = [each[layer] for layer in layers]
    return result


def install(state: ParallelState, found: Found) -> None:
    """Has the experts round what goes into each of their matrices."""
    dispatched = {experts.module: experts for experts in state.experts}
    for module, matrices in found.items():
        if experts := dispatched.get(module):
            experts.rounders.update({name: _widest(some) for name, some in matrices.items()})
        elif not internals.has_experts_interface(module):
            rounders = {name: _by_expert(some, module.num_experts) for name, some in matrices.items()}  # type: ignore[arg-type]
            wrap_forward(module, partial(run_all, module, rounders))


def _widest(some: list[Rounder]) -> Rounder:
    """A server's fused experts share the static scale that clips least."""

    def reach(one: Rounder) -> float:
        return float(one.tensors.get("scale", 1)) / float(one.tensors.get("global_scale", 1))

    return max(some, key=reach)


def _by_expert(some: list[Rounder], count: int) -> Rounder:
    """Takes inputs (experts, tokens, C). An expert's gate and up layers have one input, and so one scale."""
    each = some[:: len(some) // count]
    tensors = {name: torch.cat([one.tensors[name] for one in each]).view(-1, 1, 1, 1) for name in each[0].tensors}
    return Rounder(each[0].rounding, tensors)
