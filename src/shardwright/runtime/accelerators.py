"""What we must know of each type of accelerator, beyond what `torch.accelerator` says.

A device that torch loads as a plug-in joins with `register`. It may do so while torch is being imported, so this
module imports none of it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any


@cache
def _compiled_flex_attention() -> Callable[..., Any]:
    import torch
    from torch.nn.attention.flex_attention import flex_attention

    # With `fullgraph`, what cannot be compiled raises, where it would otherwise run unfused.
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def _launch(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    import torch

    if torch.version.hip:  # AMD's back end has no such option
        constants.pop("maxnreg", None)
    kernel[grid](*args, **constants)


@dataclass(frozen=True)
class Accelerator:
    """What one type of device supports."""

    # It has CUDA's attention operators, and its module has `torch.cuda`'s capabilities, UUIDs and graphs.
    cuda_like: bool = False
    # Gives a fused `flex_attention`. None if there is no compiler for it.
    flex_attention: Callable[[], Callable[..., Any]] | None = None
    # Launches a Triton kernel, given its grid and its arguments. None if Triton has no back end for it.
    triton: Callable[..., None] | None = None


CUDA = Accelerator(cuda_like=True, flex_attention=_compiled_flex_attention, triton=_launch)
# Apple's MPS is left out, since it has no collectives.
KNOWN = {"cuda": CUDA, "xpu": Accelerator(), "hpu": Accelerator()}


def register(device_type: str, accelerator: Accelerator) -> None:
    """Declares what a plug-in's type of device supports."""
    KNOWN[device_type] = accelerator


def of(device_type: str) -> Accelerator:
    """Returns what a type of device supports, which for the CPU is nothing."""
    return KNOWN.get(device_type, Accelerator())
