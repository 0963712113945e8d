"""`shardwright export`."""

from typing import Annotated, Any

from typer import Argument, Option

from shardwright.cli import options, running
from shardwright.runtime.environment import DEFAULT_TIMEOUT
from shardwright.runtime.progress import Progress


def export(
    checkpoint: Annotated[
        str,
        Argument(
            metavar="CHECKPOINT",
            help="A training checkpoint or an adapter; with --dtype, also a model.",
            show_default=False,
        ),
    ],
    out: Annotated[str, Option(help="The folder for the model.", callback=options.named, show_default=False)],
    merge: options.Merge = False,
    overwrite: options.Overwrite = False,
    dtype: Annotated[str | None, Option(help="The type to store. By default the one that the run would save.")] = None,
    device: options.Device = "cpu",
    revision: Annotated[str | None, Option(hidden=True)] = None,
    trust_remote_code: options.TrustRemoteCode = False,
    timeout: options.Timeout = DEFAULT_TIMEOUT,
    as_json: options.Json = False,
) -> None:
    """Turn a training checkpoint or an adapter into a model folder."""

    def work(_: Progress) -> Any:
        from shardwright.jobs.export import export

        return export(checkpoint, out, dtype, merge, overwrite, trust_remote_code)

    running.show(
        running.run(work, 1, device, timeout),
        as_json,
        lambda r: f"Saved the {'adapter' if r.adapter else 'model'} to {r.out}.",
    )
