"""Tokens a second under `fsdp=2`, for a dense model and for a hybrid."""

import statistics

from transformers import AutoConfig

import shardwright as sw
from benchmarks import harness, hybrids
from shardwright.plan import measure

STEPS, HYBRID_STEPS = 3, 6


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
        peaks, kind = [*map(harness.peak_of, found)], "dense" if model == dense else "hybrid"
        bench.headline(f"A {kind} step under `fsdp=2`, at {length:,} tokens", "`fully_shard`", ours, theirs, *peaks)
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
    return f"""Two ranks with one thread each train under `fsdp=2` in float32, with one sequence per rank, fused AdamW and gradient clipping. We use our defaults. The peer is transformers
with FSDP2 (`fully_shard`) and {harness.SETTINGS}. It keeps the gathered weights for the backward pass, which is its fastest setting. Steps from the third on are timed, in {bench.repeats} turns.

{harness.table(header, rows)}

On SmolLM2, our model FLOPs utilization at the two lengths is {shares}. The peak is taken as the {rate / 1e9:.0f} GFLOP/s that one rank reaches on large matmuls."""
