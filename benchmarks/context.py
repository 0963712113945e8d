"""What each token of context costs a rank in memory, and whether memory creeps."""

import re
import sys
from bisect import bisect
from collections.abc import Callable
from pathlib import Path

import psutil
import torch

import shardwright as sw
from benchmarks import harness, tensor_bytes

LENGTHS, STEPS = (1024, 4096, 8192), 2  # the second step has the optimizer's state
CAP, OFFLOAD_CAP, RATIO = 160_000_000, 64_000_000, 1.06
GRID = sorted({round(256 * RATIO**power / 16) * 16 for power in range(112)})
Command = Callable[[int], list[object]]


def resident(folder: str) -> list[int]:
    model, found = sw.load(folder, "ring", "float32", grad_checkpoint=True), []
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    for step in range(50):
        ids = torch.randint(4000, (1, 2048), generator=torch.Generator().manual_seed(step))
        sw.forward_backward(model, {"input_ids": ids})
        optimizer.step()
        optimizer.zero_grad()
        found.append(psutil.Process().memory_info().rss)
    return found


def longest(peak_at: Callable[[int], int], guess: int, cap: int) -> int:
    """The length that runs under the cap, while the next on the grid does not."""
    length = GRID[max(0, bisect(GRID, guess) - 1)]
    step = 1 if peak_at(length) <= cap else -1
    for other in GRID[GRID.index(length) + step :: step]:
        if (peak_at(other) <= cap) != (step == 1):
            return min(length, other)
        length = other
    raise RuntimeError("the longest length is off the grid")


def measured(bench: harness.Bench, command: Command, cap: int) -> tuple[list[int], int, int]:
    """The peak at each of `LENGTHS`; the longest length; and what a rank had resident there."""
    peaks, runs = [tensor_bytes.measure(command(length), bench.folder)[0] for length in LENGTHS], {}

    def capped(length: int) -> int:
        peak, runs[length] = tensor_bytes.measure(command(length), bench.folder, cap)
        print(f"{length} tokens: {peak} bytes", file=sys.stderr)
        return peak

    above = min(max(1, bisect(peaks, cap)), len(peaks) - 1)
    slope = (peaks[above] - peaks[above - 1]) / (LENGTHS[above] - LENGTHS[above - 1])
    length = longest(capped, int(LENGTHS[above] + (cap - peaks[above]) / slope), cap)
    return peaks, length, runs[length].report["peak_memory_bytes"]


def compared(bench: harness.Bench, job: str, ways: dict[str, Command], cap: int) -> str:
    found, rows = {name: measured(bench, command, cap) for name, command in ways.items()}, []
    for name, (peaks, length, held) in found.items():
        slope = (peaks[-1] - peaks[-2]) / (LENGTHS[-1] - LENGTHS[-2])
        rows.append([name, *(f"{peak / 1e6:.0f}" for peak in peaks), f"{slope / 1024:.1f}", f"{length:,}"])
        rows[-1] += [f"{length / next(iter(found.values()))[1]:.1f}", f"{held / 1e6:.0f}"]
    *peers, (_, (_, own, _)) = found.items()
    bench.headlines.extend(
        [job, re.sub("'s .*|transformers with ", "", name), f"{own / length:.1f} times as long", "1.00"]
        for name, (_, length, _) in peers
    )
    longest = f"longest in {cap / 1e6:.0f} MB"
    header = [
        "setup",
        *(f"MB at {n:,} tokens" for n in LENGTHS),
        "KiB per added token",
        longest,
        "length ratio",
        "resident MB",
    ]
    print(table := harness.table(header, rows), file=sys.stderr)
    return table


def peer(model: Path, way: str, *more: str) -> Command:
    return lambda length: harness.peer_training(way, model, length, STEPS, "--checkpoint", "--reshard", *more)


def ours(model: Path, *more: str) -> Command:
    return lambda length: harness.our_training(model, "ring=2", length, STEPS, "--device", "cpu", *more)


def section(bench: harness.Bench) -> str:
    deep, shallow, sizes = bench.folder / "deep", bench.folder / "shallow", harness.NARROW | {"num_key_value_heads": 2}
    harness.random_model(deep, **sizes)
    harness.random_model(shallow, **sizes | {"num_hidden_layers": 4, "max_position_embeddings": GRID[-1]})
    deepspeed = f"{harness.deepspeed()[1]}'s Ulysses, tiled MLP and loss"
    keeping = {
        "transformers with `fully_shard`": peer(deep, "fully_shard"),
        deepspeed: peer(deep, "ulysses", "--tiled"),
        "ours, `ring=2 --grad-checkpoint`": ours(deep, "--grad-checkpoint"),
    }
    offloading = {
        f"{deepspeed}, offload": peer(shallow, "ulysses", "--tiled", "--offload"),
        "ours, `ring=2 --activation-offload disk`": ours(shallow, "--activation-offload", "disk"),
    }
    kept = compared(bench, "The longest sequence", keeping, CAP)
    offloaded = compared(bench, "The longest sequence, with offload", offloading, OFFLOAD_CAP)
    steps = sw.launch(resident, str(shallow), ranks=2)
    return f"""This measures how long a sequence fits in a given amount of memory. The *narrow model* has Llama-3-8B's proportions at 1/32 of its width: 32 layers, hidden size 128, MLP width 448, 4 heads,
1 KV head and a vocabulary of 4,008. In this section it has 2 KV heads, because DeepSpeed needs one for each rank. Each setup trains {STEPS} steps with AdamW and gradient checkpointing, in float32 on two
ranks. Under `fully_shard`, each rank holds a whole sequence. DeepSpeed's buckets are reduced to the size of one transformer block.

Memory is the peak size of the live tensors in torch's allocator, including the weights and the optimizer state, on the rank that needs more. The longest sequence was really run under a cap on
that size, as on a GPU with that much memory, and a sequence about {RATIO - 1:.0%} longer does not fit. The last column is the process's resident memory at that longest length.

The memory per added token is the slope between the last two lengths. For comparison, the checkpointed block inputs alone take 8 KiB per token when they are split over two ranks.
The slope gets steeper once another part of the step sets the peak, so the longest length is the more reliable figure.

{kept}

With activation offload, the memory per token does not depend on the number of layers, so the next table uses only four. DeepSpeed's offload does nothing on a CPU, so we emulate it
by moving the same tensors out of the memory that is counted.

{offloaded}

The last test checks that memory does not creep up with our allocator settings. On those four layers at 2,048 tokens, a rank has {steps[2] / 1e6:.0f} MB resident after step 3, and at most
{max(steps[2:]) / 1e6:.0f} MB up to step 50."""
