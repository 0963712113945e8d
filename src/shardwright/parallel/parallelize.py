"""Applies a layout to a model. Each strategy has a `verify`, if it can refuse, and an `apply`."""

from collections.abc import Mapping

from shardwright.config.layout import Layout
from shardwright.errors import ShardwrightError
from shardwright.families import peft, towers
from shardwright.families.faster import activations, lora, norms
from shardwright.families.probe.verdicts import probe_packing
from shardwright.families.spec import ModelSpec
from shardwright.kernels import fused, matmul
from shardwright.parallel import compiling, pipeline
from shardwright.parallel.activation import checkpoint, tiling
from shardwright.parallel.expert import split as expert
from shardwright.parallel.fsdp import shard as fsdp
from shardwright.parallel.mesh import Mesh
from shardwright.parallel.options import Options
from shardwright.parallel.sequence import split as sequence
from shardwright.parallel.state import ATTRIBUTE, ParallelState
from shardwright.parallel.tensor import split as tensor
from shardwright.runtime import devices
from shardwright.weights.quantized.readables import ByteLayout


def verify_layout(spec: ModelSpec, layout: Layout) -> None:
    """Refuses a layout that would not be exact for this model. It changes nothing, and needs no weights or ranks."""
    peft.verify(spec.model, layout.tensor > 1)
    if layout.ranks > 1 and any(getattr(spec.config, name, None) for name in ("layerdrop", "decoder_layerdrop")):
        raise ShardwrightError("layerdrop would make ranks skip different layers; set it to 0 in the config")
    probe_packing(spec)
    for strategy in (sequence, expert, tensor, pipeline):
        strategy.verify(spec, layout)


def parallelize(
    spec: ModelSpec,
    options: Options,
    stages: list[range] | None = None,
    byte_layouts: Mapping[str, ByteLayout] | None = None,
) -> ParallelState:
    """Applies each strategy to the model in place, and returns the plan.

    Afterwards the model's parameters are still the old ones, until each of `state.params` is stored.
    """
    mesh, regions = Mesh(options.layout, options.zero), tensor.regions(spec, options.layout)
    state = ParallelState(spec, options, mesh, pipeline.stage(spec, mesh.pipeline, stages), regions)

    # Where each parameter goes. The first two read whole shapes, so they come before any parameter is dropped.
    expert.apply(state)
    if fused.available(state.mesh.device):  # it takes an MLP's own forward, which the tensor axis may wrap
        activations.fuse(spec.model)
    tensor.apply(state)
    pipeline.apply(state)
    fsdp.place(state, byte_layouts or {})

    # What runs around a block's forward, innermost first.
    held = map(spec.model.get_submodule, towers.find(spec.model) if state.towers.held else ())
    lora.fuse(state.blocks.values())
    matmul.apply([*state.blocks.values(), *held], state.mesh.device)
    if devices.kind(state.mesh.device) != "cpu":
        norms.fuse(spec.model)
    tiling.apply(state)
    compiling.apply(state)
    sequence.apply(state)
    checkpoint.apply(state)
    fsdp.apply(state)  # outside checkpointing, so that a recomputation gathers nothing

    setattr(spec.model, ATTRIBUTE, state)
    return state
