"""`shardwright eval`."""

from typing import Annotated, Any

from typer import Option

from shardwright.cli import options, running
from shardwright.config.layout import is_auto
from shardwright.config.request import Request
from shardwright.config.selection import Selection
from shardwright.runtime.environment import DEFAULT_TIMEOUT
from shardwright.runtime.progress import Progress


def evaluate(
    model: options.Model,
    data: options.Data,
    samples: Annotated[int | None, Option(help="Score the first so many windows or rows. By default all.")] = None,
    length: options.Length = None,
    against: Annotated[
        str | None, Option(help="A second model: also give the KL from it, and top-token agreement.")
    ] = None,
    layout: options.Layout = "fsdp",
    ranks: options.Ranks = None,
    offload: options.Offload = None,
    max_memory: options.MaxMemory = None,
    column: options.Column = None,
    all_tokens: options.AllTokens = False,
    data_weights: options.DataWeights = None,
    chat_template: options.ChatTemplate = None,
    per_turn: options.PerTurn = False,
    dtype: options.DType = None,
    device: options.Device = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Measure perplexity, and distance from another model."""
    selection = Selection.of(data, data_weights, chat_template, per_turn)

    def work(progress: Progress) -> Any:
        from shardwright.jobs.evaluate import evaluate
        from shardwright.models.inference import Placing

        chosen = layout
        if is_auto(layout):
            from shardwright.api import automatic_layout

            chosen = automatic_layout(
                model, dtype, length, revision, trust_remote_code, trains=False, offloads=bool(offload)
            )
        request = Request(model, dtype, revision, trust_remote_code)
        placing = Placing(chosen, dtype, offload, max_memory)
        return evaluate(request, placing, selection, samples, length, against, column, all_tokens, progress)

    running.show(running.run(work, running.ranks_for(layout, ranks), device, timeout), as_json, _text)


def _text(report: Any) -> str:
    text = f"Perplexity {report.perplexity:.4f} on {report.tokens:,} tokens."
    if report.kl is not None:
        text += f" The other model: perplexity {report.against_perplexity:.4f}, KL {report.kl:.4f}, "
        text += f"top tokens agree at {report.top_token_agreement:.1%}."
    return text
