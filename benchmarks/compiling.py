"""What `compile=True` is worth, and what it costs at the start."""

import os

import torch

import shardwright as sw
from benchmarks import gains, harness


def timed(folder: str, cache: str, turns: int) -> dict[bool, list[float]]:
    """The seconds of each step, without and with the compiler. The first compiles."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
    torch.set_num_threads(1)
    models = {compiled: sw.load(folder, "fsdp", "float32", compile=compiled).train() for compiled in (False, True)}
    found = {compiled: [] for compiled in models}
    for _ in range(1 + turns):
        for compiled, model in models.items():
            found[compiled].append(gains.step_seconds(model))
    return found


def section(bench: harness.Bench) -> str:
    rows, turns = [], 2 * bench.repeats + 1
    for name, folder in gains.saved_models(bench).items():
        found = sw.launch(timed, folder, str(bench.folder / f"{name}-inductor"), turns, ranks=2)
        eager, compiled = found[False], found[True]
        rows.append([name, harness.ratios(eager[1:], compiled[1:]), f"{compiled[0] - eager[0]:.0f}"])
    return f"""This compares `compile=True` with our default, which is not compiled, on the models and steps of [Gains](#gains). It uses Inductor with an empty cache, in {turns} turns.

{harness.table(["model", "speed-up", "seconds added to the first step"], rows)}"""
