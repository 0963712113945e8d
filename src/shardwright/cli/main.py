"""The `shardwright` command. Nothing here imports torch: a command does so on its ranks."""

from typing import Annotated, Any

import typer

from shardwright.cli import autoshard, check, data, export, generate, plan, quantize, report, running, train
from shardwright.cli.command import Command, command
from shardwright.cli.eval import evaluate
from shardwright.errors import JobError, ShardwrightError
from shardwright.runtime import logs

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
COMMANDS: dict[str, Any] = {
    "train": train.train,
    "data": data.data,
    "check": check.check,
    "quantize": quantize.quantize,
    "eval": evaluate,
    "report": report.report,
    "generate": generate.generate,
    "plan": plan.plan,
    "autoshard": autoshard.autoshard,
    "export": export.export,
}
for name, function in COMMANDS.items():
    app.command(name, cls=Command)(command(function))


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(version("shardwright"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Run stock Hugging Face models across many devices, with the numbers of one."""


def main() -> None:
    """Runs the command line, and reports a refusal or a failed job without a traceback."""
    logs.outlive_readers()
    logs.set_up(own_process=False)
    try:
        app(prog_name="shardwright")
    except (ShardwrightError, JobError) as error:
        running.fail(error)
