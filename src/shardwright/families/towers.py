"""The parts of a vision-language or audio-language model that text does not pass through.

By default they are set aside: they keep their modules, so that the model is still of its published class, and lose
their tensors. A save copies those from the checkpoint. A model that is to train them holds them, as any other weights.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import transformers
from torch import nn

from shardwright.errors import ShardwrightError
from shardwright.families.classifier import classifies
from shardwright.families.spec import TOWERS, ModelSpec
from shardwright.runtime import private

if TYPE_CHECKING:  # the probes take over a second to import, and reading data needs none
    from shardwright.families.probe.trial import Trial

MEDIA = re.compile(r"pixel|image|video|audio|input_features|input_values")  # in the name of an input
_known: dict[tuple[object, ...], tuple[list[str], list[str]]] = {}


def auto_class(config: Any) -> Any:
    """Returns the auto class that builds this config's published class. AutoModelForCausalLM would drop its towers."""
    kind, causal, code = type(config), transformers.MODEL_FOR_CAUSAL_LM_MAPPING, getattr(config, "auto_map", None) or {}
    if classifies(config):
        has_class = kind in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING or code
        return transformers.AutoModelForSequenceClassification if has_class else None
    if kind in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING and not (
        kind in causal and causal[kind].__name__ in (config.architectures or ())
    ):
        return transformers.AutoModelForMultimodalLM
    if "AutoModelForImageTextToText" in code and "AutoModelForCausalLM" not in code:
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM if kind in causal or code else None


def find(model: Any) -> list[str]:
    """Returns the model's towers: the outermost modules with parameters that text neither calls nor reads."""
    return _found(model)[0]


def parameters(model: Any) -> dict[str, nn.Parameter]:
    """Returns the parameters that only media use: the towers', and those beside them, such as an image's newline."""
    modules, loose = _found(model)
    within = tuple(f"{name}." for name in modules)
    return {name: p for name, p in model.named_parameters() if name.startswith(within) or name in loose}


def _found(model: Any) -> tuple[list[str], list[str]]:
    from shardwright.families.probe.trial import Failed
    from shardwright.families.probe.verdicts import probed

    config = model.config
    if config.get_text_config() is config and not any(re.search("vision|audio", name) for name in config.sub_configs):
        return [], []
    spec = ModelSpec.of(model)
    blocks = tuple(f"{name}." for name in spec.blocks)
    key = type(model), *(name for name, _ in model.named_modules() if not f"{name}.".startswith(blocks))
    if key not in _known:  # at any depth of the text model
        try:
            _known[key] = probed(spec, "towers", _unused)
        except Failed:  # every layout will refuse it, and say why
            return [], []
    return _known[key]


def _unused(trial: "Trial") -> tuple[list[str], list[str]]:
    from shardwright.families.probe.trial import sources

    model, called = trial.spec.model, set[nn.Module]()
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda module, _: called.add(module)))
        read = sources([model(**trial.padded(), use_cache=False, return_dict=True).logits])

    def search(path: str, parent: nn.Module) -> Iterator[str]:
        for child, module in parent.named_children():
            name, own = f"{path}{child}", set(module.parameters())
            if own and not own & read and not called & set(module.modules()):
                yield name
            elif not set(module.children()) & set(trial.spec.blocks.values()):
                yield from search(f"{name}.", module)

    found = list(search("", model))
    parents = {name.rpartition(".")[0] for name in found}
    return found, [name for name, p in model.named_parameters() if name.rpartition(".")[0] in parents and p not in read]


def set_aside(model: Any) -> Any:
    """Drops the tensors of the model's towers, and makes a call of one raise. Returns the model."""
    setattr(model, TOWERS, names := find(model))
    for name in names:
        for module in model.get_submodule(name).modules():
            module.register_forward_pre_hook(partial(_refuse, name))
            for slots in (private.parameter_slots(module), private.buffer_slots(module)):
                for leaf, tensor in list(slots.items()):
                    del slots[leaf]
                    vars(module)[leaf] = None if tensor is None else torch.empty_like(tensor, device="meta")
    return model


def _refuse(name: str, *_: Any) -> None:
    raise ShardwrightError(f"{name} is set aside, and cannot be called; load the model with train_towers=True")


def media_in(inputs: Mapping[str, Any]) -> str | None:
    """Returns the name of an input that has images, video or sound, if there is one."""
    return next((key for key, value in inputs.items() if MEDIA.search(str(key)) and value is not None), None)


def verify_no_media(inputs: Mapping[str, Any], family: str) -> None:
    """Refuses media that are left among inputs, once those that the model takes have been taken."""
    if name := media_in(inputs):
        kind = "audio" if re.search("audio|input_", name) else "video" if "video" in name else "images"
        raise ShardwrightError(
            f"the batch has {name}, and we cannot give {family} {kind} in that form; leave it out, or use plain "
            "transformers"
        )


def holds(names: list[str], key: str) -> bool:
    """Returns whether a stored key is in one of these towers, which a file may have under another prefix."""
    return any(f".{name.rpartition('.')[2]}." in f".{key}." for name in names)


def text_only_name(name: str) -> str:
    """Returns a tensor's name in the class without towers, as the oldest checkpoints have it."""
    return re.sub(r"\b(language|text)_model\.", "", name, count=1)
