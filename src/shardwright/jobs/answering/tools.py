"""The user's tools and environments, in TRL's forms. A call only ever passes the model's arguments to one of them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from shardwright.config.online import RewardOptions
from shardwright.data.chat import messages
from shardwright.data.chat.messages import Message
from shardwright.data.examples import Chat, Completion
from shardwright.data.questions import Question
from shardwright.errors import Interrupted, ShardwrightError, brief, some
from shardwright.families import internals
from shardwright.jobs.answering import calling
from shardwright.jobs.answering.calling import Call, described

Functions = dict[str, Callable[..., Any]]


def _methods(environment: Any) -> Functions:
    names = (name for name, _ in inspect.getmembers(type(environment), inspect.isfunction))
    return {x: getattr(environment, x) for x in names if x not in ("reset", "get_reward") and not x.startswith("_")}


def _schemas(functions: Functions) -> list[dict[str, Any]]:
    found = []
    for name, function in functions.items():
        try:
            found.append(internals.tool_schema(function))
        except Exception as error:  # transformers has no common base for these
            raise ShardwrightError(
                f"the tool {name} cannot be described to the model ({brief(error)}); give it type hints, and a "
                "docstring with Args:"
            ) from None
    return found


@dataclass(frozen=True)
class Workplace:
    """What one episode may call."""

    functions: Functions
    environment: Any = None
    kind: str = ""  # the environment's name


class Toolbox:
    """A run's tools, and its environments. An episode has an instance of its own, which later ones reuse."""

    def __init__(self, options: RewardOptions) -> None:
        self._seconds = options.call_timeout
        self._tools = {k: x for one in options.tools or () for k, x in calling.load("--tools", one, True).items()}
        self._factories = {
            k: x for one in options.environment or () for k, x in calling.load("--environment", one).items()
        }
        self._free = {name: [self._made(name)] for name in self._factories}
        self._schemas = {name: _schemas(self._tools | _methods(made)) for name, (made,) in self._free.items()}
        self._schemas[""] = _schemas(self._tools)
        self.scored = [name for name, (made,) in self._free.items() if hasattr(made, "get_reward")]

    @property
    def has_environments(self) -> bool:
        return bool(self._factories)

    def _made(self, name: str) -> Any:
        made = self._run(self._factories[name], {}, f"the environment {name}")
        if not callable(getattr(made, "reset", None)):
            raise ShardwrightError(
                f"the environment {name} has no method reset; give it one, which takes a row's columns"
            )
        return made

    def _run(self, function: Callable[..., Any], arguments: dict[str, Any], what: str) -> Any:
        try:
            return Call(function, arguments, self._seconds, what).result()
        except Exception as error:
            raise Interrupted(f"{what} {described(error)}; mend it") from None

    def _kind(self, columns: dict[str, Any]) -> str:
        if len(self._factories) < 2:
            return next(iter(self._factories), "")
        if (name := columns.get("environment")) not in list(self._factories):
            raise ShardwrightError(f"the row's environment is {name!r}; use one of {some(self._factories)}")
        return str(name)

    def offered(self, example: Chat | Completion, columns: dict[str, Any]) -> Chat | Completion:
        """Returns the prompt with the tools that the model is told of."""
        schemas = self._schemas[kind := self._kind(columns)]
        if not (schemas or kind):
            return example
        if not isinstance(example, Chat):
            raise ShardwrightError(
                "the prompt is plain text, and tools need a conversation; make it a list of messages"
            )
        return replace(example, given=example.given | ({"tools": schemas} if schemas else {}))

    def enter(self, question: Question) -> tuple[Workplace, Chat | Completion]:
        """Resets an environment for one episode. What it observes is added to the prompt's last message."""
        example = self.offered(question.example, question.columns)
        if not (kind := self._kind(question.columns)):
            return Workplace(self._tools), example
        environment = self._free[kind].pop() if self._free[kind] else self._made(kind)
        row = {key: x for key, x in question.given().items() if key != "environment" or len(self._factories) < 2}
        seen = self._run(environment.reset, row | {"prompt": question.prompt}, f"{kind}.reset for {question.place}")
        if not isinstance(seen, str | None):
            raise Interrupted(f"{kind}.reset gave {type(seen).__name__} for {question.place}; return text, or None")
        if seen and isinstance(example, Chat):
            *earlier, last = example.prompt
            example = replace(example, prompt=[*earlier, replace(last, content=last.content + seen)])
        return Workplace(self._tools | _methods(environment), environment, kind), example

    def leave(self, place: Workplace) -> None:
        """Takes back an episode's environment."""
        if place.kind:
            self._free[place.kind].append(place.environment)

    def begin(self, place: Workplace, call: messages.Call, row: str) -> Call:
        """Starts one of the model's calls."""

        def missing(**_: Any) -> None:
            raise ValueError(f"Tool {call.name} not found.")

        return Call(
            place.functions.get(call.name, missing), call.arguments, self._seconds, f"the tool {call.name} for {row}"
        )


def result_of(call: messages.Call, running: Call) -> tuple[Message, str | None]:
    """Returns a call's result as a message, and how it failed if it did. As in TRL, the model is told of a failure."""
    try:
        value, failure = str(running.result()), None
    except Exception as error:
        value, failure = str({"error": str(error)}), described(error)
    return Message("tool", value, others={"name": call.name} | ({"tool_call_id": call.id} if call.id else {})), failure
