"""Measures the peak memory of a dry run, as the bytes that its live meta tensors would hold on a real device."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from shardwright.runtime import private
from shardwright.runtime.patching import replace_attributes

_Like = tuple[torch.Size, tuple[int, ...], torch.dtype]
_seen: dict[object, _Like | list[_Like] | None] = {}


def _like(x: torch.Tensor) -> _Like:
    return x.shape, x.stride(), x.dtype


def _key(x: Any) -> object:
    if isinstance(x, torch.Tensor):
        return _like(x), x.is_meta
    return tuple(map(_key, x)) if isinstance(x, list | tuple) else (type(x), x)


def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator on meta tensors, caching the shapes of its outputs.

    Most meta kernels are slow Python, and a step repeats the same few calls.
    """
    if not args or func.is_view or not any(isinstance(x, torch.Tensor) and x.is_meta for x in private.leaves(args[0])):
        return func(*args, **kwargs)
    if any(isinstance(x, torch.UntypedStorage) for x in args):  # a key would keep it alive
        return func(*args, **kwargs)
    key = func, _key(args), _key(list(kwargs.items()))
    if key in _seen:
        if (known := _seen[key]) is None:
            return None if isinstance(args[0], list) else args[0]
        made = [
            torch.empty_strided(a, b, dtype=c, device="meta")
            for a, b, c in (known if isinstance(known, list) else [known])
        ]
        return tuple(made) if isinstance(known, list) else made[0]
    before = {id(x.untyped_storage()) for x in private.leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
    result = func(*args, **kwargs)
    outputs = list(result) if isinstance(result, tuple) else [result]
    if all(isinstance(x, torch.Tensor) and x.is_meta and id(x.untyped_storage()) not in before for x in outputs):
        _seen[key] = list(map(_like, outputs)) if isinstance(result, tuple) else _like(result)
    elif (result is None and isinstance(args[0], list)) or (
        result is args[0] and torch.Tag.inplace_view not in func.tags
    ):
        _seen[key] = None
    return result


class Tracker(private.DispatchMode):
    """Counts the bytes of live meta tensors, and records in `peaks` the maximum for each value of `phase`."""

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[int, int] = {}
        self._now = 0
        self.phase: object = None
        self.peaks: dict[object, int] = {}

    def _note(self, storage: torch.UntypedStorage, counts: bool = True) -> None:
        if id(storage) not in self._sizes:
            weakref.finalize(storage, self._freed, id(storage))
        size = storage.nbytes() * counts
        self._now += size - self._sizes.get(id(storage), 0)
        self._sizes[id(storage)] = size
        self.peaks[self.phase] = max(self.peaks.get(self.phase, 0), self._now)

    def _freed(self, key: int) -> None:
        self._now -= self._sizes.pop(key)

    def ignore(self, tensor: torch.Tensor) -> None:
        """Leaves a tensor's storage out of the count. Call it on the tensors that existed before tracking began."""
        self._note(tensor.untyped_storage(), counts=False)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _run(func, args, kwargs or {})
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, torch.Tensor) and x.is_meta and id(storage := x.untyped_storage()) not in self._sizes:
                self._note(storage)
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Tracks the tensors that are allocated or resized inside this context."""
        resize = torch.UntypedStorage.resize_

        def resized(storage: torch.UntypedStorage, size: int) -> None:  # the dispatcher does not see this
            resize(storage, size)
            self._note(storage)

        if len(_seen) > 1 << 16:
            _seen.clear()
        with replace_attributes(torch.UntypedStorage, resize_=resized), self:
            yield
