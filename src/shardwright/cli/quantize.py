"""`shardwright quantize`."""

from typing import Any

from shardwright.cli import running
from shardwright.cli.command import JsonOptions
from shardwright.config.quantize import QuantizeOptions
from shardwright.config.shared import LaunchOptions
from shardwright.jobs.quantize.recipe import resolve
from shardwright.runtime.progress import Progress, size_text

SHOWN_LAYERS = 5


class Flags(QuantizeOptions, LaunchOptions, JsonOptions):
    """The job's options, and those that only the command has."""


def quantize(options: Flags) -> None:
    """Quantize a model to a format that servers take."""
    resolve(options)  # so that a mistake in the recipe is refused before ranks start

    def work(progress: Progress) -> Any:
        from shardwright.jobs.quantize.run import quantize

        return quantize(options, progress)

    running.show(running.run(work, options.ranks, options.device, options.timeout), options.json, _text)


def _text(report: Any) -> str:
    size = None if "+" in report.scheme else report.group_size
    groups = f" in groups of {size}" if isinstance(size, int) else f" by {size}" if size else ""
    return (
        f"Quantized {len(report.layers)} matrices to {report.scheme}{groups}, in {report.seconds:.0f} s and "
        f"{size_text(report.peak_memory_bytes)} on the largest rank. The model went from "
        f"{size_text(report.bytes_before)} to {size_text(report.bytes_after)}."
        + f" Saved to {report.out}."
        + _closeness(report)
    )


def _closeness(report: Any) -> str:
    if not report.held_out:
        return ""
    width = max(map(len, ["held-out samples", *report.held_out]))
    lines = ["", f"{'held-out samples':<{width}}  KL from the original  same top token  tokens"]
    for kind, one in report.held_out.items():
        lines.append(f"{kind:<{width}}  {one.kl:>20.4f}  {one.top_token_agreement:>14.1%}  {one.tokens:>6,}")
    if worst := report.worst_layers[:SHOWN_LAYERS]:
        lines += [
            "",
            "The layers that change their block's output most:",
            *(f"{x.error:6.1%}  {x.name}" for x in worst),
        ]
    return "\n" + "\n".join(lines)
