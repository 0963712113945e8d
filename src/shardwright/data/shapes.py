"""The one reading of a row, for fine-tuning, preferences, evaluation and prompts.

A row's fields are taken out as they are read. Whatever is left and would have carried text for the model is refused,
unless it only repeats what was read. docs/data.md lists the shapes.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from shardwright.data.chat.messages import REASONING_FIELDS, Message, messages_of, tools_of
from shardwright.data.examples import Chat, Completion, Example, Text, TokenIds
from shardwright.data.fields import (
    FORM,
    UNREAD,
    Notes,
    as_turns,
    fields_of,
    is_blank,
    key_of,
    parsed,
    string,
    truth,
    verify_no_media,
)
from shardwright.data.images import placing
from shardwright.errors import ShardwrightError, some

CHATS = ("messages", "conversations", "conversation")
QUESTIONS = ("instruction", "question", "query", "problem", "input", "context")  # joined in this order
ANSWERS = ("completion", "output", "response", "chosen")
SYSTEMS = ("system", "system_prompt", "system_message")
SETTING = (*SYSTEMS, "history", "tools", "functions", "documents", "chat_template_kwargs")  # what only a chat can have
MASKS = ("completion_mask", "assistant_masks", "loss_mask")
FOR_THE_MODEL = (*CHATS, "prompt", *QUESTIONS, *ANSWERS, *SETTING, *REASONING_FIELDS, "text", *MASKS)
# By which a table's header is found.
COLUMNS = ("input_ids", *CHATS, "prompt", "completion", "chosen", "instruction", "question", "input", "output", "text")
PREFERENCES = ("dpo", "kto", "reward")
Fields = dict[str, Any]  # what has not been read of a row

# Forms of rows that one source must not mix, since the second is then most likely a damaged first.
ASKED, UNASKED, PLAIN, TEMPLATED = (FORM + name for name in ("asked", "unasked", "plain", "templated"))
CONFLICTS = {
    (
        placing.SHOWN,
        placing.UNSHOWN,
    ): "the row's text has <image> and the row has no image, while {other} has; give it one",
    (ASKED, UNASKED): "the row has no prompt, while {other} has one; give it one, or move such rows to their own file",
    (PLAIN, TEMPLATED): (
        "the row has a system message, history or input, so it is a chat, while {other} is plain text; rename "
        "`prompt` to `instruction` to make all rows chats"
    ),
}


def verify_alike(notes: Mapping[str, Sequence[Any]]) -> None:
    """Refuses a source whose rows conflict. `notes` has a count and a first place for each note."""
    for (usual, odd), text in CONFLICTS.items():
        if usual in notes and odd in notes:
            raise ShardwrightError(f"{notes[odd][1]}: {text.format(other=notes[usual][1])}")


@dataclass(frozen=True)
class Row:
    """What was read from one row."""

    example: Example | None  # None for a row that is left out
    is_good: bool | None = None  # the label of a lone answer among preferences


@dataclass(frozen=True)
class Reader:
    """Parses rows of any supported shape into examples."""

    has_template: Callable[[], bool]
    purpose: str = "sft"  # or dpo, kto, reward, prompt, or raw for a prompt without the chat template
    column: str | None = None
    has_images: bool = False  # of the row that is being read, which is then a chat

    @property
    def wants_prompt(self) -> bool:
        """Whether rows are read for generation, which needs no answer."""
        return self.purpose in ("prompt", "raw")

    def read(self, row: Any, notes: Notes) -> Row:
        """Parses one row, and counts in `notes` what the user should hear of."""
        if not isinstance(row, str | Mapping):
            raise ShardwrightError(
                f'a row must be an object, such as {{"text": ...}}, and this is of type {type(row).__name__}'
            )
        fields = {self.column or "text": row} if isinstance(row, str) else fields_of(row)
        _unfold_turns(fields)
        names, is_good = self._answer_names(fields), None
        if self.purpose == "kto" and len(names) < 2:
            is_good = _label(fields)
        if not self.wants_prompt and not _is_wanted(fields, notes):
            return Row(None)
        reader = replace(self, has_template=lambda: True, has_images=True) if placing.image_fields(fields) else self
        example = reader._column(fields, notes) if self.column else reader._shaped(fields, names, notes)
        example = placing.placed(example, fields, notes) if isinstance(example, Chat) else example
        if example is not None:
            self._verify_rest(example, {name: x for name, x in fields.items() if not is_blank(x)}, notes)
        return Row(example, is_good)

    def _answer_names(self, fields: Fields) -> list[str]:
        """The fields with the row's answers. In a table, a row has an empty cell for each field of other shapes."""
        suffix = "_ids" if self.purpose in PREFERENCES and _has(fields, "prompt_ids") else ""
        pair = [f"chosen{suffix}", f"rejected{suffix}"]
        if self.purpose != "sft" and all(name in fields for name in pair) and _has(fields, *pair):
            return pair
        names = [f"completion{suffix}"] if suffix else list(ANSWERS)
        if _has(fields, *QUESTIONS) and not _has(fields, "prompt", "text", *CHATS):
            names += ["answer", "solution"]
        found = [name for name in names if _has(fields, name)][:1]
        is_labelled = _has(fields, "label", "kto_tag") and (found or _has(fields, *CHATS))
        if self.purpose in ("dpo", "reward") or (self.purpose == "kto" and not is_labelled):
            fitting = {"dpo": "kto", "reward": "classify"}.get(self.purpose)
            other = f"; for answers with a label, use --objective {fitting}" if fitting else ""
            raise ShardwrightError(
                f"the row has {some(fields) or 'no values'}; it needs chosen and rejected"
                + (other or ", or a completion and a label")
            )
        return found or ([] if _has(fields, "text", *CHATS) else [name for name in names if name in fields][:1])

    def _column(self, fields: Fields, notes: Notes) -> Example | None:
        if self.column not in fields:
            raise ShardwrightError(f"the row has no {self.column!r}, only {some(fields)}; correct --column")
        if self.column in ("chosen", "rejected"):
            for name in ("rejected" if self.column == "chosen" else "chosen", "input_ids", "text"):
                fields.pop(name, None)
            return self._answered(fields, [self.column], notes)
        value = fields.pop(self.column)
        if self.column in CHATS or as_turns(value):
            return self._conversation(messages_of(parsed(value, self.column), notes), fields)
        if isinstance(value, str) and (self.column == "text" or not re.fullmatch(r"\s*\[[\d,\s]+\]\s*", value)):
            return Text(value)
        if not isinstance(value := parsed(value, self.column), list | tuple):
            raise ShardwrightError(
                f"{self.column} is of type {type(value).__name__}; give --column one with text, messages or token ids"
            )
        return _tokens(value, fields)

    def _shaped(self, fields: Fields, names: list[str], notes: Notes) -> Example | None:
        if self.purpose == "sft" and _has(fields, "input_ids"):
            return _tokens(fields.pop("input_ids"), fields)
        if self.purpose in PREFERENCES and _has(fields, "prompt_ids"):
            return TokenIds({"input_ids": fields.pop("prompt_ids")}, [fields.pop(name) for name in names])
        if (chat := _first(fields, CHATS)) and len(names) < 2:
            messages = messages_of(parsed(fields[chat], chat), notes)
            is_whole = messages and messages[-1].role == "assistant" and not isinstance(fields.get("chosen"), Mapping)
            if is_whole or not names:
                del fields[chat]
                return self._conversation(messages, fields)
        has_question = _has(fields, "prompt", *QUESTIONS, *CHATS)
        if names and (_has(fields, *names) or has_question):
            if names[0] == "completion" and not has_question and "prompt" not in fields:
                raise ShardwrightError("the row has a completion and no prompt; give it one")
            return self._answered(fields, names, notes)
        if self.wants_prompt and has_question:
            return self._answered(fields, [], notes)
        if _has(fields, "text"):
            if isinstance(fields["text"], str) and (turns := as_turns(fields["text"])):
                del fields["text"]
                return self._conversation(messages_of(turns, notes), fields)
            if self.wants_prompt:
                fields["prompt"] = fields.pop("text")
                return self._answered(fields, [], notes)
            return Text(string(fields.pop("text"), "text"))
        if self.wants_prompt:
            raise ShardwrightError(f"there is no prompt in {some(fields) or 'the row'}; give it a prompt or messages")
        if not has_question and (names or fields.keys() & {"text", "input_ids", *CHATS}):  # an empty row
            return None
        raise ShardwrightError(
            f"the row has {some(fields) or 'no values'}; it needs text, messages, conversations, "
            "prompt and completion, instruction and output, or input_ids, or name its text with --column"
        )

    def _conversation(self, messages: list[Message], fields: Fields) -> Chat | None:
        """A whole conversation. Its last answer is the row's answer."""
        if not messages:
            return None
        cut = len(messages) - (messages[-1].role == "assistant")
        return self._chat(messages[:cut], [messages[cut:]], fields, trains_history=True)

    def _answered(self, fields: Fields, names: list[str], notes: Notes) -> Example:
        """A prompt of any form, and the answers in the fields `names`."""
        values = [fields.pop(name) for name in names]
        sides = [_turns(value) for value in values]
        conversation = next((name for name in ("prompt", *CHATS, "input") if as_turns(fields.get(name))), None)
        if conversation is None and not any(sides):
            answers = [string(value, name) for value, name in zip(values, names, strict=True)]
            return self._of_strings(fields, names, answers, notes)
        said = [messages_of(side or _said("assistant", x), notes) for side, x in zip(sides, values, strict=True)]
        if self.purpose in PREFERENCES and any(side[-1].role != "assistant" for side in said):
            raise ShardwrightError("an answer does not end with a message of the assistant; mend the row")
        head, said = _split_off_prompt(said, names == ["completion"])
        if conversation:
            asked = messages_of(as_turns(fields.pop(conversation)), notes)
            if asked[-1].role == "assistant" and (not names or asked[-1:] in said):
                asked = asked[:-1]
            whole = [*head, *(said[0] if said else ())]
            is_repeated = any(whole[at : at + len(asked)] == asked for at in range(len(head)))
            prompt = head if is_repeated else asked + head
        elif head:
            prompt = head
        elif question := _question(fields, names):
            prompt = [*_history(fields, notes), Message("user", question)]
        else:
            raise ShardwrightError("the row has answers, and no prompt; give it one")
        return self._chat(prompt, said, fields, trains_history=False)

    def _of_strings(self, fields: Fields, names: list[str], answers: list[str], notes: Notes) -> Example:
        """`prompt` with `completion` or `chosen` is plain text, as in TRL. Any other question makes a chat."""
        continues = bool(names) and names[0] in ("completion", "chosen", "rejected")
        is_bare = _has(fields, "prompt") and not (_has(fields, *SETTING, "input", "context") or self.has_images)
        if not _has(fields, "prompt", *QUESTIONS):
            notes[UNASKED] += 1
            return self._implied(fields, answers)
        notes[ASKED] += 1
        if is_bare and (continues or not (names or self.has_template())):
            notes[PLAIN] += 1
            prompt = string(fields.pop("prompt"), "prompt")
            repeats = names[:1] != ["completion"] and all(answer.startswith(prompt) for answer in answers)
            return Completion(prompt, [answer.removeprefix(prompt) if repeats else answer for answer in answers])
        if continues and _has(fields, "prompt"):
            notes[TEMPLATED] += 1
        prompt_said = [*_history(fields, notes), Message("user", _question(fields, names))]
        said = [messages_of(_said("assistant", answer), notes) for answer in answers]
        chat = self._chat(prompt_said, said, fields, trains_history=True)
        return chat if self.has_template() and self.purpose != "raw" else self._untemplated(chat, answers)

    def _implied(self, fields: Fields, answers: list[str]) -> Completion:
        """Answers with no prompt beside them. That of a pair is the text that both begin with."""
        others = (name for name in fields if name != "rejected" and name not in FOR_THE_MODEL)
        if prose := [name for name in others if isinstance(fields[name], str) and " " in fields[name].strip()]:
            raise ShardwrightError(
                f"the row has no prompt, unless {prose[0]} is one; rename that to prompt or instruction, or remove it"
            )
        if self.purpose in ("sft", "reward"):
            return Completion("", answers)
        prompt = answers[0][: _common(answers)] if len(answers) > 1 else ""
        if not re.search(r"\S\s|\W$|[^\x00-\u024f]", prompt):  # less than a word is chance
            raise ShardwrightError("the row has answers, and no prompt; give it one")
        prompt = prompt.removesuffix(" ")
        return Completion(prompt, [answer.removeprefix(prompt) for answer in answers])

    def _untemplated(self, chat: Chat, answers: list[str]) -> Completion:
        """An instruction for a model with no chat template gets Alpaca's headings. A raw prompt gets none."""
        if chat.given or chat.options:
            name = next(iter(chat.given), "chat_template_kwargs")
            way_out = "leave out --raw" if self.purpose == "raw" else "name one with --chat-template"
            raise ShardwrightError(f"the row has {name}, which need a chat template; {way_out}")
        if self.purpose == "raw":
            return Completion("\n\n".join(message.content for message in chat.prompt), [])
        headings = {"user": "### Instruction:\n", "assistant": "### Response:\n"}
        parts = [headings.get(message.role, "") + message.as_written for message in chat.prompt]
        return Completion("\n\n".join([*parts, headings["assistant"]]), answers)

    def _chat(self, prompt: list[Message], answers: list[list[Message]], fields: Fields, trains_history: bool) -> Chat:
        if (name := _first(fields, SYSTEMS)) and [message.role for message in prompt[:1]] != ["system"]:
            prompt = [Message("system", string(fields.pop(name), name)), *prompt]
        given = {
            "tools": tools_of(fields.pop("tools", None)) + tools_of(fields.pop("functions", None)),
            "documents": parsed(fields.pop("documents", None) or [], "documents"),
        }
        options = parsed(fields.pop("chat_template_kwargs", None) or {}, "chat_template_kwargs")
        if not isinstance(options, Mapping):
            raise ShardwrightError("chat_template_kwargs must be an object; mend the row")
        if self.purpose == "kto" and not (prompt and all(answers)):
            raise ShardwrightError("the conversation must have a prompt, and end with an answer; mend the row")
        options = {key: value for key, value in options.items() if value is not None}
        return Chat(prompt, answers, trains_history, {name: x for name, x in given.items() if x}, options)

    def _verify_rest(self, example: Example, rest: Fields, notes: Notes) -> None:
        """Refuses a field with text that the model would not get, unless tokens or --column say what is meant."""
        is_chosen_text = self.column and isinstance(example, Text)
        if not is_chosen_text or re.search("<[^<>]*(image|video|audio)", str(example)):
            verify_no_media(rest, "the row")
        for name, value in rest.items():
            if name == "rejected" and self.purpose == "sft" and not self.column:
                notes["the field rejected is not read in a fine-tune; --objective dpo trains on it"] += 1
            elif name not in FOR_THE_MODEL or isinstance(example, TokenIds) or (name in ANSWERS and self.wants_prompt):
                notes[UNREAD + name] += 1
            elif _repeats(name, value, example):
                continue
            elif self.column:
                notes[UNREAD + name if name not in SETTING else f"the field {name} is not read with --column"] += 1
            else:
                other = "" if self.purpose != "sft" else ", or name the one field to read with --column"
                raise ShardwrightError(
                    f"the row's {name} has no place in a row of this shape, so the model would never see it; move its "
                    f"text into the prompt or the answer, or remove the field{other}"
                )


def _unfold_turns(fields: Fields) -> None:
    """The Cauldron and FineVision have a chat as `texts`, with a question and its answer in each entry."""
    turns, roles = fields.get("texts"), ("user", "assistant")
    is_chat = isinstance(turns, list) and all(isinstance(x, Mapping) and x.keys() >= set(roles) for x in turns)
    if is_chat and not _has(fields, *CHATS):
        fields["messages"] = [_said(role, turn[role])[0] for turn in fields.pop("texts") for role in roles]


def _has(fields: Fields, *names: str) -> bool:
    return _first(fields, names) is not None


def _first(fields: Fields, names: Sequence[str]) -> str | None:
    return next((name for name in names if name in fields and not is_blank(fields[name])), None)


def _said(role: str, content: Any) -> list[dict[str, Any]]:
    return [{"role": role, "content": content}]


def _common(sides: Sequence[Sequence[Any]]) -> int:
    """The length of what the first and the last begin with alike."""
    return len(list(takewhile(lambda column: column[0] == column[-1], zip(*sides, strict=False))))


def _split_off_prompt(sides: list[list[Message]], is_completion: bool) -> tuple[list[Message], list[list[Message]]]:
    """Separates the messages that answers begin with alike, if they begin before the assistant's turn."""
    if not sides or sides[0][0].role == "assistant":
        return [], sides
    shared = _common([side[:-1] for side in sides])
    if is_completion:
        shared = len(list(takewhile(lambda message: message.role != "assistant", sides[0][:-1])))
    if len(sides) > 1 and any(side[shared].role != "assistant" for side in sides):
        raise ShardwrightError("chosen and rejected have different prompts; make them differ in an answer first")
    return sides[0][:shared], [side[shared:] for side in sides]


def _turns(answer: Any) -> list[Any] | None:
    """LlamaFactory's answer is one message, which a table's cell holds as text."""
    if isinstance(answer, str) and answer.lstrip().startswith("{"):
        with suppress(ShardwrightError):
            found = parsed(answer, "")
            answer = found if isinstance(found, Mapping) and found.keys() & {"role", "from"} else answer
    return [answer] if isinstance(answer, Mapping) else as_turns(answer)


def _tokens(ids: Any, fields: Fields) -> TokenIds:
    names = ("labels", "attention_mask", "position_ids", "seq_lengths", *MASKS)
    return TokenIds({name: x for name in names if not is_blank(x := fields.pop(name, None))} | {"input_ids": ids})


def _label(fields: Fields) -> bool:
    name = str(_first(fields, ("label", "kto_tag")))
    if (is_good := truth(label := fields.pop(name))) is None:
        raise ShardwrightError(f"{name} is {label!r}; use true for a good answer and false for a bad one")
    return is_good


def _is_wanted(fields: Fields, notes: Notes) -> bool:
    """Reads the fields that can leave a row out."""
    for name in (name for name in ("label", "kto_tag", "weight") if _has(fields, name)):
        value, wanted = fields[name], truth(fields[name])
        if name == "label" and key_of(value) not in ("true", "false"):
            if key_of(value) in ("0", "0.0", "-1", "-1.0") and _has(fields, *ANSWERS, *CHATS):
                raise ShardwrightError(
                    f"label is {value}, which may mark a bad answer or name a class; write false to leave the row "
                    "out, rename the field to train on it, or use --objective kto"
                )
            continue
        if wanted is None:
            raise ShardwrightError(f"{name} is {value!r}; use 1 to train on the row or 0 not to, or rename the field")
        del fields[name]
        if not wanted:
            notes[f"a row whose {name} says that it is not to be learned is left out"] += 1
            return False
    return True


def _question(fields: Fields, answers: list[str]) -> str:
    """Joins the parts of the user's message. Beside Alpaca's fields, a `prompt` is their rendering, and is not one."""
    is_rendering = _has(fields, *QUESTIONS[:4]) and any(name in ("output", "response") for name in answers)
    parts: list[str] = []
    for name in (name for name in (*(() if is_rendering else ["prompt"]), *QUESTIONS) if _has(fields, name)):
        text = string(fields.pop(name), name)
        is_repeated = name not in ("input", "context") and any(text in part for part in parts)
        parts += [] if is_repeated or text in parts else [text]
    return "\n\n".join(parts)


def _history(fields: Fields, notes: Notes) -> list[Message]:
    history = [] if is_blank(given := fields.pop("history", None)) else parsed(given, "history")
    if isinstance(history, list) and all(isinstance(turn, Mapping) for turn in history):
        return messages_of(history, notes)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise ShardwrightError("history must be a list of messages, or of [question, answer] pairs; mend the row")
    pairs = (zip(("user", "assistant"), pair, strict=True) for pair in history)
    return messages_of([_said(role, string(x, "history"))[0] for pair in pairs for role, x in pair], notes)


def _repeats(name: str, value: Any, example: Chat | Completion | Text) -> bool:
    """Whether a field only says again what was read: a part of it, or a rendering of it under some template."""
    if name in ("prompt", *QUESTIONS, *SETTING) and not isinstance(example, Text):  # the answer may quote it by chance
        example = Chat(example.prompt, []) if isinstance(example, Chat) else Completion(example.prompt, [])
    read = [text.strip() for text in example.texts() if text.strip()]
    if isinstance(example, Chat):
        read += [message.as_written for message in example.messages if message.frame]
    pieces = [value] if isinstance(value, str) else None
    with suppress(ShardwrightError):
        if turns := _turns(value):
            pieces = Chat(messages_of(turns, Notes()), []).texts()
    if pieces is not None and all(any(piece.strip() in text for text in [*read, ""]) for piece in pieces):
        return True
    if name not in ("text", "prompt") or not isinstance(value, str) or isinstance(example, Text):
        return False
    parts = example.texts() if isinstance(example, Chat) else [example.prompt, *example.answers]
    lines = (line.strip() for part in parts for line in part.splitlines() if not line.startswith("### "))
    return all(line in value for line in lines)
