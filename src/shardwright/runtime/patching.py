"""Changes objects that are not ours, in ways that can be undone."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial, wraps
from typing import Any

from torch import nn


def replace_attributes(owner: Any, **values: Any) -> ExitStack:
    """Patches attributes of `owner`. Closing the result, or leaving it as a context, brings back what was there."""
    undo = ExitStack()
    for name, value in values.items():
        if name in vars(owner):
            undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            undo.callback(delattr, owner, name)
        setattr(owner, name, value)
    return undo


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> ExitStack:
    """Patches a module to call `wrapper(forward, *args, **kwargs)` in place of its forward, with the same signature."""
    return replace_attributes(module, forward=wraps(module.forward)(partial(wrapper, module.forward)))
