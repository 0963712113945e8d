"""`shardwright train`."""

import math
import signal
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from typer import Exit

from shardwright.cli import running
from shardwright.cli.command import JsonOptions
from shardwright.cli.config import FileOptions
from shardwright.config.data import without_secrets
from shardwright.config.layout import ranks_asked
from shardwright.config.shared import MOST_LOCAL_RANKS, LaunchOptions
from shardwright.config.train import TrainOptions
from shardwright.errors import ShardwrightError, counted
from shardwright.runtime import paths
from shardwright.runtime.environment import job_size
from shardwright.runtime.logs import log
from shardwright.runtime.progress import Progress, size_text


class Flags(TrainOptions, FileOptions, LaunchOptions, JsonOptions):
    """The job's options, and those that only the command has."""


@dataclass(frozen=True)
class DryRun:
    """What `--dry-run` prints."""

    command: str
    options: dict[str, Any]


def train(options: Flags) -> None:
    """Train or fine-tune a model."""

    def work(progress: Progress) -> Any:
        from shardwright.jobs.train.run import train

        return train(options, progress)

    if options.dry_run:
        return running.show(
            DryRun(options.as_command("train"), options.record()), options.json, lambda run: run.command
        )
    if options.written_for:
        log.info(f"this run of {options.written_for} is: {without_secrets(options.as_command('train'))}")
    ranks = options.ranks
    if ranks is None and "layout" not in (options.given or ()) and job_size() is None:
        ranks = _ranks_before(options)
    report = running.run(work, running.ranks_for(options.layout, ranks), options.device, options.timeout)
    running.show(report, options.json, _text)
    if report is not None and not report.finished:
        raise Exit(128 + signal.SIGTERM)


def _ranks_before(options: Flags) -> int | None:
    """The rank count of the run that is resumed, if this machine has that many devices."""
    from shardwright.runtime import documents

    if not (options.resume or options.resume_from):
        return None
    folder = paths.given(options.resume_from).parent if options.resume_from else paths.given(options.out or "")
    with suppress(ShardwrightError, TypeError, KeyError):
        ranks = ranks_asked(str(documents.read(folder / "options.yaml")["layout"])) or 0
        from shardwright.runtime import devices

        most = (
            MOST_LOCAL_RANKS if devices.device_type(options.device) == "cpu" else devices.default_ranks(options.device)
        )
        return ranks if 0 < ranks <= most else None
    return None


def _text(report: Any) -> str:
    if not report.finished:
        return f"Stopped after step {report.step}." + (" --resume goes on from there." if report.out else "")
    what, (before, after) = "loss on the first batch", report.first_batch_loss
    if math.isnan(after) and (values := report.rewards or report.losses):  # each step has samples of its own
        what, before, after = "mean reward" if report.rewards else "loss", values[0], values[-1]
    return (
        f"The {what} went from {before:.4f} to {after:.4f} in {counted(report.step, 'step')}, at "
        f"{report.tokens_per_second:,.0f} tokens/s and {size_text(report.peak_memory_bytes)} on the largest rank."
        + (f" Saved to {report.out}." if report.out else "")
    )
