"""Moves a forward's kept tensors off the device behind the compute, and brings each back one ahead of its use."""

from functools import partial
from typing import Protocol

import torch
from torch import Tensor

from shardwright.runtime import devices
from shardwright.runtime.comm.collectives import Pending
from shardwright.runtime.memory import transfer
from shardwright.runtime.memory.store import Handle, OffloadStore


class _Copy(Protocol):
    def release(self) -> None:
        """Lets go of the tensor on the device, once it has left."""

    def fetch(self) -> Pending[list[Tensor]]: ...


class _Pinned:
    """In host memory. Only streams wait for it, and never the host."""

    def __init__(self, tensor: Tensor) -> None:
        tensor = tensor.contiguous()
        self._device, self._host = tensor.device, transfer.host_buffer(tensor.shape, tensor.dtype, tensor.device)
        self._leaving = transfer.SideCopy(tensor.device, "download", tensor)
        with self._leaving.issuing():
            self._host.copy_(tensor, non_blocking=True)

    def release(self) -> None:
        self._leaving.wait()

    def fetch(self) -> Pending[list[Tensor]]:
        self.release()
        tensor = torch.empty_like(self._host, device=self._device)
        arriving = transfer.SideCopy(self._device, "upload", tensor)
        with arriving.issuing():
            tensor.copy_(self._host, non_blocking=True)
        return Pending(lambda: [tensor], [arriving])


class _Stored:
    """Written and read by another thread."""

    def __init__(self, tensor: Tensor, store: OffloadStore) -> None:
        self._device, self._stored = tensor.device, transfer.on_thread(partial(store.put, tensor), tensor.device)

    def release(self) -> None:
        self._stored()

    def fetch(self) -> Pending[list[Tensor]]:
        kept = self._stored()
        return transfer.in_background(lambda: [kept()], self._device)


class ActivationOffloader:
    """Of one forward. Its backward wants the tensors in the reverse order, so each use prefetches the one before."""

    def __init__(self, store: OffloadStore) -> None:
        self._store = store
        self._last: _Offloaded | None = None

    def put(self, tensor: Tensor) -> Handle:
        if self._last is not None:
            self._last.copy.release()  # or a slow link would let the waiting tensors fill the device
        pins = self._store.place == "cpu" and devices.is_accelerator(tensor.device)
        copy = _Pinned(tensor.detach()) if pins else _Stored(tensor.detach(), self._store)
        self._last = _Offloaded(copy, self._last)
        return self._last.take


class _Offloaded:
    def __init__(self, copy: _Copy, before: "_Offloaded | None") -> None:
        self.copy, self._before = copy, before
        self._coming: Pending[list[Tensor]] | None = None

    def _fetch(self) -> Pending[list[Tensor]]:
        self._coming = self._coming or self.copy.fetch()
        return self._coming

    def take(self) -> Tensor:
        (tensor,), self._coming = self._fetch().wait(), None
        if self._before is not None:
            self._before._fetch()
        return tensor
