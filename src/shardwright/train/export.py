"""A training checkpoint to a model folder, in one process and a tensor at a time."""

import os
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from shardwright.families import peft
from shardwright.models import loading, lora, saving, vocabulary
from shardwright.models.blueprint import Blueprint
from shardwright.runtime import devices, output, paths, private
from shardwright.runtime.memory.lazy import LazyTensor
from shardwright.runtime.progress import announced
from shardwright.step.state.folder import Folder
from shardwright.weights import files, hub, shards


@dataclass(frozen=True)
class Report:
    out: str
    adapter: bool


def export(path: str, out: str, dtype: str | None, merge: bool, overwrite: bool, trust_remote_code: bool) -> Report:
    found, kind = Folder.open(paths.given(path)), devices.parse_dtype(dtype)
    with output.owning(paths.given(out), overwrite) as owner:
        owner.verify_vacant()
        return Report(out, _export(found, owner, kind, merge, trust_remote_code))


@announced("exporting")
def _export(found: Folder, owner: output.Owner, kind: torch.dtype | None, merge: bool, trust_remote_code: bool) -> bool:
    """Returns whether it wrote an adapter."""
    found.verify(list(found.record["files"]))
    stored = shards.open_all(found.path, found.record["files"], found.record["shapes"])
    tensors = {name.removeprefix("model."): x for name, x in stored.items() if name.startswith("model.")}
    adapted = any(map(peft.adapter_of, tensors))
    if adapted and not merge:
        with owner.staged(base=Path(lora.read_config(found.path).base_model_name_or_path or os.devnull)) as folder:
            saving.copy_files(found.path, folder, *hub.COMPANIONS, "generation_config.json", "**/adapter_config.json")
            lora.write_weights({name: files.read(x).to(kind or x.dtype) for name, x in tensors.items()}, folder)
        return True
    blueprint = Blueprint.read(found.path, None, trust_remote_code)
    if adapted:
        config = lora.read_config(found.path)
        base = Blueprint.read(config.base_model_name_or_path, config.revision, trust_remote_code)
        if blueprint.vocabulary > base.vocabulary:
            base = vocabulary.resized(base, blueprint.vocabulary, {})
        options = loading.options("fsdp", None, torch.float32, offload="disk")
        model = loading.load(base, options, adapter=lambda _: config, adapter_values=tensors)
        found.verify_base(getattr(model, loading.ORIGIN).fingerprint, base.source.name)
        model.config, model.generation_config = blueprint.config, blueprint.generation or model.generation_config
        getattr(model, loading.ORIGIN).folder = found.path  # which has the run's tokenizer
    else:
        model = blueprint.build(torch.float32)
        _point_at(model, tensors)
        source = found.record["source"]
        dtypes = {name: getattr(torch, text) for name, text in source["dtypes"].items()}
        setattr(model, loading.ORIGIN, loading.Origin(found.path, dtypes, source["keys"]))
    saving.save(model, owner.path, kind, merge=adapted)
    return False


def _point_at(model: nn.Module, tensors: dict[str, files.Readable]) -> None:
    """A tied tensor is stored under its first name alone."""
    for name in model.state_dict():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        is_buffer = leaf in private.buffer_slots(module)
        slots = private.buffer_slots(module) if is_buffer else private.parameter_slots(module)
        lazy = LazyTensor(tensors[name]) if name in tensors else None  # type: ignore[arg-type]
        slots[leaf] = lazy if is_buffer or lazy is None else nn.Parameter(lazy, requires_grad=False)
