"""`with sw.offloaded():` makes `from_pretrained` load one copy for all of a host's ranks, for any model class."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial, wraps
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from shardwright.errors import ShardwrightError, some
from shardwright.models import saving
from shardwright.models.blueprint import read_generation
from shardwright.models.checkpoint import Checkpoint
from shardwright.models.loading import ORIGIN, Origin, offload_parameters, saved_buffers
from shardwright.parallel import direct
from shardwright.parallel.anatomy import swapped
from shardwright.runtime import accelerators, control, devices, job, private, seeds, transfer
from shardwright.runtime.collectives import Pending
from shardwright.runtime.lazy import brought
from shardwright.runtime.logs import log
from shardwright.weights import files, hub, initial, packed

CALL = "from_pretrained"
# These change how transformers loads, and not what it loads.
HARMLESS = (
    *(
        "low_cpu_mem_usage",
        "offload_folder",
        "offload_state_dict",
        "offload_buffers",
        "use_safetensors",
        "weights_only",
    ),
    *(
        "trust_remote_code",
        "code_revision",
        "adapter_kwargs",
        "name_or_path",
        "_from_auto",
        "_from_pipeline",
        "_commit_hash",
    ),
)


@contextmanager
def offloaded() -> Iterator[None]:
    job.join()
    with patch.object(PreTrainedModel, "from_pretrained", classmethod(_from_pretrained)):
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
    if unknown := [key for key, value in options.items() if value and key not in HARMLESS] + [
        "positional arguments"
    ] * bool(args):
        raise ShardwrightError(
            f"from_pretrained under sw.offloaded() does not take {some(unknown)}; load that model outside it"
        )
    config = copy.deepcopy(config)
    config.name_or_path = str(name)
    if quantization := vars(config).pop("quantization_config", None):
        packed.verify_readable(source.name, quantization)
    paths = control.once_a_host(CALL, source.weight_files)
    dtype = asked or config.dtype or control.from_first(CALL, lambda: _first_float(paths))
    with torch.device("meta"):
        model = kind._from_config(config, dtype=dtype, **built_with).eval().requires_grad_(False)
    for pattern in model._get_dtype_plan(dtype):
        for key, parameter in model.named_parameters():
            parameter.data = parameter.data.float() if pattern in key else parameter.data

    checkpoint = Checkpoint.open(CALL, model, lambda: paths, broadcast=False)
    verdict = checkpoint.verdict
    if verdict.misshapen:
        raise ShardwrightError(f"the weights of {name} do not fit its config: {verdict.complaint(unexpected=False)}")
    checkpoint.untie(model)
    if absent := [key for key, _ in model.named_parameters() if key not in verdict.dtypes]:
        log.warning(f"{name} lacks {some(absent)}, which are newly initialised")
        with seeds.seeded(control.gather(CALL, seeds.draw())[0], torch.device("cpu")):
            fresh = initial.compute(model, absent, torch.device("cpu"))
        checkpoint.tensors = {**checkpoint.tensors, **{key: files.InMemory(value) for key, value in fresh.items()}}
        verdict.dtypes |= {key: value.dtype for key, value in fresh.items()}
    initial.fill_buffers(model, job.join().device)
    for key, tensor in offload_parameters(CALL, model, checkpoint, place, budget).items():
        old, new = model.get_parameter(key), nn.Parameter(tensor, requires_grad=False)
        for slots in map(private.parameter_slots, model.modules()):
            slots.update({leaf: new for leaf, parameter in slots.items() if parameter is old})
    checkpoint.fill(CALL, saved_buffers(model))
    if model.can_generate():
        model.generation_config = read_generation(source) or model.generation_config
    setattr(model, ORIGIN, Origin(source.folder, {}, verdict.keys))
    _Courier(model).install()
    model.save_pretrained = partial(_save_pretrained, model, Counter())
    return model


def _first_float(paths: list[Path]) -> torch.dtype:
    return next(source.dtype for source in files.open_tensors(paths[:1]).values() if source.dtype.is_floating_point)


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


class _Courier:
    """Brings each block's weights to the device while it runs, and starts on the next block's."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._device = model, job.join().device
        self._units = list(self._find(model))
        self._coming: dict[int, Pending[list[Tensor]]] = {}

    def _find(
        self, module: nn.Module, is_block: bool = False
    ) -> Iterator[tuple[nn.Module, list[tuple[nn.Module, str]]]]:
        owners = module.modules() if is_block else [module]
        if slots := [(owner, leaf) for owner in owners for leaf, _ in owner.named_parameters(recurse=False)]:
            yield module, slots
        for child in () if is_block else module.children():
            yield from self._find(child, isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList))

    def install(self) -> None:
        for index, (module, _) in enumerate(self._units):
            module.forward = wraps(module.forward)(partial(self._run, index, module.forward))  # type: ignore[method-assign]
        for module in self._model.modules():
            if isinstance(module, PreTrainedModel):
                direct.report_device(module, self._device)
                module.register_forward_pre_hook(
                    lambda _, args, kwargs: self._on_device((args, kwargs)), with_kwargs=True
                )

    def _on_device(self, x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(self._on_device, x))
        if type(x) is dict:
            return {key: self._on_device(value) for key, value in x.items()}
        return x.to(self._device) if isinstance(x, Tensor) else x

    def _start(self, index: int) -> Pending[list[Tensor]]:
        parameters = [getattr(*slot) for slot in self._units[index][1]]
        return transfer.in_background(lambda: [brought(p, self._device, p.dtype) for p in parameters], self._device)

    def _run(self, index: int, forward: Any, *args: Any, **kwargs: Any) -> Any:
        module, slots = self._units[index]
        values = (self._coming.pop(index, None) or self._start(index)).wait()
        # Only within a list of blocks is the next one sure to run now, before anyone could update its weights.
        follows = (
            index + 1 < len(self._units) and type(self._units[index + 1][0]) is type(module) and any(module.children())
        )
        self._coming = {index + 1: self._start(index + 1)} if follows else {}
        with swapped(dict(zip(slots, values, strict=True))):
            return forward(*self._on_device(args), **self._on_device(kwargs))
