"""How a hybrid of gated delta rule and attention scales under each sequence layout."""

import torch
from transformers import AutoModelForCausalLM, Qwen3_5TextConfig

import shardwright as sw
from benchmarks import harness
from benchmarks.scaling import ALONE, APART, LENGTH, scaling

SMALL = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 768, "vocab_size": 4096}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64, "max_position_embeddings": 65536}
SMALL |= {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}


def saved(bench: harness.Bench) -> str:
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(Qwen3_5TextConfig(**SMALL)).save_pretrained(folder := str(bench.folder / "hybrid"))
    return folder


def section(bench: harness.Bench) -> str:
    found = sw.launch(scaling, saved(bench), bench.repeats, ranks=2)
    (alone, most), (apart, _) = found.pop(ALONE), found.pop(APART)
    rows = [
        [f"`{axis}=2`", harness.ratios(alone, seconds), f"{min(alone) / min(seconds):.2f}", f"{peak / most:.2f}"]
        for axis, (seconds, peak) in found.items()
    ]
    return f"""This measures how a model with linear attention scales when its sequence is split. The *small hybrid* is a Qwen3.5 with three gated delta rule layers and one attention layer (hidden size 256,
MLP width 768, 4 heads and 2 KV heads of size 64, 4 key and 8 value heads of size 64 in the delta rule, a vocabulary of 4,096). It runs in float32, without `fla`.

Two ranks with one thread each are compared with one rank, on one sequence of {LENGTH:,} tokens without gradient checkpointing, in {bench.repeats} turns. One rank takes {harness.spread(alone)} s, and
allocates {most / 1e9:.2f} GB at its peak, not counting the weights. Two independent ranks, which each run their own sequence and send nothing, reach a
speed-up of {harness.ratios([2 * x for x in alone], apart)}. That is about the most that this machine allows.

{harness.table(["layout", "speed-up", "speed-up, comparing the fastest steps", "peak memory relative to one rank"], rows)}"""
