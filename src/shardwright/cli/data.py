"""`shardwright data`."""

import os
import sys
from typing import Annotated, Any

from typer import Option

from shardwright.cli import options, running
from shardwright.config.request import Request
from shardwright.config.train import Settings
from shardwright.errors import some
from shardwright.runtime.environment import DEFAULT_TIMEOUT

TRAINED, CONTEXT = "1;32", "2"  # bold green, and faint


def data(
    model: options.Model,
    data: options.Data,
    length: options.Length = None,
    show: Annotated[int, Option(help="How many documents to show, from the start of the files.")] = 2,
    column: options.Column = None,
    all_tokens: options.AllTokens = False,
    data_weights: options.DataWeights = None,
    chat_template: options.ChatTemplate = None,
    add_tokens: options.AddTokens = None,
    per_turn: options.PerTurn = False,
    objective: options.Objective = Settings.objective,
    seed: options.Seed = Settings.seed,
    dtype: Annotated[str | None, Option(hidden=True)] = None,
    device: Annotated[str | None, Option(hidden=True)] = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    timeout: Annotated[float, Option(hidden=True)] = DEFAULT_TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Show data as training would see it. No weights are read."""
    objective = "sft" if objective == "distill" else objective  # they read the same tokens
    given = locals()
    names = "data length column all_tokens data_weights chat_template add_tokens per_turn objective seed"
    settings = Settings(**{name: given[name] for name in names.split()})
    with running.stdout_to_stderr():
        from shardwright.jobs.preview import preview

        report = preview(Request(model, None, revision, trust_remote_code), settings, show)
    if not as_json:
        _show_samples(report.samples)
    running.show(report, as_json, _text)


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
    lines = [
        running.table(["data", "rows", "tokens", "sequences", "share", "fields not read"], rows),
        "",
        f"{report.labelled_tokens:,} of {report.tokens:,} tokens are trained on "
        f"({report.labelled_tokens / report.tokens:.0%}).",
        "Tokens in a document: " + ", ".join(f"{name} {count:,}" for name, count in report.lengths.items()) + ".",
        cut,
        f"The sequences are {report.fill:.1%} full.",
    ]
    return "\n".join([*lines, *(f"warning: {warning}" for warning in report.warnings)])
