"""Makes a command of a function that takes one group of options. Its flags and its help derive from that group."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import MISSING
from typing import Annotated, Any, get_type_hints

import typer
from typer.core import TyperCommand

from shardwright.cli import config
from shardwright.config.declaration import COMMON, OTHER, Option, Options, option


class JsonOptions(Options):
    """The flag that every command has."""

    json: bool = option(False, "Print one JSON object on standard output.")


FIRST = "Common options"
SECTIONS = (
    *("Arguments", FIRST, "Quantization", "Comparison", "Planning", "Prompts", "Sampling", "Data", "Model", "LoRA"),
    *("Memory and speed", "Optimizer", "Evaluation", "Checkpoints", "Output", "Losses", "Distillation"),
    *("Sampling and rewards", "GRPO", OTHER),
)


class Command(TyperCommand):
    """A command whose help has sections. Typer has them only in its boxed help, which imports slowly."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        rows = defaultdict(list)
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                rows[getattr(parameter, "rich_help_panel", None) or OTHER].append(row)
        for title in sorted(rows, key=SECTIONS.index):
            with formatter.section(title):
                formatter.write_dl(rows[title])


def command(function: Callable[[Any], None]) -> Callable[..., None]:
    """Wraps `function(options)` for Typer, which only collects the words. The options' group checks them."""
    group: type[Options] = get_type_hints(function)["options"]
    declared = {one.name: one for one in group.in_order() if one.command_line != "absent"}

    def run(**words: Any) -> None:
        mistakes: list[str] = []
        values = {name: _value(declared[name], x, mistakes) for name, x in words.items() if x not in (None, [])}
        if (file := values.get("config")) is not None:
            values = config.merged(file, values, mistakes)
        function(group.of(values, mistakes))

    run.__doc__ = function.__doc__
    run.__annotations__ = {name: _annotation(one, "config" in declared) for name, one in declared.items()}
    vars(run)["__signature__"] = inspect.Signature(
        [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for name, annotation in run.__annotations__.items()
        ]
    )
    return run


def _annotation(one: Option, may_be_preset: bool) -> Any:
    """A switch gets a `--no-` form if it can be on without being named: by default, by a file or by a resume."""
    notes = {"": "required" if one.default is MISSING else None, "range: ": one.range}
    notes["default: "] = None if one.default is MISSING or one.default is False else one.default
    details = "; ".join(f"{label}{value}" for label, value in notes.items() if value is not None)
    text = f"{one.help} [{details}]" if details else one.help
    if one.command_line == "argument":
        argument = typer.Argument(metavar=one.flag, help=text, rich_help_panel="Arguments")
        return Annotated[(list[str] if one.is_repeated else str) | None, argument]
    section = FIRST if one.name in COMMON or one.default is MISSING else one.section
    if one.type is bool:
        names = f"{one.flag}/--no-{one.flag[2:]}" if one.default or may_be_preset else one.flag
        return Annotated[bool | None, typer.Option(names, help=text, rich_help_panel=section)]
    metavar = one.metavar or "|".join(one.choices) or {int: "INTEGER", float: "NUMBER"}.get(one.type, "TEXT")
    return Annotated[list[str] | None, typer.Option(one.flag, help=text, metavar=metavar, rich_help_panel=section)]


def _value(one: Option, given: Any, mistakes: list[str]) -> Any:
    """Every flag is collected as a list, since the parser would otherwise keep only the last of two values."""
    if one.is_repeated or not isinstance(given, list):
        return given
    first, *others = dict.fromkeys(given)
    if others:
        mistakes.append(f"{one.flag} takes one value, and is given as both {first!r} and {others[0]!r}; give it once")
    return first
