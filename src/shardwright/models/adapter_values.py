"""The values that a model's adapters start from: peft's first ones, or a folder's. Each rank has them whole."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError, brief, some
from shardwright.families import peft, towers
from shardwright.families.internals import Conv1D
from shardwright.families.spec import ModelSpec
from shardwright.models import lora
from shardwright.models.adapter import Adapter, library
from shardwright.models.checkpoint import Checkpoint
from shardwright.runtime import private, seeds
from shardwright.runtime.comm import control, job
from shardwright.weights import files
from shardwright.weights.files import Readable

PREFIX, COPY = "base_model.model.", ".modules_to_save.default"


def give(wrapper: Any, checkpoint: Checkpoint, start: Adapter | Mapping[str, Readable] | None) -> None:
    """Adds the adapters' values to `checkpoint`, and renames its other tensors as peft has. All ranks call it."""
    model, tensors, dtypes = peft.unwrapped(wrapper), checkpoint.tensors, checkpoint.verdict.dtypes
    seed = control.gather("sw.load", seeds.draw())[0] if start is None else None

    def find() -> Mapping[str, Readable]:
        if checkpoint.broadcast and job.rank():
            return {}
        if start is None:
            with seeds.seeded(seed, torch.device("cpu")):
                return _first(model, tensors)
        return _stored(wrapper, start) if isinstance(start, Adapter) else start

    values = control.together("sw.load", find)
    kinds = control.from_first("sw.load", lambda: {name: source.dtype for name, source in values.items()})
    setattr(model, lora.REPLACED, {name for name in kinds if not peft.adapter_of(name)})
    old = {name: peft.plain_name(name) for name in model.state_dict() if not peft.adapter_of(name)}
    checkpoint.tensors = {name: tensors[key] for name, key in old.items() if key in tensors} | dict(values)
    checkpoint.verdict.dtypes = {name: dtypes[key] for name, key in old.items() if key in dtypes} | kinds


def _unset(model: Any, copies: bool) -> dict[str, Tensor]:
    """Gives the adapters memory on the host, full of NaN."""
    made, blanks = {}, dict[Tensor, nn.Parameter]()  # tied parameters stay one
    for name, like in model.state_dict(keep_vars=True).items():
        if peft.adapter_of(name) and (copies or COPY not in name):
            path, _, leaf = name.rpartition(".")
            if leaf in (slots := private.parameter_slots(model.get_submodule(path))):
                blank = torch.full(like.shape, torch.nan, dtype=torch.float32, device="cpu")
                slots[leaf] = like = blanks.setdefault(like, nn.Parameter(blank, like.requires_grad))
            made[name] = like.detach()
    return made


@torch.no_grad()
def _first(model: Any, tensors: Mapping[str, Readable]) -> dict[str, Readable]:
    own, how = _unset(model, copies=False), peft.configs(model)["default"].init_lora_weights
    for name, layer in model.named_modules():
        if not hasattr(layer, "lora_A"):
            continue
        if how is False:
            for part in (*layer.lora_A.values(), *layer.lora_B.values()):
                part.reset_parameters()
            for factor in (*layer.lora_embedding_A.values(), *layer.lora_embedding_B.values()):
                factor.normal_()
        layer.reset_lora_parameters("default", how)
        for magnitude in layer.lora_magnitude_vector.values():  # DoRA's starts as the norm of each output's weights
            weight = files.read(tensors[peft.plain_name(f"{name}.weight")]).float()
            weight = weight.T if isinstance(peft.plain(layer), Conv1D | nn.Embedding) else weight
            for a, b in peft.factors(layer):
                weight = weight + layer.scaling["default"] * b.weight @ a.weight
            magnitude.weight.copy_(weight.norm(dim=1))
    copied = {name: tensors[name.replace(COPY, "")] for name in model.state_dict() if COPY in name}
    return {name: files.InMemory(x) for name, x in own.items()} | copied


def _stored(wrapper: Any, adapter: Adapter) -> dict[str, Readable]:
    """peft matches the keys, since it also converts those that it wrote for transformers 4."""
    model, name = peft.unwrapped(wrapper), adapter.source.name
    own, state = _unset(model, copies=True), model.state_dict()
    stored = files.open_tensors([adapter.file])
    by_key = {peft.stored_name(key): key for key in state}
    by_key |= {peft.stored_name(peft.plain_name(key)): key for key in state if not peft.adapter_of(key)} | by_key
    shorter = {towers.text_only_name(key): key for key in by_key}
    stored = {key if key in by_key else shorter.get(key, key): source for key, source in stored.items()}
    replaced = {by_key[key]: stored.pop(key) for key in list(stored) if key in by_key and by_key[key] not in own}
    if odd := [key for key, source in replaced.items() if source.shape != state[key].shape]:
        raise ShardwrightError(
            f"{name} has another shape of {odd[0]} than its base; name the base that it was made for"
        )
    tensors = {key: files.read(source) for key, source in stored.items()}
    for other, first in (map(peft.stored_name, names) for names in peft.ties(model).items()):
        if first in tensors:  # a file may hold a tied tensor once
            tensors.setdefault(other, tensors[first])
    try:
        with warnings.catch_warnings(action="ignore"):
            unexpected = library().set_peft_model_state_dict(wrapper, tensors).unexpected_keys
    except (RuntimeError, KeyError, ValueError) as error:
        reason = brief(error) if isinstance(error, KeyError) else str(error).strip().splitlines()[-1].strip()[:300]
        raise ShardwrightError(
            f"{name} does not fit this model ({reason}); name the base that it was made for"
        ) from None
    aside = ModelSpec.of(model).towers
    unexpected = [key for key in unexpected if not (adapter.is_cut or towers.holds(aside, key))]
    if faults := unexpected + [key for key, x in own.items() if x.isnan().any()]:
        fault = "has" if unexpected else "lacks"
        raise ShardwrightError(
            f"{name} does not fit this model: it {fault} {some(faults, 2)}; name the base that it was made for"
        )
    return {key: files.InMemory(x) for key, x in own.items()} | replaced
