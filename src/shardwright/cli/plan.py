"""`shardwright plan`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from shardwright.cli import options, running
from shardwright.errors import ShardwrightError
from shardwright.plan.choices import Candidate, Report
from shardwright.runtime.environment import DEFAULT_TIMEOUT
from shardwright.runtime.progress import size_text


def plan(
    model: options.Model,
    ranks: Annotated[int | None, Option(help="By default one host's.")] = None,
    hardware: options.Hardware = None,
    memory: options.Memory = None,
    length: Annotated[str | None, Option(help="Tokens in a sequence, or max for the longest that fits.")] = None,
    batch_size: Annotated[
        int | None, Option(help="Sequences a step, over all ranks. By default one a rank; one with --length max.")
    ] = None,
    layout: Annotated[str | None, Option(help="Plan this layout alone.")] = None,
    top: Annotated[int, Option(help="How many layouts to list.")] = 10,
    plot: Annotated[str | None, Option(help="A PNG, SVG or PDF file for a plot of speed against memory.")] = None,
    lora: options.Lora = None,
    lora_targets: options.LoraTargets = None,
    qlora: options.QLora = False,
    dtype: options.DType = None,
    device: options.Device = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Predict what fits and what is fastest, from a config alone."""
    if plot is not None and Path(plot).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ShardwrightError(f"--plot is {plot}; name a file that ends in .png, .svg or .pdf")
    with running.stdout_to_stderr():
        from shardwright import api

        shared = {"dtype": dtype, "device": device, "revision": revision, "trust_remote_code": trust_remote_code}
        sizes = {"ranks": ranks, "length": length, "batch_size": batch_size, "top": top}
        shared |= {"lora": lora, "lora_targets": lora_targets, "qlora": qlora}  # type: ignore[dict-item]
        report = api.plan(model, hardware=hardware, memory=memory, layout=layout, plot=plot, **sizes, **shared)  # type: ignore[arg-type]
    running.show(report, as_json, _text)


def _row(one: Candidate) -> list[str]:
    saved = {
        "checkpoint+attention" if one.keep_attention else "checkpoint": one.grad_checkpoint,
        f"to {one.activation_offload}": one.activation_offload,
        "cpu offload": one.cpu_offload,
    }
    savings = [name for name, is_on in saved.items() if is_on]
    memory = (
        size_text(one.peak_memory_bytes) + ("*" if one.confirmed else ""),
        " + ".join(f"{size / 1e9:.3g}" for size in one.memory.values()),
    )
    choices = one.layout, str(one.zero), " ".join(savings) or "-", str(one.micro_batch_size)
    return [
        *choices,
        "yes" if one.fits else "no",
        *memory,
        size_text(one.host_memory_bytes) if one.host_memory_bytes else "-",
        size_text(one.bytes_sent),
        f"{one.seconds_per_step:.3g}",
        f"{one.tokens_per_second:,.0f}",
    ]


def _text(report: Report) -> str:
    header = ["layout", "zero", "savings", "micro", "fits", "peak", "GB by kind", "host", "sent", "s/step", "tokens/s"]
    best = report.candidates[0]
    verdict = f"To run the first:\n  {best.command}"
    if not best.fits:
        found = {"a --length of": report.longest_length, "--ranks": report.fewest_ranks}
        ways = [f"{option} {value}" for option, value in found.items() if value]
        verdict = "Nothing fits. " + (f"What would: {', or '.join(ways)}." if ways else "Use devices with more memory.")
    return "\n\n".join(
        [
            f"Predictions for {report.model} ({report.parameters:,} parameters, {report.trained_parameters:,} trained) "
            f"on {report.ranks:,} ranks of {report.hardware} with "
            f"{size_text(report.memory_bytes)} each: "
            f"{report.batch_size:,} x {report.length:,} tokens a step, in {report.dtype}.",
            running.table(header, list(map(_row, report.candidates))),
            "\n".join([f"The kinds are {', '.join(best.memory)}. * From a rehearsal of the real step.", *report.notes]),
            verdict,
        ]
    )
