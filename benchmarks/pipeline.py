"""`pp=2` beside what its schedule allows."""

import time
from contextlib import nullcontext

import torch

import shardwright as sw
from benchmarks import harness
from benchmarks.layouts import EVEN
from shardwright.runtime.comm import control, job

MICRO_BATCHES, LENGTH = 8, 256
SIZES = EVEN | {"num_hidden_layers": 7, "vocab_size": 6144}  # the head costs as much as a block


def timed(folder: str, turns: int) -> dict[bool, list[float]]:
    """By whether each rank runs the whole model by itself, on half of the rows."""
    torch.set_num_threads(1)
    with job.alone():
        whole = sw.load(folder, "fsdp", "float32").train()
    models, found = {True: whole, False: sw.load(folder, "pp", "float32").train()}, {True: [], False: []}
    ids = torch.randint(6000, (MICRO_BATCHES, LENGTH), generator=torch.Generator().manual_seed(0))
    for _ in range(1 + turns):
        for is_alone, model in models.items():
            control.gather("timing", None, patient=True)
            began = time.perf_counter()
            with job.alone() if is_alone else nullcontext():
                float(sw.forward_backward(model, {"input_ids": ids[:: 2 if is_alone else 1]}, 1))
            found[is_alone].append(max(control.gather("timing", time.perf_counter() - began, patient=True)))
            model.zero_grad()
    return {way: seconds[1:] for way, seconds in found.items()}


def section(bench: harness.Bench) -> str:
    harness.random_model(bench.folder, **SIZES)
    found = sw.launch(timed, str(bench.folder), 2 * bench.repeats + 1, ranks=2)
    ideal = [seconds * (MICRO_BATCHES + 1) / MICRO_BATCHES for seconds in found[True]]
    return f"""This compares pipeline parallelism with the best that its schedule allows. The model is a Llama with 7 layers and a hidden size of 512, whose LM head costs as much as one more layer. It runs
{MICRO_BATCHES} micro-batches of {LENGTH} tokens in float32 under `pp=2`. Let t be the time in which two independent ranks each run half of the micro-batches through the whole model. With its bubble,
an ideal 1F1B schedule takes {MICRO_BATCHES + 1}/{MICRO_BATCHES} of t. In {len(ideal)} turns, our forward and backward passes take {harness.ratios(found[False], ideal)} times that ideal."""
