"""Brings tensors from the host or the disk to the device on another thread, behind the compute."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor

from shardwright.runtime.collectives import Pending

T = TypeVar("T")


@cache
def _carrier() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "shardwright-transfer")


@cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def away(work: Callable[[], T], device: torch.device) -> Callable[[], T]:
    """`work` copies tensors off `device`, once what has been issued so far has made them. Returns what waits for it."""
    if device.type == "meta":
        done = work()
        return lambda: done
    if device.type == "cpu":
        return _carrier().submit(work).result
    ready = torch.accelerator.current_stream(device).record_event()

    def carry() -> T:
        with _side_stream(device):
            _side_stream(device).wait_event(ready)
            return work()

    return _carrier().submit(carry).result


def in_background(work: Callable[[], list[Tensor]], device: torch.device) -> Pending[list[Tensor]]:
    """`work` makes tensors on `device` from data that is not there."""

    if device.type == "meta":
        done = work()
        return Pending(lambda: done)

    def carry() -> list[Tensor]:
        if device.type == "cpu":
            return work()
        with _side_stream(device):
            made = work()
        _side_stream(device).synchronize()
        return made

    def finish() -> list[Tensor]:
        made = future.result()
        for tensor in made if device.type != "cpu" else ():
            # They came from the side stream's pool, which must not reuse them while this stream still reads them.
            tensor.record_stream(torch.accelerator.current_stream(device))
        return made

    future = _carrier().submit(carry)
    return Pending(finish)
