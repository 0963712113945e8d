"""Tokens a second under `fsdp=2`, and the time to the first step."""

import json
import statistics

import torch

import shardwright as sw
from benchmarks import harness
from shardwright.plan import measure
from shardwright.runtime.environment import ALLOCATOR

STEPS = 3


def section(bench: harness.Bench) -> str:
    from huggingface_hub import snapshot_download
    from transformers import AutoConfig

    model = snapshot_download(harness.SMOL, allow_patterns=["*.json", "model.safetensors"])
    config, rate, rows, shares = (
        AutoConfig.from_pretrained(model),
        sw.launch(measure.in_job, ranks=2).flops_float32,
        [],
        [],
    )
    for length in (1024, 2048):
        ways = {
            "ours": (harness.our_training(model, "fsdp=2", length, STEPS), {}),
            "transformers with `fully_shard`": (harness.peer_training("fully_shard", model, length, STEPS), {}),
            "the same, with our allocator settings": (
                harness.peer_training("fully_shard", model, length, STEPS),
                ALLOCATOR,
            ),
            f"{harness.deepspeed()[1]} ZeRO-3": (harness.peer_training("zero3", model, length, STEPS), {}),
        }
        turns = [
            {
                name: harness.run(command, 60, OMP_NUM_THREADS="1", **more).report
                for name, (command, more) in ways.items()
            }
            for _ in range(bench.repeats)
        ]
        speeds = {name: [turn[name]["tokens_per_second"] for turn in turns] for name in ways}
        for name, found in speeds.items():
            peak = max(turn[name]["peak_memory_bytes"] for turn in turns)
            rows.append(
                [
                    f"{length:,}",
                    name,
                    harness.spread(found, ".0f"),
                    harness.ratios(speeds["ours"], found),
                    f"{peak / 1e9:.1f}",
                ]
            )
        flops = 6 * 134.5e6 + 6 * length * config.hidden_size * config.num_hidden_layers
        shares.append(f"{statistics.median(speeds['ours']) * flops / (2 * rate):.0%}")

    def first_step(ours: bool, turn: int) -> float:
        if not ours:
            run = harness.run(harness.peer_training("fully_shard", model, 16, 1), 60, OMP_NUM_THREADS="1")
            return run.report["first_step_ended"] - run.began
        run = harness.run(
            harness.our_training(model, "fsdp=2", 16, 1, "--out", out := bench.folder / str(turn)),
            60,
            OMP_NUM_THREADS="1",
        )
        assert json.loads((out / "metrics.jsonl").read_text())["step"] == 1
        return (out / "metrics.jsonl").stat().st_mtime - run.began

    ours, peer = zip(*((first_step(True, turn), first_step(False, turn)) for turn in range(bench.repeats)), strict=True)
    kernel = (
        ""
        if torch.cuda.is_available()
        else " That is the rate of the library that we call; see [what is CPU-only](design.md#speed)."
    )
    return f"""SmolLM2-135M-Instruct in float32 on two ranks of one thread, with one sequence a rank, fused AdamW and clipping. The third step
is timed, in {bench.repeats} run{"s" * (bench.repeats > 1)}. We use our defaults. `fully_shard` keeps its weights for the backward, its fastest setting.

{harness.table(["tokens a rank", "way", "tokens/s", "we are so many times as fast", "GB on a rank"], rows)}

Our useful arithmetic is {" and ".join(shares)} of the {rate / 1e9:.0f} GFLOP/s at which a rank multiplies large matrices.{kernel}

From the command's start to the end of a first step of 16 tokens, we take {harness.spread(ours, ".1f")} s, and the `fully_shard`
script under torchrun {harness.spread(peer, ".1f")} s."""
