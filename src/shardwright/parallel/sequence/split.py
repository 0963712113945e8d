"""Gives the model our attention, scans and convolutions during a step, which cuts the sequence before the embedding."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from shardwright.config.layout import Layout
from shardwright.errors import ShardwrightError
from shardwright.families.mixers import gathered
from shardwright.families.mixers.standins import mixing_calls, only_attends, using_row
from shardwright.families.packed import is_packed
from shardwright.families.probe.verdicts import needed_for, probe_packing
from shardwright.families.spec import ModelSpec
from shardwright.parallel.context import ForwardContext
from shardwright.parallel.sequence import rotary
from shardwright.parallel.state import ParallelState
from shardwright.runtime.logs import log
from shardwright.runtime.patching import wrap_forward


def verify(spec: ModelSpec, layout: Layout) -> None:
    with needed_for(spec, f"have its sequence split by {layout}", "use ddp or fsdp"):
        probe_packing(spec, layout.splits_sequence)


def apply(state: ParallelState) -> None:
    spec, packing, modules = state.spec, state.packing, rotary.length_dependent(state.spec.model)
    state.shares_prefixes = only_attends(spec) and not (packing.obstacle or packing.gathering)
    state.unscaled_length = rotary.unscaled_length(spec.model)
    state.around_forward += [
        lambda context: context.scope(partial(using_row, spec, context.attention)),
        lambda context: context.scope(partial(rotary.by_document, modules, context)),
    ]
    for name, block in state.blocks.items():
        if packing.mixes.get(name):
            wrap_forward(block, partial(_verify_mixes, name, packing.mixes[name]))
    if packing.obstacle:
        log.info(f"{spec.family} runs its own attention on padded rows, because {packing.obstacle}")
    if packing.gathering:
        gathered.install(spec, packing.gathering)
        state.around_forward.append(partial(_with_records, spec, packing.gathering))
        log.info(f"in {spec.family}, every rank runs {packing.gathering} on the gathered sequence; the rest is split")


@contextmanager
def _with_records(spec: ModelSpec, plan: gathered.Gathering, context: ForwardContext) -> Iterator[None]:
    if context.documents is None:
        yield
        return
    with context.scope(partial(gathered.using_records, gathered.record(spec, plan, *context.documents))):
        yield


def _verify_mixes(name: str, expected: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The probe ran on the CPU and in evaluation mode. A kernel that takes over elsewhere would mix documents."""
    if not is_packed():
        return forward(*args, **kwargs)
    before, output = mixing_calls(), forward(*args, **kwargs)
    if mixing_calls() - before < expected:
        raise ShardwrightError(
            f"{name} ran a convolution or a scan that we do not know, which cannot be told where documents end; "
            "load the model without use_kernels, or upgrade transformers"
        )
    return output
