"""`shardwright eval`."""

from typing import Any

from shardwright.cli import running
from shardwright.cli.command import JsonOptions
from shardwright.config.inference import EvalOptions
from shardwright.config.shared import LaunchOptions
from shardwright.errors import counted
from shardwright.runtime.progress import Progress


class Flags(EvalOptions, LaunchOptions, JsonOptions):
    """The job's options, and those that only the command has."""


def evaluate(options: Flags) -> None:
    """Score a saved model on data, alone or beside another."""

    def work(progress: Progress) -> Any:
        from shardwright.jobs.evaluate import evaluate

        return evaluate(options, progress)

    report = running.run(work, running.ranks_for(options.layout, options.ranks), options.device, options.timeout)
    running.show(report, options.json, _text)


def _figures(figures: dict[str, float]) -> str:
    return "".join(f", {name.replace('_', ' ')} {value:.4f}" for name, value in figures.items())


def _text(report: Any) -> str:
    if not hasattr(report, "perplexity"):
        text = f"Scored {counted(report.rows, 'row')}{_figures(report.figures)}."
        if report.kl is not None:
            text += f" The other model: KL {report.kl:.4f}{_figures(report.against_figures)}."
        return text + (f" The scores are in {report.out}." if report.out else "")
    lines = []
    if report.perplexity is not None:
        lines.append(f"Perplexity {report.perplexity:.4f} on {report.tokens:,} tokens.")
    if report.kl is not None:
        lines[0] += f" The other model: perplexity {report.against_perplexity:.4f}, KL {report.kl:.4f}, "
        lines[0] += f"top tokens agree at {report.top_token_agreement:.1%}."
    sides = [report.figures, *filter(None, [report.against_figures])]
    rows = [[name, *(f"{side[name]:.4f}" if name in side else "-" for side in sides)] for name in report.figures]
    lines += ["", running.table(["figure", "this model", "the other"][: 1 + len(sides)], rows)]
    for title, samples in (("Its answers:", report.samples), ("The other's:", report.against_samples)):
        lines += ["", title, *(f"  {sample}" for sample in samples)] if samples else []
    return "\n".join(lines).lstrip()
