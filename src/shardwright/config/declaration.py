"""How an option is declared. Flags, keywords, config files and what a resume inherits all derive from that."""

import dataclasses
import difflib
import os
import re
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import MISSING, dataclass
from datetime import date
from enum import Enum, auto
from functools import cache, cached_property
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    Self,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)

from shardwright.errors import ShardwrightError


class Resume(Enum):
    """What a resumed training run does with an option."""

    INHERITS = auto()  # it has the checkpoint's value, unless the user gives another
    LOGS_CHANGE = auto()  # the same, and since the option decides the losses, a change is logged
    REFUSES_CHANGE = auto()  # the run cannot go on with another value
    FORGETS = auto()  # the option is about one command, and not about the run


@dataclass(frozen=True)
class Range:
    """The values that a number may have."""

    least: float
    most: float
    or_zero: bool = False

    def __str__(self) -> str:
        least, most = (f"{x:,}" if isinstance(x, int) else f"{x:g}" for x in (self.least, self.most))
        return f"{'0, or ' if self.or_zero else ''}{least} to {most}"


# The options that --help and a printed command have first, in this order.
COMMON = (
    *("data", "prompt", "prompts", "out", "objective", "reward", "against", "scheme", "method", "hardware", "layout"),
    *("ranks", "length", "batch_size", "steps", "epochs", "learning_rate", "lora", "eval_data", "resume", "config"),
)
OTHER = "Other options"  # the last section of --help
ABOUT_THE_CALL = ("config", "json", "dry_run")  # and not about the job
COUNT, ROWS, AMOUNT = Range(1, 10**9), Range(1, 1 << 20), Range(0, 1e19)


@dataclass(frozen=True)
class Option:
    """One option. Its name, type and default are those of the field that `option` made."""

    name: str
    annotation: Any
    default: Any
    help: str
    range: Range | None = None
    resume: Resume = Resume.INHERITS
    needs: str = ""  # the options without which it is a mistake, such as "out eval_data". "lora|qlora" takes either
    parse: Callable[[Any], Any] | None = None  # brings a value to its one form, or refuses it
    metavar: str | None = None
    command_line: Literal["flag", "argument", "absent"] = "flag"
    is_private: bool = False  # it may name a file or a server, which a model card must not show
    section: str = OTHER  # of --help. By default that of the group which first declares it

    @property
    def flag(self) -> str:
        return self.name.upper() if self.command_line == "argument" else flag(self.name)

    @cached_property
    def type(self) -> Any:
        """The annotation, without its `| None`."""
        is_union = get_origin(self.annotation) in (Union, UnionType)
        return next(x for x in get_args(self.annotation) if x is not NoneType) if is_union else self.annotation

    @property
    def is_repeated(self) -> bool:
        return get_origin(self.type) is list

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.type) if get_origin(self.type) is Literal else ()

    @cached_property
    def _validator(self) -> Callable[[Any], Any]:
        from pydantic import Field, TypeAdapter  # --help does not wait for it

        allowed = self.type
        if self.range:
            allowed = Annotated[self.type, Field(ge=self.range.least, le=self.range.most)]
            allowed = allowed | Annotated[self.type, Field(ge=0, le=0)] if self.range.or_zero else allowed
        return TypeAdapter(allowed).validate_python

    def checked(self, value: Any) -> Any:
        """Converts a value from the command line, a file or Python to the option's type, or refuses it."""
        if value is None:
            return None
        if self.is_repeated:
            plain: Any = [_text(x) for x in (value if isinstance(value, list | tuple) else [value])]
        elif self.type is str:
            plain = ",".join(map(str, value)) if isinstance(value, list | tuple) else _text(value)
        else:
            plain = str(value) if self.range and isinstance(value, bool) else value  # or True would pass for 1
        try:
            valid = self._validator(plain)
        except ValueError:
            shown = value if self.range and re.fullmatch(r"[-+.\w]+", str(value)) else repr(value)
            raise ShardwrightError(f"{self.flag} is {shown!s:.200}; {self._advice()}") from None
        return self.parse(valid) if self.parse else valid

    def _advice(self) -> str:
        if self.range:
            return f"it must be a {'whole ' * (self.type is int)}number: {self.range}"
        if self.choices:
            return f"use one of {', '.join(self.choices)}"
        return "it must be true or false" if self.type is bool else "it must be text"


def _text(value: Any) -> Any:
    """Python gives paths as objects, and YAML reads some names as numbers or dates."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return str(value) if type(value) in (int, float, date) else value


def flag(name: str) -> str:
    """Spells an option's name as on the command line."""
    return f"--{name.replace('_', '-')}"


def words(values: Mapping[str, Any]) -> Iterator[str]:
    """Spells options' values as on the command line."""
    for name, value in values.items():
        if value is not None and value is not False:
            yield from [flag(name)] if value is True else [flag(name), str(value)]


def spelled(one: Option, value: Any) -> list[str]:
    """Spells one option's value as on the command line."""
    if isinstance(value, bool):
        return [one.flag if value else f"--no-{one.flag[2:]}"]
    texts = [
        str(int(x) if isinstance(x, float) and x.is_integer() else x) for x in (value if one.is_repeated else [value])
    ]
    return [word for text in texts for word in ([text] if one.command_line == "argument" else [one.flag, text])]


def option(default: Any = MISSING, help: str | None = None, range: Range | None = None, **more: Any) -> Any:
    """Declares a field of `Options`, with the entries of `Option`. A subclass gives only those that differ."""
    entries = {"help": help, "range": range, **more}
    return dataclasses.field(default=default, metadata={key: x for key, x in entries.items() if x is not None})


def refuse(mistakes: Iterable[str]) -> None:
    """Raises one error with a line for each mistake, if there are any."""
    if lines := list(dict.fromkeys(mistakes)):
        raise ShardwrightError("\n".join(lines))


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Options:
    """A group of options. Each subclass is a frozen dataclass, which converts and checks its values."""

    section: ClassVar[str]

    def __init_subclass__(cls, section: str = OTHER) -> None:
        cls.section = section
        dataclass(frozen=True, kw_only=True)(cls)

    @classmethod
    @cache
    def declared(cls) -> dict[str, Option]:
        """Returns the options of this group, by name, with those of the class itself first."""
        entries: dict[str, dict[str, Any]] = {}
        sections: dict[str, dict[str, Any]] = {}
        for group in cls.__mro__[:-2]:
            for name in vars(group).get("__annotations__", ()):
                entries[name] = dict(vars(group)["__dataclass_fields__"][name].metadata) | entries.get(name, {})
                sections[name] = {"section": vars(group)["section"]}
        types, fields = get_type_hints(cls), vars(cls)["__dataclass_fields__"]
        given = {name: sections[name] | x for name, x in entries.items() if x}
        return {name: Option(name, types[name], fields[name].default, **x) for name, x in given.items()}

    @classmethod
    def in_order(cls) -> list[Option]:
        """Returns the options as users see them: the arguments, the common ones, and then the rest."""
        options = cls.declared().values()
        return sorted(options, key=lambda one: (one.command_line != "argument", (*COMMON, one.name).index(one.name)))

    @classmethod
    def of(cls, values: Mapping[str, Any], mistakes: Iterable[str] = ()) -> Self:
        """Makes the group from what a user gave, where None means the default. All mistakes are reported at once."""
        valid, wrong = cls._sorted_out({name: value for name, value in values.items() if value is not None})
        missing = [x for name, x in cls.declared().items() if x.default is MISSING and valid.get(name) is None]
        lines = [
            *mistakes,
            *wrong.values(),
            *(f"{x.flag} is missing. {x.help}" for x in missing if x.name not in wrong),
        ]
        if not missing:
            try:
                made = cls._from_given(valid)
            except ShardwrightError as error:  # a wrong value was left out, so a conflict that names it may be false
                named = set(map(flag, wrong))
                lines += [line for line in str(error).splitlines() if not named & set(re.findall(r"--[\w-]+", line))]
        refuse(lines)
        return made

    @classmethod
    def _from_given(cls, values: dict[str, Any]) -> Self:
        return cls(**values)

    @classmethod
    def verify(cls, **values: Any) -> None:
        """Checks single values, for a call that takes only a few of the group's options."""
        refuse(cls._sorted_out(values)[1].values())

    @classmethod
    def readable(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Converts stored values, and leaves out those that are not valid options."""
        return cls._sorted_out(values)[0]

    @classmethod
    def pick(cls, options: "Options") -> dict[str, Any]:
        """Returns the values of this group's options, out of a group that includes it."""
        return {name: getattr(options, name) for name in cls.declared()}

    @classmethod
    def _sorted_out(cls, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
        """The valid values, converted, and a message for each of the others."""
        declared, valid, wrong = cls.declared(), {}, {}
        for name, value in values.items():
            if name not in declared:
                close = difflib.get_close_matches(name, declared, 1)
                wrong[name] = f"there is no option {name}; " + (f"did you mean {close[0]}?" if close else "see --help")
                continue
            try:
                valid[name] = declared[name].checked(value)
            except ShardwrightError as error:
                wrong[name] = str(error)
        return valid, wrong

    def __post_init__(self) -> None:
        valid, wrong = self._sorted_out(self.pick(self))
        refuse(wrong.values())
        vars(self).update(valid)
        refuse(self.conflicts())

    def as_command(self, name: str, shown: Callable[[Option, Any], Any] = lambda _, value: value) -> str:
        """Returns the command `name` with the options that are not at their defaults. `shown` may change a value."""
        words = ["shardwright", name]
        for one in self.in_order():
            value = getattr(self, one.name)
            if one.command_line == "absent" or one.name in ABOUT_THE_CALL or value is None or value == one.default:
                continue
            if (value := shown(one, value)) is not None:
                words += spelled(one, value)
        return shlex.join(words)

    def conflicts(self) -> Iterator[str]:
        """Yields a message for each set of values that are valid alone, but not together."""
        for name, one in self.declared().items():
            for either in (needed.split("|") for needed in one.needs.split() if getattr(self, name)):
                if not any(getattr(self, other) for other in either):
                    yield f"{one.flag} needs {flag(either[0])}; give that too"
