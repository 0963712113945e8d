"""What each of our gains is worth alone: the step without it, beside the step with all."""

import ctypes
import resource
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import shardwright as sw
from benchmarks import harness, hybrids
from shardwright.families.faster import functions
from shardwright.kernels import matmul
from shardwright.kernels.attention import cpu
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


Step = Callable[[], object]


def calls(owner: object, name: str, step: Step) -> int:
    with patch.object(owner, name, autospec=True, side_effect=getattr(owner, name)) as spy:
        step()
    return spy.call_count


def page_faults(step: Step) -> int:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    step()
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before


class Gain(NamedTuple):
    on_gpus: str
    models: tuple[str, ...]
    off: Callable[[], AbstractContextManager[object]]
    evidence: Callable[[Step], int]  # counts what shows whether it was on in a step


def nothing(*_: object, **__: object) -> None:
    return None


BOTH, ALLOCATOR, HALVES = (DENSE, HYBRID), "the allocator's settings", "causal attention in halves"
GAINS = {
    "the fused rotary embedding": Gain(
        "yes", BOTH, partial(patch.object, functions, "TYPES", ()), partial(calls, functions, "rotate")
    ),
    "our delta rule": Gain(
        "without fla",
        (HYBRID,),
        partial(patch.object, functions, "delta_rule", their),
        partial(calls, functions, "gated_delta_rule"),
    ),
    "the convolution with channels last": Gain(
        "yes",
        (HYBRID,),
        partial(patch.object, functions, "convolution", nothing),
        partial(calls, functions, "convolve"),
    ),
    HALVES: Gain("no", BOTH, partial(patch.object, cpu, "is_halved", nothing), partial(calls, cpu, "merge")),
    "oneDNN's products": Gain(
        "no", BOTH, partial(patch.object, matmul, "suits", nothing), partial(calls, matmul._Linear, "forward")
    ),
    "oneDNN's attention": Gain(
        "no", BOTH, partial(patch.object, Products, "suits", staticmethod(nothing)), partial(calls, Products, "forward")
    ),
    ALLOCATOR: Gain("no", BOTH, glibcs_own, page_faults),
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


def timed(folder: str, gains: list[str], turns: int) -> tuple[dict[str, list[float]], dict[str, tuple[int, int]]]:
    """The seconds of the steps without each gain, and its evidence in a step with it and in one without."""
    torch.set_num_threads(1)
    step = partial(step_seconds, sw.load(folder, "fsdp", "float32").train())
    found, counts = {gain: [] for gain in ("", *gains)}, {}
    for _ in range(1 + turns):
        for gain, seconds in found.items():
            with GAINS[gain].off() if gain else nullcontext():
                seconds.append(step())
            if gain == ALLOCATOR:  # this grows the heap again
                step()
    for gain in gains:
        on = GAINS[gain].evidence(step)
        with GAINS[gain].off():
            counts[gain] = on, (off := GAINS[gain].evidence(step))
        if not (on < off if gain == ALLOCATOR else on > off == 0):
            raise RuntimeError(f"{gain} did not run, or was not turned off: {on} with it, and {off} without")
    return {gain: seconds[1:] for gain, seconds in found.items()}, counts


def saved_models(bench: harness.Bench) -> dict[str, str]:
    config = AutoConfig.from_pretrained(harness.SMOL, num_hidden_layers=LAYERS, vocab_size=49152 * LAYERS // 30)
    AutoModelForCausalLM.from_config(config).save_pretrained(dense := str(bench.folder / DENSE))
    return {DENSE: dense, HYBRID: hybrids.saved(bench)}


def section(bench: harness.Bench) -> str:
    unused = HALVES if matmul.prefers_onednn() else "oneDNN"
    gains, found = [gain for gain in GAINS if unused not in gain], {}
    for name, folder in saved_models(bench).items():
        tried = [gain for gain in gains if name in GAINS[gain].models]
        found[name] = sw.launch(timed, folder, tried, 2 * bench.repeats + 1, ranks=2)

    def cells(gain: str, seconds: dict[str, list[float]], counts: dict[str, tuple[int, int]]) -> list[str]:
        if gain not in seconds:
            return ["", ""]
        return [
            harness.judged(seconds[gain], seconds[""]),
            "{:,} and {:,}".format(*counts[gain]),
        ]

    rows = [[gain, GAINS[gain].on_gpus, *(cell for x in found.values() for cell in cells(gain, *x))] for gain in gains]
    return f"""This shows what each optimization is worth alone. A cell is the time of a forward and backward pass with that one turned off, divided by the time with all of them on.
Two ranks run under `fsdp=2` in float32 with {LENGTH:,} tokens each, in {2 * bench.repeats + 1} turns. The dense model is SmolLM2 with {LAYERS} of its 30 layers, and the same fraction of its vocabulary.
The counts show that the code ran, and was turned off: they are its calls in a step with it and in one without, or for the allocator, the page faults.

{harness.table(["optimization", "applies on a GPU", "dense", "counts", "[small hybrid](#hybrids)", "counts"], rows)}"""
