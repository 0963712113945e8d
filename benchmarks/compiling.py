"""What `compile=True` is worth, and what it costs at the start."""

import os
import time

import torch

import shardwright as sw
from benchmarks import gains, harness
from shardwright.runtime.comm import control


def timed(folder: str, cache: str, turns: int) -> dict[bool, list[float]]:
    """The seconds of each step, without and with the compiler. The first compiles."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    torch.set_num_threads(1)
    models = {compiled: sw.load(folder, "fsdp", "float32", compile=compiled).train() for compiled in (False, True)}
    batch = {"input_ids": torch.randint(3000, (2, gains.LENGTH), generator=torch.Generator().manual_seed(0))}
    found = {compiled: [] for compiled in models}
    for _ in range(1 + turns):
        for compiled, model in models.items():
            control.gather("timing", None, patient=True)
            began = time.perf_counter()
            float(sw.forward_backward(model, batch))
            found[compiled].append(time.perf_counter() - began)
            model.zero_grad()
    return found


def section(bench: harness.Bench) -> str:
    rows, turns = [], 2 * bench.repeats + 1
    for name, folder in gains.saved_models(bench).items():
        found = sw.launch(timed, str(folder), str(bench.folder / f"{name}-inductor"), turns, ranks=2)
        eager, compiled = found[False], found[True]
        rows.append([name, harness.ratios(eager[1:], compiled[1:]), f"{compiled[0] - eager[0]:.0f}"])
    return f"""The [same steps](#gains) with `compile=True`, through Inductor with an empty cache, against our default, in {turns} turns.

{harness.table(["model", "speed-up", "seconds added to the first step"], rows)}"""
