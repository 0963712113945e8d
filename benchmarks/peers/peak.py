"""A peer's peak memory, counted as ours is."""

from pathlib import Path

import torch
import torch.distributed as dist


def of_largest_rank(device):
    """All ranks call it."""
    resident = 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    peak = torch.tensor(resident if device.type == "cpu" else torch.accelerator.max_memory_allocated(), device=device)
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)
