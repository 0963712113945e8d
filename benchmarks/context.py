"""What each token of context costs a rank in memory, and whether memory creeps."""

import psutil
import torch
from matplotlib.figure import Figure

import shardwright as sw
from benchmarks import harness

LENGTHS = (4096, 16384)
PLOT = "docs/context.png"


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


def section(bench: harness.Bench) -> str:
    model, twin, shallow = (bench.folder / name for name in ("narrow", "twin", "shallow"))
    for folder, change in ((model, {}), (twin, {"num_key_value_heads": 2}), (shallow, {"num_hidden_layers": 4})):
        harness.random_model(folder, **harness.NARROW | change)
    ways = {
        "transformers with `fully_shard` and checkpointing": lambda n: harness.peer_training(
            "fully_shard", model, n, 1, "--checkpoint", "--reshard"
        ),
        f"{harness.deepspeed()[1]} Ulysses, checkpointing, tiled MLP and loss": lambda n: harness.peer_training(
            "ulysses", twin, n, 1, "--checkpoint", "--tiled"
        ),
        "ours, `ring=2 --grad-checkpoint`": lambda n: harness.our_training(model, "ring=2", n, 1, "--grad-checkpoint"),
        "ours, `ring=2 --activation-offload disk`": lambda n: harness.our_training(
            model, "ring=2", n, 1, "--activation-offload", "disk"
        ),
    }
    settings = {name: {} if "ours" in name else {"MALLOC_MMAP_THRESHOLD_": "65536"} for name in ways}
    peaks = {
        name: [
            harness.run(command(n), 60, OMP_NUM_THREADS="1", **settings[name]).report["peak_memory_bytes"]
            for n in LENGTHS
        ]
        for name, command in ways.items()
    }
    slopes = {name: (b - a) / (LENGTHS[1] - LENGTHS[0]) for name, (a, b) in peaks.items()}
    rows = [
        [name, f"{slope / 1024:.1f}", f"{slope / next(iter(slopes.values())):.3f}"] for name, slope in slopes.items()
    ]

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, found in peaks.items():
        axes.plot(LENGTHS, [peak / 1e6 for peak in found], "o-", label=name.replace("`", ""))
    axes.set(xlabel="tokens in the sequence", ylabel="peak MB on a rank", xticks=LENGTHS)
    axes.legend(fontsize="small")
    figure.savefig(PLOT, dpi=90)
    steps = sw.launch(resident, str(shallow), ranks=2)
    return f"""The narrow model has Llama-3-8B's proportions at a 32nd of its width: 32 layers, width 128, an MLP of 448, 4 heads, 1 KV head and a
vocabulary of 4,008. DeepSpeed needs a KV head for each rank, so its model has 2. Each way trains one step in float32 on two
ranks, at {LENGTHS[0]:,} and at {LENGTHS[1]:,} tokens. Memory is the larger rank's peak; on a CPU, the peers get `MALLOC_MMAP_THRESHOLD_=65536`, their smallest, and
we run with our defaults. Under `fully_shard` each rank holds a whole sequence.

{harness.table(["way", "KiB on a rank for each token added", "over the first"], rows)}

Constant buffers and the allocator's slack hide part of each slope: the block inputs alone, kept on two ranks, are 8 KiB a
token. A slope below zero means that the slack at the shorter length outweighs all the growth.

![Memory against length](context.png)

With our allocator settings, on four of those layers at 2,048 tokens, a rank has {steps[2] / 1e6:.0f} MB resident after step 3, and at most
{max(steps[2:]) / 1e6:.0f} MB up to step 50."""
