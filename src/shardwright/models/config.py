"""Writes a model's config.json, so that it is true, and so that whatever read the source's can read it."""

import copy
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from shardwright.weights.quantized.scheme import Scheme

# Of how the source was stored or served, which is not how we store it.
DROPPED = ("quantization_config", "compression_config", "transformers_weights")


def write(model: Any, source: Path | None, folder: Path, dtype: torch.dtype, scheme: Scheme | None = None) -> None:
    """Writes config.json with the model's class and `dtype`, keeping the older keys of the one in `source`."""
    config = copy.deepcopy(model.config)
    if scheme:
        config.quantization_config, dtype = scheme.config, scheme.declared_type(dtype)
    config.architectures = [_own_class(model).__name__]
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        if part is not None:
            part.dtype = dtype
    _restore_router_switch(config, source)
    config.save_pretrained(folder)
    if source is None:
        return
    plain = json.loads((folder / "config.json").read_text())
    with suppress(Exception):  # whatever the family's config class makes of the older keys
        before = json.loads((source / "config.json").read_text())
        fuller = _with_older_keys(plain, before, config.to_dict())
        ours, theirs = (type(config).from_dict(copy.deepcopy(values)).to_dict() for values in (plain, fuller))
        if before["model_type"] == plain["model_type"] and _covers(theirs, ours):
            (folder / "config.json").write_text(json.dumps(fuller, indent=2, sort_keys=True) + "\n")


def _restore_router_switch(config: Any, source: Path | None) -> None:
    """Leaves `output_router_logits` on only if the source has it on. It is for training, and breaks generation."""
    stored: dict[str, Any] = {}
    with suppress(OSError, ValueError, TypeError):
        stored = json.loads((source / "config.json").read_bytes())  # type: ignore[operator]
    for part, before in ((config, stored), (config.get_text_config(), stored.get("text_config") or stored)):
        if getattr(part, "output_router_logits", False) and not before.get("output_router_logits"):
            part.output_router_logits = False


def _own_class(model: Any) -> type:
    """`fully_shard` gives a model a class of its own making, which no loader knows."""
    return next(kind for kind in type(model).__mro__ if not kind.__module__.startswith("torch."))


def _with_older_keys(now: dict[str, Any], before: dict[str, Any], whole: dict[str, Any]) -> dict[str, Any]:
    """transformers 5 folds some keys into others. Version 4, and servers on it, would take defaults in silence."""
    rope = whole.get("rope_parameters") or {}
    widest = rope.get("full_attention", rope)
    scaling = {key: value for key, value in widest.items() if key not in ("rope_theta", "partial_rotary_factor")}
    true = {
        "torch_dtype": now.get("dtype"),
        **dict.fromkeys(("rope_theta", "rotary_emb_base"), widest.get("rope_theta")),
        "rope_scaling": None if scaling.get("rope_type", "default") == "default" else scaling,
    }
    made = dict(now)
    for key, value in before.items():
        if isinstance(value, dict) and isinstance(now.get(key), dict) and "model_type" in now[key]:
            made[key] = _with_older_keys(now[key], value, whole[key])
        elif key not in now and key not in DROPPED and not key.startswith("_"):
            made[key] = true[key] if key in true and (widest or key == "torch_dtype") else whole.get(key, value)
    if made.get("rope_scaling") and "rope_theta" not in made and "rope_theta" in widest:
        made["rope_theta"] = widest["rope_theta"]  # `rope_scaling` is read in place of `rope_parameters`
    return made


def _covers(wider: Any, values: Any) -> bool:
    if isinstance(values, dict) and isinstance(wider, dict):
        return all(key in wider and _covers(wider[key], value) for key, value in values.items())
    return bool(wider == values)
