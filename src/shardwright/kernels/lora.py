"""A frozen linear layer with a low-rank update, where the update's product adds straight to the layer's.

peft makes the update, scales it and adds it, each in a pass over a tensor of the output's size.
"""

from typing import Any

import torch
from torch import Tensor

from shardwright.kernels import matmul


class _Adapted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(weight, low, b)
        y = matmul.linear(x.flatten(0, -2), weight, bias).addmm_(low.flatten(0, -2), b.T)
        return y.unflatten(0, x.shape[:-1]).detach()  # as a view, the model could not write to it

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, low, b), needs = ctx.saved_tensors, ctx.needs_input_grad
        return (
            matmul.product(grad, weight) if needs[0] else None,
            None,
            None,
            matmul.product(grad, b) if needs[3] else None,
            grad.flatten(0, -2).T @ low.flatten(0, -2) if needs[4] else None,
        )


def adapted(x: Tensor, weight: Tensor, bias: Tensor | None, low: Tensor, b: Tensor) -> Tensor:
    """Returns x @ weight.T + bias + low @ b.T. The weight and the bias get no gradient."""
    return _Adapted.apply(x, weight, bias, low, b)
