"""`shardwright autoshard`."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Option

from shardwright.cli import options, running
from shardwright.errors import ShardwrightError
from shardwright.runtime import output, paths
from shardwright.runtime.environment import DEFAULT_TIMEOUT, job_size
from shardwright.runtime.progress import size_text


@dataclass(frozen=True)
class Report:
    map: dict[str, Any]
    out: str | None


def autoshard(
    model: options.Model,
    mesh: Annotated[str, Option(help=options.MESH_HELP, show_default=False)],
    hardware: options.Hardware = None,
    memory: options.Memory = None,
    batch_size: Annotated[int, Option(help="Sequences a step, over all ranks.")] = 8,
    length: Annotated[int | None, Option(help="Tokens in a sequence. By default 512, or the model's limit.")] = None,
    time_limit: Annotated[float, Option(help="Seconds for the solver, which then gives the best map so far.")] = 30,
    out: Annotated[str | None, Option(help="The file for the map.", callback=options.named)] = None,
    overwrite: options.Overwrite = False,
    dtype: options.DType = "float32",
    device: options.Device = None,
    revision: options.Revision = None,
    trust_remote_code: options.TrustRemoteCode = False,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Find a sharding map from a model's config alone."""
    writes = job_size() is None or os.environ.get("RANK", "0") == "0"
    with ExitStack() as stack:
        if writes and out is not None:
            file = paths.given(out)
            stack.enter_context(output.locked(file.parent / f".{file.name}.lock", file))
            if file.exists() and not overwrite:
                raise ShardwrightError(f"{out} exists; choose another --out, or pass --overwrite")
        stack.enter_context(running.stdout_to_stderr())
        import torch

        from shardwright import api
        from shardwright.models import sample
        from shardwright.models.blueprint import Blueprint
        from shardwright.runtime import devices

        blueprint = Blueprint.read(model, revision, trust_remote_code)
        built = sample.model(blueprint, devices.parse_dtype(dtype) or torch.float32, weights=False)
        inputs = sample.inputs(built, batch_size, blueprint.length(length, 512))
        found = api.autoshard(
            built, inputs, mesh, hardware=hardware, memory=memory, time_limit=time_limit, device=device
        )
        if writes and out is not None:
            found.save(out)
    running.show(Report(found.to_dict(), out), as_json, _text)


def _text(report: Report) -> str:
    found, guess = report.map, report.map["prediction"]
    rows = [
        [part, name, ", ".join(value)]
        for part in ("parameters", "inputs", "outputs")
        for name, value in found[part].items()
    ]
    sent = ", ".join(f"{kind} {size_text(count)}" for kind, count in guess["bytes_sent"].items()) or "nothing"
    return (
        (running.table(["of", "name", "placements"], rows) if rows else "Everything is replicated.")
        + f"\n\nPredicted on {guess['hardware']}, for a forward and a backward: {guess['seconds_per_step']:.3g} s, and "
        f"{size_text(guess['peak_memory_bytes'])} on a rank, which sends {sent}. "
        f"The optimality gap is {guess['optimality_gap']:.2%}." + (f" Saved to {report.out}." if report.out else "")
    )
