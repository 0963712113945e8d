"""Matrix products, by the fastest exact way that torch has for them.

On the CPU, torch sends float32 to MKL, which does not use AVX-512 on AMD's processors. oneDNN does.
"""

from collections.abc import Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.kernels import fused
from shardwright.runtime import devices, private
from shardwright.runtime.patching import wrap_forward

SMALLEST = 1 << 22  # multiplications. Below that, preparing a kernel for each new shape costs more than it saves
SMALLEST_WEIGHT = 1 << 16  # values. With a few rows and no gradient, as in decoding, the same shapes come at each step
STRIP = 2000  # columns that are transposed at once: few enough for the cache, and not a power of two


@cache
def prefers_onednn() -> bool:
    """Returns whether oneDNN is the faster library. It asks the processor's kind, so that replicas round alike."""
    with suppress(OSError):
        amd = "AuthenticAMD" in Path("/proc/cpuinfo").read_text()
        return amd and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return False


def suits(x: Tensor, weight: Tensor, smallest: int | None = None) -> bool:
    """Returns whether x @ weight.T should go through oneDNN."""
    is_cpu = x.is_cpu or (x.is_meta and devices.kind(x.device) == "cpu")  # a dry run must count these copies too
    plain = type(x) is Tensor and is_cpu and x.dtype == weight.dtype == torch.float32
    return (
        plain
        and x.numel() * weight.shape[0] >= (smallest or SMALLEST)
        and prefers_onednn()
        and not torch.is_autocast_enabled("cpu")
    )


@cache
def _is_fast_at_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and devices.fast_dtype(torch.device("cpu")) == torch.bfloat16


def compiles_each_shape(x: Tensor, weight: Tensor) -> bool:
    """Returns whether x @ weight.T runs in oneDNN, to which torch itself sends bfloat16 where that is native."""
    if x.is_cpu and x.dtype == torch.bfloat16:
        return x.numel() > 0 and _is_fast_at_bfloat16()
    return suits(x, weight)


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns a @ b + bias, outside autograd."""
    if not suits(a, b.T):
        return nn.functional.linear(a, b.T, bias)
    # It copies an `a` that is not contiguous, and is very slow with a `b` that has gaps.
    b = b if b.is_contiguous() or b.T.is_contiguous() else b.contiguous()
    return nn.functional.linear(a.contiguous(), b.T, bias) if a.is_meta else private.onednn_linear(a, b.T, bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Returns a linear layer's output, where no gradient is wanted."""
    if weight.numel() >= SMALLEST_WEIGHT and x.is_cpu and weight.is_contiguous() and suits(x, weight, 1):
        return private.onednn_linear(x, weight, bias)
    return product(x, weight.T, bias)


def weight_grad(a: Tensor, b: Tensor, onto: Tensor | None = None) -> Tensor:
    """Returns a.T @ b, as a weight's gradient is, added to `onto` if there is one."""
    if not suits(a.T, b.T):
        if onto is None:
            return a.T @ b
        return onto.addmm_(a.T, b) if onto.dtype == a.dtype else onto.add_(a.T @ b)
    if onto is None and a.shape[1] <= STRIP:
        return product(a.T, b)
    onto = a.new_zeros(a.shape[1], b.shape[1]) if onto is None else onto
    for columns, rows in zip(a.split(STRIP, 1), onto.split(STRIP), strict=True):
        rows.add_(product(columns.contiguous().T, b))
    return onto


def _summed(a: Tensor, b: Tensor, total: Tensor | None) -> Tensor:
    return weight_grad(a, b, total).to(torch.promote_types(a.dtype, torch.float32))


def _summed_at_once(a: Tensor, b: Tensor, total: Tensor | None) -> Tensor:
    """cuBLAS adds half-precision products straight to a float32 matrix."""
    if a.is_meta:  # older releases have no meta kernel for that, and a product of no rows takes the same memory
        return weight_grad(a[:0].float(), b[:0].float(), total)
    if total is None:
        return torch.mm(a.T, b, out_dtype=torch.float32)
    return torch.addmm(total, a.T, b, out_dtype=torch.float32, out=total)


def _sample(noise: fused.Noise, is_first: bool) -> tuple[Tensor | None, ...]:
    return noise(19, 40), noise(19, 24), None if is_first else noise(40, 24).float()


SUMMED = fused.Fused("sum of the head's gradient", _summed_at_once, _summed, _sample)


def summed_weight_grad(a: Tensor, b: Tensor, total: Tensor | None) -> Tensor:
    """Returns a.T @ b in float32 or wider, added to `total` if there is one."""
    return (SUMMED.choose(a, total is None) if a.itemsize == 2 else _summed)(a, b, total)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return product(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), needs, rows = ctx.saved_tensors, ctx.needs_input_grad, grad.reshape(-1, grad.shape[-1])
        return (
            product(grad, weight) if needs[0] else None,
            weight_grad(rows, x.reshape(-1, x.shape[-1])) if needs[1] else None,
            rows.sum(0) if needs[2] else None,
        )


def apply(blocks: Iterable[nn.Module], device: torch.device) -> None:
    """Sends the products of these blocks' plain linear layers through oneDNN, where that is faster."""
    if devices.kind(device) == "cpu" and prefers_onednn():
        for layer in (module for block in blocks for module in block.modules()):
            if type(layer) is nn.Linear and "forward" not in vars(layer):
                wrap_forward(layer, partial(_linear, layer))


def _linear(layer: nn.Linear, _: Any, input: Tensor) -> Tensor:
    if not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
        return linear(input, layer.weight, layer.bias)
    if torch.compiler.is_compiling() or not suits(input, layer.weight):
        return nn.functional.linear(input, layer.weight, layer.bias)
    return _Linear.apply(input, layer.weight, layer.bias)
