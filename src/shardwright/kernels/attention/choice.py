"""Picks the fastest kernel that is exact for a call."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwright.errors import brief
from shardwright.kernels.attention.cpu import Cpu
from shardwright.kernels.attention.cuda import Efficient, Flash
from shardwright.kernels.attention.flex import Flex
from shardwright.kernels.attention.geometry import Blocks, Spans
from shardwright.kernels.attention.products import Products
from shardwright.kernels.attention.tiled import Kernel, Softmax, Tiled, Triple
from shardwright.runtime import accelerators, devices
from shardwright.runtime.logs import log

NAMES: dict[type, str] = {
    Flash: "flash attention",
    Efficient: "memory-efficient attention",
    Flex: "FlexAttention",
    Cpu: "torch's fused CPU attention",
    Products: "attention from oneDNN's products",
    Tiled: "tiled attention (unfused)",
}
SHORT = 512  # keys in a document. Up to here, float32 attention is done long before FlexAttention has compiled


@dataclass(frozen=True)
class Demands:
    """What a call asks of a kernel."""

    device: torch.device
    dtype: torch.dtype
    width: int
    causal: bool
    windowed: bool
    capped: bool = False
    dropout: bool = False

    def __str__(self) -> str:
        extras = {"a window": self.windowed, "a soft cap": self.capped, "dropout": self.dropout}
        named = " and ".join(name for name, present in extras.items() if present)
        return devices.dtype_name(self.dtype) + (f" with {named}" if named else "")


used: dict[Demands, str] = {}  # the name of the kernel that each kind of call last got


def choose(q: Tensor, blocks: Blocks, softmax: Softmax) -> Kernel:
    """Returns the fastest kernel that is exact for this call."""
    if blocks.chosen is not None:  # no fused kernel takes a mask without its being whole
        return Tiled()
    limits = blocks.causal, blocks.reach is not None, bool(softmax.softcap), bool(softmax.dropout)
    demands = Demands(q.device, q.dtype, q.shape[-1], *limits)
    kind: type[Kernel] = Tiled
    if devices.is_accelerator(q.device):
        kind = _fused(demands, blocks.keys.longest <= SHORT and q.element_size() > 2)
    elif devices.kind(q.device) != "cpu" and q.element_size() == 2:  # a dry run, in which only memory counts
        kind = Flash
    elif not (softmax.softcap or softmax.dropout):
        kind = Products if Products.suits(q, blocks) else Cpu
    used[demands] = NAMES[kind]
    return _Padded(kind()) if kind in (Flash, Efficient, Flex) else kind()


def _candidates(demands: Demands) -> Iterator[type[Kernel]]:
    accelerator = accelerators.of(demands.device.type)
    if demands.dtype == torch.float64:
        return
    if accelerator.cuda_like and not demands.capped:
        generation = torch.get_device_module(demands.device).get_device_capability(demands.device)[0]
        if demands.dtype.itemsize == 2 and demands.width <= 256 and generation >= 8:
            yield Flash
        if not (demands.windowed or demands.dropout):
            yield Efficient
    if accelerator.flex_attention and not demands.dropout:
        yield Flex


@cache
def _fused(demands: Demands, is_short: bool) -> type[Kernel]:
    for kind in _candidates(demands):
        if kind is Flex and is_short:
            return Tiled
        if proven(kind, replace(demands, dropout=False)):
            return kind
    _warn_once(f"no fused attention here takes {demands} at a head size of {demands.width}; the tiled one is slower")
    return Tiled


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


class _Padded:
    """The fused kernels load 8 values at a time, and multiply at least 16. Zeros in a head change no score."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def _widened(self, *tensors: Tensor) -> Any:
        width = tensors[0].shape[-1]
        extra = max(16 - width, -width % 8)
        return tuple(pad(x, (0, extra)) for x in tensors) if extra else tensors

    def forward(self, q: Tensor, k: Tensor, v: Tensor, blocks: Blocks, softmax: Softmax) -> tuple[Tensor, Tensor, Any]:
        wide_q, wide_k, wide_v = self._widened(q, k, v)
        out, lse, state = self._kernel.forward(wide_q, wide_k, wide_v, blocks, softmax)
        return out[..., : q.shape[-1]], lse, state

    def backward(
        self, grad: Tensor, qkv: Triple, out: Tensor, lse: Tensor, blocks: Blocks, softmax: Softmax, state: Any
    ) -> Triple:
        width, (grad, out) = grad.shape[-1], self._widened(grad, out)
        dq, dk, dv = self._kernel.backward(grad, self._widened(*qkv), out, lse, blocks, softmax, state)
        return dq[..., :width], dk[..., :width], dv[..., :width]


@cache
def proven(kind: Callable[[], Kernel], demands: Demands) -> bool:
    """Returns whether a fused kernel runs here and agrees with the tiled one.

    Conventions of these kernels vary by GPU and release, so each is tried before it is trusted.
    """
    try:
        error = disagreement(_Padded(kind()), demands)
        problem = None if error < (1e-4 if demands.dtype == torch.float32 else 3e-2) else f"it is off by {error:.1e}"
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # a compiler can raise anything
        problem = brief(failure)
    if problem:
        _warn_once(f"{kind.__name__} attention failed its self-test ({problem}), and is not used")
    return problem is None


def disagreement(kernel: Kernel, demands: Demands) -> float:
    """Returns a kernel's largest relative difference from the tiled one, forward and backward, on two small blocks."""
    causal, windowed, width = demands.causal, demands.windowed, demands.width
    queries = Spans([range(300), range(300, 309)])  # long enough that a kernel skips some of its tiles
    keys = queries if causal or windowed else Spans([range(150), range(150, 155)])
    blocks = Blocks(queries, keys, causal, (6 if causal else 0) if windowed else None)
    softmax, generator = Softmax(width**-0.5, 1.5 if demands.capped else None), torch.Generator().manual_seed(0)
    results = []
    # Activation checkpointing would count what the test saves for its backward, and miss it in the recomputation.
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
        torch.inference_mode(False),
        torch.no_grad(),
    ):
        q, grad, k, v = (
            torch.randn(rows.offsets[-1], heads, width, generator=generator).to(demands.device, demands.dtype)
            for rows, heads in ((queries, 4), (queries, 4), (keys, 2), (keys, 2))
        )
        for one in (kernel, Tiled()):
            out, lse, state = one.forward(q, k, v, blocks, softmax)
            # As under a ring, these keys are a part of a larger softmax.
            whole = out * 0.5, lse + 0.7
            results.append([out, lse, *one.backward(grad, (q, k, v), *whole, blocks, softmax, state)])
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(*results, strict=True)]
    return float(torch.stack(errors).nan_to_num(torch.inf).max())
