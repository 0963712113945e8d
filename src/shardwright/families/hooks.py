"""Reads and changes what goes into and out of a stock module, without editing its code."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.runtime import private

CACHES = ("cache", "past_key_values", "past_key_value")  # an attention's argument, by release
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Slots = dict[tuple[nn.Module, str], Tensor]  # tensors that take the place of parameters, by module and name


class EarlyExit(Exception):
    """Leaves a module's forward from inside it, with what was wanted of it as the arguments."""


class Substitute(nn.Module):
    """Takes a module's place in a model. It has that module's attributes, but calling it calls `forward`."""

    def __init__(self, module: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.__dict__.update(real=module, forward=forward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)


def hidden_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """Returns the hidden states among the arguments of a block, an attention or an MLP."""
    return args[0] if args else kwargs["hidden_states"]


def with_hidden(args: tuple[Any, ...], kwargs: dict[str, Any], hidden: Tensor) -> Arguments:
    """Returns the arguments with these hidden states in the place of theirs."""
    return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})


def by_key(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[Any, Any]:
    """Returns all the arguments in one dict, each by its position or by its name."""
    return dict[Any, Any](enumerate(args)) | kwargs


def first_of(output: Any) -> Tensor:
    """Returns the hidden states of a module's output, which may be a tuple."""
    return output if isinstance(output, Tensor) else output[0]


def as_output(hidden: Tensor, outputs: int | None) -> Any:
    """Returns hidden states as a block would: alone, or first in a tuple of this length."""
    return hidden if outputs is None else (hidden, *[None] * (outputs - 1))


def change_input(module: nn.Module, change: Callable[[Tensor], Tensor], first: bool = False) -> Any:
    """Passes the module's hidden states through `change` on the way in. Returns the hook's handle."""
    return module.register_forward_pre_hook(
        lambda _, args, kwargs: with_hidden(args, kwargs, change(hidden_of(args, kwargs))),
        with_kwargs=True,
        prepend=first,
    )


def change_output(module: nn.Module, change: Callable[[Tensor], Tensor], first: bool = False) -> Any:
    """Passes the module's hidden states through `change` on the way out. Returns the hook's handle."""

    def hook(_: nn.Module, args: Any, output: Any) -> Any:
        changed = change(first_of(output))
        return changed if isinstance(output, Tensor) else type(output)([changed, *output[1:]])

    return module.register_forward_hook(hook, prepend=first)


def hollow_out(
    owners: list[tuple[nn.Module, str]], dtype: torch.dtype, device: torch.device, shape: torch.Size
) -> None:
    """Replaces a parameter by zeros that take no memory."""
    for module, name in owners:
        del private.parameter_slots(module)[name]
        setattr(module, name, torch.zeros((), dtype=dtype, device=device).expand(shape))


@contextmanager
def swapped(values: Mapping[tuple[nn.Module, str], Tensor]) -> Iterator[None]:
    """Puts tensors in the place of parameters, which get their place back afterwards."""
    before = [(private.parameter_slots(module), name) for module, name in values]
    kept = [slots[name] for slots, name in before]
    for (slots, name), value in zip(before, values.values(), strict=True):
        slots[name] = value
    try:
        yield
    finally:
        for (slots, name), value in zip(before, kept, strict=True):
            slots[name] = value


def change_cached(attention: nn.Module, change: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> Any:
    """Passes the keys and values through `change` where they enter the cache, or would in a forward that has none."""
    name = next((name for name in CACHES if name in signature(type(attention).forward).parameters), CACHES[0])

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args, kwargs | {name: _ChangingCache(kwargs.get(name), change)}

    return attention.register_forward_pre_hook(hook, with_kwargs=True)


class _ChangingCache:
    def __init__(self, cache: Any, change: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
        self._change = change
        self._cache = (
            SimpleNamespace(update=lambda k, v, *_, **__: (k, v), get_seq_length=lambda *_: 0)
            if cache is None
            else cache
        )

    def update(self, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self._cache.update(*self._change(k, v), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)
