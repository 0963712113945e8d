"""A training checkpoint to a model folder, in one process and a tensor at a time."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from shardwright.errors import ShardwrightError
from shardwright.families import peft
from shardwright.models import loading, lora, saving, vocabulary
from shardwright.models.blueprint import Blueprint
from shardwright.runtime import devices, private
from shardwright.runtime.memory.lazy import LazyTensor
from shardwright.step.state.folder import Folder
from shardwright.weights import files, hub, shards, writing


@dataclass(frozen=True)
class Report:
    out: str
    adapter: bool


def export(path: str, out: str, dtype: str | None, merge: bool, overwrite: bool, trust_remote_code: bool) -> Report:
    found, target, kind = Folder.open(Path(path).expanduser()), Path(out).expanduser(), devices.parse_dtype(dtype)
    writing.verify_writable(target)
    if writing.holds_model(target) and not overwrite:
        raise ShardwrightError(f"{out} already holds a model; choose another --out, or pass --overwrite")
    found.verify(list(found.record["files"]))
    stored = shards.open_all(found.path, found.record["files"], found.record["shapes"])
    tensors = {name.removeprefix("model."): x for name, x in stored.items() if name.startswith("model.")}
    adapted = any(map(peft.adapter_of, tensors))
    if adapted and not merge:
        with writing.staged(target) as folder:
            saving.copy_files(found.path, folder, *hub.COMPANIONS, "generation_config.json", "**/adapter_config.json")
            lora.write_weights({name: files.read(x).to(kind or x.dtype) for name, x in tensors.items()}, folder)
        return Report(out, True)
    blueprint = Blueprint.read(found.path, None, trust_remote_code)
    if adapted:
        config = lora.read_config(found.path)
        base = Blueprint.read(config.base_model_name_or_path, config.revision, trust_remote_code)
        if blueprint.vocabulary > base.vocabulary:
            base = vocabulary.resized(base, blueprint.vocabulary, {})
        options = loading.options("fsdp", None, torch.float32, offload="disk")
        model = loading.load(base, options, adapter=lambda _: config, adapter_values=tensors)
        model.config, model.generation_config = blueprint.config, blueprint.generation or model.generation_config
        getattr(model, loading.ORIGIN).folder = found.path  # which has the run's tokenizer
    else:
        model = blueprint.build(torch.float32)
        _point_at(model, tensors)
        source = found.record["source"]
        dtypes = {name: getattr(torch, text) for name, text in source["dtypes"].items()}
        setattr(model, loading.ORIGIN, loading.Origin(found.path, dtypes, source["keys"]))
    saving.save(model, target, kind, merge=adapted)
    return Report(out, False)


def _point_at(model: nn.Module, tensors: dict[str, files.Readable]) -> None:
    """A tied tensor is stored under its first name alone."""
    for name in model.state_dict():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        is_buffer = leaf in private.buffer_slots(module)
        slots = private.buffer_slots(module) if is_buffer else private.parameter_slots(module)
        lazy = LazyTensor(tensors[name]) if name in tensors else None  # type: ignore[arg-type]
        slots[leaf] = lazy if is_buffer or lazy is None else nn.Parameter(lazy, requires_grad=False)
