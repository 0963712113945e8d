"""Holds activations on the device, in host memory, or in a nameless file."""

import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable

import torch
from torch import Tensor

from shardwright.runtime.comm import job
from shardwright.runtime.memory import scratch, transfer
from shardwright.runtime.memory.usage import as_bytes

Handle = Callable[[], Tensor]  # brings the tensor back, as often as it is called. Dropping it frees the room


class OffloadStore:
    """Offloads activations to `place`, which is "device", "cpu" or "disk"."""

    def __init__(self, place: str) -> None:
        self.place = place
        self._end = 0
        self._vacant: dict[int, list[int]] = defaultdict(list)  # offsets, by size
        self._lock = threading.Lock()
        if place == "disk" and not job.fake.get():
            try:
                self._file = scratch.private_file()
            except OSError as error:
                raise scratch.no_room("activations", error) from None
            weakref.finalize(self, self._file.close)

    def put(self, tensor: Tensor) -> Handle:
        """Offloads a tensor, and returns a function that brings it back."""
        device, shape, dtype = tensor.device, tensor.shape, tensor.dtype
        if tensor.is_meta:  # a dry run, in which it only has to leave the device
            return lambda: torch.empty(shape, dtype=dtype, device=device)
        if self.place != "disk" or not tensor.numel():
            held = tensor.cpu() if self.place == "cpu" else tensor
            return lambda: held.to(device)
        size = 1 << (tensor.nbytes - 1).bit_length()  # few sizes, so that slots are reused; the file is sparse
        with self._lock:
            if not self._vacant[size]:
                self._vacant[size].append(self._end)
                self._end += size
            offset = self._vacant[size].pop()
        tensor = tensor.detach().contiguous()
        self._move(
            os.pwritev, tensor if tensor.is_cpu else transfer.host_buffer(shape, dtype, device).copy_(tensor), offset
        )

        def take() -> Tensor:
            return self._move(os.preadv, transfer.host_buffer(shape, dtype, device), offset).to(device)

        weakref.finalize(take, self._vacant[size].append, offset)
        return take

    def _move(self, call: Callable[..., int], tensor: Tensor, offset: int) -> Tensor:
        left = as_bytes(tensor)
        try:
            while left:
                count = call(self._file.fileno(), [left[: 1 << 30]], offset)
                left, offset = left[count:], offset + count
        except OSError as error:
            raise scratch.no_room("activations", error) from None
        return tensor
