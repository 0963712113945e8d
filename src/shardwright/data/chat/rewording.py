"""Other ways to say a chat, for a template that rejects it or drops a part. None means that one does not apply."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count

from shardwright.data.chat.messages import Message

Rewording = Callable[[list[Message]], list[Message] | None]


def _name_results(messages: list[Message]) -> list[Message] | None:
    """Gives calls ids of nine characters, as Mistral wants, and each result its call's id and name."""
    made, waiting, numbers = [], [], count()
    for message in messages:
        if message.calls:
            waiting = [(call, f"call{next(numbers):05}") for call in message.calls]
            message = replace(message, calls=tuple(replace(call, id=new) for call, new in waiting))
        elif message.role == "tool" and waiting:
            wanted = message.others.get("tool_call_id")
            call, new = waiting.pop(next((i for i, (call, _) in enumerate(waiting) if call.id == wanted), 0))
            message = replace(message, others={"name": call.name} | message.others | {"tool_call_id": new})
        made.append(message)
    return made if next(numbers) else None


def _fold_system(messages: list[Message]) -> list[Message] | None:
    made, waiting = [], []
    if any(message.images for message in messages if message.role in ("system", "developer")):
        return None
    for message in messages:
        if message.role in ("system", "developer"):
            waiting.append(message.content)
            continue
        if waiting and message.role == "user":
            message = replace(message, content="\n\n".join(filter(None, [*waiting, message.content])))
        elif waiting:
            made.append(Message("user", "\n\n".join(waiting)))
        made.append(message)
        waiting = []
    return made if any(message.role in ("system", "developer") for message in messages) else None


def _serialize_calls(messages: list[Message]) -> list[Message] | None:
    made, index = [], 0
    while index < len(messages):
        message, index = messages[index], index + 1
        results = messages[index : index + len(message.calls)]
        if len(message.calls) < 2 or [result.role for result in results] != ["tool"] * len(message.calls):
            made.append(message)
            continue
        by_id = {result.others.get("tool_call_id"): result for result in results}
        if len(by_id) == len(results) and by_id.keys() == {call.id for call in message.calls}:
            results = [by_id[call.id] for call in message.calls]
        for call, result in zip(message.calls, results, strict=True):
            made += [replace(message, calls=(call,)), result]
            message = Message("assistant", "", trained=message.trained)
        index += len(results)
    return made if len(made) > len(messages) else None


def _think_aloud(messages: list[Message]) -> list[Message] | None:
    def joined(message: Message) -> Message:
        both = message.calls and message.reasoning and message.content
        return replace(message, content="", reasoning=f"{message.reasoning}\n\n{message.content}") if both else message

    made = list(map(joined, messages))
    return made if made != messages else None


def silence_calls(messages: list[Message]) -> list[Message] | None:
    """Drops the text and the reasoning of messages that have tool calls."""
    made = [replace(m, content="", reasoning="", frame=None) if m.calls else m for m in messages]
    return made if made != messages else None


# With what the user is told of each.
REWORDINGS: dict[Rewording, str | None] = {
    _name_results: None,
    _fold_system: "the template has no place for a system message there, so it starts the user's turn",
    _serialize_calls: "the template takes one call at a time, so parallel calls follow one another's results",
    _think_aloud: "the template cannot have both text and reasoning beside a call, so the text joins the reasoning",
    silence_calls: "the template cannot have text or reasoning beside a call, so a context's is dropped",
}
