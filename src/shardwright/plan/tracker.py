"""Counts the bytes that live tensors on meta would hold."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from shardwright.runtime import private


class Tracker(private.DispatchMode):
    """Keeps the peak of each phase. A tensor that was there before is counted once it is `ignore`d or used."""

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
        self._note(tensor.untyped_storage(), counts=False)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for x in result if isinstance(result, tuple | list) else [result]:
            if isinstance(x, torch.Tensor) and x.is_meta and id(storage := x.untyped_storage()) not in self._sizes:
                self._note(storage)
        return result

    @contextmanager
    def watching(self) -> Iterator[None]:
        resize = torch.UntypedStorage.resize_

        def resized(storage: torch.UntypedStorage, size: int) -> None:  # which is no operator
            resize(storage, size)
            self._note(storage)

        with patch.object(torch.UntypedStorage, "resize_", resized), self:
            yield
