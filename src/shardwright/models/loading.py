"""The way from a source to a laid-out model: build on meta, open a `Checkpoint`, adapt, lay out, and fill.

Every source gives a `Checkpoint`, and every laid-out model is filled from one by `_lay_out_and_fill`.
"""

import copy
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright.config.layout import parse
from shardwright.errors import ShardwrightError, some
from shardwright.families import internals, peft, towers
from shardwright.families.experts import Experts
from shardwright.families.spec import ModelSpec
from shardwright.models import activations, adapter_values, expert_inputs, freezing, keeping, lora, merging, quantized
from shardwright.models.blueprint import Blueprint
from shardwright.models.checkpoint import Checkpoint
from shardwright.models.fingerprint import Fingerprint
from shardwright.models.origin import ORIGIN, Origin
from shardwright.models.precision import holds
from shardwright.models.towers import read as read_towers
from shardwright.parallel.compat import direct, guards
from shardwright.parallel.options import Options
from shardwright.parallel.parallelize import parallelize as lay_out
from shardwright.parallel.parallelize import verify_layout
from shardwright.parallel.quantized import QuantizedParam
from shardwright.parallel.state import ATTRIBUTE, ParallelState
from shardwright.runtime import devices, private
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.runtime.progress import announced
from shardwright.weights import files, hub, initial, keys, offload
from shardwright.weights.pieces import Piece
from shardwright.weights.quantized.readables import ByteLayout, is_quantized


def options(layout: str, dtype: str | torch.dtype | None, default: torch.dtype | None = None, **rest: Any) -> Options:
    """Resolves a layout, a compute type and memory options for this job. All ranks call it, and must agree."""
    device = job.join().device

    def resolve() -> Options:
        asked = devices.parse_dtype(dtype)
        chosen = asked or default or devices.fast_dtype(device)
        rest["zero"] = 3 if rest.get("zero") is None else rest["zero"]
        if rest.get("offload") is not None:
            rest["zero"] = 0  # there is one copy, and it is not on the devices
        saves_float32 = asked == torch.float32 and not rest.get("keeps_quantized")
        return Options(layout=parse(layout, job.size()), dtype=chosen, saves_float32=saves_float32, **rest)

    first, *others = control.gather_results("sw.load", resolve, patient=True)
    for rank, theirs in enumerate(others, 1):
        if theirs != first:
            raise ShardwrightError(
                f"ranks 0 and {rank} came to different layouts, types or options; name the same on all"
            )
    return first


def layout_beside(blueprint: Blueprint, trained: Options) -> str:
    """Returns the layout of a second model that runs beside a trained one: the same, as far as it has experts."""
    has_experts = Experts.all_of(ModelSpec.of(blueprint.build(trained.dtype)))
    return str(trained.layout if has_experts else replace(trained.layout, ep=1))


def open_checkpoint(blueprint: Blueprint, model: nn.Module) -> Checkpoint:
    """Opens the blueprint's weights for a model that it built, and refuses missing or misshapen ones."""
    if blueprint.live is not None:
        return _open_live(blueprint.live, model)
    source, scheme = blueprint.source, blueprint.scheme
    scheme.verify(source.name)
    checkpoint = Checkpoint.of_files(
        "sw.load", model, source.weight_files, blueprint.broadcast, blueprint.growth, scheme
    )
    if blueprint.has_new_head:
        _make_head(ModelSpec.of(model), checkpoint)
    if complaint := checkpoint.verdict.complaint(unexpected=False):
        if checkpoint.verdict.is_quantized and any("experts" in name for name in checkpoint.verdict.missing):
            complaint += ". Its quantizer may have stored the experts in another layout; use the unquantized model"
        raise ShardwrightError(f"the weights of {source.name} do not fit its config: {complaint}")
    checkpoint.untie(model)
    if checkpoint.verdict.is_quantized:
        servers = ". Unlike a server, we do not quantize its activations" if scheme.rounds_activations else ""
        servers += (
            ", unless it is frozen or kept quantized" if servers and scheme.method == "compressed-tensors" else ""
        )
        log.info(f"{source.name} is quantized, and we compute with its dequantized weights{servers}")
    if blueprint.is_cut:  # the layers that were cut off
        stacks = {layer.rpartition(".")[0] for key in checkpoint.verdict.keys.values() if (layer := layer_of(key))}
        kept = (key for key in checkpoint.unused if (layer_of(key) or "").rpartition(".")[0] not in stacks)
        checkpoint.unused = {key: checkpoint.unused[key] for key in kept}
    if checkpoint.unused:
        groups = _outermost(checkpoint.unused, checkpoint.verdict.keys.values())
        aside = ModelSpec.of(model).towers
        names = aside + [group for group in groups if not towers.holds(aside, group)]
        until = " until an image needs them" * bool(aside)
        log.info(f"text does not pass through {some(names, 4)}: they are not loaded{until}, and a save copies them")
    return checkpoint


def _make_head(spec: ModelSpec, checkpoint: Checkpoint) -> None:
    """Draws a new head, which is saved in the embedding's type. The language model's own heads are left out."""
    names, verdict = [name for name, _ in spec.head.named_parameters(spec.head_name)], checkpoint.verdict
    checkpoint.initialize("sw.load", spec.model, names)
    verdict.dtypes |= dict.fromkeys(names, verdict.dtypes.get(f"{spec.embedding_name}.weight", torch.float32))
    verdict.missing = [name for name in verdict.missing if name not in names]
    checkpoint.unused = {key: x for key, x in checkpoint.unused.items() if towers.holds(spec.towers, key)}


def _open_live(live: nn.Module, model: nn.Module) -> Checkpoint:
    checkpoint = Checkpoint.of_model(live, broadcast=False)
    own, aside = set(model.state_dict()), ModelSpec.of(model).towers
    if {name for name in checkpoint.tensors if name in own or not towers.holds(aside, name)} != own:
        raise ShardwrightError("the model has other tensors than its config builds; merge any adapter first")
    tied = {name for names in keys.ties(live, declared=False) for name in names[1:]}
    checkpoint.verdict.untie = [name for names in keys.ties(model) for name in names[1:] if name not in tied]
    checkpoint.untie(model)
    checkpoint.unused = Origin.of(live).carried
    return checkpoint


def _outermost(unused: Iterable[str], used: Iterable[str]) -> list[str]:
    """Each unused key's layer, or else its module, unless something in that is used."""
    busy = {key[:dot] for key in used for dot, letter in enumerate(key) if letter == "."}
    found = ([x for x in (layer_of(key), key.rpartition(".")[0], key) if x and x not in busy] for key in unused)
    return list(dict.fromkeys(names[0] for names in found))


def open_merged(blueprint: Blueprint, model: nn.Module, dtype: torch.dtype | None = None) -> Checkpoint:
    """Opens the blueprint's weights with its adapter, if any, merged in and rounded to `dtype` or their own types."""
    checkpoint = open_checkpoint(blueprint, model)
    if blueprint.adapter is None:
        return checkpoint
    twin, adapted = blueprint.build(torch.float32), replace(checkpoint, verdict=copy.copy(checkpoint.verdict))
    keys.untie(twin, checkpoint.verdict.untie)
    _verify_base(blueprint, Fingerprint.of(twin, checkpoint.tensors))
    quantized.apply(ModelSpec.of(twin), adapted, blueprint.packed, blueprint.source.name)
    adapter_values.give(lora.inject(twin, blueprint.adapter.config), adapted, blueprint.adapter)
    merging.verify_mergeable(twin)
    for name, source in adapted.tensors.items():
        if not peft.adapter_of(name):
            plain, layers = peft.plain_name(name), list(merging.layers_on(twin, name).values())
            if layers or name in getattr(twin, lora.REPLACED):
                source = merging.Merged(source, dtype or checkpoint.verdict.dtypes[plain], plain, layers)
            checkpoint.tensors[plain] = source
    for name, source in adapted.tensors.items():
        if peft.is_copy(name) and (plain := peft.replaced_name(name) or ""):
            checkpoint.tensors[plain] = merging.Merged(source, dtype or checkpoint.verdict.dtypes[plain], plain, [])
    return checkpoint


@announced("loading the model")
def load(
    blueprint: Blueprint,
    options: Options,
    random_init: bool = False,
    trainable: bool = True,
    budget: offload.Budget = None,
    adapter: Callable[[Any], Any] | None = None,
    start: Mapping[str, files.Readable] | None = None,
    packed: str | None = None,
    frozen: Sequence[str] = (),
) -> Any:
    """Loads a model under a layout. Each rank reads only its own slices. With adapters it returns peft's wrapper.

    `adapter` makes the config of new adapters for the bare model, and `start` has their values. `packed` keeps the
    frozen weights quantized in memory. `frozen` has the patterns of `--freeze`. `budget` is for `offload="auto"`.
    """
    packed = packed or blueprint.packed
    trainable = trainable and options.offload is None and not (packed and not adapter and not blueprint.adapter)
    if trainable and options.dtype == torch.float16:
        raise ShardwrightError("training in float16 needs loss scaling, which we lack; use bfloat16 or float32")
    if options.keeps_quantized:
        keeping.verify(blueprint)
    rounds = (options.keeps_quantized or not trainable) and not random_init
    roundings = activations.wanted(blueprint) if rounds else {}
    result = model = blueprint.build(options.dtype)
    control.together("sw.load", lambda: verify_layout(ModelSpec.of(model), options.layout))
    config = (
        blueprint.adapter.config if blueprint.adapter else lora.for_task(model, adapter(model)) if adapter else None
    )
    if random_init:
        whole = blueprint.build(torch.float32, whole=True)
        checkpoint = Checkpoint.of_seed("sw.load", model, whole, blueprint.config.dtype or torch.float32)
    else:
        checkpoint = open_checkpoint(blueprint, model)
    if absent := [name for name, _ in model.named_parameters() if name not in checkpoint.verdict.dtypes]:
        raise ShardwrightError(f"the weights of {blueprint.source.name} lack {some(absent)}; use a complete checkpoint")
    initial.fill_buffers(model, job.join().device)
    origin = replace(origin_of(blueprint, checkpoint), compute=options.dtype)
    if not random_init:
        origin.sources = {name: x for name, x in checkpoint.tensors.items() if not is_quantized(x)}
    origin.sources |= _settle_buffers(model, checkpoint)
    setattr(model, ORIGIN, origin)
    formats = keeping.adopt(origin, blueprint, checkpoint) if options.keeps_quantized else {}
    of_experts = expert_inputs.find(model, blueprint, checkpoint, options.keeps_quantized) if rounds else {}
    if config is not None and not random_init:
        origin.fingerprint = _verify_base(blueprint, Fingerprint.of(model, checkpoint.tensors))
    kind, byte_layouts = quantized.apply(ModelSpec.of(model), checkpoint, packed, origin.name)
    origin.packed = kind if kind == quantized.NF4 else None
    if config is not None:
        result = _adapt(model, config, blueprint, options)
        if trainable:
            peft.verify_trainable(model)
        adapter_values.give(result, checkpoint, blueprint.adapter or start)
    if trainable and blueprint.holds_towers and not any(p.requires_grad for p in towers.parameters(model).values()):
        raise ShardwrightError("the adapter has no layer in the towers, so they cannot be trained; target theirs too")
    if not trainable:
        model.requires_grad_(False)

    # What is frozen before the layout is stored in the compute type, so only what that type holds exactly is.
    later, dtypes = freezing.matching(model, frozen), checkpoint.verdict.dtypes
    for name in (name for name in later if dtypes[name] == options.dtype and name not in formats):
        model.get_parameter(name).requires_grad_(False)
    state = _lay_out_and_fill("sw.load", result, checkpoint, options, byte_layouts, budget)
    for param in (param for param in state.params if param.name in later):
        param.parameter.requires_grad_(False)
    if state.spec.towers:
        on_host = options.cpu_offload or options.offload is not None
        state.towers.read_aside = partial(
            read_towers, blueprint, options.dtype, checkpoint if random_init else None, on_host
        )
    if formats:
        keeping.install(state, checkpoint, formats)
    activations.install(model, roundings, checkpoint.activations, state.mesh.tensor)
    expert_inputs.install(state, of_experts)
    return result


def _lay_out_and_fill(
    call: str,
    wrapper: Any,
    checkpoint: Checkpoint,
    options: Options,
    byte_layouts: Mapping[str, ByteLayout] | None = None,
    budget: offload.Budget = None,
    reuse: bool = False,
) -> ParallelState:
    """With `reuse`, a parameter that is already as the layout wants it stays the same object."""
    model, blanks = peft.unwrapped(wrapper), []
    offloaded = offload_parameters(call, model, checkpoint, options.offload, budget) if options.offload else {}
    state = lay_out(ModelSpec.of(model), options, byte_layouts=None if offloaded else byte_layouts)
    for param in (param for param in state.params if not isinstance(param, QuantizedParam)):
        if offloaded:
            param.store(offloaded[param.name])
            continue
        is_placed = (param.parameter.dtype, param.parameter.device) == (param.codec.stored, param.home)
        if not (reuse and is_placed and state.mesh.device_mesh is None):
            param.store(param.empty(param.local_shape))
        blanks.append(Piece(param.name, param.shape, param.box, private.local(param.parameter)))
    checkpoint.fill(call, blanks + saved_buffers(model))
    if byte_layouts and not offloaded:
        quantized.fill(state, checkpoint)
    direct.install(state)
    if wrapper is not model:
        direct.guard_peft(state, wrapper)
    return state


def _settle_buffers(model: nn.Module, checkpoint: Checkpoint) -> dict[str, files.Readable]:
    """Gives buffers the types that transformers loads them in. Returns the stored values of those that lose digits."""
    exact = []
    for piece in saved_buffers(model):
        path, _, leaf = piece.name.rpartition(".")
        if piece.local.is_floating_point() and internals.needs_float32(model, piece.name):
            private.buffer_slots(model.get_submodule(path))[leaf] = piece.local.float()
        elif not holds(piece.local.dtype, stored := checkpoint.verdict.dtypes.get(piece.name, piece.local.dtype)):
            exact.append(Piece.whole(piece.name, torch.empty(piece.shape, dtype=stored, device="cpu")))
    checkpoint.fill("sw.load", exact)
    return {piece.name: files.InMemory(piece.local) for piece in exact}


def origin_of(blueprint: Blueprint, checkpoint: Checkpoint) -> Origin:
    """Records what a save will need in order to write the model back as its source had it."""
    source, verdict, name = blueprint.source, checkpoint.verdict, blueprint.base_name
    found = Origin(source.folder, verdict.dtypes, verdict.keys, checkpoint.unused, blueprint.own_tokenizer, name)
    with suppress(TypeError, ValueError):  # a Python caller may have passed objects
        found.overrides = json.loads(json.dumps(blueprint.overrides))
    return found


def _adapt(model: Any, config: Any, blueprint: Blueprint, options: Options) -> Any:
    wrapper = lora.inject(model, config)
    peft.verify(model, options.layout.tensor > 1)
    peft.configs(model)["default"].base_model_name_or_path = getattr(model, ORIGIN).name
    log.info(lora.describe(model))
    if blueprint.growth:  # no adapter could teach a new token
        for weight in lora.vocabulary_weights(model, blueprint.growth.stored).values():
            weight.requires_grad_()
    return wrapper


def _verify_base(blueprint: Blueprint, fingerprint: Fingerprint) -> Fingerprint:
    """An adapter means nothing on other weights. Whoever names another base beside it may know better."""
    if blueprint.adapter and fingerprint.contradicts(Fingerprint.stored(blueprint.adapter.base)):
        text = f"{blueprint.adapter.source.name} was trained on other weights than {blueprint.source.name} has now"
        if blueprint.is_adapters_base or blueprint.adapter.config.base_model_name_or_path == blueprint.base_name:
            raise ShardwrightError(f"{text}; put that model back, or correct the base in its adapter_config.json")
        log.warning(text)
    return fingerprint


def layer_of(name: str) -> str | None:
    """Returns the numbered layer that a tensor is in, such as `model.layers.3`."""
    found = re.match(r".*?\.\d+(?=\.)", name)
    return found.group() if found else None


def offload_parameters(
    call: str, model: nn.Module, checkpoint: Checkpoint, where: str, budget: offload.Budget
) -> dict[str, Tensor]:
    """Loads each parameter whole, onto the device, into the host's shared memory or as a view of its file.

    A layer's weights stay together. Those outside the layers, which every token needs, get the best place first.
    """
    likes = {name: p.detach() for name, p in model.named_parameters()}
    sizes: Counter[str] = Counter({"": 0})
    for name, like in likes.items():
        sizes[layer_of(name) or ""] += like.nbytes
    places = offload.choose(call, where, +sizes, budget)
    return checkpoint.offloaded(call, likes, {name: places.get(layer_of(name) or "", "device") for name in likes})


def parallelize(model: Any, options: Options) -> None:
    """Shards a model that is in memory, in place, broadcasting its weights from rank 0."""
    peft.verify(model, options.layout.tensor > 1)
    if any(parameter.requires_grad for parameter in model.parameters()):
        peft.verify_trainable(model)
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
    checkpoint = Checkpoint.of_model(model, broadcast=True)
    values: dict[str, Any] = checkpoint.tensors
    dtypes = {peft.plain_name(name): x.dtype for name, x in values.items() if not peft.adapter_of(name)}
    origin = Origin(hub.locate_cached(model.config.name_or_path), dtypes, name=model.config.name_or_path)
    origin.compute = options.dtype
    if peft.configs(model):
        origin.fingerprint = Fingerprint.of(model, values)
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    for name in frozen if job.rank() == 0 else ():  # they are stored in the compute type from here on
        if not peft.adapter_of(name) and not holds(options.dtype, values[name].dtype):
            origin.sources[peft.plain_name(name)] = files.InMemory(values[name].like.cpu())
    setattr(model, ORIGIN, origin)
    keys.declare_ties(model)
    device = job.join().device
    initial.fill_buffers(model, device)
    for module in model.modules():
        slots = private.buffer_slots(module)
        slots.update({name: buffer.to(device) for name, buffer in slots.items() if buffer is not None})
    originals = list(model.parameters())
    _lay_out_and_fill("sw.parallelize", wrapper, checkpoint, options, reuse=True)
    guards.retire(originals, model)


def saved_buffers(model: nn.Module) -> list[Piece]:
    """Returns the buffers that are in the state dict, each as one whole piece."""
    state: dict[str, Tensor] = model.state_dict()
    return [Piece.whole(name, buffer) for name, buffer in model.named_buffers() if name in state]
