"""Launches the Triton kernels, and tries each beside its plain form before it is trusted."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from shardwright.errors import brief
from shardwright.runtime import accelerators, devices, private
from shardwright.runtime.comm import job
from shardwright.runtime.logs import warn_once

Function = Callable[..., Any]
Noise = Callable[..., Tensor]  # from sizes to a tensor of normal noise
TYPES = (torch.float32, torch.bfloat16)
BOUNDS = {torch.float32: 1e-4, torch.bfloat16: 1e-2}  # on a trial's relative error
TILE, WARP_VALUES = 2048, 256  # values that a program takes at once, and that one of its warps does
MOST_WARPS = 16

used: set[str] = set()  # the work that has run fused, for `check` to report


def available(device: torch.device) -> bool:
    """Returns whether this kind of device runs Triton. In a dry run, that is the kind which meta stands for."""
    return accelerators.of(devices.kind(device)).triton is not None


def power_of_two(size: int) -> int:
    """Returns the least power of two that is not below `size`."""
    return 1 << max(0, size - 1).bit_length()


def tile(width: int, most: int) -> dict[str, Any]:
    """Returns a kernel's tile and its warps, for rows of `width` values of which it takes at most `most` at once."""
    columns = min(power_of_two(width), most)
    rows = max(1, TILE // columns)
    return {"ROWS": rows, "COLUMNS": columns, "num_warps": min(MOST_WARPS, rows * columns // WARP_VALUES)}


def as_rows(x: Tensor) -> Tensor:
    """Returns x (..., C) as (rows, C) with a dense last dim, which is a view wherever that is possible."""
    x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


@cache
def source(name: str) -> Any:
    """Returns the Triton function "module.function" of `kernels.triton`."""
    module, function = name.split(".")
    return getattr(import_module(f"shardwright.kernels.triton.{module}"), function)


def launch(name: str, grid: tuple[int, ...], first: Tensor, *args: Any, **constants: Any) -> None:
    """Launches a kernel on the device of its first argument. A dry run has only the memory to account for."""
    if all(grid) and not first.is_meta:
        run = accelerators.of(first.device.type).triton
        assert run is not None
        run(source(name), grid, first, *args, **constants)


@contextmanager
def trying(device: torch.device) -> Iterator[None]:
    """Sets a kernel's trial apart from the step in which it happens.

    Activation checkpointing would count what the trial saves for its backward, and miss it in the recomputation.
    """
    with (
        job.compiling(),
        devices.without_tf32(),
        torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x),
        torch.inference_mode(False),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def passes(what: str, error: Callable[[], float], bound: float) -> bool:
    """Returns whether a trial runs, and ends within the bound. If not, it warns with the cause."""
    try:
        problem = None if (found := error()) < bound else f"it is off by {found:.1e}"
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # a compiler can raise anything
        problem = brief(failure)
    if problem:
        warn_once(f"{what} failed its self-test ({problem}), and is not used")
    return problem is None


def largest_error(ours: list[Tensor], theirs: list[Tensor]) -> float:
    """Returns the largest relative error among pairs of tensors. NaN counts as infinite."""
    errors = [(a.float() - b.float()).norm() / b.float().norm() for a, b in zip(ours, theirs, strict=True)]
    return float(torch.stack(errors).nan_to_num(torch.inf).max())


@dataclass(frozen=True)
class Fused:
    """A function that has a fused form and a plain one.

    `sample(noise, *variant)` makes the arguments of a trial. A variant is what the compiled kernel depends on, such as
    a width. Results are compared, and so are the gradients of the arguments that require one.
    """

    name: str
    fused: Function
    plain: Function
    sample: Callable[..., tuple[Any, ...]]

    def choose(self, like: Tensor, *variant: Hashable) -> Function:
        """Returns the fused form, if it passes its trial on the device and in the type of `like`; or else the plain."""
        if not available(like.device) or like.dtype not in TYPES or torch.compiler.is_compiling():
            return self.plain
        if like.is_meta:
            return self.fused
        if not _proven(self, like.device, like.dtype, variant):
            return self.plain
        used.add(self.name)
        return self.fused

    def disagreement(self, device: torch.device, dtype: torch.dtype, *variant: Hashable) -> float:
        """Returns the fused form's largest relative error, against the plain form in float32 on the same numbers."""

        def results(function: Function, computed_in: torch.dtype) -> list[Tensor]:
            generator = torch.Generator().manual_seed(0)

            def noise(*sizes: int) -> Tensor:
                drawn = torch.randn(sizes, generator=generator, dtype=torch.float32, device="cpu")
                return drawn.to(dtype).to(device, computed_in)

            args = self.sample(noise, *variant)
            outs = [x for x in private.leaves(function(*args)) if x is not None]
            if not (inputs := [x for x in args if isinstance(x, Tensor) and x.requires_grad]):
                return outs
            return [*outs, *torch.autograd.grad(outs, inputs, [noise(*x.shape) for x in outs])]

        with trying(device), torch.enable_grad():
            ours, theirs = results(self.fused, dtype), results(self.plain, torch.float32)
            with torch.no_grad():
                return largest_error(ours, theirs)


@cache
def _proven(function: Fused, device: torch.device, dtype: torch.dtype, variant: tuple[Hashable, ...]) -> bool:
    return passes(f"the fused {function.name}", lambda: function.disagreement(device, dtype, *variant), BOUNDS[dtype])
