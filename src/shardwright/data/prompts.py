"""A file of prompts to token ids: a prompt a line, or rows with a prompt or a conversation."""

from collections.abc import Iterator, Mapping
from typing import Any

from shardwright.data import sources, tokenizing
from shardwright.data.chat.labels import Labeller
from shardwright.data.chat.messages import Message, messages_of, tools_of
from shardwright.data.fields import Notes, as_turns, fields_of, is_blank, parsed, string
from shardwright.data.files import decoding
from shardwright.data.rows import CHATS
from shardwright.errors import ShardwrightError, some

COLUMNS = ("prompt", *CHATS, "instruction", "question", "text")


class Prompter:
    def __init__(self, tokenizer: Any, raw: bool) -> None:
        self._tokenizer, self._raw, self._labeller = tokenizer, raw, Labeller(tokenizer, ())

    def read(self, name: str) -> list[tuple[str, list[int]]]:
        """Each prompt's place and tokens."""
        found = []
        for place, row in _rows(name):
            try:
                found.append((place, self.ids(row)))
            except ShardwrightError as error:
                raise ShardwrightError(f"{place}: {error}") from None
        if not found:
            raise ShardwrightError(f"{name} has no prompts; give it one on each line")
        return found

    def ids(self, row: Any) -> list[int]:
        """A conversation's last answer is left out, so data that was made for training can be asked."""
        fields = fields_of(row) if isinstance(row, Mapping) else {"prompt": row}
        if (name := next((name for name in COLUMNS if not is_blank(fields.get(name))), None)) is None:
            raise ShardwrightError(f"there is no prompt in {some(fields) or 'the row'}; give it a prompt or messages")
        if turns := as_turns(fields[name]):
            if self._raw:
                raise ShardwrightError("a conversation needs the chat template; leave out --raw")
            messages = messages_of(turns, Notes())
            return self._chat(messages[:-1] if messages[-1].role == "assistant" else messages, fields)
        parts = [fields[name], *([fields.get("input")] if name == "instruction" else [])]
        return self.of_text("\n\n".join(string(part, name) for part in parts if not is_blank(part)), fields)

    def of_text(self, text: str, fields: dict[str, Any] | None = None) -> list[int]:
        if self._tokenizer.chat_template and not self._raw:
            return self._chat([Message("user", text)], fields or {})
        if not (ids := self._tokenizer(tokenizing.encodable(text), verbose=False)["input_ids"]):
            raise ShardwrightError("the prompt has no tokens; give it some text")
        return ids

    def _chat(self, messages: list[Message], fields: dict[str, Any]) -> list[int]:
        if not messages:
            raise ShardwrightError("the conversation has nothing before its answer; give it a question")
        if not is_blank(fields.get("system")) and messages[0].role != "system":
            messages = [Message("system", string(fields["system"], "system")), *messages]
        options = parsed(fields.get("chat_template_kwargs") or {}, "chat_template_kwargs")
        if not isinstance(options, Mapping):
            raise ShardwrightError("chat_template_kwargs must be an object; mend the row")
        tools, said = tools_of(fields.get("tools")), {key: x for key, x in options.items() if x is not None}
        template, _ = self._labeller.dialect(said, bool(tools))
        text = tokenizing.encodable(template.render(messages, prompt=True, tools=tools or None))
        return self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]


def _rows(name: str) -> Iterator[tuple[str, Any]]:
    if (files := sources.files_of(name)) is None:
        yield from sources.rows_in(sources.hub_dataset(name))
    for file in files or ():
        if (rows := sources.rows_of(file, COLUMNS, False)) is not None:
            yield from rows
            continue
        for number, line in enumerate("".join(decoding.chunks(file)).split("\n"), 1):
            if line.strip():
                yield f"{file}, line {number}", line.removesuffix("\r")
