"""Compares a family's own code with one of our kernels, on a few numbers on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwright.families import internals
from shardwright.families.context import current
from shardwright.runtime import private

Function = Callable[..., Any]


def noise(*shape: int) -> Tensor:
    """Returns normal noise in float32, which is the same for the same shape."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def result_of(own: Function, *args: Any, **kwargs: Any) -> Any:
    """Returns what a family's function gives, or None if it refuses these arguments or draws random numbers."""
    before = torch.get_rng_state()
    with torch.no_grad(), torch.autocast("cpu", enabled=False), internals.without_gpu_kernels():
        try:
            found = own(*args, **kwargs)
        except (TypeError, ValueError, RuntimeError, IndexError, AttributeError):
            found = None
    is_random = not torch.equal(before, torch.get_rng_state())
    torch.set_rng_state(before)
    return None if is_random else found


def gives(ours: Function, expected: Any, *args: Any, **kwargs: Any) -> bool:
    """Returns whether our function gives the tensors that a family's did."""
    if expected is None:
        return False
    theirs, mine = private.leaves(expected), private.leaves(result_of(ours, *args, **kwargs))
    return len(theirs) == len(mine) and all(
        isinstance(a, Tensor)
        and isinstance(b, Tensor)
        and a.shape == b.shape
        and torch.allclose(a.to(b.dtype), b, rtol=1e-4, atol=1e-5)
        for a, b in zip(theirs, mine, strict=True)
    )


def agree(own: Function, ours: Function, *args: Any, **kwargs: Any) -> bool:
    """Returns whether a family's function and ours give the same for these arguments."""
    return gives(ours, result_of(own, *args, **kwargs), *args, **kwargs)


def is_left_alone(x: Any) -> bool:
    """Returns whether a module should run its own code on this input.

    A compiler does its own fusing, and generation keeps transformers' rounding.
    """
    if torch.compiler.is_compiling() or type(x) is not Tensor or not (current().row or torch.is_grad_enabled()):
        return True
    return torch.is_autocast_enabled("cpu" if x.is_meta else x.device.type)
