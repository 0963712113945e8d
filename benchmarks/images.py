"""Images on SmolVLM: two epochs beside TRL, and one row of many images on two ranks beside one."""

import json
import random
import time
from contextlib import nullcontext
from functools import partial
from importlib.metadata import version

import torch
from transformers import AutoProcessor

import shardwright as sw
from benchmarks import harness
from benchmarks.quantizing import texts
from scripts import shapes
from shardwright.parallel.state import state_of
from shardwright.runtime.comm import control, job
from tests.support.allocations import peak_above_start

ROWS, LENGTH, MANY = 20, 1024, 32
SIZES = (640, 300), (500, 500), (280, 700), (900, 400)
ALONE, SPLIT = "one rank", "`ring=2`"


def _epochs(bench: harness.Bench) -> str:
    model, draw = shapes.model_in(bench.folder / "model", size={"longest_edge": 1024}), random.Random(0)
    words, rows = (texts(bench) / "moby_dick.txt").read_text().split(), []
    for index in range(ROWS):
        shapes.drawn(file := bench.folder / f"{index}.png", draw, SIZES[index % len(SIZES)])
        answer = " ".join(words[(start := draw.randrange(9000, 99000)) : start + draw.randrange(5, 120)])
        said = [{"role": "user", "content": "Describe the picture."}], [{"role": "assistant", "content": answer}]
        rows.append({"prompt": said[0], "completion": said[1], "images": [str(file)]})
    (data := bench.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    counts = harness.run(harness.ours("data", model, "--data", data, "--length", LENGTH)).report
    flags = "--length", LENGTH, "--epochs", 2, "--dtype", "float32", "--ranks", 2, "--overwrite"
    config = {"num_train_epochs": 2, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 2, "bf16": False}
    runs = harness.in_turns(
        bench,
        harness.ours("train", model, "--data", data, *flags, "--out", bench.folder / "ours"),
        harness.torchrun(2, harness.PEERS / "trl_images.py", model, data, bench.folder / "theirs", json.dumps(config)),
    )
    seconds = [[run.seconds for run in some] for some in runs]
    bench.headline("Two epochs with images", "TRL", *seconds[::-1], *map(harness.peak_of, runs))
    lines = [
        [
            name,
            harness.spread(x, ".0f"),
            harness.ratios(seconds[1], x),
            some[0].report["step"],
            f"{some[0].report['peak_memory_bytes'] / 1e9:.2f}",
        ]
        for name, x, some in zip(("ours, `fsdp=2`", "TRL, DDP"), seconds, runs, strict=True)
    ]
    return f"""SmolVLM-256M trains its text model for two epochs on {ROWS} rows, with its towers frozen, in float32 on two ranks of one thread. Each row has a picture that becomes 3 or 5 tiles,
and an answer of 5 to 120 words; of the {counts["tokens"]:,} tokens, {counts["image_tokens"]:,} are of images. The time is that of the whole command, in {bench.repeats} turns.
TRL {version("trl")} cannot pack such rows, so it takes one at a time, with no padding, and two for each step. It has {harness.SETTINGS}, fused AdamW and no gradient checkpointing.

{harness.table(["setup", "seconds", "speed, relative to TRL", "steps", "peak GB per rank"], lines)}"""


def _one_row(folder: str, files: list[str], repeats: int) -> dict[str, tuple[list[float], int]]:
    """On two ranks. For each way, the seconds of each step, and the most that a rank allocates during one."""
    torch.set_num_threads(1)
    processor = AutoProcessor.from_pretrained(folder)
    batch = dict(
        processor(text="<image>" * len(files) + "Which is the odd one out?", images=files, return_tensors="pt")
    )
    with job.alone():
        models = {ALONE: sw.load(folder, "fsdp", "float32")}
    models[SPLIT] = sw.load(folder, "ring", "float32")

    def step(way: str, given: dict[str, torch.Tensor] = batch) -> None:
        if way != ALONE or job.rank() == 0:
            with job.alone() if way == ALONE else nullcontext():
                float(sw.forward_backward(models[way], given))

    found: dict[str, tuple[list[float], int]] = {}
    for way in models:  # this reads the towers, runs the probe and allocates the gradients
        step(way, dict(processor(text="<image>Describe it.", images=files[:1], return_tensors="pt")))
    for way in list(models) * repeats:
        state_of(models[way]).towers.cache.clear()
        control.gather("timing", None, patient=True)
        began = time.perf_counter()
        step(way)
        seconds = max(control.gather("timing", time.perf_counter() - began, patient=True))
        found.setdefault(way, ([], 0))[0].append(seconds)
    peaks = {way: 0 if way == ALONE and job.rank() else peak_above_start(partial(step, way)) for way in models}
    return {way: (found[way][0], max(control.gather("timing", peaks[way], patient=True))) for way in models}


def section(bench: harness.Bench) -> str:
    model, draw = shapes.model_in(bench.folder / "whole", do_image_splitting=False), random.Random(0)
    files = [str(bench.folder / f"many-{index}.png") for index in range(MANY)]
    for file in files:
        shapes.drawn(file, draw)
    found = sw.launch(partial(_one_row, str(model), files, bench.repeats), ranks=2)
    rows = [
        [
            way,
            harness.spread(x),
            harness.ratios(found[ALONE][0], x),
            f"{peak / 1e6:.0f}",
            f"{peak / found[ALONE][1]:.2f}",
        ]
        for way, (x, peak) in found.items()
    ]
    return f"""{_epochs(bench)}

One row of {MANY} images of one tile each takes a forward and a backward pass, with nothing kept from an earlier step, in {bench.repeats} turns. The memory is the most that a rank allocates during
the text model's step, beyond its weights and gradients.

{harness.table(["layout", "seconds", "speed-up", "MB of activations", "memory ratio"], rows)}"""
