"""`shardwright check`."""

import os
from typing import Annotated, Any

from typer import Argument, Exit, Option

from shardwright.cli import options, running
from shardwright.config.layout import is_auto
from shardwright.config.selection import Selection
from shardwright.errors import ShardwrightError
from shardwright.jobs.check.report import LIMIT, Report, Result, Timing
from shardwright.runtime.environment import DEFAULT_TIMEOUT, SHARE_DEVICES, job_size
from shardwright.runtime.progress import Progress, size_text


def check(
    model: Annotated[
        str | None, Argument(metavar="[MODEL]", help="A hub id or a folder. With none, a self-test.")
    ] = None,
    layout: Annotated[
        list[str] | None, Option(help="A layout to check, or all. It may be given several times.")
    ] = None,
    ranks: options.Ranks = None,
    mode: Annotated[str, Option(help="correctness, learning, benchmark or all.")] = "all",
    length: options.Length = None,
    data: Annotated[list[str] | None, Option(help="Check on this data, in place of made-up batches.")] = None,
    data_weights: options.DataWeights = None,
    chat_template: options.ChatTemplate = None,
    layers: Annotated[int | None, Option(help="Cut the model to this depth.")] = None,
    bench_iters: Annotated[int, Option(help="Timed iterations, after two warm-ups.")] = 7,
    sharding_map: Annotated[
        str | None, Option(help="A sharding map's file to check, or tp_plan for the config's own.")
    ] = None,
    mesh: Annotated[str | None, Option(help=f"{options.MESH_HELP} By default the map's.")] = None,
    seed: options.Seed = 0,
    zero: options.Zero = None,
    grad_checkpoint: options.GradCheckpoint = False,
    dtype: options.DType = "float32",
    device: options.Device = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Prove that a layout gives one device's numbers."""
    layouts, selection = layout or [], Selection.if_any(data, data_weights, chat_template)

    def work(progress: Progress) -> Any:
        from shardwright.jobs.check.run import Settings
        from shardwright.jobs.selftest import check

        if any(map(is_auto, layouts)):
            from shardwright.api import automatic_layout

            best = automatic_layout(model, dtype, length, revision, trust_remote_code)
            layouts[:] = [best if is_auto(name) else name for name in layouts]
        values = mode, length, dtype, None, selection, layers, bench_iters, seed, zero, grad_checkpoint
        return check(model, Settings(layouts, *values, revision, trust_remote_code, sharding_map, mesh), progress)

    if sharding_map is not None and ranks is None:
        from shardwright.maps.format import ShardingMap, grid_of

        shape = mesh or (None if sharding_map == "tp_plan" else ShardingMap.load(sharding_map).mesh)
        ranks = None if shape is None else grid_of(shape).size

    if job_size() is None:
        os.environ.setdefault(SHARE_DEVICES, "1")  # so that one GPU can try every layout
    report = running.run(work, _ranks(layouts, ranks, device, self_test=model is None), device, timeout)
    running.show(report, as_json, _text)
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
        parts.append(running.table(["attention in", "kernel"], [line.split(": ") for line in report.kernels]))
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
