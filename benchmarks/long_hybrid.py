"""One step of the small hybrid on a very long sequence, under each sequence layout."""

import time

import torch

import shardwright as sw
from benchmarks import harness, hybrids
from benchmarks.scaling import SEQUENCE, batch_of

LENGTH = 65536


def step(folder: str, axis: str) -> list[str]:
    torch.set_num_threads(1)
    model, began = sw.load(folder, axis, "float32", keep_attention=True).train(), time.perf_counter()
    loss = float(sw.forward_backward(model, batch_of(LENGTH)))
    norm = float(sw.clip_grad_norm(model, 1.0))
    torch.optim.AdamW(model.parameters(), fused=True).step()
    return [f"`{axis}=2`", f"{loss:.6f}", f"{norm:.6f}", f"{time.perf_counter() - began:.0f}"]


def section(bench: harness.Bench) -> str:
    folder = hybrids.saved(bench)
    rows = [sw.launch(step, folder, axis, ranks=2) for axis in SEQUENCE]
    return f"""This is one training step of [the small hybrid](#hybrids) on one sequence of {LENGTH:,} tokens, with `keep_attention`, on two ranks with one thread each.

{harness.table(["layout", "loss", "gradient norm", "seconds"], rows)}"""
