"""What every command does alike: it keeps each number to its stated range, and drops no repeated option."""

from itertools import takewhile
from typing import Any

from typer.core import TyperCommand

from shardwright.config import limits
from shardwright.errors import ShardwrightError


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
        self._verify_said_once(words)
        return super().parse_args(ctx, words)

    def _verify_said_once(self, words: list[str]) -> None:
        """The parser would keep only the last value of an option that takes one."""
        options: dict[str, Any] = {flag: option for option in self.params for flag in option.opts if flag[0] == "-"}
        said, rest = dict[str, str](), iter(words)
        for word in takewhile(lambda word: word != "--", rest):
            flag, equals, value = word.partition("=")
            if (option := options.get(flag)) is None or option.is_flag:
                continue
            value = value if equals else next(rest, "")
            if not option.multiple and said.setdefault(option.name, value) != value:
                raise ShardwrightError(
                    f"{flag} takes one value, and is given as both {said[option.name]!r} and {value!r}; give it once"
                )

    def invoke(self, ctx: Any) -> Any:
        values = {str(option.name): ctx.params[option.name] for option in self._ranged}
        limits.verify(**{name: value for name, value in values.items() if not isinstance(value, str)})  # --length max
        return super().invoke(ctx)
