"""One answer to a prompt, over one turn or several, as the documents that training will see."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from shardwright.data import tokenizing
from shardwright.data.chat.calls import CallSyntax
from shardwright.data.chat.messages import Message, as_dict, messages_of, with_inline_reasoning
from shardwright.data.examples import Chat, Completion
from shardwright.data.fields import Notes
from shardwright.data.rows import Encoder
from shardwright.errors import ShardwrightError
from shardwright.families.vision.images import like, types_of
from shardwright.generate import requests


@dataclass
class Document:
    """Tokens that the sampler saw in this order. Those that it did not draw are stored as `~id`."""

    tokens: np.ndarray
    logprobs: np.ndarray  # the sampler's, for each token; 0 where it drew none
    routes: list[np.ndarray] = field(default_factory=list)  # as a completion's

    @property
    def ids(self) -> np.ndarray:
        return like(self.tokens, np.maximum(self.tokens, ~self.tokens))

    def add(self, tokens: np.ndarray, logprobs: np.ndarray | None = None) -> None:
        """Appends drawn tokens, or with no `logprobs`, given ones."""
        joined = np.concatenate([self.tokens, ~tokens if logprobs is None else tokens], dtype=np.int32)
        self.tokens = like(self.tokens if len(self.tokens) else tokens, joined)
        self.logprobs = np.append(self.logprobs, np.zeros(len(tokens)) if logprobs is None else logprobs)


@dataclass
class Episode:
    """An answer, and its rewards. There is a new document wherever the template has rewritten earlier turns."""

    documents: list[Document]
    completion: Any = ""  # as TRL gives it to a reward: a string, or a list of messages
    completion_ids: list[int] = field(default_factory=list)  # with the tools' results
    is_cut: bool = False
    calls: int = 0
    failed_calls: int = 0
    rewards: dict[str, float] = field(default_factory=dict)  # NaN where a reward gave none
    notes: dict[str, Any] = field(default_factory=dict)  # that a reward has logged of it
    judged: dict[str, np.ndarray] = field(default_factory=dict)  # the tokens that each reward model is yet to score

    @classmethod
    def of(cls, prompt: np.ndarray, answer: requests.Completion | None = None) -> "Episode":
        """Returns an episode of one document."""
        made = cls([Document(like(prompt, ~prompt), np.zeros(len(prompt)))], [])
        if answer is not None:
            made.add(answer)
        return made

    def add(self, answer: requests.Completion) -> None:
        """Appends a turn of the model."""
        self.documents[-1].add(np.array(answer.token_ids), np.array(answer.logprobs))
        self.documents[-1].routes, self.is_cut = answer.routes, answer.finish_reason == "length"
        self.completion_ids += answer.token_ids

    @property
    def length(self) -> int:
        """How many tokens the model drew."""
        return sum(int((document.tokens >= 0).sum()) for document in self.documents)


class Dialogue:
    """Turns prompts and tools' results into tokens, and answers into messages."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self.tokenizer = encoder, encoder.tokenizer
        self._syntax: dict[str, CallSyntax | None] = {}

    def ids(self, example: Chat | Completion) -> np.ndarray:
        """Returns the tokens before an answer."""
        if not len(ids := self._encoder.prompt(example)):
            raise ShardwrightError("the prompt has no tokens; give it some text")
        self._encoder.verify(ids[types_of(ids) == 0])
        return ids

    def stops(self, example: Chat | Completion) -> set[int]:
        """Returns the tokens that end an answer: the model's, the tokenizer's and the template's."""
        found = {*self._encoder.reading.stops, self.tokenizer.eos_token_id}
        if isinstance(example, Chat):
            borders = self._dialect(example)[1]
            names = [*borders.stops, borders.call_stop if "tools" in example.given else None]
            found |= set(map(self.tokenizer.get_added_vocab().get, names))
        return found - {None}

    def _dialect(self, chat: Chat) -> Any:
        return self._encoder.labeller_of(chat).dialect(chat.options, "tools" in chat.given)

    def syntax(self, chat: Chat) -> CallSyntax | None:
        """Returns how the template writes calls, or None if the tokenizer parses them. It refuses other templates."""
        if getattr(self.tokenizer, "response_template", None):
            return None
        if (key := json.dumps(chat.options, default=str)) not in self._syntax:
            self._syntax[key] = CallSyntax.of(self._dialect(chat)[0], chat.given["tools"])
        if self._syntax[key] is None:
            raise ShardwrightError(
                "we cannot tell from this chat template how the model writes a tool call; name another with "
                "--chat-template, or give the tokenizer a response_template"
            )
        return self._syntax[key]

    def plain(self, example: Chat | Completion, ids: list[int]) -> Any:
        """Returns an answer without tools, as TRL gives it to a reward."""
        text = self.tokenizer.decode(ids, skip_special_tokens=True)
        return [{"role": "assistant", "content": text}] if isinstance(example, Chat) else text

    def message(self, chat: Chat, prompt: np.ndarray, answer: requests.Completion) -> Message:
        """Returns a turn as a message, with any calls. A turn that was cut off makes none."""
        is_whole, tools = answer.finish_reason == "stop", [tool.get("function", tool) for tool in chat.given["tools"]]
        text = self.tokenizer.decode(answer.token_ids[: -1 if is_whole else None])
        if (syntax := self.syntax(chat)) is None:
            with suppress(ValueError, TypeError, ShardwrightError):
                parsed = self.tokenizer.parse_response(answer.token_ids, prefix=prompt.tolist())
                if is_whole:
                    return messages_of([{"role": "assistant", "content": ""} | parsed], Notes())[0]
            return Message("assistant", text)
        opened = self.tokenizer.decode(prompt[-4:]).rpartition("<think>")
        said = with_inline_reasoning(Message("assistant", ("" if opened[2].strip() else "".join(opened[1:])) + text))
        if not is_whole or not (found := syntax.read(said.content, _types(tools))).calls:
            return said
        calls = tuple(replace(call, id=f"call{len(chat.prompt):03}{i:02}") for i, call in enumerate(found.calls))
        return replace(said, content=found.content.rstrip(), calls=calls)

    def go_on(self, episode: Episode, before: Chat, after: Chat, answer: list[int], room: int, length: int) -> bool:
        """Adds the tools' results, and returns True, if that leaves room for another turn.

        `after` is the chat `before` with the answer and those results. The answer keeps the tokens that were drawn.
        """
        written = self._encoder.labeller_of(before).prompt(before) + self.tokenizer.decode(answer)
        text, document = self._encoder.labeller_of(after).prompt(after), episode.documents[-1]
        if goes_on := text.startswith(written):
            added = tokens = self._encoded(text[len(written) :])
        else:
            results = (message.content for message in after.prompt[len(before.prompt) + 1 :])
            added, tokens = self._encoded("".join(results)), self.ids(after)
        if len(added) >= room or len(tokens) + goes_on * len(document.tokens) >= length:
            return False
        if not goes_on:
            episode.documents.append(document := Document(tokens[:0], np.zeros(0)))
        document.add(tokens)
        episode.completion_ids += added.tolist()
        episode.completion += map(as_dict, after.prompt[len(before.prompt) + 1 :])
        return True

    def _encoded(self, text: str) -> np.ndarray:
        return np.array(self.tokenizer(tokenizing.encodable(text), add_special_tokens=False)["input_ids"], np.int32)


def _types(tools: list[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    listed = {tool["name"]: (tool.get("parameters") or {}).get("properties") or {} for tool in tools}
    return {name: {key: about.get("type") for key, about in keys.items()} for name, keys in listed.items()}
