"""What `layout="auto"` stands for, in the job that is running."""

from collections.abc import Callable
from typing import Any

import torch

from shardwright.config.shared import MemoryOptions
from shardwright.errors import ShardwrightError
from shardwright.models.blueprint import Blueprint
from shardwright.plan import measure
from shardwright.plan.choices import CHOSEN, Job
from shardwright.plan.model import PlannedModel
from shardwright.plan.run import Planner
from shardwright.runtime import devices
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.runtime.progress import size_text


def choose(
    blueprint: Blueprint,
    dtype: str | torch.dtype | None,
    length: int | None,
    batch_size: int | None,
    given: dict[str, Any],
    frozen: bool = False,
    adapter: Callable[[Any], Any] | None = None,
    packed: str | None = None,
    sees: bool = False,
) -> dict[str, Any]:
    """Plans for the running job, and returns the layout and a value for each field of a `Choice`.

    Those that are set in `given` stay as they are. All ranks call it.
    """
    compute = devices.parse_dtype(dtype) or devices.fast_dtype(job.join().device)
    fixed = {key: x for key in CHOSEN if (x := given.get(key)) is not None and x is not False}
    asked = Job(
        job.size(), blueprint.length(length), batch_size or job.size(), devices.dtype_name(compute), frozen, fixed
    )
    hardware = measure.in_job()
    best = control.from_first(
        "the layout auto",
        lambda: Planner(PlannedModel(blueprint, adapter, packed, sees=sees), hardware).candidates(
            asked, 1, confirmed=1
        )[0],
    )
    if not best.fits:
        raise ShardwrightError(
            f"no layout is predicted to fit {size_text(hardware.memory)} a rank, "
            f"and the smallest needs {size_text(best.peak_memory_bytes)}; "
            "`shardwright plan` says what would, or name a layout to try it anyway"
        )
    chosen = {key: getattr(best, key) for key in CHOSEN}
    said = ", ".join(
        key if value is True else f"{key} {value}" for key, value in chosen.items() if value or key == "zero"
    )
    log.info(
        f"auto chose {best.layout} ({said.replace('_', ' ')}) for {asked.batch_size} x {asked.length:,} tokens; "
        f"predicted: {size_text(best.peak_memory_bytes)} of tensors, and {best.seconds_per_step:.3g} s a training step"
    )
    return chosen | {"layout": best.layout}


def choose_for_whole_batches(
    blueprint: Blueprint,
    dtype: str | torch.dtype | None,
    length: int | None,
    batch_size: int | None,
    options: MemoryOptions,
    frozen: bool = False,
    adapter: Callable[[Any], Any] | None = None,
    packed: str | None = None,
) -> tuple[str, dict[str, Any]]:
    """Chooses the layout and memory options for a caller that runs a rank's whole share of a batch at once."""
    given = MemoryOptions.pick(options) | {"micro_batch_size": batch_size or job.size()}
    chosen = choose(blueprint, dtype, length, batch_size, given, frozen, adapter, packed)
    return chosen["layout"], {} if frozen else {key: chosen[key] for key in MemoryOptions.declared()}
