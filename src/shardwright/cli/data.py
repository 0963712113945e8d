"""`shardwright data`."""

import os
import sys
from typing import Any

from shardwright.cli import running
from shardwright.cli.command import JsonOptions
from shardwright.config.data import PreviewOptions
from shardwright.errors import counted, some
from shardwright.runtime.environment import importing

TRAINED, CONTEXT = "1;32", "2"  # bold green, and faint


class Flags(PreviewOptions, JsonOptions):
    """The job's options, and those that only the command has."""


def data(options: Flags) -> None:
    """Show data as training would see it. No weights are read."""
    with running.stdout_to_stderr():
        with importing():
            from shardwright.jobs.preview import preview

        report = preview(options)
    if not options.json:
        _show_samples(report.samples)
    running.show(report, options.json, _text)


def _show_samples(samples: list[Any]) -> None:
    coloured = not os.environ.get("NO_COLOR") and (sys.stdout.isatty() or bool(os.environ.get("FORCE_COLOR")))
    for number, sample in enumerate(samples, 1):
        count = sum(label != -100 for label in sample.labels)
        legend = "in green" if coloured else "in ⟦ ⟧"
        running.write(
            f"Document {number}: {len(sample.input_ids):,} tokens, of which {count:,} are trained on, {legend}"
        )
        for text, trained in sample.parts:
            if coloured:
                running.write(text, end="", colour=TRAINED if trained else CONTEXT)
            else:
                running.write(f"⟦{text}⟧" if trained else text, end="")
        running.write("\n")


def _text(report: Any) -> str:
    rows = [
        [
            one.name,
            f"{one.rows:,}",
            f"{one.tokens:,}",
            f"{one.sequences:,}",
            f"{one.share:.1%}",
            some(one.unread_fields) or "-",
        ]
        for one in report.sources
    ]
    cut = f"At a length of {report.length:,}, nothing is cut."
    if report.cut_tokens or report.left_out_rows:
        cut = (
            f"At a length of {report.length:,}, {report.cut_rows:,} documents are cut short and "
            f"{report.left_out_rows:,} have no label and are left out. That loses {report.cut_tokens:,} tokens, "
            f"{report.cut_labelled_tokens:,} of them labels."
        )
    images = f"{report.image_tokens:,} of the tokens are for {counted(report.images, 'image')}"
    images += f", or {report.image_tokens / max(1, report.images):,.0f} each."
    lines = [
        running.table(["data", "rows", "tokens", "sequences", "share", "fields not read"], rows),
        "",
        f"{report.labelled_tokens:,} of {report.tokens:,} tokens are trained on "
        f"({report.labelled_tokens / report.tokens:.0%}).",
        "Tokens in a document: " + ", ".join(f"{name} {count:,}" for name, count in report.lengths.items()) + ".",
        *([images] if report.images else []),
        cut,
        f"The sequences are {report.fill:.1%} full.",
    ]
    return "\n".join([*lines, *(f"warning: {warning}" for warning in report.warnings)])
