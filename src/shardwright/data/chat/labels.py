"""The one rule: an answer's trained text is what the model must write after its generation prompt, through its stop."""

import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, groupby
from typing import Any

from shardwright.data.chat.anchors import Anchor, Located, locate
from shardwright.data.chat.borders import THINKING_SWITCHES, Borders, switched
from shardwright.data.chat.messages import Message
from shardwright.data.chat.rewording import REWORDINGS, silence_calls
from shardwright.data.chat.template import USER, Rejected, Template
from shardwright.data.examples import Chat
from shardwright.data.fields import STOP, UNREAD, Notes
from shardwright.errors import ShardwrightError

OTHER_TEMPLATE = "pass a --chat-template that has them"
WAY_OUT = "remove that, or pass a --chat-template that keeps it"
MOST_DIALECTS = 256


class _Lossy(Rejected):
    """The template drops a part of an answer that is trained on. It may keep it while that answer is the last."""


@dataclass(frozen=True)
class Labelled:
    """A rendered chat, with the character spans of its answers."""

    text: str
    spans: list[tuple[int, int]]  # of the answers that are trained on
    context: list[tuple[int, int]]  # of the other answers


class Labeller:
    """Renders chats with a tokenizer's chat template, and finds the spans to train on."""

    def __init__(self, tokenizer: Any, known_stops: Collection[str]) -> None:
        self._tokenizer, self._known = tokenizer, known_stops
        self._dialects: dict[tuple[str, str], tuple[Template, Borders]] = {}

    def dialect(self, options: dict[str, Any], has_tools: bool = False) -> tuple[Template, Borders]:
        """Returns the probed template and its answer delimiters for these template options."""
        if not self._tokenizer.chat_template:
            raise ShardwrightError(
                "the row is a conversation, and the tokenizer has no chat template; name one with --chat-template"
            )
        try:
            source = self._tokenizer.get_chat_template(tools=[] if has_tools else None)
        except ValueError:
            raise ShardwrightError(
                "the tokenizer has no default chat template; name one with --chat-template"
            ) from None
        key = source, json.dumps(options, default=str)
        if key not in self._dialects:
            if len(self._dialects) >= MOST_DIALECTS:
                self._dialects.clear()
            template = Template.probe(self._tokenizer, source, options)
            self._dialects[key] = template, Borders(template, self._known)
        return self._dialects[key]

    def _for(self, reasons: bool, options: dict[str, Any], has_tools: bool) -> tuple[Template, Borders]:
        """A chat with reasoning is rendered in thinking mode, if that is what it takes for the model to write it."""
        template, borders = self.dialect(options, has_tools)
        is_free = not options.keys() & set(THINKING_SWITCHES) and reasons
        if is_free and not (borders.prompt_fits_reasoning and template.reads_reasoning):
            other, theirs = self.dialect(options | switched(template, True), has_tools)
            ours = template.reads_reasoning, borders.prompt_fits_reasoning, borders.opens_reasoning
            if (other.reads_reasoning, theirs.prompt_fits_reasoning, theirs.opens_reasoning) > ours:
                return other, theirs
        return template, borders

    def _dialect_of(self, chat: Chat) -> tuple[Template, Borders]:
        """One for all of a row's answers, so that they follow the same prompt."""
        template, borders = self._for(chat.reasons, chat.options, "tools" in chat.given)
        for name, values in chat.given.items():
            if template.attempt([USER], **{name: values}) == template.attempt([USER]):
                raise Rejected(f"the row has a list of {name}, which this chat template drops; {OTHER_TEMPLATE}")
        return template, borders

    def prompt(self, chat: Chat) -> str:
        """Renders the text that the model answers, reworded as it is for training."""
        template, borders = self._dialect_of(chat)
        context = [replace(message, trained=False) for message in chat.prompt]
        return _Chat(template, borders, chat.given | {"prompt": True}, Notes()).text(context)

    def whole(self, chat: Chat, messages: list[Message]) -> str:
        """Renders `messages` as the template does by itself, for a classifier. It must keep each one's text."""
        messages = [replace(x, content=x.as_written, reasoning="", frame=None) if x.frame else x for x in messages]
        template = self._dialect_of(replace(chat, prompt=[], answers=[]))[0]  # in the mode that the row asks for
        marked = template.render(messages, lambda text, index, part: f"{text}Q{index}{part}Q", **chat.given)
        for index, message in enumerate(messages):
            if message.content.strip() and f"Q{index}contentQ" not in marked:
                raise Rejected(f"this chat template drops the text of a {message.role} message; {WAY_OUT}")
        if messages[-1].reasoning.strip() and f"Q{len(messages) - 1}reasoningQ" not in marked:
            raise Rejected(f"this chat template drops the answer's reasoning; {WAY_OUT}")
        return template.render(messages, **chat.given)

    def label(self, chat: Chat, messages: list[Message], per_turn: bool, notes: Notes) -> list[Labelled]:
        """Renders `messages`, which are the chat's prompt and one of its answers.

        They become one document, unless the template would then drop a part of an earlier answer, as most drop its
        reasoning. Then, or with `per_turn`, each answer gets a document that shows it as the model wrote it.
        """
        (template, borders), given = self._dialect_of(chat), chat.given
        for name in {name for message in messages for name in message.others} - {"name", "tool_call_id"}:
            if name not in template.source:
                notes[f"{UNREAD}{name} of a message"] += 1
        for stop in [*borders.stops, borders.call_stop] if any(m.calls for m in messages) else borders.stops:
            notes[f"{STOP}{stop or ''}"] += 1
        if not per_turn:
            with suppress(_Lossy):
                whole = _Chat(template, borders, given, own := Notes()).label(messages)
                notes += own
                return [whole]
        documents: list[Labelled] = []
        said = Notes()
        for index in (i for i, message in enumerate(messages) if message.role == "assistant" and message.trained):
            earlier, own = [replace(message, trained=False) for message in messages[:index]], Notes()
            turn = _Chat(template, borders, given, own).label([*earlier, messages[index]], whole_prompt=True)
            said |= own
            # Where the template has rewritten nothing, the turn before is the start of this one.
            if documents and all(
                turn.text.startswith(documents[-1].text[:stop]) for _, stop in documents[-1].spans[-1:]
            ):
                before = documents.pop().spans
                turn = Labelled(turn.text, before + turn.spans, [span for span in turn.context if span not in before])
            documents.append(turn)
        notes += said
        return documents


@dataclass(frozen=True)
class _Chat:
    template: Template
    borders: Borders
    given: dict[str, Any]
    notes: Notes

    def label(self, messages: list[Message], whole_prompt: bool = False) -> Labelled:
        """With `whole_prompt`, the last answer gets all of its generation prompt, if the template leaves some out."""
        messages, located = self._render(messages)
        text, borders = located.text, self.borders
        runs = [list(run) for _, run in groupby(located.anchors, lambda anchor: anchor.message)]
        lost = self._report(messages, located)
        parts, length, copied = [], 0, 0
        spans: dict[bool, list[tuple[int, int]]] = {True: [], False: []}
        after, role = 0, "user"
        for index, run in enumerate(runs):
            message = messages[run[0].message]
            if message.role != "assistant":
                after, role = run[-1].at, message.role
                continue
            fixed, start = borders.answer_start(text, role, after, run[0])
            prompt, written = text[fixed:start], ""
            if run[0].message in lost:
                lost.remove(run[0].message)
                before, behind = borders.reasoning_frame
                prompt = before if borders.opens_reasoning else ""
                written = f"{before}{message.reasoning}{behind}".removeprefix(prompt)
            elif (
                whole_prompt and index == len(runs) - 1 and not (prompt or message.reasoning or borders.opens_reasoning)
            ):
                prompt = borders.prompt_end(role)
            stop, ending = self._end(text, run, runs[index + 1][0] if index + 1 < len(runs) else None, message)
            stop = max(start, stop)
            parts += [text[copied:fixed], prompt, written, text[start:stop], ending]
            first = length + fixed - copied + len(prompt)
            length = first + len(written) + stop - start + len(ending)
            spans[message.trained].append((first, length))
            copied, after, role = stop, stop, "assistant"
        return Labelled("".join([*parts, text[copied:]]), spans[True], spans[False])

    def text(self, messages: list[Message]) -> str:
        """Renders the messages in a wording of which the template drops nothing that it must keep."""
        messages, located = self._render(messages)
        self._report(messages, located)
        return located.text

    def _end(self, text: str, run: list[Anchor], following: Anchor | None, message: Message) -> tuple[int, str]:
        """Where an answer ends, and the stop to add there: in GLM it would have come with the next message."""
        borders, after = self.borders, run[-1].at
        limit = len(text) if following is None else following.at
        if (stop := borders.answer_stop(text, after, limit, bool(message.calls))) is not None:
            return stop, ""
        if following is None:
            ending = borders.call_stop if message.calls else borders.last_stop
            return max(after, len(text.rstrip())), ending or self.template.tokenizer.eos_token or ""
        if run[-1].piece == "call":  # its arguments go up to the line on which the next message starts
            return max(after, text.rfind("\n", after, limit) + 1), ""
        return limit - len(text[after:limit].lstrip()), ""

    def _render(self, messages: list[Message]) -> tuple[list[Message], Located]:
        """As it is if the template takes that, and else with the fewest rewordings that it does take."""
        failure, usable = None, None
        for chosen in (way for count in range(len(REWORDINGS) + 1) for way in combinations(REWORDINGS, count)):
            reworded: list[Message] | None = messages
            for reword in chosen:
                reworded = reworded and reword(reworded)
            if not reworded:
                continue
            try:
                located = self._locate(reworded)
                roles = _verify_whole(reworded, located)
            except Rejected as error:
                failure = failure or error
                continue
            if usable is None or not roles:
                usable = reworded, located, chosen
            if not roles:
                break
        if usable is None:
            assert failure is not None
            raise failure
        if silence_calls in usable[2] and any(m.trained and m.calls and (m.content or m.reasoning) for m in messages):
            raise _Lossy(f"the chat template cannot have text or reasoning beside a tool call; {WAY_OUT}")
        self.notes.update(note for reword in usable[2] if (note := REWORDINGS[reword]))
        return usable[:2]

    def _locate(self, messages: list[Message]) -> Located:
        if self.template.reads_reasoning or self.borders.keeps_reasoning:
            return locate(partial(self.template.render, messages, **self.given))
        # It would cut the reasoning out of the content, and leave scraps of the tags.
        bare = [replace(message, reasoning="", frame=None) for message in messages]
        located = locate(partial(self.template.render, bare, **self.given))
        held_back = [(index, "reasoning") for index, message in enumerate(messages) if message.reasoning.strip()]
        return replace(located, dropped=located.dropped + held_back)

    def _report(self, messages: list[Message], located: Located) -> set[int]:
        """Refuses dropped text, but of an answer that is context. Returns those whose reasoning is to be put back."""
        asked = max((index for index, message in enumerate(messages) if message.role == "user"), default=-1)
        dropped, lost = set(located.dropped), set()
        for index, piece in located.dropped:
            message = messages[index]
            if piece == "reasoning" and index > asked and not self.borders.keeps_reasoning:
                lost.add(index)
            elif message.role != "assistant":
                raise Rejected(f"the chat template drops the text of a {message.role} message; {WAY_OUT}")
            elif message.trained:
                what = "reasoning" if piece == "reasoning" else "text"
                raise _Lossy(
                    f"the chat template drops an answer's {what}{' beside a call' * bool(message.calls)}; {WAY_OUT}"
                )
        for index, message in enumerate(messages):
            inlined = message.reasoning and not (message.frame or self.template.reads_reasoning)
            if inlined and (index, "reasoning") not in dropped and not self.borders.opens_reasoning:
                self.notes[
                    "the template has no field for reasoning, so it goes before the answer, in <think> tags"
                ] += 1
            if (stop := self.borders.last_stop) and stop in message.content:
                self.notes[f"a message holds {stop}, which the model reads as the end of a turn"] += 1
        return lost


def _verify_whole(messages: list[Message], located: Located) -> set[str]:
    """Refuses a chat that has lost what its answers depend on. Returns the roles of lost instructions."""
    present, roles = {anchor.message for anchor in located.anchors}, set()
    for index, piece in located.dropped:
        role = messages[index].role
        if piece == "call" or role == "tool":
            what = "tool calls" if piece == "call" else "tool results"
            raise Rejected(f"the row has {what}, which this chat template drops; {OTHER_TEMPLATE}")
        if role in ("system", "developer"):
            roles.add(role)
        elif index not in present and piece == "content":
            raise Rejected(f"the chat template drops message {index + 1}; remove it, or pass another --chat-template")
    return roles
