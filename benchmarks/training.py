"""Tokens a second under `fsdp=2`, for a dense model and for a hybrid."""

import statistics

import torch
from transformers import AutoConfig

import shardwright as sw
from benchmarks import harness, hybrids
from shardwright.kernels.matmul import prefers_onednn
from shardwright.plan import measure

STEPS, HYBRID_STEPS = 3, 6
# Our lead differs with the kind of processor, so each keeps its own section.
TITLE = "Training"
METHOD = """Two ranks with one thread each train under `fsdp=2` in float32, with one sequence per rank, fused AdamW and gradient clipping. We use our defaults. The peer is transformers
with FSDP2 (`fully_shard`) and our allocator settings. It keeps the gathered weights for the backward pass, which is its fastest setting."""
if prefers_onednn():
    TITLE = "Training with oneDNN"
    METHOD = "[The same benchmark](#training) on an AMD processor with AVX-512, where both we and the peer run matmuls through oneDNN instead of MKL."
elif torch.backends.cpu.get_cpu_capability() == "AVX512":
    TITLE, METHOD = (
        "Training with AVX-512",
        "[The same benchmark](#training) on a processor where MKL's matmuls use AVX-512.",
    )


def section(bench: harness.Bench) -> str:
    dense, hybrid = harness.downloaded(harness.SMOL), hybrids.saved(bench)
    config = AutoConfig.from_pretrained(dense)
    works = [("SmolLM2-135M", dense, length, STEPS) for length in (1024, 2048)]
    rows, useful, rate = [], [], 0.0
    for name, model, length, steps in (*works, ("[the small hybrid](#hybrids)", hybrid, 2048, HYBRID_STEPS)):
        rate = max(rate, sw.launch(measure.in_job, ranks=2).flops_float32)  # a slow spell would flatter us
        found = harness.in_turns(
            bench,
            harness.our_training(model, "fsdp=2", length, steps),
            harness.peer_training("fully_shard", model, length, steps),
        )
        ours, theirs = ([run.report["tokens_per_second"] for run in runs] for runs in found)
        peaks = (max(run.report["peak_memory_bytes"] for run in runs) for runs in found)
        rows.append([name, f"{length:,}", harness.spread(ours, ".0f"), harness.spread(theirs, ".0f")])
        rows[-1] += [harness.ratios(ours, theirs), *(f"{peak / 1e9:.1f}" for peak in peaks)]
        flops = 6 * 134.5e6 + 6 * length * config.hidden_size * config.num_hidden_layers
        useful.append(statistics.median(ours) * flops / 2)
    shares = " and ".join(f"{each / rate:.0%}" for each in useful[:2])
    header = [
        "model",
        "tokens per rank",
        "our tokens/s",
        "peer's tokens/s",
        "speed-up",
        "our peak GB per rank",
        "peer's peak GB",
    ]
    return f"""{METHOD} Steps from the third on are timed, in {bench.repeats} turns.

{harness.table(header, rows)}

On SmolLM2, our model FLOPs utilization at the two lengths is {shares}. The peak is taken as the {rate / 1e9:.0f} GFLOP/s that one rank reaches on large matmuls."""
