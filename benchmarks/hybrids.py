"""How a hybrid of gated delta rule and attention scales under each sequence layout, and one very long step."""

import time

import torch
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

import shardwright as sw
from benchmarks import harness
from benchmarks.layouts import SEQUENCE
from shardwright.runtime.comm import control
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


def _batch(length: int) -> dict[str, torch.Tensor]:
    return {"input_ids": torch.randint(4096, (1, length), generator=torch.Generator().manual_seed(0))}


def scaling(folder: str, axes: tuple[str, ...], repeats: int) -> dict[str, tuple[list[float], int]]:
    """On each rank. For each axis, the seconds of each step, and the most that a rank allocates during one."""
    torch.set_num_threads(1)
    found, batch = {}, _batch(LENGTH)
    for axis in axes:
        model, seconds = sw.load(folder, axis, "float32").train(), []
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        peak = peak_above_start(lambda model=model: sw.forward_backward(model, batch))  # it warms up too
        for _ in range(repeats):
            optimizer.zero_grad()
            began = time.perf_counter()
            float(sw.forward_backward(model, batch))
            optimizer.step()
            seconds.append(time.perf_counter() - began)
        found[axis] = seconds, max(control.gather("hybrids", peak))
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
    alone, most = sw.launch(scaling, folder, ("fsdp",), bench.repeats, ranks=1)["fsdp"]
    rows = []
    for axis, (seconds, peak) in sw.launch(scaling, folder, SEQUENCE, bench.repeats, ranks=2).items():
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
set two ranks against one, on one sequence of {LENGTH:,} tokens without checkpointing. One rank takes {harness.spread(alone)} s, and allocates
{most / 1e9:.2f} GB at its peak above the weights. The others are of one step on {LONG:,} tokens, with `keep_attention`.

{harness.table(header, rows)}"""
