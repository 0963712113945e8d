"""`shardwright autoshard`."""

from typing import Any

from shardwright.cli import running
from shardwright.cli.command import JsonOptions
from shardwright.config.plan import AutoshardOptions
from shardwright.runtime.environment import importing
from shardwright.runtime.progress import size_text


class Flags(AutoshardOptions, JsonOptions):
    """The job's options, and those that only the command has."""


def autoshard(options: Flags) -> None:
    """Find a sharding map from a model's config alone."""
    with running.stdout_to_stderr():
        with importing():
            from shardwright.jobs.autoshard import autoshard

        report = autoshard(options)
    running.show(report, options.json, _text)


def _text(report: Any) -> str:
    found, guess = report.map, report.map["prediction"]
    rows = [
        [part, name, ", ".join(value)]
        for part in ("parameters", "inputs", "outputs")
        for name, value in found[part].items()
    ]
    sent = ", ".join(f"{kind} {size_text(count)}" for kind, count in guess["bytes_sent"].items()) or "nothing"
    return (
        (running.table(["of", "name", "placements"], rows) if rows else "Everything is replicated.")
        + f"\n\nPredicted on {guess['hardware']}, for a forward and a backward: {guess['seconds_per_step']:.3g} s, and "
        f"{size_text(guess['peak_memory_bytes'])} on a rank, which sends {sent}. "
        f"The optimality gap is {guess['optimality_gap']:.2%}." + (f" Saved to {report.out}." if report.out else "")
    )
