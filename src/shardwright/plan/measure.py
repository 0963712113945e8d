"""Measures this machine, or the job that is running, in a few seconds."""

import math
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from shardwright.kernels import matmul
from shardwright.kernels.attention.geometry import Pattern
from shardwright.kernels.attention.tiled import Softmax
from shardwright.parallel.sequence.ring import Ring, attend
from shardwright.parallel.sequence.zigzag import Zigzag
from shardwright.runtime import devices
from shardwright.runtime.comm import collectives, control, job
from shardwright.runtime.comm.collectives import ALONE
from shardwright.runtime.environment import job_size
from shardwright.runtime.hardware import Hardware, quantity, read
from shardwright.runtime.launch.launcher import launch
from shardwright.runtime.memory import usage
from shardwright.runtime.progress import announced

ASSUMED_BETWEEN = 12.5e9  # 100 Gb/s for a host, where there is no second one to measure against
WAITS = 24  # that are timed


def _seconds(work: Callable[[], object], device: torch.device, repeats: int = 4) -> float:
    """The best of a few, on all ranks at once, since they share a host's memory and cores."""
    best = math.inf
    for _ in range(repeats):
        control.gather("measuring", None)
        began = time.perf_counter()
        work()
        devices.synchronize(device)
        best = min(best, time.perf_counter() - began)
    return max(control.gather("measuring", best))


def _exchange(rows: torch.Tensor, group: collectives.Group) -> None:
    collectives.reduce_scatter(rows, group).wait()


def _usual_wait(exchange: Callable[[], object]) -> float:
    """What a call costs in a step on a CPU, where ranks drift apart and the thread that sends must wait for a core.

    That is several times the best case.
    """
    a, waited = torch.ones(1024, 1024, device="cpu"), 0.0
    for _ in range(WAITS):
        matmul.product(a, a.T)
        began = time.perf_counter()
        exchange()
        waited += time.perf_counter() - began
    return statistics.mean(control.gather("measuring", waited / WAITS))


def _link(partition: list[list[int]], device: torch.device) -> tuple[float, float] | None:
    group = collectives.new_group(partition)
    if min(map(len, partition)) == 1:
        return None
    small, large = (
        torch.zeros(group.size, count // group.size, device=device)
        for count in (256, 1 << (21 if device.type == "cpu" else 25))
    )
    times = [_seconds(partial(_exchange, rows, group), device, 8) for rows in (small, large)]
    latency = _usual_wait(partial(_exchange, small, group)) if device.type == "cpu" else times[0]
    return large[0].nbytes * (group.size - 1) / max(times[1] - times[0], 1e-6), latency / (group.size - 1)


def in_job() -> Hardware:
    """Measures the running job's FLOPs, memory and links. All ranks call it, and get the same."""
    device = job.join().device
    size, fast = 1024 if device.type == "cpu" else 8192, devices.fast_dtype(device)
    rates = {}
    for dtype in dict.fromkeys((fast, torch.float32)):
        a = torch.ones(size, size, dtype=dtype, device=device)
        rates[dtype] = 2 * size**3 / _seconds(lambda a=a: matmul.product(a, a.T), device, 12)  # type: ignore[misc]
    q = torch.ones(size, 4, 64, dtype=fast, device=device)
    around = Ring(ALONE, Zigzag([size], 1), Pattern(), Softmax(0.1), None)
    attention = 2 * q.numel() * size / _seconds(lambda: attend(q, q, q, None, around), device)
    stream, host = torch.ones(8 * size * size, device=device), torch.ones(4 * size * 1024)
    hosts = sorted(set(control.gather("measuring", tuple(control.host_ranks("measuring")))))
    across = [[ranks[i] for ranks in hosts if i < len(ranks)] for i in range(max(map(len, hosts)))]
    within, between = _link(list(map(list, hosts)), device), _link(across, device)
    within = within or between or (ASSUMED_BETWEEN, 2e-5)
    between = between or (min(within[0], ASSUMED_BETWEEN / len(hosts[0])), max(within[1], 2e-5))
    free = usage.free_bytes(torch.device("cpu")) / len(hosts[0])
    found = Hardware(
        len(hosts[0]),
        min(control.gather("measuring", free if device.type == "cpu" else usage.free_bytes(device))),
        rates[fast],
        within[0],
        between[0],
        within[1],
        between[1],
        flops_float32=rates[torch.float32],
        memory_bandwidth=2 * stream.nbytes / _seconds(lambda: stream.mul_(1), device),
        host_bandwidth=host.nbytes / _seconds(lambda: host.to(device, copy=True), device),
        host_memory=free,
        matmul_share=1.0,
        attention_share=attention / rates[fast],
        link_share=1.0,
        device=device.type,
        name=f"this machine ({devices.device_name(device)}, {devices.dtype_name(fast)})",
    )
    return control.gather("measuring", found)[0]


def this_machine(ranks: int | None, device: str | None) -> Hardware:
    """Measures this machine, on ranks that it starts if need be. On the CPU, `ranks` share the cores and memory."""
    if job_size() is not None:
        return in_job()
    if devices.device_type(device) != "cpu":
        return launch(in_job, device=device)  # type: ignore[return-value]
    started = min(ranks or 1, max(2, os.cpu_count() or 1), 8)
    found = in_job() if started == 1 else launch(in_job, ranks=started, device="cpu")
    assert found is not None
    shared = ("memory", "host_memory", "flops", "flops_float32", "memory_bandwidth", "bandwidth_within")
    return replace(
        found, ranks_per_host=ranks or 1, **{key: getattr(found, key) * started / (ranks or 1) for key in shared}
    )


@announced("measuring this machine")
def resolve(hardware: Any, rank_memory: int | str | None, ranks: int | None, device: str | None) -> Hardware:
    """Returns the hardware to plan for: a preset, a file or a dict, or with None this machine, measured."""
    limit = None if rank_memory is None else quantity(rank_memory, "the memory")
    found = this_machine(ranks, device) if hardware is None else read(hardware)
    return found if limit is None else replace(found, memory=limit)
