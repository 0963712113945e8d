"""Gives the model our attention during a step. The step itself cuts the sequence, before the embedding."""

from functools import partial

from shardwright.families.attention import using_attention
from shardwright.families.probe.trial import Failed
from shardwright.families.probe.verdicts import needed_for, probe_packing
from shardwright.families.spec import ModelSpec
from shardwright.parallel.layout import Layout
from shardwright.parallel.sequence import rotary
from shardwright.parallel.state import ParallelState
from shardwright.runtime.logs import log


def verify(spec: ModelSpec, layout: Layout) -> None:
    packing = probe_packing(spec)
    with needed_for(spec, f"have its sequence split by {layout}", "use ddp or fsdp"):
        if packing.obstacle and layout.sequence * layout.between_blocks > 1:
            where = f" (in {len(packing.layers)} of its {len(spec.blocks)} layers)" if packing.layers else ""
            raise Failed(packing.obstacle + where)


def apply(state: ParallelState) -> None:
    config, modules = state.spec.config, rotary.length_dependent(state.spec.model)
    state.around_forward += [
        lambda context: context.scope(partial(using_attention, config, context.attention)),
        lambda context: context.scope(partial(rotary.reaching, modules, context.max_position)),
    ]
    if state.packing.obstacle:
        log.info(f"{state.spec.family} runs its own attention on padded rows, because {state.packing.obstacle}")
