"""Predicts which layouts fit a model on some hardware, and which is fastest."""

from dataclasses import replace

from shardwright.config.declaration import words
from shardwright.config.layout import parse, ranks_asked
from shardwright.config.plan import PlanOptions
from shardwright.config.shared import LoraOptions, TowerOptions
from shardwright.errors import ShardwrightError, brief
from shardwright.families.spec import ModelSpec
from shardwright.families.vision import interface
from shardwright.generate import budget, probe
from shardwright.models import lora, quantized
from shardwright.models.blueprint import Blueprint
from shardwright.plan import measure, run
from shardwright.plan.choices import Candidate, Job, Report
from shardwright.plan.model import PlannedModel
from shardwright.runtime import devices, paths
from shardwright.runtime.comm import job
from shardwright.runtime.progress import size_text


def plan(options: PlanOptions) -> Report:
    """Ranks the layouts for these options, and draws the plot if one is asked for. It needs no ranks or weights."""
    with job.alone():
        blueprint = Blueprint.of(options).training_towers(options.train_towers)
        if options.images and interface.placeholder(blueprint.config, "image") is None:
            raise ShardwrightError(f"{blueprint.name} takes no images; leave out --images")
    longest, only = options.length == "max", None if options.layout == "auto" else options.layout
    tokens = blueprint.length(None if longest else options.length)
    ranks = options.ranks or (ranks_asked(only) if only else None)
    hardware = measure.resolve(options.hardware, options.memory, ranks, options.device)
    ranks = ranks or (hardware.ranks_per_host if options.hardware else max(hardware.ranks_per_host, job.size()))
    slow_bfloat16 = hardware.device == "cpu" and hardware.rate(4) == hardware.rate(2)
    dtype = options.dtype or ("float32" if slow_bfloat16 else "bfloat16")
    asked = Job(ranks, tokens, (options.batch_size or (1 if longest else ranks)) * (options.generations or 1), dtype)
    adapter, packed = lora.asked_for(options, blueprint), quantized.EITHER if options.qlora else None
    flags = tuple(words(LoraOptions.pick(options) | TowerOptions.pick(options)))
    if blueprint.classifies:
        flags += "--objective", "reward" if blueprint.config.num_labels == 1 else "classify"
    subject = PlannedModel(blueprint, adapter, packed, flags, options.images)
    report = run.plan(subject, hardware, asked, longest, only, options.top)
    if options.generations:
        report = _with_sampling(report, blueprint, options.generations, hardware.device)
    if options.plot is not None and job.rank() == 0:
        from shardwright.plan.plot import draw

        draw(report, paths.given(options.plot))
    return report


def _with_sampling(report: Report, blueprint: Blueprint, generations: int, device: str) -> Report:
    """Counts the cache as if no two answers shared a token. The step's activations and gradients are gone by then."""
    spec = ModelSpec.of(blueprint.build(dtype := devices.DTYPES[report.dtype]))
    with job.faking(0, 1, device):
        try:
            kept = probe.footprint(spec) if probe.obstacle(spec) is None else None
        except (RuntimeError, NotImplementedError) as error:
            raise ShardwrightError(
                f"we cannot size the cache of {spec.family} ({brief(error)}); leave out --generations"
            ) from None
    if kept is None:
        return replace(
            report, notes=[*report.notes, f"{spec.family} samples by its own generate, whose cache is not counted."]
        )
    each, most = (
        report.length * kept.token_bytes + kept.slot_bytes,
        budget.LIMITS.get(device, budget.ACCELERATOR_LIMITS)[0],
    )
    experts = sum(p.numel() for layer in spec.layers.values() for x in layer.experts.values() for p in x.parameters())

    def counted(one: Candidate) -> Candidate:
        layout = parse(one.layout, report.ranks)
        split = layout.tensor * layout.pp
        cache = min(most, -(-report.batch_size * split // report.ranks)) * each // split
        whole = (report.parameters - experts + experts // layout.ep) * dtype.itemsize // split
        resting = one.memory["weights"] + one.memory["optimizer"]
        command = one.command.replace(
            f"--batch-size {report.batch_size}", f"--batch-size {report.batch_size // generations}"
        )
        command += f" --objective grpo --generations {generations} --reward FILE.py:NAME"
        return replace(one, cache_bytes=cache, sampling_memory_bytes=resting + whole + cache, command=command)

    best, *others = map(counted, report.candidates)
    note = (
        f"To sample, a rank of the first holds {size_text(best.sampling_memory_bytes)}, with its gathered weights and "
        f"a KV cache of {size_text(best.cache_bytes)}."
    )
    if best.sampling_memory_bytes > report.memory_bytes:
        note += " That does not fit, so fewer answers will run at once, or the weights be gathered for each token."
    return replace(report, candidates=[best, *others], notes=[*report.notes, note])
