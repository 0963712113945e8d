"""Plots a plan's candidates by speed and memory."""

from pathlib import Path

from matplotlib.figure import Figure

from shardwright.plan.choices import Report
from shardwright.runtime import output


def draw(report: Report, file: Path) -> None:
    """Saves a bar chart of each candidate's predicted tokens/s and peak memory. Those that do not fit are grey."""
    figure = Figure(figsize=(11, 1.6 + 0.35 * len(report.candidates)), layout="constrained")
    speed, memory = figure.subplots(1, 2, sharey=True)
    names, left = [one.layout for one in report.candidates], [0.0] * len(report.candidates)
    speed.barh(
        names,
        [one.tokens_per_second for one in report.candidates],
        color=["C0" if one.fits else "0.8" for one in report.candidates],
    )
    for kind in report.candidates[0].memory:
        sizes = [one.memory[kind] / 1e9 for one in report.candidates]
        memory.barh(names, sizes, left=left, label=kind)
        left = [a + b for a, b in zip(left, sizes, strict=True)]
    memory.axvline(report.memory_bytes / 1e9, color="black")
    speed.invert_yaxis()
    speed.set_xlabel("predicted tokens/s")
    memory.set_xlabel("predicted GB on a rank")
    figure.legend(loc="outside upper right", ncols=4)
    with output.explained(file):
        figure.savefig(file, dpi=120)
