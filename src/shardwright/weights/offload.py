"""Weights that live off the device: one copy in shared memory for a host's ranks, or in the checkpoint itself."""

import fcntl
import mmap
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import IO

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.runtime.memory import scratch, usage
from shardwright.runtime.progress import size_text
from shardwright.weights import files
from shardwright.weights.files import Box, Readable

PLACES = ("device", "cpu", "disk")
Budget = int | str | Mapping[int | str, int | str] | None
USABLE = 0.8  # of free memory; the rest is for activations and the blocks in transit


def parse_size(size: int | str) -> int:
    """Parses a size such as 80GB or 512MiB to bytes."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", str(size).lower())
    if not found:
        raise ShardwrightError(f"{size!r} is not a size; write it like 80GB, 512MiB or a number of bytes")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def _room(device: torch.device, budget: Budget) -> dict[str, float]:
    room = {"device": 0.0 if device.type == "cpu" else USABLE * usage.free_bytes(device)}
    room["cpu"] = USABLE * usage.free_bytes(torch.device("cpu"))
    given = budget if isinstance(budget, Mapping) else {} if budget is None else dict.fromkeys(room, budget)
    for key, size in given.items():
        if key == "cpu":
            room["cpu"] = min(room["cpu"], parse_size(size))
        elif isinstance(key, int) or key in ("device", device.type, "cuda"):
            room["device"] = min(room["device"], parse_size(size))
        elif key != "disk":
            raise ShardwrightError(f"max_memory has the key {key!r}; use device and cpu")
    return room


def choose(call: str, offload: str, sizes: Mapping[str, int], budget: Budget = None) -> dict[str, str]:
    """Chooses a place for each group of weights, the same on all ranks. `auto` fills the device, then the host."""
    if offload not in (*PLACES, "auto"):
        raise ShardwrightError(f"offload is {offload!r}; use cpu, disk or auto")
    device, total = job.join().device, sum(sizes.values())
    rooms = control.gather_results(call, lambda: _room(device, budget), patient=True)
    room = {place: min(theirs[place] for theirs in rooms) for place in ("device", "cpu")} | {"disk": float("inf")}
    if offload == "device" and device.type == "cpu":
        offload = "cpu"  # which is this rank's device, and can be shared
    if offload != "auto":
        if offload == "cpu" and total > room["cpu"] / (USABLE if budget is None else 1):
            raise ShardwrightError(
                f"the weights are {size_text(total)}, and the host has room for {size_text(room['cpu'])}; "
                "offload to disk or auto"
            )
        return dict.fromkeys(sizes, offload)
    places, used = {}, Counter[str]()
    for group, size in sizes.items():
        places[group] = place = next(place for place in PLACES if used[place] + size <= room[place])
        used[place] += size
    names = {"device": "on the device", "cpu": "in shared host memory", "disk": "on disk"}
    log.info("offload: " + ", ".join(f"{size_text(size)} {names[place]}" for place, size in used.items()))
    return places


def _offsets(likes: Mapping[str, Tensor], start: int = 0) -> tuple[dict[str, int], int]:
    ends = list(accumulate((-(-like.nbytes // 64) * 64 for like in likes.values()), initial=start))
    return dict(zip(likes, ends, strict=False)), ends[-1]


def _view(mapping: mmap.mmap, offset: int, like: Tensor) -> Tensor:
    if not like.numel():
        return torch.empty_like(like, device="cpu")
    return torch.frombuffer(mapping, dtype=like.dtype, count=like.numel(), offset=offset).view(like.shape)


def shared_tensors(call: str, likes: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Allocates tensors like these in one mapping that all of a host's ranks share. All ranks call it."""
    offsets, size = _offsets(likes)
    with scratch.shared_file(call, size, in_memory=True) as file:
        mapping = mmap.mmap(file.fileno(), 0)
    return {name: _view(mapping, offsets[name], like) for name, like in likes.items()}


class Overlay:
    """A sparse file, shared by a host's ranks, that holds each tensor that has been written to. A flag says which."""

    def __init__(self, call: str, likes: Mapping[str, Tensor]) -> None:
        self.flags = {name: index for index, name in enumerate(likes)}
        self.offsets, size = _offsets(likes, -(-len(likes) // mmap.PAGESIZE) * mmap.PAGESIZE)
        self.file: IO[bytes] = scratch.shared_file(call, size, in_memory=False)
        self.mapping = mmap.mmap(self.file.fileno(), 0)
        self.reader = files.File(scratch.root(), os.dup(self.file.fileno()))


@dataclass(frozen=True, eq=False)
class Stored(files.Like):
    """One tensor on disk: the checkpoint's, until it is written to, and then the overlay's."""

    name: str
    source: Readable | None
    overlay: Overlay

    def _is_copied(self) -> bool:
        return os.pread(self.overlay.file.fileno(), 1, self.overlay.flags[self.name]) == b"\1"

    def read_into(self, out: Tensor, box: Box) -> None:
        copy = files.OnDisk(self.overlay.reader, self.overlay.offsets[self.name], self.shape, self.dtype)
        if self.source is None or self._is_copied():
            copy.read_into(out, box)
        elif self.dtype in (out.dtype, self.source.dtype):
            self.source.read_into(out, box)
        else:
            files.Cast(self.source, self.dtype).read_into(out, box)

    def writable(self) -> Tensor:
        """Copies the tensor to the overlay, unless it is there already, and returns a mapping of it."""
        overlay, offset = self.overlay, self.overlay.offsets[self.name]
        tensor, descriptor = _view(overlay.mapping, offset, self.like), overlay.file.fileno()
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        try:
            if not self._is_copied():
                if tensor.numel() and hasattr(os, "posix_fallocate"):  # or a full disk would be a bus error
                    os.posix_fallocate(descriptor, offset, tensor.nbytes)
                if self.source is not None:
                    self.source.read_into(tensor, files.whole(self.shape))
                os.pwrite(descriptor, b"\1", overlay.flags[self.name])
        except OSError as error:
            raise scratch.no_room(self.name, error) from None
        finally:
            fcntl.lockf(descriptor, fcntl.LOCK_UN)
        return tensor
