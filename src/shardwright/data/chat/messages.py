"""Messages as OpenAI, Anthropic, ShareGPT and LlamaFactory write them, in one form."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from shardwright.data.fields import Notes, fields_of, is_blank, key_of, parsed, string, truth, verify_no_media
from shardwright.errors import ShardwrightError

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("ipython", "observation", "function", "environment", "tool_response"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
SWITCHES = ("weight", "train", "training", "loss", "loss_mask")  # false or 0 makes an answer context
IMAGE = "\ufdd0"  # stands for an image in a message's content. Unicode sets it aside for such use
IMAGE_PARTS = ("image", "image_url", "input_image")
THINK = ("<think>\n", "\n</think>\n\n")
_OPENING, _SPACE = re.compile(r"\s*<think>\s*"), re.compile(r"\s*")


@dataclass(frozen=True)
class Call:
    """A tool call."""

    name: str
    arguments: Any
    id: str | None = None


@dataclass(frozen=True)
class Nth:
    """One of the row's images, which a part names by its `index`."""

    index: int


@dataclass(frozen=True)
class Message:
    """One message of a chat, in the form that all input formats are read into."""

    role: str
    content: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    trained: bool = True  # if it is an answer
    frame: tuple[str, str] | None = None  # what stood before and after reasoning that came inside the content
    others: dict[str, Any] = field(default_factory=dict)  # such as `name`, which the template gets as they are
    images: tuple[
        Any, ...
    ] = ()  # what stands at each IMAGE of its content: a source, `Nth`, or None for the row's next

    @property
    def as_written(self) -> str:
        """The content, with any reasoning that came inside it."""
        return self.reasoning.join(self.frame) + self.content if self.frame else self.content


def as_dict(message: Message) -> dict[str, Any]:
    """Returns a message as transformers and TRL write one."""
    calls = [{"type": "function", "function": {"name": x.name, "arguments": x.arguments}} for x in message.calls]
    more = {"reasoning_content": message.reasoning, "tool_calls": calls}
    content = as_parts(message.content) if message.images else message.content
    return {"role": message.role, **message.others, "content": content} | {k: x for k, x in more.items() if x}


def as_parts(content: str, change: Callable[[str], str] = str) -> list[dict[str, str]]:
    """Returns content that has images as a list of typed parts. `change` is applied to each text."""
    texts, parts = content.split(IMAGE), list[dict[str, str]]()
    for index, text in enumerate(texts):
        is_needed = text or (index == len(texts) - 1 and not any(texts))
        parts += [{"type": "image"}] * bool(index)
        parts += [{"type": "text", "text": changed}] if is_needed and (changed := change(text)) else []
    return parts


def messages_of(turns: Any, notes: Notes) -> list[Message]:
    """Parses a conversation, in any of the supported formats, into messages."""
    turns = [parsed(turn, "a message") for turn in turns] if isinstance(turns, list | tuple) else None
    if turns is None or not all(isinstance(turn, Mapping) for turn in turns):
        raise ShardwrightError("a conversation must be a list of messages, each with a role and content")
    messages: list[Message] = []
    for turn in turns:
        fields = fields_of(turn)
        role = fields.pop("role", None) or fields.get("from")
        fields.pop("from", None)
        verify_no_media(fields, "a message")
        if key_of(role) not in ROLES:
            raise ShardwrightError(f"a message has the role {role!r}; use system, user, assistant or tool")
        found = _read(ROLES[key_of(role)], fields, notes)
        before = messages[-1] if messages else Message("", "")
        joins = before.role == "assistant" and before.trained == found[0].trained and not found[0].reasoning
        if ROLES[key_of(role)] == "call" and joins:  # ShareGPT gives each call of an answer a turn
            messages[-1] = replace(before, calls=before.calls + found[0].calls)
        else:
            messages += found
    return messages


def _take(fields: dict[str, Any], *names: str) -> Any:
    """Removes these fields, which are names for one thing, and returns its value."""
    values = {name: fields.pop(name) for name in names if name in fields}
    given = [name for name, value in values.items() if not is_blank(value)]
    if differing := [name for name in given[1:] if values[name] != values[given[0]]]:
        raise ShardwrightError(f"a message has both {given[0]} and {differing[0]}, which differ; keep one of them")
    return values[given[0]] if given else next(iter(values.values()), None)


def _read(role: str, fields: dict[str, Any], notes: Notes) -> list[Message]:
    content, listed = _take(fields, "content", "value", "refusal"), _take(fields, "tool_calls", "function_call")
    reasoning = string(_take(fields, *REASONING_FIELDS) or "", "reasoning")
    calls, trained = _calls(listed), _is_trained(role, fields, notes)
    if content is None and not calls and not reasoning:
        raise ShardwrightError("a message has no content; give it some, or remove it")
    if role in ("tool", "call") and isinstance(content, Mapping | list) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    texts, results, images = [], [], []
    for part in [] if content is None else content if isinstance(content, list) else [content]:
        kind, part = _part(part)
        if kind in ("thinking", "reasoning"):
            reasoning += string(_take(part, kind, "text", "value"), "reasoning")
        elif kind == "tool_use":
            calls += _calls(part)
        elif kind == "tool_result":
            result = {"content": part.get("content", ""), "tool_call_id": part.get("tool_use_id")}
            results += _read("tool", fields_of(result), notes)
        elif kind in ("text", "input_text", "output_text"):
            texts.append(string(_take(part, "text", "value", "content"), "a message's content"))
        elif kind in IMAGE_PARTS:
            sources = (part[key] for key in ("image", "image_url", "url", "path", "base64", "source") if key in part)
            place = Nth(part["index"]) if isinstance(part.get("index"), int) else None
            images.append(next((source for source in sources if not is_blank(source)), place))
            if part.keys() & {"max_pixels", "min_pixels", "resized_height", "resized_width"}:
                notes["an image's own size limits are not read, as in transformers; see --max-pixels"] += 1
            texts.append(IMAGE)
        else:
            raise ShardwrightError(
                f"a message has a part of type {kind!r}, and we read only text and images; remove it"
            )
    if role not in ("assistant", "call") and (calls or reasoning):
        raise ShardwrightError(f"a {role} message has tool calls or reasoning; give them to the assistant")
    message = Message(role, "".join(texts), reasoning, calls, trained, None, fields, tuple(images))
    if role in ("assistant", "call") and not reasoning:
        message = with_inline_reasoning(message)
    if role == "call":
        text = re.sub(r"^\s*<tool_call>|</tool_call>\s*$", "", message.content)
        message = replace(message, role="assistant", content="", calls=calls + _calls(text))
    return results if results and not texts else [*results, message]


def _are_parts(content: Any) -> bool:
    kinds = ("text", "image", "image_url")
    return isinstance(content, list) and all(isinstance(x, Mapping) and x.get("type") in kinds for x in content)


def _part(part: Any) -> tuple[str, dict[str, Any]]:
    fields = fields_of(part) if isinstance(part, Mapping) else {"text": part}
    return key_of(fields.get("type", "image" if fields.keys() & {"image", "image_url"} else "text")), fields


def _is_trained(role: str, fields: dict[str, Any], notes: Notes) -> bool:
    if not is_blank(_take(fields, "train_detail", "training_detail")):
        raise ShardwrightError("train_detail picks characters to train on, which we cannot; give input_ids and labels")
    value = _take(fields, *SWITCHES)
    if is_blank(value):
        return True
    if (trained := truth(value)) is None:
        raise ShardwrightError(f"a message has the weight {value!r}; use 1 to train on it, or 0 to make it context")
    if trained and role not in ("assistant", "call"):
        notes["only answers are trained on, although another message has a weight of 1; see --all-tokens"] += 1
    return trained


def with_inline_reasoning(message: Message) -> Message:
    """Moves what stands between <think> and </think> out of the content."""
    opening = _OPENING.match(message.content)
    if opening is None or (closing := message.content.find("</think>", opening.end())) < 0:
        return message
    reasoning = message.content[opening.end() : closing].rstrip()
    after = _SPACE.match(message.content, closing + len("</think>")).end()  # type: ignore[union-attr]
    frame = opening.group(), message.content[opening.end() + len(reasoning) : after]
    return replace(message, content=message.content[after:], reasoning=reasoning, frame=frame)


def _listed(value: Any, name: str) -> list[dict[str, Any]]:
    found = [] if is_blank(value) else parsed(value, name)
    items = [parsed(item, name) for item in (found if isinstance(found, list | tuple) else [found])]
    if not all(isinstance(item, Mapping) for item in items):
        raise ShardwrightError(f"{name} must be an object with a name; mend the row")
    return [dict(item) for item in items]


def _calls(value: Any) -> tuple[Call, ...]:
    calls = []
    for outer in map(fields_of, _listed(value, "a tool call")):
        inner = fields_of(outer["function"]) if isinstance(outer.get("function"), Mapping) else outer
        given = _take(inner, "arguments", "parameters", "input", "args")
        arguments = {} if is_blank(given) else parsed(given, "a tool call's arguments")
        if not isinstance(arguments, Mapping):
            raise ShardwrightError("a tool call's arguments must be an object, or its JSON; mend the row")
        calls.append(Call(string(inner.get("name"), "a tool call's name"), dict(arguments), outer.get("id")))
    return tuple(calls)


def tools_of(value: Any) -> list[dict[str, Any]]:
    """Parses a row's tool definitions, and wraps each as OpenAI's API does, which is what servers give the template."""
    tools = _listed(value, "a tool")
    bare = ["name" in tool and "function" not in tool and "type" not in tool for tool in tools]
    return [{"type": "function", "function": x} if wrap else x for x, wrap in zip(tools, bare, strict=True)]
