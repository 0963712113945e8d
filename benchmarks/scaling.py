"""Two ranks under each sequence layout, in turns with one rank."""

import time
from contextlib import nullcontext
from functools import partial

import torch

import shardwright as sw
from shardwright.runtime.comm import control, job
from tests.support.allocations import peak_above_start

SEQUENCE = ("ulysses", "ring", "tpsp", "odysseus")
LENGTH = 8192
ALONE, APART = "one rank", "each rank by itself"


def batch_of(length: int) -> dict[str, torch.Tensor]:
    return {"input_ids": torch.randint(4096, (1, length), generator=torch.Generator().manual_seed(0))}


def scaling(folder: str, repeats: int) -> dict[str, tuple[list[float], int]]:
    """On two ranks. For each way, the seconds of each step, and the most that a rank allocates during one."""
    torch.set_num_threads(1)
    with job.alone():
        models = dict.fromkeys((ALONE, APART), sw.load(folder, "fsdp", "float32").train())
    models |= {axis: sw.load(folder, axis, "float32").train() for axis in SEQUENCE}
    batch, found = batch_of(LENGTH), {}

    def step(way: str) -> None:
        with job.alone() if way in (ALONE, APART) else nullcontext():
            float(sw.forward_backward(models[way], batch))
        models[way].zero_grad()

    for way in (APART, *SEQUENCE):  # this warms up too
        found[way] = [], max(control.gather("timing", peak_above_start(partial(step, way)), patient=True))
    found[ALONE] = [], found[APART][1]
    for way in list(models) * repeats:
        began = time.perf_counter()
        if way != ALONE or job.rank() == 0:
            step(way)
        found[way][0].append(max(control.gather("timing", time.perf_counter() - began, patient=True)))
    return found
