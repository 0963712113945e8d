"""RMSNorm by an accelerator's fused kernel, which keeps only its input and one number a token."""

from typing import Any

import torch
from torch import Tensor


class _DryRun(torch.autograd.Function):
    """Allocates what the fused kernel does. On meta tensors, torch would run its unfused version."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-1]))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors[:2]))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalizes x (..., C) and scales it by a weight (C,) of the same type."""
    return _DryRun.apply(x, weight) if x.is_meta else torch.nn.functional.rms_norm(x, weight.shape, weight, eps)
