"""What a template writes around an answer: the generation prompt before it, and the token that stops it.

Both are read off made-up chats, once for a template.
"""

import re
from collections.abc import Collection
from dataclasses import replace

from shardwright.data.chat.anchors import Anchor
from shardwright.data.chat.messages import THINK, Message
from shardwright.data.chat.template import (
    ANSWER,
    ANSWERED,
    ARGUMENT,
    ASKED,
    CALL,
    RESULT,
    THOUGHT,
    TOOL,
    USER,
    Template,
)

MARKER = r"<[^<>\s]{1,60}>|\[/?[A-Z_]{2,30}\]"  # what looks like a control token, whether or not the tokenizer has it
THINKING_SWITCHES = ("enable_thinking", "thinking")
_NEXT = Message("user", "Qnext")


def switched(template: Template, on: bool) -> dict[str, bool]:
    """Returns the template's options that turn its thinking mode on or off."""
    return dict.fromkeys(THINKING_SWITCHES, on) if "thinking" in template.source else {}


def _between(text: str, first: str, last: str | None = None) -> str | None:
    _, found, rest = text.partition(first)
    middle, closed, _ = rest.partition(last) if last else (rest, True, "")
    return middle if found and closed else None


class Borders:
    """A chat template's generation prompts and stop tokens, which delimit the answers in a rendered chat."""

    def __init__(self, template: Template, known_stops: Collection[str]) -> None:
        self._template, self._known = template, known_stops
        sample = template.attempt([USER, ANSWER, _NEXT], True) + template.attempt([USER, CALL, TOOL, ANSWER])
        added = (token for token in template.tokenizer.get_added_vocab() if token.strip() and token in sample)
        self.added_tokens = sorted(added, key=len, reverse=True)  # those that it writes
        self._marker = re.compile("|".join([*map(re.escape, self.added_tokens), MARKER]))
        self._atom = re.compile(rf"{self._marker.pattern}|\w+|\W")
        # By the role before the answer: what leads to every answer, and what the generation prompt may add to it.
        self._prompts = {"user": self._prompt([USER], ASKED), "tool": self._prompt([USER, CALL, TOOL], RESULT)}
        self.inner_stop, self.last_stop = self._answer_stops()
        self._call_end = self._last_of_a_call()
        # What also stands between two calls, or between reasoning and its answer, must not stop generation.
        twice = template.attempt([USER, replace(CALL, calls=CALL.calls * 2)])
        between_calls = self._call_end and self._call_end in (_between(twice, ARGUMENT, ARGUMENT) or "")
        self.call_stop = self.last_stop if between_calls else self._call_end
        thinking = template.attempt([USER, replace(ANSWER, reasoning=THOUGHT)])
        inside = self.inner_stop and self.inner_stop in (_between(thinking, THOUGHT, ANSWERED) or "")
        self.stops = [self.last_stop] if inside else list(dict.fromkeys([self.last_stop, self.inner_stop]))
        self.keeps_reasoning = THOUGHT in thinking  # of the last answer
        self.prompt_fits_reasoning = self.keeps_reasoning and thinking.startswith(template.attempt([USER], True))
        self.opens_reasoning = self.prompt_end("user").rstrip().endswith("<think>")
        self.reasoning_frame = self._frame()

    def _common(self, *texts: str) -> str:
        """Their common start, in whole words and markers."""
        atoms = []
        for column in zip(*map(self._atom.findall, texts), strict=False):
            if len(set(column)) > 1:
                break
            atoms.append(column[0])
        return "".join(atoms)

    def _prompt(self, chat: list[Message], word: str) -> tuple[list[str], list[str]]:
        """Each ending of the fixed part, longest first; and the additions, of which the first is the default one."""
        template = self._template
        modes: tuple[dict[str, bool], ...] = ({}, switched(template, False), switched(template, True))
        prompts = [_between(template.attempt(chat, True, **mode), word) or "" for mode in modes]
        answers = ([ANSWER], [ANSWER, _NEXT], [replace(ANSWER, reasoning=THOUGHT)])
        leads = [_between(template.attempt(chat + more).replace(THOUGHT, ANSWERED), word, ANSWERED) for more in answers]
        fixed = self._common(prompts[0], *(lead for lead in leads if lead is not None))
        endings = [fixed[atom.start() :] for atom in self._atom.finditer(fixed) if fixed[atom.start() :].strip()]
        return endings or [fixed], [prompt[len(fixed) :] for prompt in prompts if prompt.startswith(fixed)]

    def prompt_end(self, role: str) -> str:
        """Returns what the default generation prompt adds to the fixed part, such as an opening <think>."""
        return self._prompts["tool" if role == "tool" else "user"][1][0]

    def answer_start(self, text: str, role: str, after: int, first: Anchor) -> tuple[int, int]:
        """Finds where the fixed part of the generation prompt ends, and where all of it does.

        A message of `role` ends at `after`, and `first` is the answer's first piece.
        """
        endings, additions = self._prompts["tool" if role == "tool" else "user"]
        for ending in endings:
            if (at := text.find(ending, after, first.at)) >= 0:
                at += len(ending)
                break
        else:
            gap, at = text[after : first.at], first.at
            if role == "assistant":  # two answers in a row may share one header
                at -= len(gap.lstrip())
            elif first.piece == "call":  # DeepSeek-V3 gives none to any call but the first
                at = after + len(self._common(gap, endings[0]))
        for addition in additions:
            if text.startswith(addition, at):
                return at, at + len(addition)
        return at, at + max(len(self._common(addition, text[at : at + len(addition) + 64])) for addition in additions)

    def _tails(self, answer: Message, word: str, following: Message) -> tuple[str, str, str]:
        """What follows an answer's last piece: always, then in mid-chat, and then at the end of the chat."""
        last = _between(self._template.attempt([USER, answer]), word) or ""
        inner = _between(self._template.attempt([USER, answer, following]), word, following.content)
        common = last if inner is None else self._common(inner, last)
        return common, (inner or "")[len(common) :], last[len(common) :]

    def _first_marker(self, text: str) -> str | None:
        return found.group() if (found := self._marker.search(text)) else None

    def _answer_stops(self) -> tuple[str | None, str | None]:
        common, inner, last = self._tails(ANSWER, ANSWERED, _NEXT)
        if markers := self._marker.findall(common):
            prompts_anyway = self._template.attempt([USER]) == self._template.attempt([USER], True)
            guess = markers[0] if prompts_anyway and last.strip() else markers[-1]
            return (next((marker for marker in markers if marker in self._known), guess),) * 2
        # In GLM, the next role's marker is what ends an answer. gpt-oss ends the last one with a token of its own.
        return self._first_marker(inner), self._first_marker(last) or self._first_marker(inner)

    def _last_of_a_call(self) -> str | None:
        common, inner, last = self._tails(CALL, ARGUMENT, TOOL)
        if not common or (self.last_stop and self.last_stop in common + last):
            return self.last_stop
        ends_by_itself = self._marker.search(_between(self._template.attempt([USER, ANSWER]), ANSWERED) or "")
        if not ends_by_itself or self._first_marker(inner) in self._known:
            return self._first_marker(inner)
        return [self.last_stop, *self._marker.findall(common)][-1]

    def answer_stop(self, text: str, after: int, limit: int, has_calls: bool) -> int | None:
        """Finds the end of the token that stops an answer, whose last anchor is at `after`.

        Arguments may still follow it.
        """
        usual = [stop for stop in (self.inner_stop, self.last_stop) if stop]
        for stops in (usual, [self._call_end] if has_calls and self._call_end else []):
            places = (((text.rfind if has_calls else text.find)(stop, after, limit), stop) for stop in stops)
            if ends := [at + len(stop) for at, stop in places if at >= 0]:
                return max(ends) if has_calls else min(ends)
        return None

    def _frame(self) -> tuple[str, str]:
        """What it writes before and after reasoning, going by a call, where it may keep what it drops elsewhere."""
        chats = ([USER, CALL], [USER, replace(CALL, reasoning=THOUGHT)])
        plain, thinking = (_between(self._template.attempt(chat), ASKED) or "" for chat in chats)
        start = len(self._common(plain, thinking))
        if self._template.reads_reasoning and thinking.endswith(plain[start:]):
            before, found, after = thinking[start : len(thinking) - len(plain) + start].partition(THOUGHT)
            if found:
                return before, after
        opening = self.prompt_end("user")
        return (opening, THINK[1] if opening.endswith("\n") else "</think>") if self.opens_reasoning else THINK
