"""From `plan`'s options, as a user gives them, to its report."""

from os import PathLike
from typing import Any

import torch

from shardwright.config import limits
from shardwright.config.layout import is_auto, ranks_asked
from shardwright.config.request import Tuning
from shardwright.errors import ShardwrightError
from shardwright.models import lora, packing
from shardwright.models.blueprint import Blueprint
from shardwright.plan import measure, run
from shardwright.plan.choices import Job, Report
from shardwright.plan.subject import Subject
from shardwright.runtime import devices, paths
from shardwright.runtime.comm import job


def plan(
    blueprint: Blueprint,
    ranks: int | None,
    hardware: Any,
    memory: int | str | None,
    length: int | str | None,
    batch_size: int | None,
    layout: str | None,
    top: int,
    plot: str | PathLike[str] | None,
    dtype: str | torch.dtype | None,
    device: str | None,
    tuning: Tuning,
) -> Report:
    longest = str(length).strip().lower() == "max"
    if not (longest or length is None or str(length).isdecimal()):
        raise ShardwrightError(f"the length is {length!r}; give a number of tokens, or max")
    limits.verify(ranks=ranks, batch_size=batch_size, top=top, lora=tuning.rank)
    if tuning.targets and not (tuning.rank or tuning.qlora):
        raise ShardwrightError("--lora-targets needs --lora; give that too")
    tokens, kind = blueprint.length(None if longest or length is None else int(length)), devices.parse_dtype(dtype)
    only = None if layout is None or is_auto(layout) else layout
    ranks = ranks or (ranks_asked(only) if only else None)
    found = measure.resolve(hardware, memory, ranks, device)
    ranks = ranks or (found.ranks_per_host if hardware else max(found.ranks_per_host, job.size()))
    kind = kind or (torch.float32 if found.device == "cpu" and found.rate(4) == found.rate(2) else torch.bfloat16)
    asked = Job(ranks, tokens, batch_size or (1 if longest else ranks), devices.dtype_name(kind))
    subject = Subject(
        blueprint, lora.asked_for(tuning, blueprint), packing.EITHER if tuning.qlora else None, (*tuning.words,)
    )
    report = run.plan(subject, found, asked, longest, only, top)
    if plot is not None and job.rank() == 0:
        from shardwright.plan.plot import draw

        draw(report, paths.given(plot))
    return report
