"""What each of our gains is worth alone: the step without it, beside the step with all."""

import ctypes
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import shardwright as sw
from benchmarks import harness, hybrids
from shardwright.families.faster import functions
from shardwright.kernels import matmul
from shardwright.kernels.attention.products import Products
from shardwright.runtime.comm import control
from shardwright.runtime.memory import usage

LENGTH, LAYERS = 2048, 2
M_TRIM_THRESHOLD = -1  # of glibc's malloc.h
DENSE, HYBRID = "dense", "hybrid"


@contextmanager
def glibcs_own() -> Iterator[None]:
    """Its limits for mapping and trimming, as they are once they have adapted to large blocks."""
    mallopt = ctypes.CDLL(None).mallopt
    for key, value in ((usage.M_MMAP_MAX, 1 << 16), (usage.M_MMAP_THRESHOLD, 1 << 25), (M_TRIM_THRESHOLD, 1 << 26)):
        mallopt(key, value)
    usage.trim()
    yield
    mallopt(usage.M_MMAP_MAX, 0)
    mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def their(own: functions.Function, *_: object, **__: object) -> functions.Function:
    return own


# Each gain: whether a GPU has it too, the models that it is measured on, and what turns it off.
GAINS = {
    "the fused rotary embedding": ("yes", (DENSE, HYBRID), lambda: [patch.object(functions, "TYPES", ())]),
    "our delta rule": ("without fla", (HYBRID,), lambda: [patch.object(functions, "delta_rule", their)]),
    "the convolution with channels last": (
        "yes",
        (HYBRID,),
        lambda: [patch.object(functions, "convolution", lambda *_, **__: None)],
    ),
    "oneDNN's products": ("no", (DENSE, HYBRID), lambda: [patch.object(matmul, "suits", lambda *_: False)]),
    "oneDNN's attention": ("no", (DENSE, HYBRID), lambda: [patch.object(Products, "suits", lambda *_: False)]),
    "the allocator's settings": ("no", (DENSE, HYBRID), lambda: [glibcs_own()]),
}


def step_seconds(model: torch.nn.Module) -> float:
    """Of a forward and a backward, which the ranks begin together."""
    batch = {"input_ids": torch.randint(3000, (2, LENGTH), generator=torch.Generator().manual_seed(0))}
    control.gather("timing", None, patient=True)
    began = time.perf_counter()
    float(sw.forward_backward(model, batch))
    seconds = time.perf_counter() - began
    model.zero_grad()
    return seconds


def timed(folder: str, gains: list[str], turns: int) -> dict[str, list[float]]:
    torch.set_num_threads(1)
    model, found = sw.load(folder, "fsdp", "float32").train(), {gain: [] for gain in ("", *gains)}
    for _ in range(1 + turns):
        for gain, seconds in found.items():
            with ExitStack() as changes:
                for change in GAINS[gain][2]() if gain else ():
                    changes.enter_context(change)
                seconds.append(step_seconds(model))
            if gain == "the allocator's settings":  # this grows the heap again
                step_seconds(model)
    return {gain: seconds[1:] for gain, seconds in found.items()}


def saved_models(bench: harness.Bench) -> dict[str, str]:
    config = AutoConfig.from_pretrained(harness.SMOL, num_hidden_layers=LAYERS, vocab_size=49152 * LAYERS // 30)
    AutoModelForCausalLM.from_config(config).save_pretrained(dense := str(bench.folder / DENSE))
    return {DENSE: dense, HYBRID: hybrids.saved(bench)}


def section(bench: harness.Bench) -> str:
    gains, found = [gain for gain in GAINS if "oneDNN" not in gain or matmul.prefers_onednn()], {}
    for name, folder in saved_models(bench).items():
        tried = [gain for gain in gains if name in GAINS[gain][1]]
        found[name] = sw.launch(timed, folder, tried, 2 * bench.repeats + 1, ranks=2)
    rows = [
        [gain, GAINS[gain][0], *(harness.ratios(x[gain], x[""]) if gain in x else "" for x in found.values())]
        for gain in gains
    ]
    return f"""This shows what each optimization is worth alone. A cell is the time of a forward and backward pass with that one turned off, divided by the time with all of them on.
Two ranks run under `fsdp=2` in float32 with {LENGTH:,} tokens each, in {2 * bench.repeats + 1} turns. The dense model is SmolLM2 with {LAYERS} of its 30 layers, and the same fraction of its vocabulary.

{harness.table(["optimization", "applies on a GPU", "dense", "[small hybrid](#hybrids)"], rows)}"""
