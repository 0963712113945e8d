"""Conversations to tokens, with the assistant's turns marked."""

import re
from typing import Any

import numpy as np
from jinja2 import TemplateError

from shardwright.data.tables import key_of
from shardwright.errors import ShardwrightError, brief

Message = dict[str, Any]
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bot": "assistant",
    "model": "assistant",
    "observation": "tool",
    "function": "tool",
    "function_call": "assistant",
}


def messages_of(turns: Any) -> list[Message]:
    """From `role` and `content`, or ShareGPT's `from` and `value`. Other keys, such as tool calls, are kept."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise ShardwrightError("a conversation must be a list of messages, each with a role and content")
    messages = []
    for turn in turns:
        fields = {key_of(key): value for key, value in turn.items() if value is not None}
        role, content = fields.pop("role", fields.pop("from", None)), fields.pop("content", fields.pop("value", None))
        if key_of(role) not in ROLES:
            raise ShardwrightError(f"a message has the role {role!r}; use system, user, assistant or tool")
        if content is None and not fields.get("tool_calls"):
            raise ShardwrightError("a message has no content; give it some, or remove it")
        messages.append({"role": ROLES[key_of(role)], "content": _text(content or ""), **fields})
    return messages


def _text(content: Any) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [
        part.get("text") if isinstance(part, dict) and part.get("type", "text") == "text" else part for part in parts
    ]
    if not all(isinstance(text, str) for text in texts):
        raise ShardwrightError("a message holds something other than text, such as an image; keep text only")
    return "".join(map(str, texts))


def encode(tokenizer: Any, messages: list[Message], tools: Any, answers_only: bool) -> tuple[list[int], np.ndarray]:
    if not tokenizer.chat_template:
        raise ShardwrightError(
            "the row is a conversation, and the tokenizer has no chat template; use a chat model, or rows of text"
        )

    def render(turns: list[Message], **options: Any) -> Any:
        try:
            return tokenizer.apply_chat_template(turns, tools=tools, **({"tokenize": False} | options))
        except (TemplateError, TypeError, ValueError) as error:
            raise ShardwrightError(f"the chat template rejects the row ({brief(error)}); mend or remove it") from None

    if not messages:
        return [], np.zeros(0, bool)
    if answers_only and re.search(r"\{%-?\s*generation\s*-?%\}", str(tokenizer.chat_template)):
        marked = render(messages, tokenize=True, return_dict=True, return_assistant_tokens_mask=True)
        return marked["input_ids"], np.array(marked["assistant_masks"], bool)
    text = render(messages)
    if any(message.get("tool_calls") for message in messages):
        stripped = [{key: value for key, value in message.items() if key != "tool_calls"} for message in messages]
        if render(stripped) == text:
            raise ShardwrightError(
                "the row has tool calls, which this chat template drops; use a model whose template has them"
            )
    spans = _answers(tokenizer, text, messages, render) if answers_only else [(0, len(text))]
    # The template writes every special token, so the tokenizer must add none.
    return mark(tokenizer, text, spans, special_tokens=False)


def mark(tokenizer: Any, text: str, spans: list[tuple[int, int]], special_tokens: bool) -> tuple[list[int], np.ndarray]:
    """The tokens of `text`, and which of them overlap the spans of characters."""
    if not tokenizer.is_fast:
        raise ShardwrightError(
            "marking answers needs a tokenizer with offsets (tokenizer.json); use rows of text or of input_ids"
        )
    encoded = tokenizer(text, add_special_tokens=special_tokens, return_offsets_mapping=True, verbose=False)
    starts, stops = np.array(encoded["offset_mapping"], np.int64).reshape(-1, 2).T
    marked = np.zeros(len(starts), bool)
    for start, stop in spans:
        marked |= (starts < stop) & ((stops > start) | (starts >= start))
    return encoded["input_ids"], marked


def _answers(tokenizer: Any, text: str, messages: list[Message], render: Any) -> list[tuple[int, int]]:
    """Where each answer is, with the token that ends its turn."""
    spans, cursor = [], 0
    for index, message in enumerate(messages):
        content = message["content"].strip()
        found = text.find(content, cursor)
        if message["role"] != "assistant":
            cursor = cursor if found < 0 else found + len(content)
            continue
        before = render(messages[:index], add_generation_prompt=True) if index else None
        through = text if index == len(messages) - 1 else render(messages[: index + 1])
        if (
            before is not None
            and text.startswith(through)
            and through.startswith(before)
            and content in through[len(before) :]
        ):
            start, stop = len(before), len(through.rstrip())
        else:
            # The template rewrites earlier turns, as those that drop old reasoning do. Look for the answer itself.
            content = content.rpartition("</think>")[2].strip()
            start = text.find(content, cursor) if content else -1
            if start < 0:
                raise ShardwrightError(
                    f"the chat template hides where answer {index + 1} is; train on all tokens with --all-tokens"
                )
            stop = start + len(content)
            following = text[stop:].lstrip()
            ending = max(
                (token for token in tokenizer.get_added_vocab() if following.startswith(token)), key=len, default=""
            )
            stop = len(text) - len(following) + len(ending) if ending else stop
        spans.append((start, stop))
        cursor = stop
    return spans
