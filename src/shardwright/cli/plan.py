"""`shardwright plan`."""

from shardwright.cli import running
from shardwright.cli.command import JsonOptions
from shardwright.config.plan import PlanOptions
from shardwright.plan.choices import Candidate, Report
from shardwright.runtime.environment import importing
from shardwright.runtime.progress import size_text


class Flags(PlanOptions, JsonOptions):
    """The job's options, and those that only the command has."""


def plan(options: Flags) -> None:
    """Predict what fits and what is fastest, from a config alone."""
    with running.stdout_to_stderr():
        with importing():
            from shardwright.jobs.plan import plan

        report = plan(options)
    running.show(report, options.json, _text)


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
            "\n".join([f"The kinds are {', '.join(best.memory)}. * From a dry run of the real step.", *report.notes]),
            verdict,
        ]
    )
