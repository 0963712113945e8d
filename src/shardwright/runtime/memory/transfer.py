"""Copies between the host and a device that neither hold up the host nor queue on the compute stream.

A copy lets the host go on only if its host side is pinned. On the CPU, and on meta, there is nothing to overlap.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from shardwright.runtime import devices
from shardwright.runtime.comm.collectives import Pending

T = TypeVar("T")


@cache
def _carrier(device: torch.device) -> ThreadPoolExecutor:
    return devices.thread(device, "shardwright-transfer")


@cache
def _side_stream(device: torch.device, purpose: str) -> torch.Stream:
    """One for each direction, since the link carries both at once."""
    return torch.Stream(device)


def host_buffer(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocates host memory, pinned if `device` is an accelerator."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=devices.is_accelerator(device))


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """Copies a step's indices or token ids to the device without blocking. They are too small for another stream."""
    tensor = torch.from_numpy(np.ascontiguousarray(values)) if isinstance(values, np.ndarray) else values
    return (tensor.pin_memory() if devices.is_accelerator(device) else tensor).to(device, non_blocking=True)


class SideCopy:
    """Work on a side stream, which starts after all that the compute stream has been given so far.

    It holds the compute stream's `tensors` until that stream has waited for it. Unlike `record_stream`, this frees
    their memory at a known point, however far the host has run ahead.
    """

    def __init__(self, device: torch.device, purpose: str, *tensors: Tensor) -> None:
        self._device, self._purpose, self._tensors = device, purpose, tensors
        self._done: torch.Event | None = None

    @contextmanager
    def issuing(self) -> Iterator[None]:
        """Makes the side stream the current one."""
        if not devices.is_accelerator(self._device):
            yield
            return
        self._compute, side = torch.accelerator.current_stream(self._device), _side_stream(self._device, self._purpose)
        side.wait_stream(self._compute)
        try:
            with side:
                yield
        finally:
            self._done = side.record_event()

    def wait(self) -> None:
        """Makes the compute stream wait for the copy, without blocking the host."""
        if self._done is not None:
            self._compute.wait_event(self._done)
        self._done, self._tensors = None, ()

    __del__ = wait

    def synchronize(self) -> None:
        """Blocks the host until the copy is done."""
        if self._done is not None:
            self._done.synchronize()
        self._done, self._tensors = None, ()


def finish_uploads(device: torch.device) -> None:
    """Waits for the upload stream, after which the host may write to what it was reading."""
    if devices.is_accelerator(device):
        _side_stream(device, "upload").synchronize()


def on_thread(work: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """Starts copies that block, as through a file, after what has been issued so far. Returns what waits for them."""
    if device.type == "meta":
        done = work()
        return lambda: done
    if device.type == "cpu":
        return _carrier(device).submit(work).result
    ready, side = torch.accelerator.current_stream(device).record_event(), _side_stream(device, "thread")

    def carry() -> T:
        side.wait_event(ready)
        with side:
            made = work()
        side.synchronize()
        return made

    return _carrier(device).submit(carry).result


def in_background(work: Callable[[], list[Tensor]], device: torch.device) -> Pending[list[Tensor]]:
    """Runs `work`, which loads tensors onto `device`, on the transfer thread."""
    result = on_thread(work, device)

    def finish() -> list[Tensor]:
        made = result()
        if devices.is_accelerator(device):
            for tensor in made:
                # They came from the side stream's pool, which must not reuse them while this stream still reads them.
                tensor.record_stream(torch.accelerator.current_stream(device))
        return made

    return Pending(finish)
