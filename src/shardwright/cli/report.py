"""`shardwright report`."""

from typing import Any

from shardwright.cli import running
from shardwright.cli.command import JsonOptions
from shardwright.config.declaration import flag
from shardwright.config.report import ReportOptions


class Flags(ReportOptions, JsonOptions):
    """The job's options, and those that only the command has."""


def report(options: Flags) -> None:
    """Write a run's page, or set several runs side by side."""
    from shardwright.jobs.report import page

    running.show(page.report(options), options.json, _text)


def _text(report: Any) -> str:
    rows = [[flag(name), *("-" if x is None else str(x) for x in values)] for name, values in report.options.items()]
    rows += [[name, *("-" if x is None else f"{x:.4f}" for x in values)] for name, values in report.figures.items()]
    table = running.table(["", *report.runs], rows) + "\n\n" if rows else ""
    return f"{table}The page is {report.out}."
