"""Saves a block's offloaded input, and its norm, as the way to get them again.

The backward needs both only after attention's, where memory peaks. This costs one more upload and one more norm.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks

from shardwright.runtime import private
from shardwright.runtime.memory.store import Handle


class _Sources:
    """A tensor is made at its first use, and lives until autograd has let go of its last."""

    def __init__(self) -> None:
        self.known = WeakKeyDictionary[UntypedStorage, tuple[torch.dtype, int, Handle]]()

    def add(self, x: Tensor, make: Handle) -> None:
        self.known[x.untyped_storage()] = x.dtype, private.write_count(x), cache(make)

    def find(self, x: Tensor) -> Handle | None:
        if type(x) is not Tensor or x.layout != torch.strided or x.untyped_storage() not in self.known:
            return None
        dtype, writes, make = self.known[x.untyped_storage()]
        if (dtype, writes) != (x.dtype, private.write_count(x)):
            return None
        view = x.shape, x.stride(), x.storage_offset()
        return lambda: make().as_strided(*view)


_sources = ContextVar[_Sources | None]("sources", default=None)


def suits(x: Tensor) -> bool:
    """Returns whether views of `x` will mean the same in the copy of it that comes back from offload."""
    return x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes


@contextmanager
def rereading(x: Tensor, again: Handle) -> Iterator[None]:
    """Makes autograd save `x` and its views as calls of `again`, which fetches it once more.

    Use it inside a checkpoint, which goes on taking all else that is saved.
    """
    sources, (pack, unpack) = _Sources(), private.current_saved_tensors_hooks()
    sources.add(x, again)
    token = _sources.set(sources)
    try:
        with saved_tensors_hooks(lambda t: sources.find(t) or partial(unpack, pack(t)), lambda handle: handle()):
            yield
    finally:
        _sources.reset(token)
        sources.known.clear()  # the hooks outlive this


def derived(x: Tensor, result: Tensor, function: Callable[[Tensor], Tensor]) -> None:
    """Declares that `result`, a new contiguous tensor, is cheap to make of `x` by `function`.

    If `x` is read again, then `result` is made again too, and not saved.
    """
    sources, dtype = _sources.get(), result.dtype
    if sources and (again := sources.find(x)):
        sources.add(result, torch.no_grad()(lambda: function(again()).to(dtype)))
