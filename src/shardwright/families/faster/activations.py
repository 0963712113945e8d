"""Finds the MLPs and the experts that compute a gated activation, and has them run `kernels.gated`."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, partial
from inspect import signature
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.families.faster.probing import Function, gives, is_left_alone, noise, result_of
from shardwright.families.hooks import Substitute
from shardwright.families.internals import LINEAR, expert_activation
from shardwright.families.peft import features, plain
from shardwright.kernels.gated import ACTIVATIONS, Gated
from shardwright.runtime import private
from shardwright.runtime.patching import wrap_forward

MAGNITUDES = 0.01, 1.0, 4.0, 30.0, 1e4  # of the probe's rows. The large ones show any clamp


def _loud(width: int, count: int = 1) -> Tensor:
    """(count, rows, width), in float64, so that two ways of writing one activation agree in its tail too."""
    return noise(count, len(MAGNITUDES), width).double() * torch.tensor(MAGNITUDES, device="cpu")[:, None]


def _forms(module: nn.Module) -> Iterator[Gated]:
    """The usual ones first. A module's own numbers are tried for the clamp and for the sigmoid's slope."""
    numbers = {name: float(x) for name, x in vars(module).items() if type(x) in (int, float)}
    limits = [None, *(x for name, x in numbers.items() if "limit" in name)]
    activations = [*ACTIVATIONS, *((x, 0.0) for name, x in numbers.items() if "alpha" in name)]
    for interleaved, shift, limit, (alpha, cubic) in product((False, True), (0.0, 1.0), limits, activations):
        yield Gated(alpha, cubic, limit, shift, interleaved)


def of_experts(module: Any, width: int) -> Gated | None:
    """Returns what stands between an expert's two matrices, of which the first has `width` outputs, if it is gated."""
    x = _loud(width)[0]
    theirs = result_of(expert_activation(module), x) if module.has_gate else None
    return next((form for form in _forms(module) if gives(form, theirs, x)), None)


@dataclass(frozen=True)
class _Mlp:
    form: Gated
    inputs: tuple[str, ...]  # the layers that give the gate and up, or the one that gives both
    output: str


def fuse(model: nn.Module) -> None:
    """Has each MLP run the fused kernel, if at its first use that gives the module's own result."""
    for module in model.modules():
        layers = [name for name, child in module.named_children() if isinstance(plain(child), LINEAR)]
        if len(layers) in (2, 3) and "forward" not in vars(module) and len(signature(module.forward).parameters) == 1:
            # Dropout may act only in training.
            found = cache(lambda _, module=module, own=module.forward, layers=layers: _probe(module, own, layers))
            others = [child for name, child in module.named_children() if name not in layers]
            wrap_forward(module, partial(_run, module, found, others))


def _probe(module: nn.Module, own: Function, layers: list[str]) -> _Mlp | None:
    """Runs the module with its linear layers replaced: each that reads the input gives noise, and the last a mark."""
    x, mark, calls = noise(1, len(MAGNITUDES), 8), 1e4 * noise(1, len(MAGNITUDES), 9), dict[str, Tensor]()
    outputs = {name: _loud(features(getattr(module, name))[1], 3)[i : i + 1] for i, name in enumerate(layers)}

    def answer(name: str, given: Tensor) -> Tensor:
        if name in calls:
            raise ValueError("it calls a layer twice")
        calls[name] = given
        return (outputs[name] if given is x else mark).clone()

    with ExitStack() as undo:
        for name in layers:
            undo.callback(setattr, module, name, real := getattr(module, name))
            setattr(module, name, Substitute(real, partial(answer, name)))
        result = result_of(own, x)
    *inputs, output = calls or [""]
    if len(calls) != len(layers) or any(calls[name] is not x for name in inputs) or not gives(mark.clone, result):
        return None
    for form, order in product(_forms(module), dict.fromkeys([tuple(inputs), tuple(inputs[::-1])])):
        if gives(form, calls[output], *(outputs[name] for name in order)):
            return _Mlp(form, order, output)
    return None


def _run(
    module: nn.Module, found: Function, others: list[nn.Module], own: Function, /, *args: Any, **kwargs: Any
) -> Any:
    is_plain = len(args) == 1 and not (is_left_alone(args[0]) or any(map(private.has_hooks, others)))
    if not is_plain or (mlp := found(module.training)) is None:
        return own(*args, **kwargs)
    return getattr(module, mlp.output)(mlp.form(*(getattr(module, name)(args[0]) for name in mlp.inputs)))
