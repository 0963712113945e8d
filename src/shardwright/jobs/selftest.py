"""The bare `shardwright check`: what the jobs run, on a tiny model, each beside plain transformers.

It stands above the jobs, since it runs several of them.
"""

import logging
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch import Tensor

from shardwright.config.layout import RANK_AXES
from shardwright.config.request import Request
from shardwright.config.train import Settings as TrainSettings
from shardwright.data import corpus
from shardwright.jobs.check import material
from shardwright.jobs.check import run as checking
from shardwright.jobs.check.report import Comparison, Report, Result
from shardwright.jobs.quantize import recipe
from shardwright.jobs.quantize import run as quantizing
from shardwright.jobs.quantize import settings as quantize_settings
from shardwright.jobs.train import run as training
from shardwright.models.blueprint import Blueprint
from shardwright.models.inference import Placing
from shardwright.runtime import devices
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.runtime.progress import Progress, silent

CALL = "sw.check"
BOUND = 1e-4  # on a relative error in float32. Rounding stays a hundred times below it
LENGTH = 40
OFFLOADS = (
    {"cpu_offload": True},
    {"activation_offload": "cpu", "keep_attention": True},
    {"activation_offload": "disk"},
)


def check(model: Any, settings: checking.Settings, progress: Progress = silent) -> Report:
    """Any check. With no model, and nothing that narrows it, the self-test follows the layouts."""
    job.join()
    if model is not None or settings.layouts or settings.transform or settings.mode != "all":
        return checking.check(model, settings, progress)
    brief = replace(settings, mode="correctness", length=LENGTH)
    other = "float32" if devices.parse_dtype(settings.dtype) == torch.bfloat16 else "bfloat16"
    axes = [axis for axis in RANK_AXES if axis != "pp" or job.size() <= material.MOST_LAYERS]
    variants: dict[str, tuple[Any, checking.Settings]] = {other: (None, replace(brief, dtype=other, layouts=axes))}
    variants["bfloat16, soft cap"] = material.capped_model(), replace(brief, dtype="bfloat16", layouts=["ring"])
    variants["experts"] = material.expert_model(), replace(brief, dtype="float32", layouts=["ep"])
    variants["hybrid"] = material.hybrid_model(), replace(brief, dtype="float32", layouts=["ring", "ulysses"])
    for options in OFFLOADS:
        flags = " ".join(f"--{key.replace('_', '-')} {value}".removesuffix(" True") for key, value in options.items())
        variants[flags] = None, replace(brief, dtype="float32", layouts=["fsdp", "ring"], options=options)
    trials: list[Callable[[Path], list[Result]]] = [_resume, _generate, _quantize]

    more, layouts = len(variants) + len(trials), 0

    def show(done: int, total: int, status: str) -> None:
        nonlocal layouts
        layouts = total
        progress(done, total + more, status)

    report = checking.check(None, settings, show)
    total = layouts + more
    with _quiet():
        for done, (name, (specimen, asked)) in enumerate(variants.items(), total - more):
            progress(done, total, name)
            found = checking.check(specimen, asked)
            report.results += [replace(result, variant=name) for result in found.results]
            report.kernels = sorted({*report.kernels, *found.kernels})
        with _saved_model() as folder:
            for done, trial in enumerate(trials, total - len(trials)):
                progress(done, total, trial.__name__.lstrip("_"))
                report.results += trial(folder)
    progress(total, total, "")
    report.passed = all(result.passed for result in report.results)
    return report


@contextmanager
def _quiet() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(level)


@contextmanager
def _saved_model() -> Iterator[Path]:
    """A folder on rank 0's host, with the tiny model in its `model`."""

    def write() -> Path:
        folder = Path(tempfile.mkdtemp(prefix="shardwright-check-"))
        material.tiny_model().save_pretrained(folder / "model")
        return folder

    folder = control.from_first(CALL, write)
    try:
        yield folder
        control.gather(CALL, None)
    finally:
        if job.rank() == 0:
            shutil.rmtree(folder, ignore_errors=True)


def _plain(folder: Path) -> Any:
    """On the CPU, so that it shares nothing with the device under test."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)


def _compared(what: str, ours: Any, theirs: Any, bound: float = BOUND) -> Comparison:
    ours, theirs = (torch.as_tensor(x).cpu().double() for x in (ours, theirs))
    error = float((ours - theirs).norm() / theirs.norm()) if ours.shape == theirs.shape else math.inf
    return Comparison(
        "self-test",
        what,
        error,
        error / bound,
        error <= bound,
        [] if error <= bound else [0],
        note=f"its relative error is {error:.2g}, and may be {bound:g}",
    )


def _result(layout: str, mode: str, variant: str, compare: Callable[[], list[Comparison]]) -> Result:
    comparisons = control.from_first(CALL, compare)
    return Result(layout, mode, all(c.passed for c in comparisons), comparisons=comparisons, variant=variant)


def _resume(folder: Path) -> list[Result]:
    """Four steps of `train`, and the last two again from a checkpoint, under another layout."""
    request, rows = Request(str(folder / "model"), "float32"), job.size()
    settings = TrainSettings("random", str(folder / "whole"), length=LENGTH, batch_size=rows, steps=4, save_every=2)
    whole = training.train(request, replace(settings, learning_rate=1e-3))
    checkpoint = str(folder / "whole" / "checkpoint-2")
    resumed = training.train(
        request, replace(settings, out=str(folder / "resumed"), layout="ring", resume_from=checkpoint)
    )

    def compare() -> list[Comparison]:
        before, after = _plain(folder / "model"), _plain(folder / "resumed")
        ids = corpus.batch_of(corpus.RandomTokens(before.config.vocab_size, LENGTH, settings.seed), range(rows))[
            "input_ids"
        ]
        return [
            _compared("the first loss", whole.losses[0], before(ids, labels=ids).loss),
            _compared("the losses after resuming", resumed.losses, whole.losses[2:]),
            _compared("the saved model's loss", whole.first_batch_loss[1], after(ids, labels=ids).loss),
        ]

    return [_result(f"{whole.layout}, then {resumed.layout}", "resume", "", compare)]


def _generate(folder: Path) -> list[Result]:
    blueprint, results = Blueprint.read(folder / "model"), []
    for layout, offload in (("tp", None), ("fsdp", "cpu"), ("fsdp", "disk")):
        model = Placing(layout, "float32", offload, None).load(blueprint)
        prompt = torch.arange(3, 30, device=model.device)[None]  # longer than the window
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=6,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        compare = partial(_compare_generated, folder / "model", output.sequences.cpu(), torch.cat(output.logits))
        variant = f"--offload {offload}" if offload else ""
        results.append(_result(f"{layout}={job.size()}", "generate", variant, compare))
    return results


def _compare_generated(folder: Path, ids: Tensor, logits: Tensor) -> list[Comparison]:
    return [_compared("each new token's logits", logits, _plain(folder)(ids).logits[0, -len(logits) - 1 : -1])]


def _dequantized(original: Path, quantized: Path) -> Any:
    """By compressed-tensors' own unpacking. Its loader makes collectives in a job, so one rank cannot call it."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    model = _plain(original)
    stored = {key: x for file in quantized.glob("*.safetensors") for key, x in load_file(file).items()}
    for name, weight in model.named_parameters():
        if f"{name}_packed" in stored:
            weight.copy_(unpack_from_int32(stored[f"{name}_packed"], 4, weight.shape) * stored[f"{name}_scale"])
        else:
            weight.copy_(stored[name])
    return model


def _quantize(folder: Path) -> list[Result]:
    generator, count = torch.Generator().manual_seed(0), max(16, job.size())
    ids = torch.randint(material.VOCABULARY, (count, LENGTH), generator=generator).repeat(2, 1)
    reports = {}
    for method in ("gptq", "rtn"):
        # The held-out samples are the calibration samples again, on which GPTQ must beat rounding.
        resolved = recipe.resolve(None, method, "W4A16", "channel", ())
        settings = quantize_settings.Settings(str(folder / method), resolved, (), count, LENGTH, False, held_out=count)
        rows = [{"input_ids": row} for row in ids.tolist()]
        reports[method] = quantizing.quantize(str(folder / "model"), rows, settings, "float32")

    def compare() -> list[Comparison]:
        models = _plain(folder / "model"), _dequantized(folder / "model", folder / "gptq")
        p, q = (model(ids[:count]).logits[:, :-1].log_softmax(-1) for model in models)
        kl = (p.exp() * (p - q)).sum(-1).mean()
        share = (reports["gptq"].kl or math.inf) / (reports["rtn"].kl or math.nan)
        return [
            _compared("the saved model's KL", reports["gptq"].kl, kl, 10 * BOUND),
            Comparison(
                "self-test",
                "GPTQ's KL over rounding's",
                share,
                share,
                share < 1,
                [] if share < 1 else [0],
                note="it must be below 1",
            ),
        ]

    return [_result(f"ddp={job.size()}", "quantize", "", compare)]
