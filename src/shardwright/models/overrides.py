"""Changes an entry of a model's config, and what has to change with it."""

import difflib
import re
from typing import Any

from shardwright.errors import ShardwrightError

ROPE = ("rope_parameters", "rope_scaling")  # two names of one thing
ANY_ROPE = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")  # whatever its type


def override(config: Any, name: str, value: Any) -> None:
    """Sets one entry of a config, in place.

    `name` is the outer config's or the text model's, and may lead into an inner config or a dict with dots.
    """
    text, (first, _, rest) = config.get_text_config(), name.partition(".")
    if rest and hasattr(getattr(config, first, None), "get_text_config"):
        override(getattr(config, first), rest, value)
    elif name == "rope_theta":
        if isinstance(value, bool) or not value > 0:
            raise ShardwrightError(f"rope theta is {value}; it must be above zero")
        _rope(config)["rope_theta"] = float(value)
    elif first in ROPE and "." in rest:  # of one kind of layer
        kind, _, key = rest.partition(".")
        if not isinstance((getattr(text, "rope_parameters", None) or {}).get(kind), dict) or "." in key:
            raise ShardwrightError(f"the config of {config.model_type} has no {name!r} to override; check its name")
        _scale_rope(config, {key: value}, kind)
    elif first in ROPE and (rest or (isinstance(value, dict) and not any(isinstance(x, dict) for x in value.values()))):
        _scale_rope(config, {rest: value} if rest else value)
    elif rest and "." not in rest and isinstance(entries := getattr(text, first, None), dict):
        entries[rest] = value
    else:
        _set(config, name, value)


def _set(config: Any, name: str, value: Any) -> None:
    text = config.get_text_config()
    owners = [part for part in (config, text) if hasattr(part, name)]
    if not owners:
        close = difflib.get_close_matches(name, [*vars(config), *vars(text)], 1)
        raise ShardwrightError(
            f"the config of {config.model_type} has no {name!r} to override; "
            + (f"did you mean {close[0]}?" if close else "check the name in config.json")
        )
    if name == "num_hidden_layers":
        for key, per_layer in list(vars(text).items()):
            as_long = isinstance(per_layer, list) and len(per_layer) == text.num_hidden_layers
            if as_long and "token" not in key and key != "architectures":
                setattr(text, key, (per_layer * value)[:value])
    for owner in owners:
        setattr(owner, name, value)


def _rope(config: Any, kind: str = "full_attention") -> dict[str, Any]:
    """Where kinds of layer differ, it is the one that sees the whole context that needs a longer period."""
    rope = getattr(config.get_text_config(), "rope_parameters", None)
    if not rope:
        raise ShardwrightError(f"{config.model_type} has no rotary embedding, so there is no rope setting to change")
    return rope.get(kind, rope)


def _scale_rope(config: Any, given: dict[str, Any], kind: str = "full_attention") -> None:
    """What is not given stays, so that model cards' recipes for YaRN work as they are written."""
    rope, text = _rope(config, kind), config.get_text_config()
    given = {"rope_type" if key == "type" else key: value for key, value in given.items()}
    if type(given.get("factor", 1)) not in (int, float):
        raise ShardwrightError(f"the rope factor is {given['factor']!r}; use a number")
    if given.get("rope_type", rope.get("rope_type")) != rope.get("rope_type") != "default":
        for key in set(rope) - set(ANY_ROPE):
            del rope[key]
    rope.pop("type", None)
    rope.update(given)
    if rope.get("rope_type") == "yarn" and (factor := rope.get("factor")) is not None:
        original = rope.setdefault("original_max_position_embeddings", text.max_position_embeddings)
        text.max_position_embeddings = int(original * factor)  # where servers stop


def is_rope(name: str) -> bool:
    """Whether an override is of the rotary embedding's parameters."""
    return any(part in ROPE for part in name.split("."))


def verify_rope(config: Any) -> None:
    """Refuses rotary scaling that is incomplete.

    transformers ignores a scaling that has no type, and accepts one that is incomplete until it is used.
    """
    rope = _rope(config)
    if rope.get("rope_type", "default") == "default" and "factor" in rope:
        raise ShardwrightError("a rope factor does nothing without a rope_type; set that too, such as to yarn")
    if rope.get("rope_type", "default") != "default" and not (rope.get("factor") or 1) >= 1:
        raise ShardwrightError(f"the rope factor is {rope['factor']}; use 1 or more")
    if rope.get("rope_type") in ("yarn", "linear", "dynamic") and "factor" not in rope:
        raise ShardwrightError(f"the rope type {rope['rope_type']} needs a factor; set rope_scaling.factor too")


def changing_outputs(overrides: dict[str, Any]) -> list[str]:
    """Returns the names among these overrides that may change what a model computes in evaluation mode."""
    only_for_training = re.compile(r"dropout|pdrop|jitter|aux_loss|z_loss|output_router_logits|use_cache")
    return [name for name in overrides if not only_for_training.search(name)]


def verify_adapter_needs_none(overrides: dict[str, Any]) -> None:
    """Refuses to save an adapter whose base had overrides that change its outputs.

    peft loads an adapter on its base's own config, so it would give other numbers than those that were trained.
    """
    if names := changing_outputs(overrides):
        raise ShardwrightError(
            f"an adapter cannot carry a change of {', '.join(names)}, and peft and vLLM would load it without; "
            "pass --merge to save a whole model"
        )
