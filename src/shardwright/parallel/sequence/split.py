"""Sequence (context) parallelism: prepares a model to run on a part of a packed row, cut before the embedding."""

from collections.abc import Callable
from functools import partial
from typing import Any

from shardwright.config.layout import Layout
from shardwright.errors import ShardwrightError
from shardwright.families.context import current
from shardwright.families.mixers import gathered
from shardwright.families.mixers.patches import mixing_calls
from shardwright.families.probe.verdicts import needed_for, probe_packing
from shardwright.families.spec import ModelSpec
from shardwright.parallel.sequence import rotary
from shardwright.parallel.state import ParallelState
from shardwright.runtime.logs import log
from shardwright.runtime.patching import wrap_forward


def verify(spec: ModelSpec, layout: Layout) -> None:
    """Refuses a layout that splits the sequence of a model for which that would not be exact."""
    with needed_for(spec, f"have its sequence split by {layout}", "use ddp or fsdp"):
        probe_packing(spec, layout.splits_sequence)


def apply(state: ParallelState) -> None:
    """Wraps the rotary embeddings and the layers that need to know where a token is in its document."""
    spec, packing = state.spec, state.packing
    for module in rotary.length_dependent(spec.model):
        wrap_forward(module, rotary.by_document)
    for name, block in state.blocks.items():
        if packing.mixes.get(name):
            wrap_forward(block, partial(_verify_mixes, name, packing.mixes[name]))
    if packing.obstacle:
        log.info(f"{spec.family} runs its own attention on padded rows, because {packing.obstacle}")
    if packing.gathering:
        gathered.install(spec, packing.gathering)
        log.info(f"in {spec.family}, every rank runs {packing.gathering} on the gathered sequence; the rest is split")


def _verify_mixes(name: str, expected: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The probe ran on the CPU and in evaluation mode. A kernel that takes over elsewhere would mix documents."""
    if current().row is None:
        return forward(*args, **kwargs)
    before, output = mixing_calls(), forward(*args, **kwargs)
    if mixing_calls() - before < expected:
        raise ShardwrightError(
            f"{name} ran a convolution or a scan that we do not know, which cannot be told where documents end; "
            "load the model without use_kernels, or upgrade transformers"
        )
    return output
