"""`shardwright generate`."""

from functools import partial
from typing import Any

from shardwright.cli import running
from shardwright.cli.command import JsonOptions
from shardwright.config.inference import GenerateOptions
from shardwright.config.shared import LaunchOptions
from shardwright.runtime.progress import Progress


class Flags(GenerateOptions, LaunchOptions, JsonOptions):
    """The job's options, and those that only the command has."""


def generate(options: Flags) -> None:
    """Stream text from a prompt, or answer a file of prompts."""
    streams = options.prompt is not None and not options.json

    def work(progress: Progress) -> Any:
        from shardwright.jobs.generate import generate

        return generate(options, progress, partial(running.write, end="") if streams else None)

    ranks = running.ranks_for(options.layout, options.ranks)
    report = running.run(work, ranks, options.device, options.timeout, prints=streams)
    running.show(report, options.json, (lambda _: "") if streams else _numbered)


def _numbered(report: Any) -> str:
    return "\n\n".join(f"[{number}] {text}" for number, text in enumerate(report.texts, 1))
