"""Has peft's plain LoRA layers run `kernels.lora`."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn

from shardwright.families import peft
from shardwright.families.faster.probing import Function, is_left_alone
from shardwright.kernels import lora
from shardwright.runtime import private
from shardwright.runtime.patching import wrap_forward


def fuse(blocks: Iterable[nn.Module]) -> None:
    """Takes the adapted linear layers of these blocks whose forward, and whose parts' forwards, are their own."""
    for layer in (module for block in blocks for module in block.modules()):
        is_lora = (type(layer).__module__, type(layer).__name__) == ("peft.tuners.lora.layer", "Linear")
        if is_lora and not any("forward" in vars(part) for part in layer.modules()):
            wrap_forward(layer, partial(_run, layer))


def _is_plain(part: Any, x: Tensor) -> bool:
    if type(part) is not nn.Linear or private.has_hooks(part):
        return False
    return type(part.weight) in (Tensor, nn.Parameter) and part.weight.dtype == x.dtype


def _suits(layer: Any, name: str, x: Tensor) -> bool:
    base, b = layer.base_layer, layer.lora_B[name]
    if (
        x.ndim < 2
        or name in layer.lora_variant
        or not all(_is_plain(part, x) for part in (base, layer.lora_A[name], b))
    ):
        return False
    return b.bias is None and not any(p is not None and p.requires_grad for p in (base.weight, base.bias))


def _run(layer: Any, own: Function, /, *args: Any, **kwargs: Any) -> Any:
    names = [] if kwargs or len(args) != 1 or is_left_alone(args[0]) else peft.active(layer)
    if len(names) != 1 or not _suits(layer, name := names[0], x := args[0]):
        return own(*args, **kwargs)
    low = layer.lora_A[name](layer.lora_dropout[name](x)) * layer.scaling[name]
    return lora.adapted(x, layer.base_layer.weight, layer.base_layer.bias, low, layer.lora_B[name].weight)
