"""A chat template with its options, and the form in which it wants messages, which made-up chats reveal."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardwright.data.chat.anchors import Mark, unmarked
from shardwright.data.chat.messages import REASONING_FIELDS, THINK, Call, Message, as_parts
from shardwright.errors import ShardwrightError, brief
from shardwright.families import internals

# The pieces of the made-up chats. No template has these words.
ASKED, ANSWERED, THOUGHT, RESULT, ARGUMENT = "Qasked", "Qanswered", "Qthought", "Qresult", "Qargument"
USER, ANSWER = Message("user", ASKED), Message("assistant", ANSWERED)
CALL = Message("assistant", "", calls=(Call("Qtool", {"key": ARGUMENT}, "call00000"),))
TOOL = Message("tool", RESULT, others={"name": "Qtool", "tool_call_id": "call00000"})
TOOL_ROLES = ("tool", "ipython", "environment", "function")


class Rejected(ShardwrightError):
    """The template cannot express a row."""


@dataclass(frozen=True)
class Template:
    """A chat template, with its options and the form in which it takes messages."""

    tokenizer: Any
    source: str
    options: dict[str, Any]  # its variables, such as enable_thinking
    wants_parts: bool = False  # content as a list of typed parts
    wants_json: bool = False  # a call's arguments as a string
    reads_reasoning: bool = False  # from a field. If not, reasoning goes inside the content
    no_text: str = "empty"  # what the content of a bare call is: absent, empty or null
    tool_role: str = "tool"
    developer_role: str = "developer"

    @classmethod
    def probe(cls, tokenizer: Any, source: str, options: dict[str, Any]) -> "Template":
        """Finds the form in which the template `source` takes messages, by rendering made-up chats."""
        found = cls(tokenizer, source, options)

        def settle(changes: list[dict[str, Any]], word: str, *chats: list[Message]) -> Template:
            ways = (replace(found, **change) for change in changes)
            return next((way for way in ways if any(word in way.attempt(chat) for chat in chats)), found)

        found = settle([{}, {"wants_parts": True}], ASKED, [USER, ANSWER])
        calls = [{"wants_json": way, "no_text": text} for text in ("absent", "empty", "null") for way in (False, True)]
        found = settle(calls, ARGUMENT, [USER, CALL])
        found = settle([{"tool_role": role} for role in TOOL_ROLES], RESULT, [USER, CALL, TOOL])
        found = settle([{}, {"developer_role": "system"}], RESULT, [Message("developer", RESULT), USER])
        thinking = ([USER, replace(answer, reasoning=THOUGHT)] for answer in (ANSWER, CALL))
        return settle([{"reads_reasoning": True}], THOUGHT, *thinking)

    def render(self, messages: Sequence[Message], mark: Mark = unmarked, prompt: bool = False, **more: Any) -> str:
        """Applies the template to `messages`. With `prompt`, it adds the generation prompt."""
        turns = [self._turn(message, index, mark) for index, message in enumerate(messages)]
        options = self.options | more | {"chat_template": self.source, "add_generation_prompt": prompt}
        try:
            if self.no_text == "null":
                return internals.render_with_nulls(turns, self.tokenizer.special_tokens_map | options)
            return self.tokenizer.apply_chat_template(turns, **options | {"tokenize": False})
        except Exception as error:  # a template is a program, and can raise anything
            raise Rejected(f"the chat template rejects the row ({brief(error)}); mend or remove it") from None

    def attempt(self, messages: Sequence[Message], prompt: bool = False, **more: Any) -> str:
        """Renders as `render` does, but returns "" if the template rejects the messages."""
        try:
            return self.render(messages, prompt=prompt, **more)
        except Rejected:
            return ""

    def _turn(self, message: Message, index: int, mark: Mark) -> dict[str, Any]:
        role = {"tool": self.tool_role, "developer": self.developer_role}.get(message.role, message.role)
        turn = message.others | {"role": role}
        if message.images:
            return turn | {"content": as_parts(message.content, lambda text: mark(text, index, "content"))}
        # Beside calls or reasoning, a template may ask whether there is any text.
        silent = not message.content.strip() and (message.calls or message.reasoning)
        content = message.content if silent else mark(message.content, index, "content")
        reasoning = message.reasoning.strip() and mark(message.reasoning, index, "reasoning")
        if reasoning and self.reads_reasoning:
            turn |= dict.fromkeys(REASONING_FIELDS, reasoning)
        elif (reasoning or message.frame) and not self.reads_reasoning:
            before, after = message.frame or THINK
            content = f"{before}{reasoning}{after}{content}"
        if content or not message.calls or self.no_text == "empty":
            turn["content"] = [{"type": "text", "text": content}] if self.wants_parts else content
        elif self.no_text == "null":
            turn["content"] = None
        if message.calls:
            turn["tool_calls"] = [self._call(call, mark(call.name, index, "call")) for call in message.calls]
        return turn

    def _call(self, call: Call, name: str) -> dict[str, Any]:
        arguments = json.dumps(call.arguments, ensure_ascii=False, default=str) if self.wants_json else call.arguments
        made = {"type": "function", "function": {"name": name, "arguments": arguments}}
        return made if call.id is None else {"id": call.id} | made
