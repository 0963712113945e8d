"""`--metric`: scores of sampled answers, by the user's functions and by the built-in ones."""

import json
import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from fractions import Fraction
from itertools import accumulate
from typing import Any

from shardwright.config.data import InMemory
from shardwright.config.judging import METRICS
from shardwright.data.chat.messages import as_dict
from shardwright.data.questions import Question
from shardwright.errors import ShardwrightError
from shardwright.jobs.answering import calling, rewards
from shardwright.jobs.answering.episodes import Episode
from shardwright.runtime.logs import warn_once

Said = dict[str, Any]  # a message, as transformers has it
# A minus is a sign unless it follows a word or a number. Commas group thousands.
_NUMBER = re.compile(r"((?<![\w)])-)?\$?((?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:/\d+|(?:\.\d+)?(?:e-?\d\d?\b)?)|\.\d+)")
_MARKED = re.compile(rf"####\s*({_NUMBER.pattern})(?![.:)] +\w)")  # and not a Markdown heading
_DECORATION = re.compile(r"\\(?:text|mathrm)\{[^\d{}]*\}|\^\{?\\circ\}?|\\?[%$]|^\w ?=|\s")  # of a number in a box
FIGURES = ("loss", "token_accuracy", "cross_entropy", "cut_off", "length", "reward", "margin", "accuracy")  # our own


def _text(said: Said) -> str:
    """What a message says after its reasoning."""
    return str(said.get("content") or "").rpartition("</think>")[2].strip()


def final_number(said: Said) -> Fraction | str | None:
    """Returns what the last \\boxed{} holds, or the number after the last ####, or else the last number.

    A box that holds more than a number, such as 2\\pi, gives its text.
    """
    text = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", _text(said).replace("\N{MINUS SIGN}", "-"))
    text = re.sub(r"\{,\}|,\\!|(?<=\d)\\,(?=\d)", ",", text)
    if (boxed := _last_box(text)) is not None:
        bare = _DECORATION.sub("", boxed)
        if not _NUMBER.fullmatch(bare):
            return "".join(boxed.split()) if _NUMBER.search(boxed) else None
        text = bare
    elif marked := list(_MARKED.finditer(text)):
        text = marked[-1][1]
    for sign, digits in _NUMBER.findall(text)[-1:]:
        with suppress(ValueError, ZeroDivisionError):
            return Fraction(sign + digits.replace(",", ""))
    return None


def _last_box(text: str) -> str | None:
    _, box, rest = text.rpartition("\\boxed{")
    depths = accumulate((letter == "{") - (letter == "}") for letter in rest)
    return next((rest[:at] for at, depth in enumerate(depths) if depth < 0), rest) if box else None


def _calls(said: Said) -> list[str] | None:
    """Calls are compared in any order, and 2 is 2.0."""
    calls = [json.dumps(call["function"], default=str) for call in said.get("tool_calls", ())]
    return sorted(json.dumps(json.loads(call, parse_int=float), sort_keys=True) for call in calls) or None


# What each compares of two answers. It does not apply where the reference has none of that.
BUILT_IN: dict[str, Callable[[Said], Any]] = {
    "exact_match": lambda said: " ".join(_text(said).split()) or None,
    "final_number": final_number,
    "tool_call": _calls,
}


class Metrics:
    """The metrics of a job."""

    def __init__(self, given: Sequence[str | InMemory], seconds: float) -> None:
        self._seconds, self._functions = seconds, dict[str, Callable[..., Any] | None]()
        for one in given:
            found: dict[str, Any] = {str(one): None} if one in METRICS else calling.load("--metric", one)
            ((name, function),) = found.items()
            if name in self._functions or name in FIGURES:
                name = f"{name}_{len(self._functions) + 1}" if name in self._functions else f"metric_{name}"
            self._functions[name] = function

    @property
    def names(self) -> list[str]:
        return list(self._functions)

    @property
    def reads_calls(self) -> bool:
        """Whether one of them scores each turn that has a tool call."""
        return self._functions.get("tool_call", True) is None

    def _applies(self, name: str, question: Question) -> bool:
        if self._functions[name] is not None:
            return question.is_last
        is_asked = question.reference is not None and (question.is_last or name == "tool_call")
        return is_asked and BUILT_IN[name](as_dict(question.reference)) is not None  # type: ignore[arg-type]

    def apply_to(self, question: Question) -> bool:
        """Whether any of them scores this turn."""
        return any(self._applies(name, question) for name in self._functions)

    def verify(self, questions: Sequence[Question]) -> None:
        """Refuses a metric that has nothing to score."""
        lacking = {"exact_match": "an answer", "final_number": "a number in its answer", "tool_call": "a tool call"}
        for name, function in self._functions.items():
            if not any(self._applies(name, question) for question in questions):
                what = "a prompt" if function else f"a prompt and {lacking[name]}"
                raise ShardwrightError(
                    f"--metric {name} has nothing to score, since no held-out row has {what}; give such rows"
                )

    def score(
        self, name_of_set: str, questions: Sequence[Question], episodes: Sequence[Episode]
    ) -> list[dict[str, float]]:
        """Returns each answer's scores. A function gets all of a set's answers in one call."""
        found = [dict[str, float]() for _ in questions]
        for name, function in self._functions.items():
            places = [at for at, question in enumerate(questions) if self._applies(name, question)]
            asked, answers = [questions[at] for at in places], [episodes[at] for at in places]
            if function is None:
                values = [float(_is_right(name, *pair)) for pair in zip(asked, answers, strict=True)]
            else:
                values = self._called(name, function, name_of_set, asked, answers) if places else []
            for at, value in zip(places, values, strict=True):
                found[at] |= {} if math.isnan(value) else {name: value}
        return found

    def _called(self, name: str, function: Any, of: str, asked: list[Question], answers: list[Episode]) -> list[float]:
        rows = [question.given() for question in asked]
        given: dict[str, Any] = {"reference": [x.reference and x.reference.content for x in asked]}
        given |= {column: [row.get(column) for row in rows] for column in {column for row in rows for column in row}}
        given |= {"prompts": [question.prompt for question in asked], "completions": [x.completion for x in answers]}
        given |= {"completion_ids": [x.completion_ids for x in answers]}
        call = rewards.call_of(function, deepcopy(given), self._seconds, f"the metric {name}")
        values, are_finite = rewards.values_of(call, f"the metric {name}", of, len(asked))
        if not are_finite:
            warn_once(f"the metric {name} is not finite for some answers, and counts as None there")
        return values


def _is_right(name: str, question: Question, episode: Episode) -> bool:
    assert question.reference is not None
    said = episode.completion if isinstance(episode.completion, list) else [{"content": episode.completion}]
    return bool(BUILT_IN[name](said[0 if name == "tool_call" else -1]) == BUILT_IN[name](as_dict(question.reference)))
