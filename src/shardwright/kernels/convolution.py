"""The short causal convolution of hybrid models, on tokens (T, C) whose channels are last in memory."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn.functional import conv2d, pad, silu

from shardwright.kernels import fused

ROWS, COLUMNS, WARPS = 32, 32, 4
REGISTERS = 168  # for a thread of the backward, which spills if ptxas is left to choose
LONGEST = 8  # taps. The fused kernel unrolls them


def _plain(x: Tensor, weight: Tensor, bias: Tensor | None, activated: bool, unused: Tensor | None) -> Tensor:
    padded = pad(x, (0, 0, weight.shape[-1] - 1, 0))[None, None].permute(0, 3, 1, 2)
    out = conv2d(padded, weight[:, None, None], bias, groups=len(weight))[0, :, 0].T
    out = silu(out) if activated else out
    return out if unused is None else torch.where(unused[:, None], out.detach(), out)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, activated: bool, unused: Any) -> Tensor:
        x, weight, out, (width, taps) = fused.as_rows(x), weight.contiguous(), x.new_empty(x.shape), weight.shape
        ctx.save_for_backward(x, weight, bias, unused)
        ctx.constants = {"SILU": activated, "C": width, "K": taps, "ROWS": ROWS, "COLUMNS": COLUMNS, "num_warps": WARPS}
        ctx.grid = -(-len(x) // ROWS), -(-width // COLUMNS)
        fused.launch("convolution.forward", ctx.grid, x, weight, bias, out, len(x), x.stride(0), **ctx.constants)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias, unused), grad = ctx.saved_tensors, fused.as_rows(grad)
        dx, (width, taps), is_trained = x.new_empty(x.shape), weight.shape, any(ctx.needs_input_grad[1:3])
        sums = x.new_empty(ctx.grid[0], taps + 1, width, dtype=torch.float32) if is_trained else None
        tensors, sizes = (grad, x, weight, bias, unused, dx, sums), (len(x), grad.stride(0), x.stride(0))
        fused.launch("convolution.backward", ctx.grid, *tensors, *sizes, **ctx.constants, maxnreg=REGISTERS)
        if sums is None:
            return dx, None, None, None, None
        total = sums.sum(0).to(weight.dtype)
        return dx, total[:-1].T.contiguous(), None if bias is None else total[-1], None, None


def _sample(noise: fused.Noise, width: int, taps: int, has_bias: bool, activated: bool) -> tuple[Any, ...]:
    x, weight, bias = (noise(*shape).requires_grad_() for shape in ((45, width), (width, taps), (width,)))
    return x, weight, bias if has_bias else None, activated, noise(45) > 1


CONVOLUTION = fused.Fused("short convolution", _Convolve.apply, _plain, _sample)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, activated: bool, unused: Tensor | None = None) -> Tensor:
    """Convolves each channel of x (T, C) with its taps (C, K), and applies SiLU if `activated`.

    Where `unused` (T,) is true, the result's gradient is ignored, so the caller can overwrite those rows for free.
    """
    function = (
        CONVOLUTION.choose(x, *weight.shape, bias is not None, activated) if weight.shape[1] <= LONGEST else _plain
    )
    return function(x, weight, bias, activated, unused)
