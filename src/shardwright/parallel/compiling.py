"""Runs each block through torch.compile, so that like blocks share their graphs and one graph takes any length."""

from collections.abc import Callable
from types import MethodType
from typing import Any

from shardwright.parallel.state import ParallelState
from shardwright.runtime import private
from shardwright.runtime.patching import wrap_forward


def apply(state: ParallelState) -> None:
    """Compiles each block of this stage, if the options ask for that."""
    if not state.options.compile:
        return
    for block in state.blocks.values():
        for module in block.modules():
            # Dynamo knows a method by its code, but any other forward by its identity. It would compile each block
            # afresh, and after the eighth give up.
            if module is not block and "forward" in vars(module):
                module.forward = MethodType(_call, module.forward)
        compiled = private.compiled_for_any_length(block.forward)
        wrap_forward(block, lambda _, *args, _compiled=compiled, **kwargs: _compiled(*args, **kwargs))


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)
