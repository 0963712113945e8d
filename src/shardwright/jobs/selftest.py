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
from torch.distributed.tensor import DTensor

from shardwright.config.check import CheckOptions
from shardwright.config.data import InMemory
from shardwright.config.declaration import words
from shardwright.config.inference import InferenceOptions
from shardwright.config.layout import RANK_AXES
from shardwright.config.quantize import QuantizeOptions
from shardwright.config.train import TrainOptions
from shardwright.data import corpus
from shardwright.generate import call as sampling
from shardwright.generate.requests import Completion
from shardwright.jobs.check import material
from shardwright.jobs.check import run as checking
from shardwright.jobs.check.report import Comparison, Report, Result
from shardwright.jobs.quantize import run as quantizing
from shardwright.jobs.train import run as training
from shardwright.models import inference, loading
from shardwright.models.blueprint import Blueprint
from shardwright.parallel.state import state_of
from shardwright.runtime import devices
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.runtime.progress import Progress, silent
from shardwright.step.training import forward_backward

CALL = "sw.check"
BOUND = 1e-4  # on a relative error in float32. Rounding stays a hundred times below it
LENGTH = 40
OFFLOADS: tuple[dict[str, Any], ...] = (
    {"cpu_offload": True},
    {"activation_offload": "cpu", "keep_attention": True},
    {"activation_offload": "disk"},
)


def check(options: CheckOptions, progress: Progress = silent) -> Report:
    """Runs any check. With no model, and nothing that narrows it, the self-test of the jobs follows the layouts."""
    job.join()
    if options.model is not None or options.layout or options.transform or options.mode != "all":
        return checking.check(options, progress)
    brief = partial(replace, options, mode="correctness", length=LENGTH, dtype="float32")
    other = "float32" if options.dtype == "bfloat16" else "bfloat16"
    axes = [axis for axis in RANK_AXES if axis != "pp" or job.size() <= material.MOST_LAYERS]
    variants = {
        other: brief(dtype=other, layout=axes),
        "bfloat16, soft cap": brief(model=material.capped_model(), dtype="bfloat16", layout=["ring"]),
    }
    # Grouped products and fla have their real kernels only in bfloat16.
    for dtype, suffix in (("float32", ""), ("bfloat16", ", bfloat16")):
        variants[f"experts{suffix}"] = brief(model=material.expert_model(), dtype=dtype, layout=["ep"])
        variants[f"hybrid{suffix}"] = brief(model=material.hybrid_model(), dtype=dtype, layout=["ring", "ulysses"])
    variants |= {" ".join(words(offload)): brief(layout=["fsdp", "ring"], **offload) for offload in OFFLOADS}
    trials: list[Callable[[Path], list[Result]]] = [_resume, _generate, _images, _quantize]

    more, layouts = len(variants) + len(trials), 0

    def show(done: int, total: int, status: str) -> None:
        nonlocal layouts
        layouts = total
        progress(done, total + more, status)

    report = checking.check(options, show)
    total = layouts + more
    with _quiet(), devices.without_tf32():
        for done, (name, asked) in enumerate(variants.items(), total - more):
            progress(done, total, name)
            found = checking.check(asked)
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
    rows = job.size()
    given = {"model": folder / "model", "data": "random", "dtype": "float32", "length": LENGTH, "batch_size": rows}
    first = TrainOptions.of(given | {"out": folder / "whole", "steps": 4, "save_every": 2, "learning_rate": 1e-3})
    again = TrainOptions.of(
        given | {"out": folder / "resumed", "layout": "ring", "resume_from": f"{first.out}/checkpoint-2"}
    )
    whole, resumed = training.train(first), training.train(again)

    def compare() -> list[Comparison]:
        before, after = _plain(folder / "model"), _plain(folder / "resumed")
        ids = corpus.batch_of(corpus.RandomTokens(before.config.vocab_size, LENGTH, first.seed), range(rows))[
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
        model = inference.load(
            blueprint, InferenceOptions.of({"layout": layout, "dtype": "float32", "offload": offload})
        )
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
    for layout in ("fsdp", "tp", "pp") if 1 < job.size() <= len(state_of(model).spec.blocks) else ("fsdp",):
        state = state_of(inference.load(blueprint, InferenceOptions.of({"layout": layout, "dtype": "float32"})))
        prompts, options = [list(range(3, end)) for end in (30, 40, 5)], {"samples": 2, "temperature": 1}
        found = sampling.generate(state, prompts, [9, 4, 12], [], None, False, options)
        compare = partial(_compare_sampled, folder / "model", prompts, found)
        results.append(_result(f"{layout}={job.size()}", "sample", "", compare))
    return results


def _compare_sampled(folder: Path, prompts: list[list[int]], found: list[list[Completion]]) -> list[Comparison]:
    model, ours, theirs = _plain(folder), [], []
    for prompt, one in ((prompt, one) for prompt, samples in zip(prompts, found, strict=True) for one in samples):
        logits = model(torch.tensor([prompt + one.token_ids])).logits[0, len(prompt) - 1 : -1]
        theirs.append(logits.log_softmax(-1)[range(len(logits)), one.token_ids])
        ours += one.logprobs
    return [_compared("each sampled token's log-probability", torch.tensor(ours), torch.cat(theirs))]


def _compare_generated(folder: Path, ids: Tensor, logits: Tensor) -> list[Comparison]:
    return [_compared("each new token's logits", logits, _plain(folder)(ids).logits[0, -len(logits) - 1 : -1])]


def _images(folder: Path) -> list[Result]:
    """A step with frozen towers and one with trained ones, against the mean of each row's own loss on the CPU."""
    (plain, rows), results = material.seeing_model(), []
    control.from_first(CALL, lambda: plain.save_pretrained(folder / "seeing"))
    loss = torch.stack([plain(**row, labels=row["input_ids"]).loss for row in rows]).mean()
    loss.backward()
    batch = {name: torch.cat([row[name] for row in rows if name in row]) for name in rows[0]}
    for layout, trains in (("fsdp", False), ("ring", True)):
        blueprint = Blueprint.read(folder / "seeing").training_towers(trains)
        state = state_of(loading.load(blueprint, loading.options(layout, "float32")))
        found = {"the loss": (forward_backward(state, batch), loss.detach())}
        for name, parameter in state.spec.model.named_parameters():
            grad = parameter.grad.full_tensor() if isinstance(parameter.grad, DTensor) else parameter.grad
            found[f"the gradient of {name}"] = grad, plain.get_parameter(name).grad
        variant = "trained towers" if trains else "frozen towers"
        results.append(_result(f"{layout}={job.size()}", "images", variant, partial(_compare_all, found)))
    return results


def _compare_all(pairs: dict[str, tuple[Any, Any]]) -> list[Comparison]:
    return [_compared(what, *pair) for what, pair in pairs.items()]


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
        given = {"model": folder / "model", "out": folder / method, "method": method, "group_size": "channel"}
        samples = {"data": InMemory([{"input_ids": row} for row in ids.tolist()]), "samples": count, "held_out": count}
        options = QuantizeOptions.of(given | samples | {"length": LENGTH, "shuffle": False, "dtype": "float32"})
        reports[method] = quantizing.quantize(options)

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
