"""RMSNorm in few passes, keeping only its input and one number a token."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from shardwright.runtime import devices, private


class _RMSNorm(torch.autograd.Function):
    """For the CPU, where torch has no fused one. Its backward is LayerNorm's round a mean of zero, less one term."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (x, weight, scale), grad = ctx.saved_tensors, grad.contiguous()
        wanted = [True, ctx.needs_input_grad[1], False]
        dx, dweight, _ = private.layer_norm_backward(
            grad, x, weight.shape, torch.zeros_like(scale), scale, weight, None, wanted
        )
        return dx.add_((grad @ weight)[..., None].mul_(scale).div_(len(weight))), dweight, None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Both are of one type; on the CPU, float32."""
    if devices.is_accelerator(x.device):
        return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)
    return _RMSNorm.apply(x, weight, eps)
