"""`with sw.offloaded():` makes `from_pretrained` load one copy for all of a host's ranks, for any model class."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shardwright.config.layout import Layout
from shardwright.errors import ShardwrightError, some
from shardwright.families import internals
from shardwright.families.hooks import swapped
from shardwright.models import saving
from shardwright.models.blueprint import Blueprint, read_generation
from shardwright.models.checkpoint import Checkpoint
from shardwright.models.loading import offload_parameters, saved_buffers
from shardwright.models.origin import ORIGIN, Origin
from shardwright.parallel.compat import direct
from shardwright.parallel.fsdp.unit import Prefetcher, Unit, Units
from shardwright.parallel.mesh import Mesh
from shardwright.parallel.param import Codec, Param, Placement
from shardwright.runtime import accelerators, devices, private
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.runtime.patching import replace_attributes, wrap_forward
from shardwright.weights import files, hub, initial
from shardwright.weights.quantized.scheme import Scheme

CALL = "from_pretrained"
# These change how transformers loads, and not what it loads.
HARMLESS = """low_cpu_mem_usage offload_folder offload_state_dict offload_buffers use_safetensors weights_only
trust_remote_code code_revision adapter_kwargs name_or_path _from_auto _from_pipeline _commit_hash""".split()


@contextmanager
def offloaded() -> Iterator[None]:
    """Replaces transformers' `from_pretrained` by one that offloads the weights, and fetches them block by block."""
    job.join()
    with replace_attributes(PreTrainedModel, from_pretrained=classmethod(_from_pretrained)):
        yield


def _place(device_map: Any) -> str:
    name = "cpu" if device_map is None else str(device_map)
    place = "device" if name in (*accelerators.KNOWN, str(job.join().device)) and name != "cpu" else name
    if place not in ("device", "cpu", "disk", "auto"):
        raise ShardwrightError(f"device_map is {device_map!r}; under sw.offloaded() use cuda, cpu, disk or auto")
    return place


def _from_pretrained(kind: Any, pretrained_model_name_or_path: str | Path, *args: Any, **options: Any) -> Any:
    name = pretrained_model_name_or_path
    place, budget = _place(options.pop("device_map", None)), options.pop("max_memory", None)
    asked = devices.parse_dtype(options.pop("dtype", None) or options.pop("torch_dtype", None))
    revision, config = options.pop("revision", None), options.pop("config", None)
    access: dict[str, Any] = {
        key: options.pop(key) for key in ("token", "cache_dir", "local_files_only") if key in options
    }
    built_with = {key: options.pop(key) for key in ("attn_implementation", "experts_implementation") if key in options}
    source = control.once_a_host(CALL, lambda: hub.locate(name, revision, access=access))
    options = {key: value for key, value in options.items() if key not in HARMLESS and value is not None}
    if config is None:
        config, options = kind.config_class.from_pretrained(source.folder, return_unused_kwargs=True, **options)
    unknown = [key for key, value in options.items() if value and key not in HARMLESS]
    if args:
        unknown.append("positional arguments")
    if unknown:
        raise ShardwrightError(
            f"from_pretrained under sw.offloaded() does not take {some(unknown)}; load that model outside it"
        )
    config = copy.deepcopy(config)
    config.name_or_path = str(name)
    (scheme := Scheme.taken_from(config)).verify(source.name)
    paths = control.once_a_host(CALL, source.weight_files)
    dtype = asked or config.dtype or control.from_first(CALL, lambda: _first_float(paths))
    generation = read_generation(source) if kind.can_generate() else None
    blueprint = Blueprint(source, config, generation, False, False, scheme, model_class=kind)
    model = blueprint.build(dtype, whole=True, **built_with).requires_grad_(False)
    for key, parameter in model.named_parameters():
        if internals.loads_in_float32(model, key, dtype):
            parameter.data = parameter.data.float()

    checkpoint = Checkpoint.of_files(CALL, model, lambda: paths, broadcast=False, scheme=scheme)
    verdict = checkpoint.verdict
    if verdict.misshapen:
        raise ShardwrightError(f"the weights of {name} do not fit its config: {verdict.complaint(unexpected=False)}")
    checkpoint.untie(model)
    if absent := [key for key, _ in model.named_parameters() if key not in verdict.dtypes]:
        log.warning(f"{name} lacks {some(absent)}, which are newly initialised")
        checkpoint.initialize(CALL, model, absent)
    initial.fill_buffers(model, job.join().device)
    for key, tensor in offload_parameters(CALL, model, checkpoint, place, budget).items():
        old, new = model.get_parameter(key), nn.Parameter(tensor, requires_grad=False)
        for slots in map(private.parameter_slots, model.modules()):
            slots.update({leaf: new for leaf, parameter in slots.items() if parameter is old})
    checkpoint.fill(CALL, saved_buffers(model))
    setattr(model, ORIGIN, Origin(source.folder, {}, verdict.keys))
    fetch_on_use(model)
    model.save_pretrained = partial(_save_pretrained, model, Counter())
    return model


def _first_float(paths: list[Path]) -> torch.dtype:
    kinds = (source.dtype for source in files.open_tensors(paths[:1]).values())
    return next(kind for kind in kinds if kind.is_floating_point and kind.itemsize > 1)


def _save_pretrained(model: Any, saves: Counter[str], save_directory: str | Path, **_: Any) -> None:
    """Rank 0 has every weight at hand, so it may call this alone. Any other rank that calls it waits for rank 0."""
    saves[str(save_directory)] += 1
    key, failure = f"saved {save_directory} {saves[str(save_directory)]}", ""
    if job.rank() == 0:
        try:
            with job.alone():
                saving.save(model, Path(save_directory), None)
        except ShardwrightError as error:
            failure = str(error)
        if job.size() > 1:
            private.default_store().set(key, failure)
    else:
        private.default_store().wait([key], timedelta(days=1))
        failure = private.default_store().get(key).decode()
    if failure:
        raise ShardwrightError(failure)


def fetch_on_use(model: nn.Module) -> None:
    """Makes each block, and each other module with parameters, bring its weights to the device for its forward."""
    with job.alone():
        mesh = Mesh(Layout(), zero=0)
    modules, units = [], Units()

    def find(module: nn.Module, is_block: bool) -> None:
        owners = module.modules() if is_block else [module]
        slots = [(owner, leaf, p.dtype) for owner in owners for leaf, p in owner.named_parameters(recurse=False)]
        if params := [
            Param(leaf, [(owner, leaf)], Placement(), Codec(t, t), mesh, offloaded=True) for owner, leaf, t in slots
        ]:
            modules.append(module)
            units.append(Unit(params, reshard_after_forward=False))
        if not is_block:
            for child in module.children():
                find(child, isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList))

    def on_device(x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(on_device, x))
        if type(x) is dict:
            return {key: on_device(value) for key, value in x.items()}
        return x.to(mesh.device) if isinstance(x, Tensor) else x

    def run(index: int, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        # Only within a list of blocks is the next one sure to run now, before anyone could update its weights.
        module, following = modules[index], modules[index + 1 : index + 2]
        follows = list(map(type, following)) == [type(module)] and any(module.children())
        with swapped(prefetcher.unshard(index, prefetch=follows)[1]):
            return forward(*on_device(args), **on_device(kwargs))

    with job.alone():
        find(model, is_block=False)
    prefetcher = Prefetcher(units)
    for index, module in enumerate(modules):
        wrap_forward(module, partial(run, index))
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            direct.report_device(module, mesh.device)
            module.register_forward_pre_hook(lambda *_: prefetcher.close())  # an earlier forward may have stopped short
            module.register_forward_pre_hook(lambda _, args, kwargs: on_device((args, kwargs)), with_kwargs=True)
