"""The `shardwright` command. Nothing here imports torch: a command does so on its ranks."""

from typing import Annotated

import typer

from shardwright.cli import autoshard, check, data, export, generate, plan, quantize, running, train
from shardwright.cli.eval import evaluate
from shardwright.errors import JobError, ShardwrightError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command()(train.train)
app.command()(data.data)
app.command()(check.check)
app.command()(quantize.quantize)
app.command("eval")(evaluate)
app.command()(generate.generate)
app.command()(plan.plan)
app.command()(autoshard.autoshard)
app.command()(export.export)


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
    try:
        app(prog_name="shardwright")
    except (ShardwrightError, JobError) as error:
        running.fail(error)
