"""A check, from its refusals to its report."""

import os
import platform
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwright.config import layout as layouts
from shardwright.config.check import CheckOptions
from shardwright.config.data import InMemory
from shardwright.config.shared import ParallelOptions
from shardwright.data import corpus
from shardwright.data.rows import Reading
from shardwright.errors import ShardwrightError
from shardwright.families.experts import Experts
from shardwright.families.spec import ModelSpec, position_limit
from shardwright.families.vision.images import IMAGES
from shardwright.jobs import classifying
from shardwright.jobs.check import material, timing, trace
from shardwright.jobs.check.compare import compare
from shardwright.jobs.check.mapped import MapCheck
from shardwright.jobs.check.material import Specimen
from shardwright.jobs.check.reference import Batch, Expected, Reference, Rows, Truth, descend
from shardwright.jobs.check.report import LIMIT, Departure, Report, Result
from shardwright.jobs.check.subjects import ParallelSubject, PlainSubject, Subject, transformed
from shardwright.kernels import fused, installed
from shardwright.kernels.attention import choice
from shardwright.maps.format import ShardingMap, grid_of
from shardwright.models import loading, sample
from shardwright.models.blueprint import Blueprint
from shardwright.parallel.options import Options
from shardwright.parallel.parallelize import verify_layout
from shardwright.parallel.state import state_of
from shardwright.plan.automatic import choose_for_whole_batches
from shardwright.runtime import devices
from shardwright.runtime.comm import control, job
from shardwright.runtime.progress import Progress, silent
from shardwright.weights.pieces import Piece

T = TypeVar("T")
MODES = ("benchmark", "correctness", "learning")  # the benchmark goes first, before the truth fills rank 0's memory
NO_LAYOUT = "none"


def check(settings: CheckOptions, progress: Progress = silent) -> Report:
    """Compares each layout with plain transformers, in each mode. With no model, it takes the self-test's."""
    model, dtype = settings.model, settings.dtype or "float32"
    if dtype not in LIMIT:
        raise ShardwrightError(f"a check runs in float32 or bfloat16, not {dtype}")
    modes = [mode for mode in MODES if settings.mode in (mode, "all")]
    job.join()
    settings = _with_auto_chosen(settings)
    if settings.sharding_map is not None:
        return _check_map(model, settings, modes, dtype, progress)
    if settings.mesh is not None or settings.inputs is not None:
        raise ShardwrightError("a mesh and inputs belong to a sharding map; give that too")
    specimen, blueprint, length = _specimen(model, settings)
    candidates, refused = _candidates(specimen, settings, dtype, self_test=model is None)
    rows = max((max(o.layout.data, min(o.layout.pp, 2)) for o in candidates if o), default=1)
    batches = _batches(specimen, blueprint, settings, rows, length)
    if ModelSpec.of(specimen.blank).head_kind.pools:
        batches = {name: material.with_labels(batch, specimen.blank.config) for name, batch in batches.items()}
    if blueprint and any(IMAGES in batch for batch in batches.values()):
        specimen = Specimen.of_files(blueprint.training_towers())
    elif settings.train_towers:
        raise ShardwrightError("--train-towers needs a model's folder and its processor, and any --data to have images")
    copies = sum({"correctness": len(batches), "learning": 3}.get(mode, 0) for mode in modes)
    control.from_first(
        "sw.check",
        lambda: material.verify_room(specimen, max(Rows.of(b).ids.numel() for b in batches.values()), copies),
    )

    checker = _Checker(specimen, settings, dtype, batches)
    steps = [(mode, options) for mode in modes for options in candidates]
    results = []
    choice.used.clear()
    fused.used.clear()
    with devices.without_tf32():
        for done, (mode, options) in enumerate(steps):
            name = str(options.layout) if options else NO_LAYOUT
            progress(done, len(steps), f"{mode} of {name}")
            results.append(checker.run(mode, Result(name, mode), options))
            if mode == "benchmark" and options is candidates[-1]:
                results.append(control.from_first("sw.check", checker.time_one_device))
        progress(len(steps), len(steps), "")
    notes = ["Dropout is off on both sides, and so is TF32."]
    if blueprint and blueprint.scheme:
        notes.append("The model is quantized, and both sides run the weights as we dequantize them.")
    if settings.layers is not None:
        notes.append(f"The model is cut to {settings.layers} layers.")
    if len(set(control.gather("sw.check", devices.identity(job.join().device)))) < job.size():
        notes.append("Ranks share a device, so their timings say nothing of a real job.")
    notes += installed.missing(job.join().device)
    passed = all(r.passed for r in results)
    return Report(passed, results + refused, specimen.name, dtype, length, LIMIT[dtype], notes, _machine(), _kernels())


def _with_auto_chosen(settings: CheckOptions) -> CheckOptions:
    if not any(map(layouts.is_auto, names := settings.layout or ())):
        return settings
    if settings.model is None:
        raise ShardwrightError("the layout auto is chosen for a model; name one")
    best, _ = choose_for_whole_batches(Blueprint.of(settings), settings.dtype, settings.length, None, settings)
    return replace(settings, layout=[best if layouts.is_auto(name) else name for name in names])


def _check_map(model: Any, settings: CheckOptions, modes: list[str], dtype: str, progress: Progress) -> Report:
    """Named layouts, if there are any, join the same report."""
    module, inputs, name, length = model, settings.inputs, type(model).__name__, settings.length or 0
    if not isinstance(model, torch.nn.Module):
        if model is None:
            raise ShardwrightError("a sharding map is for a model; name it")
        cut = {} if settings.layers is None else {"num_hidden_layers": settings.layers}
        blueprint = Blueprint.of(settings, cut)
        control.once_a_host("sw.check", blueprint.source.weight_files)
        module = control.together("sw.check", lambda: sample.model(blueprint, torch.float32, weights=True))
        name, length = blueprint.source.name, blueprint.length(settings.length, 512)
        inputs = sample.inputs(module, job.size(), length, settings.seed) if inputs is None else inputs
    found = settings.sharding_map
    if found == "tp_plan":
        found = ShardingMap.from_tp_plan(module, axes=grid_of(settings.mesh or job.size()).ndim)
    mesh = settings.mesh if settings.mesh is not None or ShardingMap.load(found).mesh is not None else job.size()
    checker = MapCheck(module, found, mesh, inputs, dtype, settings.transform)
    with devices.without_tf32():
        results = list(checker.results(modes, settings.bench_iters))
    if settings.layout:
        named = replace(settings, sharding_map=None, mesh=None, inputs=None, length=length or None)
        results = [r for r in results if r.layout != "one device"] + check(named, progress).results
    notes = ["Dropout is off on both sides, and so is TF32."]
    return Report(
        all(r.passed for r in results), results, name, dtype, length or checker.tokens, LIMIT[dtype], notes, _machine()
    )


def _specimen(model: Any, settings: CheckOptions) -> tuple[Specimen, Blueprint | None, int]:
    if model is None or isinstance(model, torch.nn.Module):
        built = material.tiny_model() if model is None else model
        limit = position_limit(ModelSpec.of(built).config) or 1 << 62
        length = settings.length or min(limit, 101 if model is None else 2048)
        if not 2 <= length <= limit:
            raise ShardwrightError(f"the length is {length}; use from 2 to the model's {limit} positions")
        name = "the self-test's tiny model" if model is None else type(model).__name__
        return Specimen.of_model(built, name, settings.layers), None, length
    blueprint = Blueprint.of(settings)
    if settings.layers is not None and settings.layers < blueprint.config.get_text_config().num_hidden_layers:
        blueprint = Blueprint.of(settings, {"num_hidden_layers": settings.layers})
    return Specimen.of_files(blueprint), blueprint, blueprint.length(settings.length)


def _candidates(
    specimen: Specimen, settings: CheckOptions, dtype: str, self_test: bool
) -> tuple[list[Options | None], list[Result]]:
    """A layout that the model refuses is an error if it was named, and a row of the report if it comes from `all`."""
    names = [name.strip().lower() for name in settings.layout or ()] or ["all" if self_test else "fsdp"]
    if not settings.layout and settings.transform:
        return [None], []
    options: Callable[[str], Options] = partial(loading.options, dtype=dtype, **ParallelOptions.pick(settings))
    named = [options(name) for name in names if name != "all"]
    experts = max((one.count for one in Experts.all_of(ModelSpec.of(specimen.blank))), default=0)
    every = layouts.every(job.size(), 2 if self_test else len(layouts.AXES), experts) if "all" in names else []
    candidates: list[Options | None] = []
    refused = []
    base = options("fsdp")
    for one in dict.fromkeys(named + [replace(base, layout=layout) for layout in every]):
        try:
            control.together("sw.check", partial(verify_layout, ModelSpec.of(specimen.blank), one.layout))
            candidates.append(one)
        except ShardwrightError as error:
            if one in named or one.layout == every[0]:
                raise
            refused.append(Result(str(one.layout), "all", refused=str(error)))
    return candidates, refused


def _batches(
    specimen: Specimen, blueprint: Blueprint | None, settings: CheckOptions, rows: int, length: int
) -> dict[str, Batch]:
    vocabulary = ModelSpec.of(specimen.blank).config.vocab_size
    if settings.data is None and settings.train_towers and blueprint:
        settings, rows = replace(settings, data=[InMemory(material.drawn_rows(settings.seed))]), max(3, rows)
    if settings.data is None:
        return material.made_up_batches(vocabulary, rows, length, settings.seed)

    def tokenizer() -> Any:
        if blueprint is None:
            raise ShardwrightError("text needs a tokenizer; name the model's folder, or give rows of input_ids")
        return blueprint.tokenizer()

    reading = blueprint.reading(None, True) if blueprint else Reading(vocabulary)
    reading = replace(reading, vocabulary=vocabulary, column=settings.column)
    reading = classifying.as_scored(blueprint, reading, settings) if blueprint else reading
    data = corpus.read(settings.selection, tokenizer, reading, length, settings.seed)
    if blueprint and settings.length is None and any(len(x.cached.images.entries) for x in corpus.sources_of(data)):
        data = corpus.read(settings.selection, tokenizer, reading, length, settings.seed, longest=blueprint.positions)
    return {"data": corpus.batch_of(data, range(min(rows, len(data))))}


class _Checker:
    def __init__(self, specimen: Specimen, settings: CheckOptions, dtype: str, batches: dict[str, Batch]) -> None:
        self.specimen, self.settings, self.batches, self.limit = specimen, settings, batches, LIMIT[dtype]
        self.dtype = devices.DTYPES[dtype]
        self.reference = Reference(specimen.plain, self.dtype, job.join().device)
        self.longest = next(iter(batches.values()))
        self.lesson = batches.get("packed", self.longest)

    @cached_property
    def gradients(self) -> dict[str, Expected] | None:
        return _on_first(lambda: self.reference.gradients(self.batches))

    @cached_property
    def lessons(self) -> tuple[float, Expected] | None:
        return _on_first(lambda: self.reference.learning(self.lesson))

    def run(self, mode: str, result: Result, options: Options | None) -> Result:
        # The reference is done before the subject is loaded, so that a device holds one of them at a time.
        _ = self.gradients if mode == "correctness" else self.lessons if mode == "learning" else None
        model = (
            self.specimen.laid_out(options)
            if options
            else control.together("sw.check", lambda: self.specimen.plain(self.dtype))
        )
        subject = transformed(model, state_of(model) if options else None, self.settings.transform)
        strangers = control.gather(
            "sw.check", subject.state.strangers() if isinstance(subject, ParallelSubject) else []
        )
        if ranks := [rank for rank, names in enumerate(strangers) if names]:
            what = "it was replaced or untied after the layout was applied, so its gradient is not summed"
            result.departure = Departure(
                strangers[ranks[0]][0].removesuffix(".weight"), "backward", what, ranks[0], ranks
            )
        else:
            {"correctness": self._correctness, "learning": self._learning, "benchmark": self._benchmark}[mode](
                subject, result
            )
        result.passed = result.departure is None and all(comparison.passed for comparison in result.comparisons)
        return result

    def _correctness(self, subject: Subject, result: Result) -> None:
        for name, batch in self.batches.items():
            subject.model.zero_grad()
            loss = subject.forward_backward(batch)
            ours = {
                "logits": subject.logits(batch),
                "loss": loss,
                "gradient norm": torch.tensor(subject.gradient_norm()),
            }
            truths: dict[str, Any] = {}
            if self.gradients:
                expected = self.gradients[name]
                truths = {"logits": expected.logits} | expected.scalars | expected.tensors
            found = compare(
                name, [Piece.whole(*item) for item in ours.items()] + subject.pieces(gradients=True), truths, self.limit
            )
            result.comparisons += found
            if result.departure is None and (failures := [comparison for comparison in found if not comparison.passed]):
                if IMAGES in batch:  # the reference runs those a row at a time, which a trace cannot follow
                    first = next((one for one in failures if one.what != "gradient norm"), failures[0])
                    way, what = "forward" if first.what in ours else "backward", "on a batch with images"
                    result.departure = Departure(first.what, way, what, first.ranks[0], first.ranks, first.ratio)
                else:
                    result.departure = trace.locate(subject, batch, self.reference, failures, self.limit)

    def _learning(self, subject: Subject, result: Result) -> None:
        rate = control.gather("sw.check", self.lessons[0] if self.lessons else 0.0)[0]
        result.losses, masters = descend(subject.model, partial(subject.forward_backward, self.lesson), rate)
        for name, master in masters.items():
            if (parameter := subject.model.get_parameter(name)).dtype != master.dtype:
                parameter.grad, parameter.data = None, master
        truths: dict[str, Truth] = self.lessons[1].scalars | self.lessons[1].tensors if self.lessons else {}
        losses = [Piece.whole(f"loss at step {step}", torch.tensor(loss)) for step, loss in enumerate(result.losses, 1)]
        result.comparisons = compare("learning", losses + subject.pieces(gradients=False), truths, self.limit)
        result.reference_losses = control.from_first(
            "sw.check", lambda: [float(truths[loss.name].value) for loss in losses]
        )
        result.require_falling(control.gather("sw.check", result.losses)[0])

    def _benchmark(self, subject: Subject, result: Result, alone: bool = False) -> None:
        def step() -> None:
            subject.forward_backward(self.longest)
            subject.model.zero_grad()

        tokens, iterations = len(Rows.of(self.longest).places), self.settings.bench_iters
        result.forward = timing.measure(lambda: subject.forward(self.longest), iterations, tokens, alone)
        result.forward_backward = timing.measure(step, iterations, tokens, alone)

    def time_one_device(self) -> Result:
        model, result = self.specimen.plain(self.dtype), Result("one device", "benchmark")
        self._benchmark(PlainSubject(model, model), result, alone=True)
        return result


def _on_first(work: Callable[[], T]) -> T | None:
    """Rank 0 keeps the result. It borrows the cores of its host's other ranks, which are waiting."""
    threads = torch.get_num_threads()

    def borrowing() -> T:
        torch.set_num_threads(min(threads * int(os.environ.get("LOCAL_WORLD_SIZE", 1)), os.cpu_count() or 1))
        try:
            return work()
        finally:
            torch.set_num_threads(threads)

    return control.together("sw.check", borrowing if job.rank() == 0 else lambda: None)


def _kernels() -> list[str]:
    mine = [f"{demands}: {name}" for demands, name in choice.used.items() if demands.device == job.join().device]
    mine += [f"{name}: fused" for name in fused.used]
    return sorted({line for lines in control.gather("sw.check", mine) for line in lines})


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "from source"


def _machine() -> dict[str, str]:
    names = control.gather("sw.check", devices.device_name(job.join().device))
    return {
        "devices": ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names)),
        "backend": str(dist.get_backend()) if dist.is_initialized() else "none",
        "system": f"{platform.system()} {platform.machine()}",
        "python": platform.python_version(),
    } | {package: _version(package) for package in ("shardwright", "torch", "transformers")}
