"""Finds the modules that compute an RMSNorm, and has them run `kernels.norm`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.families.faster.probing import Function, gives, is_left_alone, noise, result_of
from shardwright.families.hooks import swapped
from shardwright.kernels.fused import TYPES
from shardwright.kernels.norm import GATES, Norm
from shardwright.runtime.patching import wrap_forward

FUSED = "_shardwright_fused"  # on a module that has been replaced
ANY_WIDTH = 1000  # at which a norm with no weight is probed


def fuse(model: nn.Module) -> None:
    """Has each RMSNorm run the fused kernel, if that gives the module's own result."""
    for module in model.modules():
        if form := _form_of(module):
            wrap_forward(module, partial(_run, module, form))
            setattr(module, FUSED, True)


def _weight(module: nn.Module) -> Tensor | None:
    return dict(module.named_parameters()).get("weight")


def _form_of(module: Any) -> Norm | None:
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if type(eps) is not float or "forward" in vars(module) or list(module.buffers()):
        return None
    weight = _weight(module)
    if len(list(module.parameters())) != (weight is not None) or (weight is not None and weight.ndim != 1):
        return None
    drawn = noise(13, ANY_WIDTH if weight is None else len(weight))
    x = drawn[:6].unflatten(0, (2, 3)) * torch.tensor([[eps**0.5], [1.0], [1e3]], device="cpu")
    gate, gains = 4 * drawn[6:12].view_as(x), None if weight is None else drawn[12]
    with swapped({} if gains is None else {(module, "weight"): gains}):
        plain, gated = result_of(module.forward, x), result_of(module.forward, x, gate)
    # A module whose gate is optional is fused where it gets one.
    forms = [(Norm(eps, 0, kind), gated, gate) for kind in GATES] + [(Norm(eps, one), plain, None) for one in (0, 1)]
    return next((form for form, theirs, given in forms if gives(form, theirs, x, gains, given)), None)


def _run(module: Any, form: Norm, own: Function, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or len(args) != 1 + bool(form.gate) or is_left_alone(x := args[0]):
        return own(*args, **kwargs)
    weight = _weight(module)
    fits = all(type(one) is Tensor and one.dtype == x.dtype and one.shape == x.shape for one in args)
    fits = fits and (weight is None or (weight.dtype == x.dtype and weight.shape == x.shape[-1:]))
    # In float64, families round to float32 in places of their own.
    return form(x, weight, *args[1:]) if fits and x.dtype in TYPES and x.numel() else own(*args)
