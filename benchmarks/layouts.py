"""`ulysses` and `tp` beside the peers' own, and how the sequence layouts scale."""

import time

import torch
import torch.distributed as dist

import shardwright as sw
from benchmarks import harness

EVEN = {
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_hidden_layers": 4,
    "vocab_size": 8192,
}
SEQUENCE = ("ulysses", "ring", "tpsp", "odysseus")


def timed_steps(folder: str, axes: tuple[str, ...], repeats: int) -> dict[str, list[list[tuple[float, float]]]]:
    """On each rank: the seconds of each step, and of those the processor's seconds on the computing thread."""
    torch.set_num_threads(1)
    found = {}
    for axis in axes:
        model, mine = sw.load(folder, axis, "float32"), []
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        for _ in range(1 + repeats):
            began = time.perf_counter(), time.thread_time()
            float(sw.forward_backward(model, {"input_ids": torch.arange(8192)[None] % 4000}))
            optimizer.step()
            optimizer.zero_grad()
            mine.append((time.perf_counter() - began[0], time.thread_time() - began[1]))
        found[axis] = [[] for _ in range(dist.get_world_size())]
        dist.all_gather_object(found[axis], mine[1:])
    return found


def section(bench: harness.Bench) -> str:
    model, narrow, rows = bench.folder / "even", bench.folder / "narrow", []
    harness.random_model(model, **EVEN)
    harness.random_model(narrow, **harness.NARROW | {"num_hidden_layers": 4})
    for axis, peer in (("ulysses", f"{harness.deepspeed()[1]} Ulysses"), ("tp", "transformers' tensor parallelism")):
        commands = harness.our_training(model, f"{axis}=2", 2048, 5), harness.peer_training(axis, model, 2048, 5)
        turns = [
            [harness.run(command, 60, OMP_NUM_THREADS="1").report["tokens_per_second"] for command in commands]
            for _ in range(bench.repeats)
        ]
        ours, theirs = zip(*turns, strict=True)
        rows.append(
            [
                f"`{axis}=2`",
                peer,
                harness.spread(ours, ".0f"),
                harness.spread(theirs, ".0f"),
                harness.ratios(ours, theirs),
            ]
        )
    alone = [
        seconds for seconds, _ in sw.launch(timed_steps, str(narrow), ("fsdp",), bench.repeats, ranks=1)["fsdp"][0]
    ]
    scaling = []
    for axis, ranks in sw.launch(timed_steps, str(narrow), SEQUENCE, bench.repeats, ranks=2).items():
        busy = [sum(cpu for _, cpu in steps) for steps in ranks]
        scaling.append(
            [
                f"`{axis}=2`",
                harness.ratios(alone, [seconds for seconds, _ in ranks[0]]),
                f"{max(busy) / min(busy) - 1:.1%}",
            ]
        )
    return f"""A Llama whose heads the peers accept (4 layers, width 512, 8 heads, 2 KV heads, 8,192 tokens of vocabulary), on one sequence of 2,048 tokens in
float32, with one thread a rank. Steps 3 to 5 are timed, in {bench.repeats} runs. DeepSpeed runs without its tiles, which cost time.

{harness.table(["layout", "peer", "our tokens/s", "its tokens/s", "we are so many times as fast"], rows)}

Two ranks against one, with one thread each, on 8,192 tokens of the [narrow model](#context) cut to four layers:

{harness.table(["layout", "times as fast", "the ranks' computing time differs by"], scaling)}"""
