"""`shardwright quantize`."""

from typing import Annotated, Any

from typer import Option

from shardwright.cli import options, running
from shardwright.config.selection import Selection
from shardwright.jobs.quantize.settings import SCHEMES, Report, Settings
from shardwright.runtime.environment import DEFAULT_TIMEOUT
from shardwright.runtime.progress import Progress, size_text


def quantize(
    model: options.Model,
    out: Annotated[str, Option(help="The folder for the quantized model.", callback=options.named, show_default=False)],
    data: Annotated[list[str] | None, Option(help=options.DATA_HELP)] = None,
    samples: Annotated[int, Option(help="Windows or rows to calibrate on, over all ranks.")] = Settings.samples,
    length: options.Length = None,
    scheme: Annotated[str | None, Option(help=f"One of {', '.join(SCHEMES)}. By default the first.")] = None,
    kv_cache: Annotated[str | None, Option(help="fp8 also finds scales for a server's KV cache.")] = None,
    group_size: Annotated[
        str | None, Option(help="Columns that share a scale, or channel. By default the largest that fits, up to 128.")
    ] = None,
    method: Annotated[
        str | None, Option(help="gptq (the default); gptaq or awq+gptaq, slower and closer; awq; or rtn, with no data.")
    ] = None,
    recipe: Annotated[str | None, Option(help="An llm-compressor recipe. Other options override it.")] = None,
    ignore: Annotated[
        list[str] | None,
        Option(help="A layer to leave alone besides the head: a name, or re:PATTERN. May be repeated."),
    ] = None,
    held_out: Annotated[int, Option(help="Report the KL from the original on so many further samples.")] = 0,
    shuffle: Annotated[bool, Option(help="Pick samples by --seed, or take the first.")] = True,
    seed: options.Seed = 0,
    column: options.Column = None,
    data_weights: options.DataWeights = None,
    chat_template: options.ChatTemplate = None,
    ranks: Annotated[int | None, Option(help="By default one per GPU, else one.")] = None,
    offload: Annotated[str, Option(help="Where activations wait between blocks: cpu, disk or auto.")] = "auto",
    max_memory: Annotated[str | None, Option(help="What a rank's tensors may take on its device, such as 4GB.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the last finished block in --out.")] = False,
    overwrite: options.Overwrite = False,
    dtype: options.DType = None,
    device: options.Device = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Quantize a model to a format that servers take, with data-parallel GPTQ."""
    from shardwright.jobs.quantize.recipe import resolve

    names = tuple(part.strip() for item in ignore or () for part in ([item] if "re:" in item else item.split(",")))
    resolved = resolve(recipe, method, scheme, group_size, names, kv_cache)
    selection = Selection.if_any(data, data_weights, chat_template)
    if selection is None:
        resolved.verify_without_samples()
    values = samples, length, shuffle, seed, column, held_out, offload, max_memory, resume, overwrite
    settings = Settings(out, resolved, names, *values)

    def work(progress: Progress) -> Any:
        from shardwright.jobs.quantize.run import quantize

        return quantize(model, selection, settings, dtype, revision, trust_remote_code, progress=progress)

    running.show(running.run(work, ranks, device, timeout), as_json, _text)


def _text(report: Report) -> str:
    size = None if "+" in report.scheme else report.group_size
    groups = f" in groups of {size}" if isinstance(size, int) else f" by {size}" if size else ""
    return (
        f"Quantized {len(report.layers)} matrices to {report.scheme}{groups}, in {report.seconds:.0f} s and "
        f"{size_text(report.peak_memory_bytes)} on the largest rank. The model went from "
        f"{size_text(report.bytes_before)} to {size_text(report.bytes_after)}."
        + ("" if report.kl is None else f" Its KL from the original is {report.kl:.4f}.")
        + f" Saved to {report.out}."
    )
