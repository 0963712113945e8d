"""What every command does alike: it states the range of each numeric option, and keeps to it."""

from typing import Any

from typer.core import TyperCommand

from shardwright.runtime import limits


class Command(TyperCommand):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._ranged = [option for option in self.params if option.name in limits.RANGES]
        for option in self._ranged:
            option.help = f"{option.help or ''} ({limits.RANGES[option.name]})"  # type: ignore[attr-defined,index]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """`--qlora 8` is short for `--qlora --lora 8`."""
        words: list[str] = []
        for word in (part for arg in args for part in (arg.split("=", 1) if arg.startswith("--qlora=") else [arg])):
            words += ["--lora", word] if words[-1:] == ["--qlora"] and word.isdecimal() else [word]
        return super().parse_args(ctx, words)

    def invoke(self, ctx: Any) -> Any:
        values = {str(option.name): ctx.params[option.name] for option in self._ranged}
        limits.verify(**{name: value for name, value in values.items() if not isinstance(value, str)})  # --length max
        return super().invoke(ctx)
