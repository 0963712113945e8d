"""Turns a training checkpoint, an adapter or a model into a model folder, in one process and a tensor at a time."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import nn

from shardwright.checkpoint import folder as folder_of
from shardwright.checkpoint.folder import Folder
from shardwright.config.train import ExportOptions
from shardwright.errors import ShardwrightError
from shardwright.families import peft, towers
from shardwright.families.spec import ModelSpec
from shardwright.formats import stochastic
from shardwright.models import keeping, loading, lora, overrides, saving
from shardwright.models.adapter import Adapter, header, read_config
from shardwright.models.blueprint import Blueprint
from shardwright.models.card import Card
from shardwright.models.origin import Origin
from shardwright.models.outputs import Outputs
from shardwright.models.precision import Precision
from shardwright.runtime import devices, model_files, output, paths
from shardwright.runtime.memory.lazy import LazyTensor
from shardwright.runtime.progress import announced
from shardwright.weights import files, hub, keys, shards
from shardwright.weights.pieces import Piece


@dataclass(frozen=True)
class Report:
    """What `export` wrote: its folder, and whether that holds an adapter or a whole model."""

    out: str
    adapter: bool


def export(options: ExportOptions) -> Report:
    """Exports a checkpoint, an adapter or a model to the folder `--out`. With `--merge`, an adapter joins its base."""
    path, out, merge, trust_remote_code = options.checkpoint, options.out, options.merge, options.trust_remote_code
    kind, given = devices.parse_dtype(options.dtype), paths.given(path)
    has_config = (given / "adapter_config.json").is_file() or (given / "config.json").is_file()
    is_hub_id = re.fullmatch(r"\w[\w.-]*/(?!checkpoint-)[\w.-]+", path) and not given.parent.exists()
    found = None if is_hub_id or (has_config and not folder_of.is_ours(given)) else Folder.open(given)
    with output.owning(paths.given(out), options.overwrite) as owner:
        owner.verify_vacant()
        if found is None:
            card = _card(Card.of_source(hub.locate(path).folder), options)
            return Report(out, _export_published(path, owner, kind, merge, trust_remote_code, card))
        extra = found.values()["extra"]
        kept = extra.get("shardwright.train", {}).get("card", {}) if isinstance(extra, dict) else {}
        return Report(out, _export(found, owner, kind, merge, trust_remote_code, _card(Card(**kept), options)))


def _card(source: Card, options: ExportOptions) -> Card:
    """It is the same model, so its figures hold."""
    return replace(source.after("export", options, source.relation), figures=source.figures)


@announced("exporting")
def _export_published(
    path: str, owner: output.Owner, kind: torch.dtype | None, merge: bool, trust: bool, card: Card
) -> bool:
    """Exports an adapter, or a model that is to have another type. Returns whether it wrote an adapter."""
    if (adapter := Adapter.at(hub.locate(path))) is None and kind is None:
        raise ShardwrightError(
            f"{path} is neither a training checkpoint nor an adapter; give the folder of one, or to convert a model, "
            "pass --dtype"
        )
    if adapter is not None and not merge:
        overrides.verify_adapter_needs_none(adapter.base.get("overrides", {}))
        with _staged(owner, adapter.source.folder, card) as folder:
            stored = files.open_tensors([adapter.file])
            tensors = {key: stochastic.rounded(files.read(x), kind or x.dtype, key) for key, x in stored.items()}
            (folder / "adapter_model.safetensors").write_bytes(save(tensors, header(adapter.base)))
        return True
    blueprint = Blueprint.read(path, None, trust)
    model = blueprint.build(torch.float32)
    checkpoint = loading.open_merged(blueprint, model, kind)
    tensors_read = {names[0]: checkpoint.tensors[names[0]] for names in keys.ties(model, declared=False)}
    origin = replace(loading.origin_of(blueprint, checkpoint), sources=tensors_read if adapter else {}, card=card)
    saving.write(model, _unread(model, tensors_read), origin, owner.path, kind)
    return False


@contextmanager
def _staged(owner: output.Owner, source: Path, card: Card) -> Iterator[Path]:
    """With all of an adapter's files but its weights."""
    with owner.staged(base=Path(read_config(source).base_model_name_or_path or os.devnull)) as folder:
        others = source.glob("*/adapter_config.json") if folder_of.is_ours(source) else ()
        configs = [f"{file.parent.name}/{file.name}" for file in others if file.parent.name != folder_of.BEST]
        configs += ["adapter_config.json", "generation_config.json"]
        saving.copy_files(source, folder, [*model_files.companions(source), *model_files.own_code(source), *configs])
        card.write(folder)
        yield folder


@announced("exporting")
def _export(
    found: Folder, owner: output.Owner, kind: torch.dtype | None, merge: bool, trust_remote_code: bool, card: Card
) -> bool:
    """Returns whether it wrote an adapter."""
    found.verify(list(found.record["files"]))
    stored = shards.open_all(found.path, found.record["files"], found.record["shapes"])
    tensors = {name.removeprefix("model."): x for name, x in stored.items() if name.startswith("model.")}
    adapted, trained_on = any(map(peft.adapter_of, tensors)), found.record["base"]
    source, compute = found.record["source"], found.compute_type()
    dtypes = {name: getattr(torch, text) for name, text in source["dtypes"].items()}
    origin = Origin(found.path, dtypes, source["keys"], found.carried(), compute=compute)
    if adapted and not merge:
        overrides.verify_adapter_needs_none(trained_on.get("overrides", {}))
        with _staged(owner, found.path, card) as folder:
            saved = {name: Precision(None, origin, kind).convert(name, files.read(x)) for name, x in tensors.items()}
            lora.write_weights(saved, found.record["ties"], folder, trained_on)
        return True
    blueprint = Blueprint.read(found.path, None, trust_remote_code)
    if adapted:
        config = read_config(found.path)
        base = Blueprint.read(
            config.base_model_name_or_path, config.revision, trust_remote_code, trained_on.get("overrides")
        )
        base = replace(base, as_first_released=base.config.model_type != blueprint.config.model_type)
        base = base.with_head(Outputs.of(blueprint.config), renames=True) if blueprint.classifies else base
        aside = ModelSpec.of(base.build(torch.float32)).towers
        base = replace(base, holds_towers=any(towers.holds(aside, name) for name in tensors))
        if blueprint.vocabulary != base.vocabulary:
            base = base.resized(blueprint.vocabulary, {})
        options = loading.options("fsdp", None, torch.float32, offload="disk")
        loaded = loading.load(base, options, adapter=lambda _: config, start=tensors, packed=trained_on.get("packed"))
        model = peft.unwrapped(loaded)
        of_base, pieces = Origin.of(model), saving.first_copies(model)
        found.verify_base(of_base.fingerprint, base.source.name)
        model.config, model.generation_config = (
            blueprint.config,
            blueprint.generation or getattr(model, "generation_config", None),
        )
        # The checkpoint has the run's tokenizer and types.
        origin = replace(of_base, folder=found.path, dtypes=of_base.dtypes | dtypes, compute=compute)
    else:
        model = blueprint.build(torch.float32, whole=True)
        pieces, origin = _unread(model, tensors), keeping.exported(origin, model, blueprint.scheme, tensors)
    saving.write(model, pieces, replace(origin, card=card), owner.path, kind)
    return False


def _unread(model: nn.Module, tensors: dict[str, Any]) -> list[Piece]:
    """The model's tensors as pieces that stay on disk until they are written."""
    return [Piece.whole(name, LazyTensor(tensors[name])) for name in model.state_dict() if name in tensors]
