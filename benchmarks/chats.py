"""An epoch of chats, from the command to the saved model, beside TRL's `SFTTrainer`."""

import json
from importlib.metadata import version

import torch

from benchmarks import harness
from benchmarks.quantizing import texts

LENGTH = 1024
EVERY = 1 if torch.accelerator.is_available() else 40  # all of the chats would take two cores some hours
WORKS = {"all weights": (), "LoRA of rank 16": ("--lora", 16)}


def section(bench: harness.Bench) -> str:
    lines = (texts(bench) / "oasst1_val.jsonl").read_text().rstrip().split("\n")[::EVERY]
    model, data = harness.downloaded(harness.SMOL), bench.folder / "chats.jsonl"
    data.write_text("\n".join(json.dumps({"messages": json.loads(line)["messages"]}) for line in lines))
    counts = harness.run(harness.ours("data", model, "--data", data, "--length", LENGTH)).report
    our_job = "train", model, "--data", data, "--dtype", "float32", "--layout", "fsdp=2", "--overwrite", "--out"
    their_job = harness.PEERS / "trl_sft.py", model, data, bench.folder / "theirs"
    rows = []
    for name, options in WORKS.items():
        ours, theirs = harness.in_turns(
            bench,
            harness.ours(*our_job, bench.folder / "ours", "--length", LENGTH, *options),
            harness.torchrun(2, *their_job, "--length", LENGTH, *options),
        )
        seconds = [[run.seconds for run in runs] for runs in (ours, theirs)]
        peaks = [[run.report["peak_memory_bytes"] / 1e9 for run in runs] for runs in (ours, theirs)]
        bench.headline(f"An epoch of chats, {name}", "TRL", *seconds[::-1], *map(max, peaks))
        rows.append([name, *(harness.spread(x, ".0f") for x in seconds), harness.ratios(*seconds[::-1])])
        rows[-1] += [*(f"{max(x):.2f}" for x in peaks), harness.ratios(*peaks)]
    header = [
        "trained",
        "our seconds",
        "TRL's seconds",
        "speed-up",
        "our peak GB per rank",
        "TRL's peak GB",
        "memory ratio",
    ]
    peer = theirs[0].report
    return f"""This compares supervised fine-tuning with TRL's `SFTTrainer`. SmolLM2-135M-Instruct trains on the assistant's turns of {len(lines)} chats (1 in {EVERY} of OpenAssistant's validation set),
truncated at {LENGTH:,} tokens. It runs in float32 on two ranks with one thread each, without gradient checkpointing. Both sides take one packed sequence per rank and step.
The time is that of the whole command, from an empty cache to the saved model, in {bench.repeats} turns.

We run under `fsdp=2` with our defaults. TRL {version("trl")} runs under DDP, because it shards only on GPUs. It has {harness.SETTINGS}, fused AdamW, its chunked
loss, and its padding-free packing, which is faster than one chat at a time.

{harness.table(header, rows)}

We take {ours[0].report["step"]} steps over {counts["tokens"]:,} tokens, of which {counts["labelled_tokens"]:,} are labelled. TRL takes {peer["step"]} steps over {peer["tokens"]:,} tokens, of which {peer["labelled_tokens"]:,} are labelled."""
