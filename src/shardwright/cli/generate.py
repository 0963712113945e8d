"""`shardwright generate`."""

from typing import Annotated, Any

from typer import Option

from shardwright.cli import options, running
from shardwright.config.request import Request
from shardwright.errors import ShardwrightError
from shardwright.runtime.environment import DEFAULT_TIMEOUT
from shardwright.runtime.progress import Progress


def generate(
    model: options.Model,
    prompt: Annotated[str | None, Option(help="What to answer, or with no chat template, to continue.")] = None,
    prompts: Annotated[
        str | None, Option(metavar="FILE", help="Many: a prompt on each line, or rows with a prompt or messages.")
    ] = None,
    batch_size: Annotated[int, Option(help="How many of --prompts a data rank runs at once.")] = 16,
    max_new_tokens: Annotated[int, Option(help="Stop after so many.")] = 256,
    temperature: Annotated[float, Option(help="0 takes the likeliest token; more samples.")] = 0.0,
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, without the chat template.")] = False,
    seed: options.Seed = 0,
    layout: options.Layout = "auto",
    ranks: options.Ranks = None,
    offload: options.Offload = None,
    max_memory: options.MaxMemory = None,
    dtype: options.DType = None,
    device: options.Device = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Stream text from a prompt, or answer a file of prompts."""
    if (prompt is None) == (prompts is None):
        raise ShardwrightError("give either --prompt with some text, or --prompts with a file")

    def write(text: str) -> None:
        if not as_json:
            running.write(text, end="")

    def work(progress: Progress) -> Any:
        from shardwright.generate.sampling import Sampling
        from shardwright.jobs.generate import generate, generate_many
        from shardwright.models.inference import Placing

        request = Request(model, dtype, revision, trust_remote_code)
        placing = Placing(layout, dtype, offload, max_memory)
        sampling = Sampling(max_new_tokens, temperature, seed, raw)
        if prompt is not None:
            return generate(request, placing, prompt, sampling, write)
        return generate_many(request, placing, str(prompts), sampling, batch_size, progress)

    streams = prompt is not None
    report = running.run(work, running.ranks_for(layout, ranks), device, timeout, prints=streams and not as_json)
    running.show(report, as_json, (lambda _: "") if streams else _numbered)


def _numbered(report: Any) -> str:
    return "\n\n".join(f"[{number}] {text}" for number, text in enumerate(report.texts, 1))
