"""Tensor parallelism: `tp` (Shoeybi et al., 2019), `tpsp` (Korthikanti et al., 2022) and `odysseus` (Fang, 2024).

Column layers are split by output and row layers by input, evenly and whatever the heads. Where that is not how the
module needs them (heads that do not divide, fused QKV or gate and up), an all-to-all regroups the columns.

    tp        a region's input is whole, and its output is all-reduced
    tpsp      tokens are split between regions: all-gathered into one, reduce-scattered out of it
    odysseus  attention as tpsp; the MLP keeps its tokens and gathers its weights instead

Under the last two, recurrent layers keep their tokens and gather their weights too. The embedding and the head are
split by vocabulary in all three.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.config.layout import Layout
from shardwright.errors import ShardwrightError
from shardwright.families.context import current
from shardwright.families.hooks import change_input, change_output, hidden_of, with_hidden
from shardwright.families.internals import Conv1D
from shardwright.families.peft import factors, features, plain
from shardwright.families.probe.trial import Failed
from shardwright.families.probe.verdicts import probe_chain
from shardwright.families.regions import Part, Region
from shardwright.families.spec import ModelSpec
from shardwright.parallel.param import Placement
from shardwright.parallel.pipeline import splitting_layers
from shardwright.parallel.state import ParallelState
from shardwright.parallel.tensor.regroup import regroup
from shardwright.runtime.comm import mappings
from shardwright.runtime.comm.collectives import Group
from shardwright.runtime.logs import log
from shardwright.runtime.partition import chunk, pick
from shardwright.runtime.patching import wrap_forward

NEEDS = "_shardwright_needs"  # on a column layer: the columns of its whole output that it gives on this rank
Move = Callable[[Tensor, Group], Tensor]
Placements = dict[nn.Parameter, Placement]
PARTIAL = Placement(partial=("tensor",))  # whole on each rank, which finds a part of its gradient
GATHERED = Placement({"tensor": 0}, gathered=("tensor",))


def _split(dim: int) -> Placement:
    return Placement({"tensor": dim})


def _head_widths(spec: ModelSpec) -> dict[str, int]:
    return {name: features(layer)[1] for name, layer in spec.head_kind.split_layers(spec).items()}


def regions(spec: ModelSpec, layout: Layout) -> tuple[Region, ...]:
    """Returns the pairs of column and row layers that the tensor axis splits."""
    if layout.tensor == 1:
        return ()
    gathering = ("attention", "mlp") if layout.tpsp > 1 else ("attention",) if layout.odysseus > 1 else ()
    with splitting_layers(spec, layout):
        embedding, widths = spec.embedding, _head_widths(spec).values()
        if not isinstance(embedding, nn.Embedding) or any(width != embedding.num_embeddings for width in widths):
            raise Failed("its embedding and its head do not share one vocabulary")
        return probe_chain(spec, True, gathering, layout.splits_sequence).regions


def verify(spec: ModelSpec, layout: Layout) -> None:
    """Refuses a tensor axis for a model whose layers it cannot split, or that is too narrow for it."""
    if (ranks := layout.tensor) == 1:
        return
    widths = _head_widths(spec)
    for region in regions(spec, layout):
        module = spec.model.get_submodule(region.name)
        widths |= {f"{region.name}.{name}": features(getattr(module, name))[1] for name in region.columns}
        widths[f"{region.name}.{region.row}"] = features(getattr(module, region.row))[0]
    for name, width in widths.items():
        if not chunk(width, ranks, ranks - 1):
            raise ShardwrightError(f"the {width} columns of {name} leave none for the last of {ranks} ranks; use fewer")


def apply(state: ParallelState) -> None:
    """Hooks the model's modules, and says in `state.placements` what the tensor axis does with each parameter."""
    spec, group, layout, placements = state.spec, state.mesh.tensor, state.mesh.layout, state.placements
    if group.size == 1:
        return
    if layout.between_blocks > 1:
        blocks = list(spec.blocks.values())
        placements |= {p: PARTIAL for block in blocks for p in block.parameters() if p not in placements}
        change_input(blocks[0], _if_split(mappings.scatter_to_sequence_parallel, group))
        change_output(blocks[-1], _if_split(mappings.gather_from_sequence_parallel, group))
    for region in state.regions:
        module = spec.model.get_submodule(region.name)
        if layout.odysseus == 1 or region.attention:
            placements |= _split_region(spec.model, region, group, layout.between_blocks > 1)
        elif state.mesh.zero:
            weights = (p for name in (*region.columns, region.row) for p in getattr(module, name).parameters())
            placements |= dict.fromkeys(weights, GATHERED)
    if layout.between_blocks > 1 and state.mesh.zero:  # as odysseus's MLP, these keep their tokens
        mixers = (mixer for layer in spec.layers.values() for mixer in layer.mixers if mixer.kind != "attention")
        layers = (layer for mixer in mixers for layer in spec.model.get_submodule(mixer.name).modules())
        weights = (layer.weight for layer in layers if isinstance(layer, nn.Linear))
        placements |= {weight: GATHERED for weight in weights if placements[weight] is PARTIAL}
    placements |= _split_vocabulary(spec, group, first_stage=state.mesh.pipeline.index == 0)
    if layout.tp > 1 and _replicates_a_mixer(state):
        # The kernels of scans and of attention add atomically, in an order of their own. Each rank's copy of such a
        # layer, and of every weight before it, would get a slightly different gradient, and the copies would drift.
        averaged = replace(PARTIAL, view=partial(mappings.scale_gradient, factor=1 / group.size))
        placements |= {p: averaged for p in spec.model.parameters() if p not in placements}
    whole = {name: p.numel() for name, p in spec.model.named_parameters() if not placements.get(p, PARTIAL).splits}
    if layout.odysseus == 1 and (part := sum(whole.values()) / sum(p.numel() for p in spec.model.parameters())) > 0.25:
        largest = max(whole, key=whole.__getitem__)
        log.warning(
            f"the tensor axis cannot split {part:.0%} of the weights, such as {largest}; add fsdp to shard them"
        )


def _replicates_a_mixer(state: ParallelState) -> bool:
    split = {region.name for region in state.regions}
    return any(mixer.name not in split for layer in state.spec.layers.values() for mixer in layer.mixers)


def _if_split(move: Move, group: Group, otherwise: Move = lambda x, _: x) -> Callable[[Tensor], Tensor]:
    """Tokens are split only in training mode. In prefill and decode, every tensor layout runs as plain `tp`."""
    return torch.compiler.disable(lambda x: (move if current().splits_tokens else otherwise)(x, group))


def _split_region(model: Any, region: Region, group: Group, splits_tokens: bool) -> Placements:
    module = model.get_submodule(region.name)
    parts = [Part(region, module, group.size, index) for index in range(group.size)]
    mine, row = parts[group.index], getattr(module, region.row)
    placements = {model.get_parameter(name): PARTIAL for name in region.inside}
    for layer in (model.get_submodule(name.rpartition(".")[0]) for name in region.inside):
        placements |= {p: PARTIAL for p in layer.parameters() if factors(layer)}
    for name in mine.per_head():
        assert mine.heads is not None
        placements[getattr(module, name)] = replace(PARTIAL, view=partial(pick, dim=0, part=mine.heads.queries))

    enter: Callable[[Tensor], Tensor] = partial(mappings.copy_to_tensor_parallel, group=group)
    leave: Callable[[Tensor], Tensor] = partial(mappings.reduce_from_tensor_parallel, group=group)
    if splits_tokens:
        enter = _if_split(mappings.all_gather_sequence, group, mappings.copy_to_tensor_parallel)
        leave = _if_split(mappings.reduce_scatter_sequence, group, mappings.reduce_from_tensor_parallel)
    if splits_tokens and region.gathers_in_forward:
        wrap_forward(module, partial(_entered, enter))
    else:
        change_input(model.get_submodule(region.entry), enter)
    for name in region.columns:
        column = getattr(module, name)
        held = [chunk(features(column)[1], group.size, index) for index in range(group.size)]
        if (route := regroup(held, [part.needs[name] for part in parts], group)) is not None:
            change_output(column, route, first=True)
        setattr(column, NEEDS, tuple(mine.needs[name]))
        placements |= _split_outputs(column, len(held[group.index]))
    if region.whole:
        change_input(row, partial(pick, dim=-1, part=mine.held))
    elif (route := regroup([part.makes for part in parts], [[part.held] for part in parts], group)) is not None:
        change_input(row, route)
    change_output(row, leave, first=True)
    module.__dict__.update(mine.attributes)
    return placements | _split_inputs(row, group)


def _entered(enter: Callable[[Tensor], Tensor], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = with_hidden(args, kwargs, enter(hidden_of(args, kwargs)))
    return forward(*args, **kwargs)


def _split_outputs(linear: nn.Module, mine: int) -> Placements:
    layer = plain(linear)
    placements = {layer.weight: _split(int(isinstance(layer, Conv1D)))}
    if layer.bias is not None:
        placements[layer.bias] = _split(0)
    if isinstance(layer, Conv1D):
        layer.nf = mine
    for a, b in factors(linear):
        placements |= {a.weight: PARTIAL} | _split_outputs(b, mine)
    return placements


def _split_inputs(linear: nn.Module, group: Group) -> Placements:
    layer = plain(linear)
    placements = {layer.weight: _split(int(not isinstance(layer, Conv1D)))}
    for a, b in factors(linear):
        placements |= {a.weight: _split(1), b.weight: PARTIAL}
    for last in (layer, *(b for _, b in factors(linear))):
        if last.bias is not None:  # outputs are summed, so one rank adds it
            placements[last.bias] = replace(PARTIAL, view=lambda bias: bias * float(group.index == 0))
    return placements


def _split_vocabulary(spec: ModelSpec, group: Group, first_stage: bool) -> Placements:
    embedding, layers = spec.embedding, spec.head_kind.split_layers(spec).values()
    mine = chunk(embedding.num_embeddings, group.size, group.index)
    placements = {p: placement for layer in layers for p, placement in _split_outputs(layer, 0).items()}
    padding = embedding.padding_idx
    embedding.padding_idx = padding - mine.start if padding is not None and padding in mine else None

    def look_up_own_rows(lookup: Callable[[Tensor], Tensor], ids: Tensor) -> Tensor:
        foreign = (ids < mine.start) | (ids >= mine.stop)
        found = lookup((ids - mine.start).masked_fill_(foreign, 0))
        if not first_stage:  # a later pipeline stage uses only the shape of the result
            return found
        return mappings.reduce_from_tensor_parallel(found.masked_fill(foreign[..., None], 0), group)

    wrap_forward(embedding, look_up_own_rows)
    return placements | dict.fromkeys(embedding.parameters(), PARTIAL) | {embedding.weight: _split(0)}
