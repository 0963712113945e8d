"""`shardwright check`."""

import os
from typing import Any

from typer import Exit

from shardwright.cli import running
from shardwright.cli.command import JsonOptions
from shardwright.config.check import CheckOptions
from shardwright.config.shared import LaunchOptions
from shardwright.errors import ShardwrightError
from shardwright.jobs.check.report import LIMIT, Report, Result, Timing
from shardwright.runtime.environment import SHARE_DEVICES, job_size
from shardwright.runtime.progress import Progress, size_text


class Flags(CheckOptions, LaunchOptions, JsonOptions):
    """The job's options, and those that only the command has."""


def check(options: Flags) -> None:
    """Prove that a layout gives one device's numbers."""

    def work(progress: Progress) -> Any:
        from shardwright.jobs.selftest import check

        return check(options, progress)

    ranks, file = options.ranks, options.sharding_map
    if file is not None and ranks is None:
        from shardwright.maps.format import ShardingMap, grid_of

        shape = options.mesh or (None if file == "tp_plan" else ShardingMap.load(file).mesh)
        ranks = None if shape is None else grid_of(shape).size

    os.environ.setdefault("TRITON_F32_DEFAULT", "ieee")  # or fla's float32 products would be TF32
    if job_size() is None:
        os.environ.setdefault(SHARE_DEVICES, "1")  # so that one GPU can try every layout
    ranks = _ranks(options.layout or [], ranks, options.device, self_test=options.model is None)
    report = running.run(work, ranks, options.device, options.timeout)
    running.show(report, options.json, _text)
    if report is not None and not report.passed:
        raise Exit(1)


def _ranks(layouts: list[str], ranks: int | None, device: str | None, self_test: bool) -> int | None:
    named = [name for name in layouts if name.strip().lower() != "all"]
    counts = {running.ranks_for(name, ranks) for name in named} - {None}
    if len(counts) > 1:
        raise ShardwrightError(
            f"the layouts {' and '.join(named)} need different rank counts; check them in separate runs"
        )
    if counts or ranks is not None or job_size() or not (self_test or named != layouts):
        return counts.pop() if counts else ranks
    from shardwright.runtime import devices

    return max(2, devices.default_ranks(device))  # one rank would have no layout to try


def _text(report: Report) -> str:
    machine = ", ".join(f"{name} {value}" for name, value in report.machine.items())
    parts = [f"{report.model} in {report.dtype}, {report.length:,} tokens\n{machine}"]
    if compared := [r for r in report.results if r.mode in ("correctness", "learning")]:
        header = ["layout", "mode", "loss", "logits", "norm", "worst tensor", "result"]
        limits = " and ".join(f"{limit:g} in {dtype}" for dtype, limit in LIMIT.items())
        legend = f"Errors are multiples of the reference's own rounding noise, and pass up to {limits}."
        rows = [_comparison_row(r) for r in sorted(compared, key=lambda r: (r.variant, r.layout))]
        parts.append(f"{running.table(header, rows)}\n{legend}")
    jobs = [r for r in report.results if r.mode in ("resume", "generate", "quantize")]
    if jobs:
        header = ["layout", "job", "compared with plain transformers", "error", "result"]
        rows = [
            [_name(r), r.mode, c.what, f"{c.error:.2g}", "ok" if c.passed else "MISMATCH"]
            for r in jobs
            for c in r.comparisons
        ]
        parts.append(running.table(header, rows))
    if report.kernels:
        parts.append(
            running.table(["attention in, or other work", "kernel"], [line.split(": ") for line in report.kernels])
        )
    timed = [
        (r.layout, name, t)
        for r in report.results
        for name, t in (("forward", r.forward), ("with backward", r.forward_backward))
        if t
    ]
    if timed:
        header = ["layout", "pass", "median (least to most) ms", "tokens/s", "peak by rank", "sent by a rank"]
        parts.append(running.table(header, [[layout, name, *_timing_cells(timing)] for layout, name, timing in timed]))
    lines = [f"{r.layout}: refused: {r.refused}" for r in report.results if r.refused]
    lines += [f"{_name(r)}, {r.mode}: {_reason(r)}" for r in report.results if not r.passed]
    return "\n\n".join([*parts, "\n".join([*report.notes, *lines, "PASSED" if report.passed else "FAILED"])])


def _name(result: Result) -> str:
    return f"{result.layout} {result.variant}".strip()


def _comparison_row(result: Result) -> list[str]:
    def worst(start: str) -> str:
        multiples = [c.multiple for c in result.comparisons if c.what.startswith(start)]
        return f"{max(multiples):.2g}" if multiples else "-"

    tensor = max((c for c in result.comparisons if "." in c.what), key=lambda c: c.multiple, default=None)
    fall = f", loss {result.losses[0]:.3f} to {result.losses[-1]:.3f}" if result.losses else ""
    cells = [
        worst("loss"),
        worst("output" if result.layout == "sharding map" else "logits"),
        worst("gradient norm"),
        f"{tensor.multiple:.2g} {tensor.what}" if tensor else "-",
    ]
    return [_name(result), result.mode, *cells, ("equal" if result.passed else "MISMATCH") + fall]


def _timing_cells(timing: Timing) -> list[str]:
    return [
        f"{timing.median_seconds * 1e3:,.1f} ({timing.min_seconds * 1e3:,.1f} to {timing.max_seconds * 1e3:,.1f})",
        f"{timing.tokens_per_second:,.0f}",
        ", ".join(map(size_text, timing.peak_memory_bytes)),
        ", ".join(f"{kind} {size_text(count)}" for kind, count in sorted(timing.bytes_sent.items())) or "-",
    ]


def _reason(result: Result) -> str:
    if result.departure:
        return str(result.departure)
    first = next(c for c in result.comparisons if not c.passed)
    return f"{first.what}: {first.note or f'{first.multiple:.3g} times the noise'}, on rank {first.ranks[0]}"
