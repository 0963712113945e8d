"""Moves a forward's kept tensors to a shelf behind the compute, and brings each back one ahead of its use."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shardwright.runtime import transfer
from shardwright.runtime.collectives import Pending
from shardwright.runtime.shelf import Kept, Shelf


class Spill:
    """Of one forward, whose backward wants the tensors in the reverse order."""

    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf
        self._last: _Spilled | None = None

    def put(self, tensor: Tensor) -> Kept:
        if self._last is not None:
            self._last.stored()  # or a slow disk would let the waiting tensors fill the device
        self._last = _Spilled(
            transfer.away(partial(self._shelf.put, tensor.detach()), tensor.device), tensor.device, self._last
        )
        return self._last.take


class _Spilled:
    def __init__(self, stored: Callable[[], Kept], device: torch.device, before: "_Spilled | None") -> None:
        self.stored, self._device, self._before = stored, device, before
        self._coming: Pending[list[Tensor]] | None = None

    def _fetch(self) -> Pending[list[Tensor]]:
        kept = self.stored()
        self._coming = self._coming or transfer.in_background(lambda: [kept()], self._device)
        return self._coming

    def take(self) -> Tensor:
        (tensor,), self._coming = self._fetch().wait(), None
        if self._before is not None:
            self._before._fetch()
        return tensor
