"""`shardwright export`."""

from typing import Any

from shardwright.cli import running
from shardwright.cli.command import JsonOptions
from shardwright.config.shared import LaunchOptions
from shardwright.config.train import ExportOptions
from shardwright.runtime.progress import Progress


class Flags(ExportOptions, JsonOptions):
    """The job's options, and those that only the command has."""


def export(options: Flags) -> None:
    """Turn a training checkpoint or an adapter into a model folder."""

    def work(_: Progress) -> Any:
        from shardwright.jobs.export import export

        return export(options)

    running.show(running.run(work, 1, "cpu", LaunchOptions.timeout), options.json, _text)


def _text(report: Any) -> str:
    return f"Saved the {'adapter' if report.adapter else 'model'} to {report.out}."
