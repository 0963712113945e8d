"""Runs a job on its ranks, shows its progress, and prints its result."""

import dataclasses
import json
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

from shardwright.config import layout as layouts
from shardwright.errors import JobError, ShardwrightError, WriteError
from shardwright.runtime.environment import importing, job_size
from shardwright.runtime.launch.launcher import launch
from shardwright.runtime.logs import printable
from shardwright.runtime.progress import Progress, silent

T = TypeVar("T")
LINE_SECONDS = 5.0  # between progress lines, where there is no terminal


def ranks_for(layout: str, ranks: int | None) -> int | None:
    """Returns the rank count to launch, or None for the default.

    A layout that cannot fit is refused here, before torch loads.
    """
    if layouts.is_auto(layout):
        return ranks
    known = job_size() or ranks
    if known is not None and known > 0:
        layouts.parse(layout, known)
        return ranks
    fewest = layouts.fewest_ranks(layout)
    if known is None and fewest > 1 and layouts.ranks_asked(layout) is None:
        from shardwright.runtime import devices

        return max(fewest, devices.default_ranks(None))
    return layouts.ranks_asked(layout) if known is None else ranks


def run(
    work: Callable[[Progress], T], ranks: int | None, device: str | None, timeout: float, prints: bool = False
) -> T | None:
    """Launches `work` on the ranks, with a progress bar, and returns rank 0's result.

    The other ranks of a job that we joined get None. Only work that `prints` reaches standard output.
    """
    with nullcontext() if prints else stdout_to_stderr():
        return launch(_on_rank, work, ranks=ranks, device=device, timeout=timeout)


def _on_rank(work: Callable[[Progress], T]) -> T:
    with importing():
        import torch
        import transformers
        from transformers import PreTrainedModel  # noqa: F401

    transformers.logging.disable_progress_bar()
    try:
        with _progress() as progress:
            return work(progress)
    except (RuntimeError, MemoryError) as error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise JobError(
                f"rank {os.environ.get('RANK', 0)} ran out of memory. To train, try --grad-checkpoint, "
                "--micro-batch-size 1, "
                "a shorter --length, --cpu-offload, --lora, or more ranks on ring or fsdp; to run a model, "
                "--offload auto"
            ) from None
        raise


@contextmanager
def stdout_to_stderr() -> Iterator[None]:
    """Redirects standard output to standard error, so that what libraries print in any rank stays out of the result."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


@contextmanager
def _progress() -> Iterator[Progress]:
    """Shows rank 0's progress: as a bar on a terminal, and otherwise as a line every few seconds."""
    from rich import progress as bars
    from rich.console import Console

    columns = bars.MofNCompleteColumn(), bars.BarColumn(20), bars.TextColumn("{task.description}", markup=False)
    left, shown = bars.TimeRemainingColumn(elapsed_when_finished=True), -math.inf
    bar = bars.Progress(*columns, left, console=Console(stderr=True), refresh_per_second=2, speed_estimate_period=3600)

    def show(done: int, total: int, status: str) -> None:
        nonlocal shown
        if not bar.tasks:
            bar.add_task("", completed=done, first=done)
            if sys.stderr.isatty():
                drawing.enter_context(bar).console.show_cursor()  # a rank that is killed could not bring it back
        bar.update((task := bar.tasks[0]).id, completed=done, total=total, description=printable(status))
        is_due = time.monotonic() - shown >= LINE_SECONDS or done == total or total <= 20
        if is_due and done > task.fields["first"] and not bar.live.is_started:
            shown, estimate = time.monotonic(), task.time_remaining
            rest = f"  {timedelta(seconds=estimate)} left" if estimate else ""
            print(f"[rank 0] {done}/{total}  {task.description}{rest}", file=sys.stderr)

    with ExitStack() as drawing:
        yield show if os.environ.get("RANK", "0") == "0" else silent


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write(text: str, end: str = "\n", colour: str = "") -> None:
    """Prints text, and escapes control characters and what the terminal's encoding lacks.

    `colour` is an ANSI style, such as 32 for green.
    """
    encoding = sys.stdout.encoding or "utf-8"
    text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    print(f"\x1b[{colour}m{text}\x1b[0m" if colour else text, end=end, flush=True)


def show(report: Any, as_json: bool, text: Callable[[Any], str]) -> None:
    """Prints a job's report, as JSON or through `text`."""
    if report is not None:
        write(json.dumps(_finite(dataclasses.asdict(report))) if as_json else text(report))


def fail(error: ShardwrightError | JobError) -> None:
    """Prints an error and exits: with status 2 for refused input, and otherwise 1."""
    refused = isinstance(error, ShardwrightError)
    if refused and job_size() is not None and os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(1)  # every rank has this error, and torchrun stops the one that is to say it as soon as we exit
    else:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        if "--json" in sys.argv and os.environ.get("RANK", "0") == "0":
            print(json.dumps({"error": str(error)}))
    sys.exit(2 if refused and not isinstance(error, WriteError) else 1)


def table(header: list[str], rows: list[list[str]]) -> str:
    """Formats rows as left-aligned columns."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in (header, *rows)
    )
