"""Moves a forward's kept tensors off the device behind the compute, and brings them back a block ahead of their use."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shardwright.runtime import devices
from shardwright.runtime.comm.collectives import Pending
from shardwright.runtime.memory import transfer
from shardwright.runtime.memory.store import Handle, OffloadStore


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


_Copy = _Pinned | _Stored  # `release` lets go of the tensor on the device, once it has left


class _Offloaded:
    def __init__(self, copy: _Copy) -> None:
        self._copy = copy
        self._coming: Pending[list[Tensor]] | None = None

    def fetch(self) -> Pending[list[Tensor]]:
        self._coming = self._coming or self._copy.fetch()
        return self._coming

    def take(self) -> Tensor:
        (tensor,), self._coming = self.fetch().wait(), None
        return tensor


class ActivationOffloader:
    """Offloads the checkpointed tensors of one forward, block by block."""

    def __init__(self, store: OffloadStore) -> None:
        self._store, self._block = store, list[_Offloaded]()
        self._last: _Copy | None = None

    def next_block(self) -> Callable[[], object]:
        """Starts a block. Returns what prefetches the tensors of the block before, for this one's backward to call."""
        before, self._block = self._block, []
        return lambda: [tensor.fetch() for tensor in before]

    def put(self, tensor: Tensor) -> Handle:
        """Starts moving a tensor off the device, and returns the function that brings it back."""
        if self._last is not None:
            self._last.release()  # or a slow link would let the waiting tensors fill the device
        pins = self._store.place == "cpu" and devices.is_accelerator(tensor.device)
        self._last = _Pinned(tensor.detach()) if pins else _Stored(tensor.detach(), self._store)
        self._block.append(_Offloaded(self._last))
        return self._block[-1].take
