"""peft's LoRA layers in a model, and the names that they give its tensors. peft itself is not imported."""

import re
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.families.classifier import score_layer
from shardwright.families.hooks import swapped
from shardwright.families.internals import LINEAR, Conv1D
from shardwright.runtime.patching import replace_attributes, wrap_forward

_WRAPPED = re.compile(r"\.(base_layer|original_module)(?=\.)")
_ADDED = re.compile(r"\.(lora_\w+|modules_to_save)\.([^.]+)")


def unwrapped(model: Any) -> Any:
    """Returns the transformers model in a peft model, or the model itself."""
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def configs(model: Any) -> dict[str, Any]:
    """Returns the config of each of the model's adapters, by name."""
    return dict(getattr(model, "peft_config", None) or {})


def plain(layer: nn.Module) -> Any:
    """Returns a layer without the adapter that wraps it."""
    return getattr(layer, "base_layer", None) or getattr(layer, "original_module", layer)


def features(linear: nn.Module) -> tuple[int, int]:
    """Returns a linear layer's counts of inputs and outputs."""
    layer = plain(linear)
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def plain_name(name: str) -> str:
    """Returns the name that a tensor had before adapters; for an adapter's own, that of the weight that it adapts."""
    added = _ADDED.search(name)
    return f"{name[: added.start()]}.weight" if added else _WRAPPED.sub("", name)


def replaced_name(name: str) -> str | None:
    """Returns the base model's name of its own tensor, or of peft's copy of one. None for a LoRA factor."""
    added = _ADDED.search(name)
    return None if added and added[1] != "modules_to_save" else _WRAPPED.sub("", _ADDED.sub("", name))


def is_copy(name: str) -> bool:
    """Whether a tensor is peft's trained copy of one of the base model's."""
    return ".modules_to_save." in name


def ties(model: nn.Module) -> dict[str, str]:
    """Returns the first name of an adapter's tied parameter, by each of its further names."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[parameter] for name, parameter in every if name != first[parameter] and adapter_of(name)}


def adapter_of(name: str) -> str | None:
    """Returns the name of the adapter that a tensor belongs to, or None for the base model's."""
    added = _ADDED.search(name)
    return added[2] if added else None


def stored_name(name: str) -> str:
    """Returns the key of an adapter's tensor in adapter_model.safetensors."""
    return "base_model.model." + _ADDED.sub(lambda found: "" if found[1] == "modules_to_save" else f".{found[1]}", name)


def factors(layer: Any) -> list[tuple[nn.Linear, nn.Linear]]:
    """Returns A and B of each LoRA adapter of a linear layer, whose output gains B(A(x))."""
    return [(a, layer.lora_B[name]) for name, a in getattr(layer, "lora_A", {}).items()]


def without_adapters(model: nn.Module) -> ExitStack:
    """Returns a context in which the model is its base. peft's own switch would change what is trainable."""
    undo = ExitStack()
    for module in (module for module in model.modules() if "_disable_adapters" in vars(module)):
        undo.enter_context(replace_attributes(module, _disable_adapters=True))
    return undo


def switches(module: nn.Module) -> list[object]:
    """Returns which adapters act in each of a module's adapted layers, and how strongly."""
    layers: list[Any] = [layer for layer in module.modules() if "_disable_adapters" in vars(layer)]
    return [(x.disable_adapters, [*x.active_adapters], dict(getattr(x, "scaling", {}))) for x in layers]


def active(layer: Any) -> list[str]:
    """Returns the names of the adapters that add to a layer's output."""
    on = not (layer.disable_adapters or layer.merged)
    return [adapter for adapter in layer.active_adapters if on and adapter in layer.lora_A]


def expert_factors(layer: Any, experts: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yields each adapter's factors (E, rows, r) and (E, r, columns), whose product is added to stacked experts."""
    for adapter in active(layer):
        a = layer.lora_A[adapter].weight.unflatten(0, (experts, -1)) * layer.scaling[adapter]
        b = layer.lora_B[adapter].weight.unflatten(1, (-1, experts)).permute(2, 0, 1)
        yield (b, a) if getattr(layer, "_did_swap_in_out_features", False) else (a.mT, b.mT)


def adapt_fused_in_place(model: nn.Module) -> None:
    """Makes peft's LoRA on fused experts work with gathered weights.

    peft adapts fused experts by a parametrization, which takes only a Parameter, and a gathered weight is none.
    """

    def run(layer: Any, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        weight = layer.get_param()
        for adapter in active(layer):
            weight = weight + layer.get_delta_weight(adapter)
        with swapped({(layer.get_base_layer(), layer.parameter_name): weight}):
            return layer.base_layer(*args, **kwargs)

    for module in model.modules():
        if hasattr(module, "parameter_name") and hasattr(module, "lora_A"):
            wrap_forward(module, partial(run, module))


def verify_config(config: Any) -> None:
    """Refuses an adapter that is not LoRA on whole layers."""
    kind = str(getattr(config.peft_type, "value", config.peft_type))
    unknown = ("layer_replication", "trainable_token_indices", "alora_invocation_tokens")
    lacking = [option for option in unknown if getattr(config, option, None)] if kind == "LORA" else [kind]
    if lacking:
        raise ShardwrightError(f"we lack peft's {lacking[0]}; use LoRA on whole layers")


def verify_trainable(model: Any) -> None:
    """Refuses to train LoRA factors that are tied between the embedding and the head.

    peft ties two layers' factors by giving them one memory, transposed, which no shard of them can keep.
    """
    if any(getattr(config, "target_modules_to_tie", None) for config in configs(model).values()):
        raise ShardwrightError(
            "we cannot train LoRA factors that ensure_weight_tying shares between the embedding and the head; put the "
            "embedding in modules_to_save instead, or to run the adapter only, pass trainable=False"
        )


def verify(model: Any, tensor_axis: bool) -> None:
    """Refuses adapters that we cannot run, or with `tensor_axis`, that tensor parallelism cannot split."""
    for config in configs(model).values():
        verify_config(config)
    if not (tensor_axis and configs(model)):
        return
    for name, module in model.named_modules():
        if module is not score_layer(unwrapped(model)) and (
            any(getattr(module, part, None) for part in ("lora_variant", "lora_embedding_A"))
            or (hasattr(module, "original_module") and any(p.ndim > 1 for p in module.parameters()))
            or (hasattr(module, "parameter_name") and isinstance(plain(module), LINEAR | nn.Embedding))
        ):
            raise ShardwrightError(
                f"a tensor axis splits only plain LoRA on linear layers, which {name} is not; use fsdp, ulysses, "
                f"ring or pp"
            )
