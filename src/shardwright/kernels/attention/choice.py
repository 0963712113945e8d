"""Picks the fastest kernel that is exact for a call."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwright.kernels import fused, installed
from shardwright.kernels.attention.cpu import Cpu
from shardwright.kernels.attention.cuda import Cudnn, Efficient, Flash, Flash3, Flash4
from shardwright.kernels.attention.flex import Flex
from shardwright.kernels.attention.geometry import Blocks, Spans
from shardwright.kernels.attention.products import Products
from shardwright.kernels.attention.tiled import Kernel, Softmax, Tiled, Triple
from shardwright.runtime import accelerators, devices
from shardwright.runtime.logs import warn_once

NAMES: dict[type, str] = {
    Flash3: "FlashAttention 3",
    Flash4: "FlashAttention 4",
    Cudnn: "cuDNN attention",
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

    @property
    def suit_flash(self) -> bool:
        return self.dtype.itemsize == 2 and self.width <= 256 and not self.capped

    @property
    def suit_efficient(self) -> bool:
        return self.dtype.itemsize <= 4 and not (self.windowed or self.dropout or self.capped)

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
        kind = _fused(demands, blocks.keys.longest <= SHORT and q.element_size() > 2, Cudnn.suits(blocks))
    elif devices.kind(q.device) != "cpu" and (q.element_size() == 2 or demands.suit_efficient):
        # A dry run, in which only memory counts.
        kind = Efficient if demands.suit_efficient and not demands.suit_flash else Flash
    elif not (softmax.softcap or softmax.dropout):
        kind = Products if Products.suits(q, blocks) else Cpu
    used[demands] = NAMES[kind]
    return kind() if kind in (Tiled, Cpu, Products) else _Padded(kind())


def _candidates(demands: Demands, has_round_lengths: bool) -> Iterator[type[Kernel]]:
    generation = installed.generation(demands.device)
    if demands.suit_flash and generation >= 8:
        if not demands.dropout:  # which only FlashAttention 2 has
            later = installed.flash_attentions(demands.device)
            yield from (kind for kind in (Flash3, Flash4) if kind.implementation in later)
            is_allowed = generation in (9, 10) and torch.backends.cuda.cudnn_sdp_enabled()
            if is_allowed and has_round_lengths and demands.width <= 128 and not demands.windowed:
                yield Cudnn
        yield Flash
    if demands.suit_efficient and generation:
        yield Efficient
    if accelerators.of(demands.device.type).flex_attention and not demands.dropout and demands.dtype.itemsize <= 4:
        yield Flex


@cache
def _fused(demands: Demands, is_short: bool, has_round_lengths: bool) -> type[Kernel]:
    for kind in _candidates(demands, has_round_lengths):
        if kind is Flex and is_short:
            return Tiled
        if proven(kind, replace(demands, dropout=False)):
            return kind
    warn_once(f"no fused attention here takes {demands} at a head size of {demands.width}; the tiled one is slower")
    return Tiled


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
    bound = 1e-4 if demands.dtype == torch.float32 else 3e-2
    return fused.passes(f"{kind.__name__} attention", lambda: disagreement(_Padded(kind()), demands), bound)


def disagreement(kernel: Kernel, demands: Demands) -> float:
    """Returns a kernel's largest relative difference from the tiled one, forward and backward, on two small blocks."""
    causal, windowed, width = demands.causal, demands.windowed, demands.width
    queries = Spans([range(300), range(300, 309)])  # long enough that a kernel skips some of its tiles
    keys = queries if causal or windowed else Spans([range(150), range(150, 155)])
    blocks = Blocks(queries, keys, causal, (6 if causal else 0) if windowed else None)
    softmax, generator = Softmax(width**-0.5, 1.5 if demands.capped else None), torch.Generator().manual_seed(0)
    results = []
    with fused.trying(demands.device), torch.no_grad():
        q, grad, k, v = (
            torch.randn(rows.offsets[-1], heads, width, generator=generator).to(demands.device, demands.dtype)
            for rows, heads in ((queries, 4), (queries, 4), (keys, 2), (keys, 2))
        )
        for one in (kernel, Tiled()):
            out, lse, state = one.forward(q, k, v, blocks, softmax)
            # As under a ring, these keys are a part of a larger softmax.
            whole = out * 0.5, lse + 0.7
            results.append([out, lse, *one.backward(grad, (q, k, v), *whole, blocks, softmax, state)])
    return fused.largest_error(*results)
