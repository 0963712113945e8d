"""How a hybrid of gated delta rule and attention scales under each sequence layout, and one very long step."""

import time
from contextlib import nullcontext
from functools import partial

import torch
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

import shardwright as sw
from benchmarks import harness
from benchmarks.layouts import SEQUENCE
from shardwright.runtime.comm import control, job
from tests.support.allocations import peak_above_start

SMALL = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 768, "vocab_size": 4096}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 65536}
SMALL |= {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
LENGTH, LONG = 8192, 65536
ALONE, APART = "one rank", "each rank by itself"


def _batch(length: int) -> dict[str, torch.Tensor]:
    return {"input_ids": torch.randint(4096, (1, length), generator=torch.Generator().manual_seed(0))}


def scaling(folder: str, repeats: int) -> dict[str, tuple[list[float], int]]:
    """On two ranks. For each way, the seconds of each step, and the most that a rank allocates during one."""
    torch.set_num_threads(1)
    with job.alone():
        models = dict.fromkeys((ALONE, APART), sw.load(folder, "fsdp", "float32").train())
    models |= {axis: sw.load(folder, axis, "float32").train() for axis in SEQUENCE}
    batch, found = _batch(LENGTH), {}

    def step(way: str) -> None:
        with job.alone() if way in (ALONE, APART) else nullcontext():
            float(sw.forward_backward(models[way], batch))
        models[way].zero_grad()

    for way in (APART, *SEQUENCE):  # this warms up too
        found[way] = [], max(control.gather("hybrids", peak_above_start(partial(step, way)), patient=True))
    found[ALONE] = [], found[APART][1]
    for way in list(models) * repeats:
        began = time.perf_counter()
        if way != ALONE or job.rank() == 0:
            step(way)
        found[way][0].append(max(control.gather("hybrids", time.perf_counter() - began, patient=True)))
    return found


def long_step(folder: str, axis: str) -> tuple[float, float, float]:
    torch.set_num_threads(1)
    model, began = sw.load(folder, axis, "float32", keep_attention=True).train(), time.perf_counter()
    loss = float(sw.forward_backward(model, _batch(LONG)))
    norm = float(sw.clip_grad_norm(model, 1.0))
    torch.optim.AdamW(model.parameters(), fused=True).step()
    return loss, norm, time.perf_counter() - began


def section(bench: harness.Bench) -> str:
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(Qwen3_5TextConfig(**SMALL)).save_pretrained(folder := str(bench.folder / "hybrid"))
    found, rows = sw.launch(scaling, folder, bench.repeats, ranks=2), []
    (alone, most), (apart, _) = found.pop(ALONE), found.pop(APART)
    for axis, (seconds, peak) in found.items():
        loss, norm, took = sw.launch(long_step, folder, axis, ranks=2)
        rows.append(
            [
                f"`{axis}=2`",
                harness.ratios(alone, seconds),
                f"{peak / most:.2f}",
                f"{loss:.6f}",
                f"{norm:.6f}",
                f"{took:.0f}",
            ]
        )
    header = ["layout", "speed-up", "memory ratio", f"loss at {LONG:,}", "gradient norm", "seconds"]
    return f"""A Qwen3.5 of three gated delta rule layers and one of attention (width 256, MLP 768, 4 heads and 2 KV heads of 64, 4 key and 8
value heads of 64, a vocabulary of 4,096) in float32, with transformers' PyTorch kernels and one thread a rank. The first two columns
set two ranks against one, on one sequence of {LENGTH:,} tokens without checkpointing, in turns. One rank takes {harness.spread(alone)} s, and allocates
{most / 1e9:.2f} GB at its peak above the weights. The others are of one step on {LONG:,} tokens, with `keep_attention`.
Two ranks that each run a sequence of their own, and send nothing, have a speed-up of {harness.ratios([2 * x for x in alone], apart)}, which is about what this machine allows; single turns vary widely.

{harness.table(header, rows)}"""
