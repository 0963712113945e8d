"""Pipeline stages: which blocks a rank holds, and how the model's own forward runs just those.

Every stage calls the whole model, so positions and masks come from the model's own code. Other stages' blocks pass
their input through, and other stages' parameters are replaced by zeros that take no memory. Hidden states go forward
between neighbouring stages, and their gradients back.
"""

from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.config.layout import Layout
from shardwright.errors import ShardwrightError
from shardwright.families import peft
from shardwright.families.hooks import EarlyExit, change_input, first_of, hidden_of
from shardwright.families.peft import features
from shardwright.families.probe.blocks import Chain
from shardwright.families.probe.verdicts import needed_for, probe_chain, probe_packing
from shardwright.families.spec import ModelSpec
from shardwright.parallel.state import ParallelState, Stage
from shardwright.runtime.comm.collectives import Group
from shardwright.runtime.partition import share
from shardwright.runtime.patching import wrap_forward


def splitting_layers(spec: ModelSpec, layout: Layout) -> Any:
    """Returns a context that turns a failed probe into the refusal of a layout that splits layers."""
    way_out = "use ddp or fsdp" if probe_packing(spec).obstacle else "use fsdp, ulysses or ring"
    return needed_for(spec, f"have its layers split by {layout}", way_out)


def verify(spec: ModelSpec, layout: Layout) -> None:
    """Refuses pipeline parallelism unless the blocks form a chain, with at least one for each stage."""
    if layout.pp > 1:
        with splitting_layers(spec, layout):
            probe_chain(spec)
        balance(spec, layout.pp)


def balance(spec: ModelSpec, stages: int) -> list[range]:
    """Returns the blocks of each stage, so that the slowest does the least. Work is counted in weights."""
    count = len(spec.blocks)
    if count < stages:
        raise ShardwrightError(f"pp={stages} needs a layer for each stage, and the model has {count}; use fewer stages")
    inputs, outputs = features(spec.head)
    head = inputs * outputs / (sum(layer.parameters for layer in spec.layers.values()) / count)

    def slowest(last: int) -> float:
        return max(last + head, -(-(count - last) // (stages - 1)))

    last = min(range(count - stages + 1, 0, -1), key=slowest)
    starts = [share(count - last, stages - 1, index).start for index in range(stages - 1)]
    return [range(a, b) for a, b in pairwise([*starts, count - last, count])]


def stage(spec: ModelSpec, group: Group, stages: list[range] | None = None) -> Stage:
    """Returns this rank's stage. `stages` has the blocks of each, and by default they are balanced."""
    if group.size == 1:
        return Stage(dict(spec.blocks))
    chain, stages = probe_chain(spec), stages or balance(spec, group.size)
    homes = dict(zip(spec.blocks, (stage for stage, blocks in enumerate(stages) for _ in blocks), strict=True))
    own = {name: block for name, block in spec.blocks.items() if homes[name] == group.index}
    stages_of = partial(_stages_of, homes, chain, spec.head_name, group.size - 1)
    return Stage(own, stages_of, spec.config.hidden_size * chain.streams)


def apply(state: ParallelState) -> None:
    """Makes the blocks of other stages pass their input through."""
    if others := [block for name, block in state.spec.blocks.items() if name not in state.blocks]:
        chain = probe_chain(state.spec)
        for block in others:
            wrap_forward(block, lambda _, *args, **kwargs: chain.as_output(hidden_of(args, kwargs)))


def _stages_of(homes: dict[str, int], chain: Chain, head_name: str, last: int, name: str) -> list[int]:
    for block, stage in homes.items():
        if name.startswith(f"{block}."):
            return [stage]
    name = peft.plain_name(name)
    if name not in chain.after and not name.startswith(f"{head_name}."):
        return [0]
    return [0, last] if name in chain.before else [last]


def between_stages(state: ParallelState, rows: int, length: int, device: str | None = None) -> Tensor:
    """Allocates the hidden states that pass between stages."""
    precise = getattr(state.spec.config, "residual_in_fp32", False)
    dtype = torch.promote_types(state.options.dtype, torch.float32) if precise else state.options.dtype
    return torch.empty(rows, length, state.stage_width, dtype=dtype, device=device or state.mesh.device)


def verify_output(state: ParallelState, output: Tensor, expected: Tensor) -> None:
    """Refuses a stage's output that is not like what the next stage receives it into."""
    if (output.shape, output.dtype) != (expected.shape, expected.dtype):
        raise ShardwrightError(
            f"{state.spec.family} passes {output.dtype} {list(output.shape)} between layers, "
            "which pp does not expect; use fsdp"
        )


def run_stage(state: ParallelState, inputs: dict[str, Tensor], received: Tensor | None) -> Tensor:
    """Runs this stage on `received`, or from the embedding. Returns its last block's output, or the head's input."""
    blocks, group = list(state.blocks.values()), state.mesh.pipeline

    def leave(_: nn.Module, args: Any, output: Any) -> None:
        raise EarlyExit(first_of(output))

    with ExitStack() as hooks:
        if received is not None:  # cloned, since a block may write to its input
            hooks.enter_context(change_input(blocks[0], lambda _: received.clone(), first=True))
        if group.index < group.size - 1:
            hooks.enter_context(blocks[-1].register_forward_hook(leave))
        try:
            return state.head.input_of(**inputs)
        except EarlyExit as done:
            return done.args[0]
