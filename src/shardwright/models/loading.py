"""Lays a model out and fills each rank's part of it, from files, from a seed or from the model itself."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright.errors import ShardwrightError, some
from shardwright.families import peft
from shardwright.families.spec import ModelSpec
from shardwright.models import lora
from shardwright.models.blueprint import Blueprint
from shardwright.models.checkpoint import Checkpoint
from shardwright.parallel import direct, guards
from shardwright.parallel.layout import parse
from shardwright.parallel.options import Options
from shardwright.parallel.parallelize import parallelize as lay_out
from shardwright.parallel.parallelize import verify_layout
from shardwright.parallel.state import ATTRIBUTE, ParallelState
from shardwright.runtime import devices, private, seeds
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.runtime.memory import usage
from shardwright.runtime.progress import announced
from shardwright.weights import files, hub, initial, keys, offload, pieces
from shardwright.weights.pieces import Piece

ORIGIN = "_shardwright_origin"


@dataclass
class Origin:
    """Where a model came from, which is how `save` writes it back."""

    folder: Path | None
    dtypes: dict[str, torch.dtype]
    keys: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)  # the checkpoint's tensors that no module has
    tokenizer: Any = None  # in place of the folder's
    name: str = ""
    fingerprint: str | None = None  # of the weights under its adapters, if it has any


def options(layout: str, dtype: str | torch.dtype | None, default: torch.dtype | None = None, **rest: Any) -> Options:
    """The user's words, resolved for this job. All ranks call it, and must mean the same."""
    device = job.join().device

    def resolve() -> Options:
        asked = devices.parse_dtype(dtype)
        chosen = asked or default or devices.fast_dtype(device)
        rest["zero"] = 3 if rest.get("zero") is None else rest["zero"]
        if rest.get("offload") is not None:
            rest["zero"] = 0  # there is one copy, and it is not on the devices
        return Options(parse(layout, job.size()), chosen, saves_float32=asked == torch.float32, **rest)

    first, *others = control.gather_results("sw.load", resolve, patient=True)
    for rank, theirs in enumerate(others, 1):
        if theirs != first:
            raise ShardwrightError(
                f"ranks 0 and {rank} came to different layouts, types or options; name the same on all"
            )
    return first


def open_checkpoint(blueprint: Blueprint, model: nn.Module) -> Checkpoint:
    """The blueprint's weights, which must hold all that the model needs."""
    checkpoint = Checkpoint.open("sw.load", model, blueprint.source.weight_files, blueprint.broadcast, blueprint.growth)
    if complaint := checkpoint.verdict.complaint(unexpected=False):
        raise ShardwrightError(f"the weights of {blueprint.source.name} do not fit its config: {complaint}")
    checkpoint.untie(model)
    if checkpoint.verdict.unexpected:
        log.info(f"the model does not use {some(checkpoint.verdict.unexpected, 3)} of the checkpoint")
    return checkpoint


@announced("loading the model")
def load(
    blueprint: Blueprint,
    options: Options,
    random_init: bool = False,
    trainable: bool = True,
    budget: offload.Budget = None,
    adapter: Callable[[Any], Any] | None = None,
    adapter_values: Mapping[str, files.Readable] | None = None,
) -> Any:
    """`adapter` gives the LoRA config for the bare model."""
    trainable = trainable and options.offload is None
    if trainable and options.dtype == torch.float16:
        raise ShardwrightError("training in float16 needs loss scaling, which we lack; use bfloat16 or float32")
    model = blueprint.build(options.dtype)
    if not trainable:
        model.requires_grad_(False)
    control.together("sw.load", lambda: verify_layout(ModelSpec.of(model), options.layout))
    config = adapter(model) if adapter else None
    checkpoint = _random(blueprint) if random_init else open_checkpoint(blueprint, model)
    if absent := [name for name, _ in model.named_parameters() if name not in checkpoint.verdict.dtypes]:
        raise ShardwrightError(f"the weights of {blueprint.source.name} lack {some(absent)}; use a complete checkpoint")
    initial.fill_buffers(model, job.join().device)
    verdict, source = checkpoint.verdict, blueprint.source
    name = source.name if source.on_hub else str(source.folder)
    origin = Origin(source.folder, verdict.dtypes, verdict.keys, verdict.unexpected, blueprint.own_tokenizer, name)
    setattr(model, ORIGIN, origin)
    if config is not None:
        config.base_model_name_or_path = origin.name
        if not random_init:
            origin.fingerprint = _fingerprint(model, checkpoint.tensors)
        lora.inject(model, config, checkpoint, adapter_values)
        if blueprint.growth:  # no adapter could teach a new token
            for weight in lora.vocabulary_weights(model, blueprint.growth.stored).values():
                weight.requires_grad_()
        if not trainable:
            model.requires_grad_(False)
    tensors = offload_parameters("sw.load", model, checkpoint, options.offload, budget) if options.offload else {}
    state = lay_out(ModelSpec.of(model), options)
    if tensors:
        for param in state.params:
            param.store(tensors[param.name])
    checkpoint.fill("sw.load", ([] if tensors else _allocate(state)) + saved_buffers(model))
    direct.install(state)
    return model


def _fingerprint(model: nn.Module, tensors: Mapping[str, files.Readable]) -> str:
    """Tells a model from its fine-tunes by a row of each block's matrices, whatever type they are loaded in."""
    blocks = tuple(f"{name}." for name in ModelSpec.of(model).blocks)
    names = [n for n, p in model.named_parameters() if n.startswith(blocks) and p.ndim > 1 and not peft.adapter_of(n)]

    def digest() -> str:
        hashed = hashlib.sha256()
        for source in (tensors[name] for name in names if tensors[name].shape.numel()):
            row = files.read(source, next(files.slabs(source.shape, 1, size=1)))
            hashed.update(usage.as_bytes(row.bfloat16()))
        return hashed.hexdigest()

    return control.from_first("sw.load", digest)


def layer_of(name: str) -> str | None:
    """The numbered layer that a tensor's name is in."""
    found = re.match(r".*?\.\d+(?=\.)", name)
    return found.group() if found else None


def offload_parameters(
    call: str, model: nn.Module, checkpoint: Checkpoint, where: str, budget: offload.Budget
) -> dict[str, Tensor]:
    """A layer's weights stay together. Those outside the layers, which the head needs for every token, come first."""
    likes = {name: p.detach() for name, p in model.named_parameters()}
    sizes: Counter[str] = Counter({"": 0})
    for name, like in likes.items():
        sizes[layer_of(name) or ""] += like.nbytes
    places = offload.choose(call, where, +sizes, budget)
    return checkpoint.offloaded(call, likes, {name: places.get(layer_of(name) or "", "device") for name in likes})


def _random(blueprint: Blueprint) -> Checkpoint:
    blank, seed = blueprint.build(torch.float32), control.gather("sw.load", seeds.draw())[0]
    tensors = {name: initial.Random(blank, name, like, seed) for name, like in blank.state_dict().items()}
    stored = blueprint.config.dtype or torch.float32
    dtypes = {name: stored if source.dtype.is_floating_point else source.dtype for name, source in tensors.items()}
    return Checkpoint(tensors, keys.Verdict([], [], {}, [], {}, dtypes), broadcast=False)


def parallelize(model: Any, options: Options) -> None:
    """Rank 0's weights become everyone's."""
    peft.verify(model, options.layout.tensor > 1)
    wrapper, model = model, peft.unwrapped(model)
    spec = ModelSpec.of(model)

    def verify() -> None:
        if hasattr(model, ATTRIBUTE) or any(isinstance(p, DTensor) for p in model.parameters()):
            raise ShardwrightError("this model is already laid out; load or build it again to change its layout")
        if getattr(model, "is_quantized", False):
            raise ShardwrightError("a quantized model cannot be laid out; use the unquantized model")
        if job.rank() == 0 and any(x.is_meta for x in model.state_dict().values()):
            raise ShardwrightError("the model is on the meta device, and has no weights to keep; use sw.load")

    control.together("sw.parallelize", verify)
    control.together("sw.parallelize", lambda: verify_layout(spec, options.layout))
    values = {name: files.InMemory(x) for name, x in model.state_dict().items()}
    dtypes = {peft.plain_name(name): x.dtype for name, x in values.items() if not peft.adapter_of(name)}
    origin = Origin(hub.locate_cached(model.config.name_or_path), dtypes, name=model.config.name_or_path)
    origin.fingerprint = _fingerprint(model, values) if peft.configs(model) else None
    setattr(model, ORIGIN, origin)
    keys.declare_ties(model)
    device = job.join().device
    initial.fill_buffers(model, device)
    for module in model.modules():
        slots = private.buffer_slots(module)
        slots.update({name: buffer.to(device) for name, buffer in slots.items() if buffer is not None})
    originals, state = list(model.parameters()), lay_out(spec, options)
    pieces.fill_from_first("sw.parallelize", _allocate(state, reuse=True) + saved_buffers(model), values)
    guards.retire(originals, model)
    direct.install(state)
    if wrapper is not model:
        direct.guard_peft(state, wrapper)


def _allocate(state: ParallelState, reuse: bool = False) -> list[Piece]:
    """With `reuse`, a parameter that is already as the layout wants it stays the same object."""
    made = []
    for weight in state.params:
        old = weight.parameter
        if not (
            reuse and state.mesh.device_mesh is None and (old.dtype, old.device) == (weight.codec.stored, weight.home)
        ):
            pinned = weight.on_host and devices.is_accelerator(state.mesh.device)
            weight.store(
                torch.empty(weight.local_shape, dtype=weight.codec.stored, device=weight.home, pin_memory=pinned)
            )
        made.append(Piece(weight.name, weight.shape, weight.box, private.local(weight.parameter)))
    return made


def saved_buffers(model: nn.Module) -> list[Piece]:
    state: dict[str, Tensor] = model.state_dict()
    return [Piece.whole(name, buffer) for name, buffer in model.named_buffers() if name in state]
