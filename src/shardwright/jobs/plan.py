"""Predicts which layouts fit a model on some hardware, and which is fastest."""

from shardwright.config.declaration import words
from shardwright.config.layout import ranks_asked
from shardwright.config.plan import PlanOptions
from shardwright.config.shared import LoraOptions
from shardwright.models import lora, quantized
from shardwright.models.blueprint import Blueprint
from shardwright.plan import measure, run
from shardwright.plan.choices import Job, Report
from shardwright.plan.model import PlannedModel
from shardwright.runtime import paths
from shardwright.runtime.comm import job


def plan(options: PlanOptions) -> Report:
    """Ranks the layouts for these options, and draws the plot if one is asked for. It needs no ranks or weights."""
    with job.alone():
        blueprint = Blueprint.of(options)
    longest, only = options.length == "max", None if options.layout == "auto" else options.layout
    tokens = blueprint.length(None if longest else options.length)
    ranks = options.ranks or (ranks_asked(only) if only else None)
    hardware = measure.resolve(options.hardware, options.memory, ranks, options.device)
    ranks = ranks or (hardware.ranks_per_host if options.hardware else max(hardware.ranks_per_host, job.size()))
    slow_bfloat16 = hardware.device == "cpu" and hardware.rate(4) == hardware.rate(2)
    dtype = options.dtype or ("float32" if slow_bfloat16 else "bfloat16")
    asked = Job(ranks, tokens, options.batch_size or (1 if longest else ranks), dtype)
    adapter, packed = lora.asked_for(options, blueprint), quantized.EITHER if options.qlora else None
    subject = PlannedModel(blueprint, adapter, packed, tuple(words(LoraOptions.pick(options))))
    report = run.plan(subject, hardware, asked, longest, only, options.top)
    if options.plot is not None and job.rank() == 0:
        from shardwright.plan.plot import draw

        draw(report, paths.given(options.plot))
    return report
