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
    streams = options.prompt is not None and options.samples == 1 and not options.json

    def work(progress: Progress) -> Any:
        from shardwright.jobs.generate.run import generate

        return generate(options, progress, partial(running.write, end="") if streams else None)

    ranks = running.ranks_for(options.layout, options.ranks)
    report = running.run(work, ranks, options.device, options.timeout, prints=streams)
    running.show(report, options.json, (lambda _: "") if streams else partial(_shown, options))


def _shown(options: Flags, report: Any) -> str:
    if options.out is not None:
        cut = report.finish_reasons.count("length")
        return (
            f"{options.out} has {len(report.texts):,} answers, of {report.tokens:,} tokens in all. "
            f"{cut:,} reached --max-new-tokens."
        )
    numbers = (divmod(index, options.samples) for index in range(len(report.texts)))
    labels = (f"{prompt + 1}.{sample + 1}" if options.samples > 1 else prompt + 1 for prompt, sample in numbers)
    return "\n\n".join(f"[{label}] {text}" for label, text in zip(labels, report.texts, strict=True))
