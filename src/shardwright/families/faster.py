"""Puts our kernels in the place of a family's norms, rotary embedding, short convolution and delta rule.

Nothing is known of a family. Its own code is run once on a few numbers, and is replaced only if ours gives the same.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import conv2d, silu

from shardwright.families import internals
from shardwright.families.context import current
from shardwright.families.hooks import swapped
from shardwright.kernels.delta_rule import gated_delta_rule
from shardwright.kernels.norm import rms_norm
from shardwright.kernels.rotary import rotate
from shardwright.runtime import private
from shardwright.runtime.patching import wrap_forward

Function = Callable[..., Any]
TYPES = (torch.float32, torch.bfloat16)  # in float64, families round to float32 in places of their own


def _noise(*shape: int) -> Tensor:
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _agree(own: Function, ours: Function, *args: Any, **kwargs: Any) -> bool:
    with torch.no_grad(), torch.autocast("cpu", enabled=False), internals.without_gpu_kernels():
        try:
            theirs = private.leaves(own(*args, **kwargs))
        except (TypeError, ValueError, RuntimeError, IndexError, AttributeError):
            return False
        mine = private.leaves(ours(*args, **kwargs))
    return len(theirs) == len(mine) and all(
        isinstance(a, Tensor) and a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-5)
        for a, b in zip(theirs, mine, strict=True)
    )


def fuse_norms(model: nn.Module) -> None:
    """Has each RMSNorm run an accelerator's fused kernel, if that gives the module's own result."""
    for module in model.modules():
        if "RMSNorm" in type(module).__name__ and (ours := _norm_like(module)):
            wrap_forward(module, partial(_norm, module, *ours))


def _norm_like(module: Any) -> tuple[Function, int] | None:
    """Our norm that equals it, and how many tensors they take: the second is a gate."""
    is_bare = list(dict(module.named_parameters())) == ["weight"] and not list(module.buffers())
    eps = getattr(module, "variance_epsilon", None) or getattr(module, "eps", None)
    if not is_bare or module.weight.ndim != 1 or type(eps) is not float or "forward" in vars(module):
        return None
    noise = _noise(7, len(module.weight))
    inputs = noise[:3] * torch.tensor([[eps**0.5], [1.0], [1e3]], device="cpu"), noise[3:6] * 4
    with swapped({(module, "weight"): noise[6]}):
        for offset, count in ((0, 1), (1, 1), (0, 2)):
            if _agree(module.forward, ours := partial(_normed, module, eps, offset), *inputs[:count]):
                return ours, count
    return None


def _normed(module: Any, eps: float, offset: int, x: Tensor, gate: Tensor | None = None) -> Tensor:
    """Some families keep one less than the weight, which half precision could not add back."""
    dtype = torch.float32 if offset else x.dtype
    weight = module.weight.to(dtype)
    out = rms_norm(x.to(dtype), weight + offset if offset else weight, eps)
    return (out if gate is None else out * silu(gate)).to(x.dtype)


def _norm(module: Any, ours: Function, count: int, own: Function, /, *args: Any, **kwargs: Any) -> Any:
    """A compiler does its own fusing, and generation keeps transformers' rounding."""
    if torch.compiler.is_compiling() or kwargs or len(args) != count or not (current().row or torch.is_grad_enabled()):
        return own(*args, **kwargs)
    weight = module.weight
    fits = all(type(x) is Tensor and x.dtype == weight.dtype and x.shape == args[0].shape for x in args)
    is_plain = weight.dtype in TYPES and not torch.is_autocast_enabled("cpu" if weight.is_meta else weight.device.type)
    return (ours if fits and is_plain and args[0].shape[-1:] == weight.shape else own)(*args)


def _rotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return rotate(q, cos[:, None], sin[:, None]), rotate(k, cos[:, None], sin[:, None])


@cache
def _rotates_by_halves(own: Function, width: int, turned: int) -> bool:
    return _agree(own, _rotated, _noise(1, 3, 5, width), _noise(1, 2, 5, width), *_noise(2, 1, 5, turned))


def rotary(own: Function, *args: Any, **kwargs: Any) -> Any:
    """Applies a rotary embedding by our kernel if that equals the family's function `own`, and otherwise by `own`."""
    if kwargs or [getattr(x, "ndim", None) for x in args] != [4, 4, 3, 3]:
        return own(*args, **kwargs)
    q, k, cos, sin = args
    is_plain = all(x.dtype == q.dtype in TYPES for x in args) and not (cos.requires_grad or sin.requires_grad)
    fits = cos.shape == sin.shape and cos.shape[-1] % 2 == 0 and cos.shape[-1] <= q.shape[-1] == k.shape[-1]
    return (_rotated if is_plain and fits and _rotates_by_halves(own, q.shape[-1], cos.shape[-1]) else own)(*args)


def _convolved(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **_: Any
) -> Tensor:
    """With the channels last in memory, as the layers round it have them."""
    padded = nn.functional.pad(x.mT, (0, 0, weight.shape[-1] - 1, 0))[:, None].permute(0, 3, 1, 2)
    out = conv2d(padded, weight[:, None, None], bias, groups=len(weight)).squeeze(2)
    return silu(out) if activation else out


@cache
def _convolves_plainly(own: Function, activation: str | None) -> bool:
    return _agree(own, _convolved, _noise(1, 3, 9), _noise(3, 4), _noise(3), activation=activation)


def convolution(own: Function, x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Function:
    """Returns our short convolution if it equals `own` for these arguments on the CPU, and otherwise `own`.

    On an accelerator the family's own may be a fused kernel.
    """
    is_plain = len(args) <= 1 and kwargs.get("dilation", 1) == 1 and "seq_idx" not in kwargs and x.shape[-1] > 0
    suits = is_plain and x.is_cpu and x.dtype == weight.dtype == torch.float32 and weight.ndim == 2
    return _convolved if suits and _convolves_plainly(own, kwargs.get("activation")) else own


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
    (q, k), (g, beta) = _noise(2, 1, 70, 2, 4) / 3, _noise(2, 1, 70, 2)
    given = {"g": -g.abs() / 9, "beta": beta.sigmoid(), "initial_state": _noise(1, 2, 4, 3), "output_final_state": True}
    return _agree(own, _delta_rule, q, k, _noise(1, 70, 2, 3), **dict(options) | given)


def delta_rule(own: Function, arguments: dict[int | str, Any]) -> Function:
    """Returns our gated delta rule if it equals the PyTorch version `own` for these arguments, and otherwise `own`."""
    g = arguments.get("g")
    if g is None or g.ndim != 3 or 3 in arguments or arguments[0].dtype == torch.float64:
        return own
    options = tuple((key, x) for key, x in arguments.items() if isinstance(key, str) and type(x) in (bool, float))
    return _delta_rule if _is_delta_rule(own, options) else own
