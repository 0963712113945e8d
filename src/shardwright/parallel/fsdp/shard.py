"""Shards each parameter over the data and sequence axes, and has each block unshard its own when it runs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.families import internals, peft
from shardwright.families.context import ForwardContext
from shardwright.families.hooks import hollow_out, swapped
from shardwright.parallel.fsdp.unit import Unit, UnitCall, Units
from shardwright.parallel.param import Codec, Param, Placement
from shardwright.parallel.quantized import QuantizedParam
from shardwright.parallel.state import ParallelState
from shardwright.runtime import devices
from shardwright.runtime.memory import transfer, usage
from shardwright.runtime.patching import wrap_forward
from shardwright.weights.quantized.readables import ByteLayout

HEAD = -1  # among the units


def place(state: ParallelState, byte_layouts: Mapping[str, ByteLayout]) -> None:
    """Makes `state.params`, and drops the parameters of other pipeline stages."""
    model, mesh, options = state.spec.model, state.mesh, state.options
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    for parameter, (first, *_) in names.items():
        paths = (name.rpartition(".") for name in names[parameter])
        owners = list(dict.fromkeys((model.get_submodule(path), leaf) for path, _, leaf in paths))
        compute = options.dtype if parameter.is_floating_point() else parameter.dtype
        if parameter.is_floating_point() and internals.needs_float32(model, first):
            compute = torch.promote_types(compute, torch.float32)
        stored = torch.promote_types(compute, torch.float32) if parameter.requires_grad else compute
        # Made on every stage, because making groups is a collective call.
        placement = state.placements.pop(parameter, Placement())
        if byte_layout := byte_layouts.get(peft.plain_name(first)) if not peft.adapter_of(first) else None:
            param: Param = QuantizedParam(first, owners, placement, byte_layout, compute, mesh)
        else:
            param = Param(
                first, owners, placement, Codec(stored, compute, devices.parse_dtype(options.reduce_dtype)), mesh
            )
        param.offloaded = options.offload is not None
        param.on_host = options.cpu_offload and not param.offloaded
        holders = sorted({stage for name in names[parameter] for stage in state.stages_of(name)})
        if len(holders) > 1:
            param.stages = mesh.stages(holders)
        if mesh.pipeline.index in holders:
            state.params.append(param)
        else:
            hollow_out(owners, compute, mesh.device, param.module_shape)


def _transient(state: ParallelState) -> list[Param]:
    """An offloaded embedding that is tied to nothing is fetched for its lookup alone. It can outweigh a block."""
    owners = [(state.spec.embedding, "weight")]
    return [param for param in state.params if param.offloaded and param.owners == owners]


def _is_fetched(is_rounded: bool, param: Param) -> bool:
    is_converted = param.codec.stored != param.codec.compute or isinstance(param, QuantizedParam)
    return param.mesh.world.size > 1 or is_rounded or is_converted or param.offloaded or param.on_host


def make_units(state: ParallelState) -> list[Unit]:
    """Groups the parameters into FSDP units: the root, then each block, then the head.

    The root has what is outside the blocks or is shared, but for the towers.
    """
    blocks = list(state.blocks.values())
    homes = {module: index for index, top in enumerate([*blocks, state.spec.head], 1) for module in top.modules()}
    uses = Counter(module for block in blocks for module in block.modules())
    members: list[list[Param]] = [[] for _ in range(len(blocks) + 2)]
    transient = _transient(state)
    for param in (param for param in state.params if param not in transient and param.name not in state.towers.held):
        found = {0 if uses[module] > 1 else homes.get(module, 0) for module, _ in param.owners}
        if _is_fetched(state.options.keeps_quantized, param):
            members[found.pop() if len(found) == 1 else 0].append(param)
    return [Unit(params, state.options.zero == 3 and 0 < i <= len(blocks)) for i, params in enumerate(members)]


def apply(state: ParallelState) -> None:
    """Makes the FSDP units, and has each block all-gather its weights when it runs."""
    state.units.extend(make_units(state))
    state.towers.params = [param for param in state.params if param.name in state.towers.held]
    fetched = filter(partial(_is_fetched, state.options.keeps_quantized), state.towers.params)
    state.towers.unit = Unit(list(fetched), state.options.zero == 3)
    state.around_forward.insert(0, partial(_root, state.options.cpu_offload, state.mesh.device))
    for index, block in enumerate(state.blocks.values(), 1):
        wrap_forward(block, partial(_run_block, state, index))
    for param in _transient(state):
        wrap_forward(param.owners[0][0], partial(_run_fetched, Unit([param], reshard_after_forward=False)))
    if state.options.offload and state.mesh.device.type == "cpu":
        usage.favour_size()


@contextmanager
def _root(on_host: bool, device: torch.device, context: ForwardContext) -> Iterator[None]:
    with context.scope(partial(swapped, context.prefetcher.unshard(0)[1])):
        yield
    context.prefetcher.close()
    if on_host and context.past is None:
        transfer.finish_uploads(device)  # the optimizer may be next


@contextmanager
def unsharded(context: ForwardContext, index: int) -> Iterator[list[Tensor]]:
    """Gives a unit its whole weights for a while. Add its outputs to the list: their gradients unshard it again."""
    call, weights = context.prefetcher.unshard(index)
    outputs: list[Tensor] = []
    with context.scope(partial(swapped, weights)):
        yield outputs
    context.prefetcher.reshard(call, outputs)


def _run_block(state: ParallelState, index: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (context := state.context) is None:
        if state.mesh.world.size > 1:
            refuse_alone(state)
        return forward(*args, **kwargs)
    if context.past is not None and not state.units[index].buckets:  # its weights are resident
        return forward(*args, **kwargs)
    with unsharded(context, index) as outputs:
        output = forward(*args, **kwargs)
        outputs += [x for x in (output if isinstance(output, tuple | list) else [output]) if isinstance(x, Tensor)]
    return output


def _run_fetched(unit: Unit, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with swapped(UnitCall(unit, Units()).unshard()):
        return forward(*args, **kwargs)


def refuse_alone(state: ParallelState, *_: nn.Module | tuple[Any, ...]) -> None:
    """Refuses a call of a part of the model from outside the model's forward."""
    if state.context is None:
        raise ShardwrightError(
            "a part of a laid-out model cannot be called alone; use sw.logits or sw.forward_backward"
        )
