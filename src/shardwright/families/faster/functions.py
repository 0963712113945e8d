"""Stands in for a family's rotary embedding, short convolution and delta rule, where our kernels equal them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardwright.families.faster.probing import Function, agree, noise
from shardwright.kernels import fused
from shardwright.kernels.convolution import convolve
from shardwright.kernels.delta_rule import gated_delta_rule
from shardwright.kernels.fused import TYPES
from shardwright.kernels.rotary import rotate


def _rotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return rotate(q, cos, sin), rotate(k, cos, sin)


@cache
def _rotates_by_halves(own: Function, width: int, turned: int) -> bool:
    return agree(own, _rotated, noise(1, 3, 5, width), noise(1, 2, 5, width), *noise(2, 1, 5, turned))


def rotary(own: Function, *args: Any, **kwargs: Any) -> Any:
    """Applies a rotary embedding by our kernel if that equals the family's function `own`, and otherwise by `own`."""
    if kwargs or [getattr(x, "ndim", None) for x in args] != [4, 4, 3, 3]:
        return own(*args, **kwargs)
    q, k, cos, sin = args
    is_plain = all(x.dtype == q.dtype in TYPES for x in args) and not (cos.requires_grad or sin.requires_grad)
    fits = cos.shape == sin.shape and cos.shape[-1] % 2 == 0 and cos.shape[-1] <= q.shape[-1] == k.shape[-1]
    fits = fits and cos.shape[1] == q.shape[2] == k.shape[2] and len(cos) in (1, len(q))
    return (_rotated if is_plain and fits and _rotates_by_halves(own, q.shape[-1], cos.shape[-1]) else own)(*args)


def _convolved(
    rows: Tensor, unused: Tensor | None, weight: Tensor, bias: Tensor | None = None, activation: Any = None, **_: Any
) -> Tensor:
    return convolve(rows, weight, bias, bool(activation), unused)


@cache
def _convolves_plainly(own: Function, activation: str | None) -> bool:
    def ours(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _convolved(x[0].T, None, *args, **kwargs).T[None]

    return agree(own, ours, noise(1, 3, 9), noise(3, 4), noise(3), activation=activation)


def convolution(own: Function, x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Function | None:
    """Returns our short convolution, if it equals `own` for these arguments and is the faster on this device.

    It takes the rows and the `unused` of `kernels.convolution.convolve`, and then the other arguments of `own`.
    """
    is_plain = len(args) <= 1 and kwargs.get("dilation", 1) == 1 and kwargs.get("seq_idx") is None and x.shape[-1] > 0
    is_faster = x.dtype in TYPES if fused.available(x.device) else x.is_cpu and x.dtype == torch.float32
    suits = is_plain and is_faster and x.dtype == weight.dtype and weight.ndim == 2
    return _convolved if suits and _convolves_plainly(own, kwargs.get("activation")) else None


def _delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    return gated_delta_rule(q, k, v, g, beta, initial_state, use_qk_l2norm_in_kernel)


@cache
def _is_delta_rule(own: Function, options: tuple[tuple[str, Any], ...]) -> bool:
    (q, k), (g, beta) = noise(2, 1, 70, 2, 4) / 3, noise(2, 1, 70, 2)
    given = {"g": -g.abs() / 9, "beta": beta.sigmoid(), "initial_state": noise(1, 2, 4, 3), "output_final_state": True}
    return agree(own, _delta_rule, q, k, noise(1, 70, 2, 3), **dict(options) | given)


def delta_rule(own: Function, arguments: dict[int | str, Any]) -> Function:
    """Returns our gated delta rule if it equals the PyTorch version `own` for these arguments, and otherwise `own`."""
    g = arguments.get("g")
    if g is None or g.ndim != 3 or 3 in arguments or arguments[0].dtype == torch.float64:
        return own
    options = tuple((key, x) for key, x in arguments.items() if isinstance(key, str) and type(x) in (bool, float))
    return _delta_rule if _is_delta_rule(own, options) else own
