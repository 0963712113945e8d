"""A trace of four steps, which TensorBoard and Perfetto open."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from shardwright.jobs.train.meter import WARM_UP_STEPS
from shardwright.runtime.comm import job

STEPS = 4


@contextmanager
def profiling(folder: Path | None, steps: int) -> Iterator[Callable[[], None]]:
    """Yields what to call after each step. A run that is long enough warms up first."""
    if folder is None:
        yield lambda: None
        return
    skipped = max(0, min(WARM_UP_STEPS, steps - STEPS))
    actions = torch.profiler.ProfilerAction

    def schedule(step: int) -> torch.profiler.ProfilerAction:
        if not 0 <= step - skipped < STEPS:
            return actions.WARMUP if step == skipped - 1 else actions.NONE
        return actions.RECORD_AND_SAVE if step - skipped == min(STEPS, steps) - 1 else actions.RECORD

    written = torch.profiler.tensorboard_trace_handler(str(folder), f"rank-{job.rank()}")
    with torch.profiler.profile(
        schedule=lambda step: schedule(step) if step < steps else actions.NONE, on_trace_ready=written
    ) as profiler:
        yield profiler.step
