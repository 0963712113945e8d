"""Expert parallelism (Lepikhin et al., 2020): each rank holds some of a layer's experts, and tokens travel to them.

The experts are spread over `ep` of a stage's ranks and over the tensor axis, and ZeRO shards them over the rest.
Under plain `tp` the tensor axis's ranks all have the same tokens. Each then serves those choices that fall to its own
experts, and an all-reduce adds up the outputs.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwright.config.layout import Layout
from shardwright.errors import ShardwrightError
from shardwright.families import internals, peft
from shardwright.families.context import current
from shardwright.families.experts import Experts, arguments
from shardwright.families.spec import ModelSpec
from shardwright.parallel.expert.dispatch import Dispatcher
from shardwright.parallel.mesh import EXPERT_AXES, Mesh
from shardwright.parallel.param import Placement
from shardwright.parallel.state import ParallelState
from shardwright.runtime import accelerators, devices
from shardwright.runtime.comm import mappings
from shardwright.runtime.comm.collectives import ALONE
from shardwright.runtime.patching import wrap_forward


def verify(spec: ModelSpec, layout: Layout) -> None:
    """Refuses expert parallelism for a model that has no experts which we can spread."""
    if layout.ep > 1 and not Experts.all_of(spec):
        mixture = any(layer.experts for layer in spec.layers.values())
        reason = "its experts do not go through transformers' experts interface" if mixture else "it has no experts"
        raise ShardwrightError(f"{spec.family} cannot run under {layout}, because {reason}; leave ep out")


def apply(state: ParallelState) -> None:
    """Spreads each layer's experts over the ranks, and sends their calls through a `Dispatcher`.

    Experts that are not spread, adapted or trained quantized take it only for packed rows on a GPU, where it moves
    fewer bytes than transformers' own way. Otherwise they are left to the implementation that the config names.
    """
    mesh = state.mesh
    peft.adapt_fused_in_place(state.spec.model)
    for experts in state.experts:
        if mesh.layout.expert == 1 and not experts.adapters and not state.options.keeps_quantized:
            is_gpu = accelerators.of(devices.kind(mesh.device)).cuda_like
            if is_gpu and internals.has_default_experts(experts.module) and not state.options.compile:
                alone = Dispatcher(experts, [range(experts.count)], ALONE, mesh.device)
                wrap_forward(experts.module, partial(_run_whole, alone))
            continue
        if mesh.tensor.size > 1:
            shared = (experts.adapters or [experts.module])[-1].parameters()
            state.placements.update(dict.fromkeys(shared, Placement(partial=("tensor",))))
        if mesh.layout.expert > 1:
            state.placements.update(dict.fromkeys(experts.stacked(), Placement(dict.fromkeys(EXPERT_AXES, 0))))
        for layer in experts.adapters:  # the dispatcher multiplies by the factors, and never forms their product
            wrap_forward(layer, lambda _, *args, _layer=layer, **kwargs: _layer.base_layer(*args, **kwargs))
        held, tensor = mesh.parts(experts.count, *EXPERT_AXES), mesh.tensor
        along = held[tensor.index :: tensor.size], mesh.group(*EXPERT_AXES[:-1], purpose="experts")
        replicated, split = Dispatcher(experts, *along, mesh.device), None
        if mesh.layout.between_blocks > 1:
            split = Dispatcher(experts, held, mesh.group(*EXPERT_AXES, purpose="experts"), mesh.device)
        wrap_forward(experts.module, torch.compiler.disable(partial(_run, mesh, replicated, split)))  # type: ignore[arg-type]


def _run_whole(dispatcher: Dispatcher, own: Any, /, *args: Tensor, **kwargs: Tensor) -> Tensor:
    return dispatcher(*arguments(args, kwargs)) if current().row is not None else own(*args, **kwargs)


def _run(
    mesh: Mesh, replicated: Dispatcher, split: Dispatcher | None, _: Any, /, *args: Tensor, **kwargs: Tensor
) -> Tensor:
    x, chosen, weights = arguments(args, kwargs)
    if split is not None and current().splits_tokens:
        return split(x, chosen, weights)
    x, weights = (mappings.copy_to_tensor_parallel(whole, mesh.tensor) for whole in (x, weights))
    return mappings.reduce_from_tensor_parallel(replicated(x, chosen, weights), mesh.tensor)
