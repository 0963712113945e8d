"""How much memory is in use."""

import ctypes
import gc
import mmap
import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from shardwright.runtime.environment import ALLOCATOR

M_MMAP_THRESHOLD, M_MMAP_MAX = -3, -4  # of glibc's malloc.h
MADV_POPULATE_WRITE = 23  # of Linux since 5.14. An older one declines it, and faults as usual


def peak_bytes(device: torch.device) -> int:
    """Returns the peak of allocated memory on an accelerator, or of this process's resident memory on the CPU."""
    if device.type != "cpu":
        return torch.accelerator.max_memory_allocated(device)
    status = Path("/proc/self/status")
    if status.exists():
        # Unlike getrusage, this does not inherit the peak of the process that started us.
        return 1024 * int(status.read_text().split("VmHWM:")[1].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak(device: torch.device) -> None:
    """Returns what has been freed to the system, and starts the peak from what is left."""
    gc.collect()
    if device.type != "cpu":
        torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats(device)
        return
    trim()
    with suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def trim() -> None:
    """Returns to the system the freed memory that glibc keeps for reuse."""
    with suppress(AttributeError, OSError):
        ctypes.CDLL(None).malloc_trim(0)


def favour_size() -> None:
    """Makes glibc map tensors larger than a tile, so that they leave no holes.

    Only in a rank whose allocator we tuned.
    """
    if all(os.environ.get(name) == value for name, value in ALLOCATOR.items()):
        with suppress(AttributeError, OSError):
            ctypes.CDLL(None).mallopt(M_MMAP_MAX, 1 << 16)
            ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2_200_000)


def prefault(tensor: torch.Tensor) -> None:
    """Maps the pages of a host tensor that is about to be filled in one call, in place of a fault for each."""
    if sys.platform == "linux" and type(tensor) is torch.Tensor and tensor.is_cpu and tensor.is_contiguous():
        before = tensor.data_ptr() % mmap.PAGESIZE
        span = ctypes.c_void_p(tensor.data_ptr() - before), ctypes.c_size_t(before + tensor.nbytes)
        ctypes.CDLL(None).madvise(*span, MADV_POPULATE_WRITE)


def free_bytes(device: torch.device) -> int:
    """Returns the device's free memory. On the host, the container's limits count too."""
    if device.type != "cpu":
        return torch.accelerator.get_memory_info(device)[0]
    return min([psutil.virtual_memory().available, *cgroup_room(Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"))])


def cgroup_room(mount: Path, membership: Path) -> list[int]:
    """Lists the room under each memory limit above this process, in cgroups 2 or 1. Cached files count as room."""
    if not membership.exists():
        return []
    rooms = []
    for line in membership.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        names = ("memory.limit_in_bytes", "memory.usage_in_bytes") if controllers else ("memory.max", "memory.current")
        for group in (Path(path.lstrip("/")), *Path(path.lstrip("/")).parents):
            folder = mount / ("memory" if controllers else "") / group
            with suppress(OSError, ValueError):
                limit, used = (int((folder / name).read_text()) for name in names)
                stats = dict(entry.split() for entry in (folder / "memory.stat").read_text().splitlines())
                prefix = "total_" if controllers else ""
                cached = sum(int(stats.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
                rooms.append(max(0, limit - used + cached))
    return rooms


def as_bytes(tensor: torch.Tensor) -> memoryview:
    """Returns a view of a contiguous CPU tensor's bytes."""
    return memoryview(tensor.reshape(-1).view(torch.uint8).numpy())  # type: ignore[arg-type]
