"""Tensor parallelism: `tp` (Shoeybi et al., 2019), `tpsp` (Korthikanti et al., 2022) and `odysseus` (Fang, 2024).

Column layers are split by output and row layers by input, evenly and whatever the heads. Where that is not how the
module needs them (heads that do not divide, fused QKV or gate and up), an all-to-all regroups the columns.

    tp        a region's input is whole, and its output is all-reduced
    tpsp      tokens are split between regions: all-gathered into one, reduce-scattered out of it
    odysseus  attention as tpsp; the MLP keeps its tokens and gathers its weights instead

The embedding and the head are split by vocabulary in all three.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shardwright.errors import ShardwrightError
from shardwright.parallel.adapters import factors, plain
from shardwright.parallel.anatomy import Anatomy, change_input, change_output
from shardwright.parallel.attention.interface import is_streaming
from shardwright.parallel.heads import pick
from shardwright.parallel.mesh import Mesh, chunk
from shardwright.parallel.placement import Rule
from shardwright.parallel.regions import Part, Region, features
from shardwright.runtime import differentiable
from shardwright.runtime.collectives import Group

NEEDS = "_shardwright_needs"  # on a column layer: the columns of its whole output that it gives on this rank
Rules = dict[nn.Parameter, Rule]


def refuse_narrow(anatomy: Anatomy, regions: list[Region], ranks: int) -> None:
    widths = {anatomy.head_name: features(anatomy.head)[1]}
    for region in regions:
        module = anatomy.model.get_submodule(region.name)
        widths |= {f"{region.name}.{name}": features(getattr(module, name))[1] for name in region.columns}
        widths[f"{region.name}.{region.row}"] = features(getattr(module, region.row))[0]
    for name, width in widths.items():
        if not chunk(width, ranks, ranks - 1):
            raise ShardwrightError(f"the {width} columns of {name} leave none for the last of {ranks} ranks; use fewer")


def apply(anatomy: Anatomy, regions: list[Region], mesh: Mesh) -> Rules:
    """Hooks the model's modules, and returns what the tensor axis does with each parameter."""
    group, layout = mesh.tensor, mesh.layout
    rules: Rules = {}
    if layout.between_blocks > 1:
        blocks = list(anatomy.blocks.values())
        rules = {p: Rule(partial=True) for block in blocks for p in block.parameters()}
        change_input(blocks[0], _while_streaming(differentiable.split_tokens, group))
        change_output(blocks[-1], _while_streaming(differentiable.join_tokens, group))
    for region in regions:
        module = anatomy.model.get_submodule(region.name)
        if layout.odysseus > 1 and not region.attention:
            if mesh.zero:
                layers = [getattr(module, name) for name in (*region.columns, region.row)]
                rules |= {p: Rule(split=0, gathered=True) for layer in layers for p in layer.parameters()}
        else:
            rules |= _split_region(anatomy.model, region, group, layout.between_blocks > 1)
    return rules | _split_vocabulary(anatomy, group, first_stage=mesh.pipeline.index == 0)


def _while_streaming(
    move: Callable[[Tensor, Group], Tensor], group: Group, otherwise: Callable[[Tensor, Group], Tensor] | None = None
) -> Callable[[Tensor], Tensor]:
    """Tokens are split only in our own steps. In `generate`, every tensor layout runs as plain `tp`."""
    return torch.compiler.disable(
        lambda x: move(x, group) if is_streaming() else otherwise(x, group) if otherwise else x
    )


def _split_region(model: Any, region: Region, group: Group, splits_tokens: bool) -> Rules:
    module = model.get_submodule(region.name)
    parts = [Part(region, module, group.size, index) for index in range(group.size)]
    mine, row = parts[group.index], getattr(module, region.row)
    rules = {model.get_parameter(name): Rule(partial=True) for name in region.inside}
    for layer in (model.get_submodule(name.rpartition(".")[0]) for name in region.inside):
        rules |= {p: Rule(partial=True) for p in layer.parameters() if factors(layer)}
    for name in mine.per_head():
        assert mine.heads is not None
        rules[getattr(module, name)] = Rule(partial=True, view=partial(pick, dim=0, part=mine.heads.queries))

    enter, leave = partial(differentiable.fan_out, group=group), partial(differentiable.sum_up, group=group)
    if splits_tokens:
        enter = _while_streaming(differentiable.gather_tokens, group, differentiable.fan_out)  # type: ignore[assignment]
        leave = _while_streaming(differentiable.scatter_tokens, group, differentiable.sum_up)  # type: ignore[assignment]
    change_input(model.get_submodule(region.entry), enter)
    for name in region.columns:
        column = getattr(module, name)
        held = [chunk(features(column)[1], group.size, index) for index in range(group.size)]
        if (route := regroup(held, [part.needs[name] for part in parts], group)) is not None:
            change_output(column, route, first=True)
        setattr(column, NEEDS, tuple(mine.needs[name]))
        rules |= _split_outputs(column, len(held[group.index]))
    if region.whole:
        change_input(row, partial(pick, dim=-1, part=mine.held))
    elif (route := regroup([part.makes for part in parts], [[part.held] for part in parts], group)) is not None:
        change_input(row, route)
    change_output(row, leave, first=True)
    module.__dict__.update(mine.attributes)
    return rules | _split_inputs(row, group)


def _split_outputs(linear: nn.Module, mine: int) -> Rules:
    layer = plain(linear)
    rules = {layer.weight: Rule(split=int(isinstance(layer, Conv1D)))}
    if layer.bias is not None:
        rules[layer.bias] = Rule(split=0)
    if isinstance(layer, Conv1D):
        layer.nf = mine
    for a, b in factors(linear):
        rules |= {a.weight: Rule(partial=True)} | _split_outputs(b, mine)
    return rules


def _split_inputs(linear: nn.Module, group: Group) -> Rules:
    layer = plain(linear)
    rules = {layer.weight: Rule(split=int(not isinstance(layer, Conv1D)))}
    for a, b in factors(linear):
        rules |= {a.weight: Rule(split=1), b.weight: Rule(partial=True)}
    for last in (layer, *(b for _, b in factors(linear))):
        if last.bias is not None:  # outputs are summed, so one rank adds it
            rules[last.bias] = Rule(partial=True, view=lambda bias: bias * float(group.index == 0))
    return rules


def regroup(held: list[range], needs: list[list[range]], group: Group) -> Callable[[Tensor], Tensor] | None:
    """Moves columns from the ranks that hold them to the ranks that need them; None if those are the same."""
    if all(need == [have] for have, need in zip(held, needs, strict=True)):
        return None
    mine = held[group.index]

    def overlaps(have: range, need: list[range]) -> list[range]:
        # A column that is needed twice travels once.
        found = (range(max(have.start, run.start), min(have.stop, run.stop)) for run in dict.fromkeys(need))
        return [run for run in found if run]

    outgoing = [overlaps(mine, need) for need in needs]
    incoming = [overlaps(have, needs[group.index]) for have in held]
    order = [run for wanted in needs[group.index] for have in held for run in overlaps(have, [wanted])]

    @torch.compiler.disable
    def route(x: Tensor) -> Tensor:
        pieces = [
            torch.cat([x[..., run.start - mine.start : run.stop - mine.start] for run in runs], -1)
            if runs
            else x[..., :0]
            for runs in outgoing
        ]
        widths = [[len(run) for run in runs] for runs in incoming]
        arrived = differentiable.exchange(pieces, [(*x.shape[:-1], sum(w)) for w in widths], group)
        found = {
            run: columns
            for runs, sizes, block in zip(incoming, widths, arrived, strict=True)
            if runs
            for run, columns in zip(runs, block.split(sizes, -1), strict=True)
        }
        return torch.cat([found[run] for run in order], -1)

    return route


def _split_vocabulary(anatomy: Anatomy, group: Group, first_stage: bool) -> Rules:
    embedding, head = anatomy.embedding, anatomy.head
    mine = chunk(embedding.num_embeddings, group.size, group.index)
    rules = _split_outputs(head, 0)
    lookup = embedding.forward
    padding = embedding.padding_idx
    embedding.padding_idx = padding - mine.start if padding is not None and padding in mine else None

    def look_up_own_rows(ids: Tensor) -> Tensor:
        foreign = (ids < mine.start) | (ids >= mine.stop)
        found = lookup((ids - mine.start).masked_fill_(foreign, 0))
        # A later pipeline stage uses only the shape of the result.
        return differentiable.sum_up(found.masked_fill(foreign[..., None], 0), group) if first_stage else found

    embedding.forward = look_up_own_rows
    return rules | {p: Rule(partial=True) for p in embedding.parameters()} | {embedding.weight: Rule(split=0)}
