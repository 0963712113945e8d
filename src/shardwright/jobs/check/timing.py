"""Times a piece of work across ranks."""

import statistics
import time
from collections.abc import Callable

from shardwright.jobs.check.report import Timing
from shardwright.runtime import devices
from shardwright.runtime.comm import collectives, control, job
from shardwright.runtime.memory import usage

WARM_UPS = 2


def measure(work: Callable[[], object], iterations: int, tokens: int, alone: bool = False) -> Timing:
    """Times `work` after warm-ups, and returns the slowest rank's time, tokens/s, peak memory and bytes sent.

    All ranks call it. With `alone`, one rank calls it and times only itself.
    """
    device, seconds = job.join().device, []
    usage.reset_peak(device)
    for _ in range(WARM_UPS + iterations):
        devices.synchronize(device)
        if not alone:
            control.gather("sw.check", None)
        before, began = collectives.bytes_sent.copy(), time.perf_counter()
        work()
        devices.synchronize(device)
        seconds.append(time.perf_counter() - began)
    mine = seconds[WARM_UPS:], usage.peak_bytes(device), collectives.bytes_sent - before
    times, peaks, sent = zip(*([mine] if alone else control.gather("sw.check", mine)), strict=True)
    slowest = [max(iteration) for iteration in zip(*times, strict=True)]
    median = statistics.median(slowest)
    return Timing(
        median, min(slowest), max(slowest), tokens / median, list(peaks), dict(max(sent, key=lambda c: c.total()))
    )
