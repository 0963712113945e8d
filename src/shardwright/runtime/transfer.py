"""Brings tensors from the host or the disk to the device on another thread, behind the compute."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch
from torch import Tensor

from shardwright.runtime.collectives import Pending


@cache
def _carrier() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "shardwright-transfer")


@cache
def _side_stream(device: torch.device) -> torch.Stream:
    return torch.Stream(device)


def in_background(work: Callable[[], list[Tensor]], device: torch.device) -> Pending[list[Tensor]]:
    """`work` makes tensors on `device` from data that is not there."""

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
