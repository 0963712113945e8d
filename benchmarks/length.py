"""One real step at 65,536 tokens under each sequence layout."""

import time

import torch

import shardwright as sw
from benchmarks import harness
from benchmarks.scaling import SEQUENCE
from shardwright.runtime.comm import control, job
from shardwright.runtime.memory import usage

LENGTHS = (16384, 65536)


def steps(folder: str) -> dict[str, list[tuple[float, int, float, float]]]:
    found, device = {}, job.join().device
    for axis in SEQUENCE:
        model = sw.load(folder, axis, "float32", keep_attention=True)
        for length in (64, *LENGTHS):
            ids = torch.randint(4000, (1, length), generator=torch.Generator().manual_seed(0))
            usage.reset_peak(device)
            idle, began = usage.peak_bytes(device), time.perf_counter()
            loss = float(sw.forward_backward(model, {"input_ids": ids}))
            norm = float(sw.clip_grad_norm(model, 1.0))  # a random model's loss is about the same whatever it sees
            torch.optim.SGD(model.parameters(), 0.0).step()
            peak = max(control.gather("length", usage.peak_bytes(device) - idle))
            found.setdefault(axis, []).append((time.perf_counter() - began, peak, loss, norm))
            model.zero_grad()
    return {axis: runs[1:] for axis, runs in found.items()}


def section(bench: harness.Bench) -> str:
    harness.random_model(bench.folder, **harness.NARROW | {"num_hidden_layers": 4})
    rows = [
        [
            f"`{axis}=2`",
            f"{long[2]:.6f}",
            f"{long[3]:.6f}",
            f"{long[0]:.0f}",
            f"{long[0] / short[0]:.1f}",
            f"{long[1] / 1e6:.0f}",
            f"{long[1] / short[1]:.1f}",
        ]
        for axis, (short, long) in sw.launch(steps, str(bench.folder), ranks=2).items()
    ]
    work = [length * (6 * 1.365e6 + 7 * 4 * 128 * length) for length in LENGTHS]
    return f"""This is one step at {LENGTHS[1]:,} tokens on the [narrow model](#context) cut to four layers, in float32 with `keep_attention`. The growth columns compare it with a step at {LENGTHS[0]:,} tokens:
it has 4 times the tokens, and {work[1] / work[0]:.1f} times the FLOPs. Memory is the peak above a rank's idle size, on the rank that needs more.

{harness.table(["layout", "loss", "gradient norm", "seconds", "growth in time", "MB", "growth in memory"], rows)}"""
