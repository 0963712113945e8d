"""Has a model answer held-out prompts, greedily: a few to be read, or all, to be scored."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from shardwright.config.inference import EvalOptions
from shardwright.config.train import TrainOptions
from shardwright.data.chat.messages import as_dict
from shardwright.data.corpus import Corpus
from shardwright.data.examples import Chat
from shardwright.data.questions import Question, Questions
from shardwright.data.rows import Encoder, Reading
from shardwright.errors import ShardwrightError
from shardwright.generate import requests, sampler
from shardwright.generate.drawing import Distribution
from shardwright.jobs.answering import turns
from shardwright.jobs.answering.episodes import Dialogue, Episode
from shardwright.jobs.answering.metrics import Metrics
from shardwright.models.blueprint import Blueprint
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import control
from shardwright.runtime.logs import log
from shardwright.step.objectives import Totals
from shardwright.weights.offload import parse_size

CALL = "answering the held-out prompts"
SHOWN_TOKENS = range(64, 129)  # an answer that is only read may have twice the tokens of its reference, within these
ROWS_SEARCHED = 1000  # for prompts that are only shown


@dataclass(frozen=True)
class Sample:
    """One answer, to be read."""

    set: str
    row: str
    prompt: str  # its last message
    reference: str | None
    answer: str  # with any special tokens, but for the stop
    cut_off: bool
    scores: dict[str, float]

    def __str__(self) -> str:
        asked, answer = (" ".join(text.split()) for text in (self.prompt, self.answer))
        asked = asked if len(asked) <= 80 else f"…{asked[-79:]}"
        return f"{asked!r} → {answer[:160]!r}" + "…" * (self.cut_off or len(answer) > 160)


class Exam:
    """The prompts of held-out sets, and the metrics. All ranks make one, and call it together."""

    def __init__(
        self,
        options: TrainOptions | EvalOptions,
        blueprint: Blueprint,
        reading: Reading,
        sets: Mapping[str, tuple[Any, Corpus]],
        most: int | None = None,
    ) -> None:
        """`sets` has each set's value of --data, and its corpus. The metrics score the `most` first turns of each."""
        self._options, self._positions, self._most = options, blueprint.positions, most
        self._metrics = control.together(CALL, lambda: Metrics(options.metric or (), options.call_timeout))
        self._asked: dict[str, list[Question]] = {}
        if options.metric and blueprint.classifies:
            raise ShardwrightError(
                f"--metric scores sampled answers, and {blueprint.name} is a classifier; leave it out"
            )
        is_wanted = options.eval_samples and not blueprint.classifies
        tokenizer = blueprint.tokenizer() if options.metric else blueprint.tokenizer_if_any() if is_wanted else None
        if tokenizer is not None:
            self._encoder = Encoder(lambda: tokenizer, reading.with_images(options.max_pixels, options.fetch_images))
            self._dialogue = Dialogue(self._encoder)
            self._asked = control.broadcast(CALL, lambda: self._read(sets))

    def _read(self, sets: Mapping[str, tuple[Any, Corpus]]) -> dict[str, list[Question]]:
        found = {stem: self._questions(*one) for stem, one in sets.items() if not one[1].endless}
        self._metrics.verify(every := [question for some in found.values() for question in some])
        for question in every if self._metrics.reads_calls else ():
            if isinstance(question.example, Chat):
                self._dialogue.syntax(_with_tools(question.example))
        return {stem: some for stem, some in found.items() if some}

    def _questions(self, given: Any, data: Corpus) -> list[Question]:
        if isinstance(data, Questions):
            return data.rows
        rows = turns.of_rows(given, self._encoder, self._metrics.reads_calls)
        if self._metrics.names:
            scored = list(islice(filter(self._metrics.apply_to, rows), self._most))
            if long := [x.place for x in scored if len(x.ids) >= self._positions]:
                raise ShardwrightError(f"the prompt at {long[0]} fills all of the model's positions; shorten it")
            if scored:
                return scored
            rows = turns.of_rows(given, self._encoder, False)
        try:
            shown = self._first(rows, data.length)
        except ShardwrightError:  # a template may take a chat, and not its prompt alone
            shown = []
        return shown or [
            replace(x, is_last=False)
            for x in self._first(turns.of_documents(data, self._encoder.tokenizer), data.length)
        ]

    def _first(self, questions: Iterable[Question], length: int) -> list[Question]:
        """The first whose openings differ, and are no longer than what training holds."""
        found: dict[str, Question] = {}
        for question in islice(questions, max(ROWS_SEARCHED, self._options.eval_samples)):
            if len(found) == self._options.eval_samples:
                break
            if len(question.ids) < min(length, self._positions):
                asked = (x.content for x in getattr(question.example, "messages", ()) if x.role == "user")
                is_told_by_text = isinstance(question.example, Chat) and not question.example.images
                found.setdefault(next(asked, "") if is_told_by_text else requests.digest(question.ids), question)
        return list(found.values())

    def sit(self, state: ParallelState, stem: str, given: list[Episode] | None = None) -> tuple[Totals, list[Sample]]:
        """Returns a set's metrics, and its answers that are to be read. `given` are answers that have been sampled."""
        if not (asked := self._asked.get(stem)):
            return Totals(), []
        try:
            episodes = given or self._answers(state, asked)
        except ShardwrightError as error:
            if self._metrics.names:
                raise
            log.warning(f"no answers are sampled at this evaluation, since {error}")
            return Totals(), []
        scores = control.from_first(CALL, lambda: self._metrics.score(stem, asked[: len(episodes)], episodes))
        values = {name: np.array([x[name] for x in scores if name in x]) for name in self._metrics.names}
        if self._metrics.names and given is None:
            values["cut_off"] = np.array([x.is_cut for x, own in zip(episodes, scores, strict=True) if own])
        shown = islice(zip(asked, episodes, scores, strict=False), self._options.eval_samples)
        return Totals.of(values), [self._sample(stem, *one) for one in shown]

    def _answers(self, state: ParallelState, asked: Sequence[Question]) -> list[Episode]:
        kinds = {
            (type(x), *map(bool, vars(x).values()), str(getattr(x, "options", ""))): x
            for x in (q.example for q in asked)
        }
        stops = requests.Stops(
            frozenset(token for example in kinds.values() for token in self._dialogue.stops(example))
        )
        budget = self._options.cache_memory and max(1, parse_size(self._options.cache_memory))
        wanted = list(requests.for_prompts([x.ids for x in asked], map(self._limit, asked), 1, 0))
        found = sampler.collected(state, wanted, sampler.Settings(Distribution(), stops, None, budget or None))
        episodes = []
        for index, question in enumerate(asked):
            episodes.append(episode := Episode.of(question.ids, answer := found[index, 0]))
            episode.completion = self._dialogue.plain(example := question.example, answer.token_ids)
            if (
                isinstance(example, Chat)
                and self._metrics.names
                and ("tools" in example.given or self._metrics.reads_calls)
            ):
                with suppress(ShardwrightError):  # if a metric needs the calls, `_read` has shown that they can be read
                    episode.completion = [as_dict(self._dialogue.message(_with_tools(example), question.ids, answer))]
        return episodes

    def _limit(self, question: Question) -> int:
        limit = min(self._options.max_new_tokens, self._positions - len(question.ids))
        if self._metrics.apply_to(question) or question.reference is None:
            return limit
        if self._options.max_new_tokens != self._options.declared()["max_new_tokens"].default:
            return limit
        twice = 2 * len(self._encoder.tokenizer.tokenize(_as_text(as_dict(question.reference))[:2000]))
        return min(limit, max(SHOWN_TOKENS[0], min(twice, SHOWN_TOKENS[-1])))

    def _sample(self, stem: str, question: Question, episode: Episode, scores: dict[str, float]) -> Sample:
        asked = question.prompt if isinstance(question.prompt, str) else _as_text(question.prompt[-1])
        reference = _as_text(as_dict(question.reference)) if question.reference else None
        answer = self._encoder.tokenizer.decode(episode.completion_ids[: None if episode.is_cut else -1])
        rewards = {name: value for name, value in episode.rewards.items() if not np.isnan(value)}
        return Sample(stem, question.place, asked, reference, answer, episode.is_cut, rewards | scores)


def _with_tools(chat: Chat) -> Chat:
    return replace(chat, given={"tools": []} | chat.given)


def _as_text(message: Mapping[str, Any]) -> str:
    content = message["content"]
    text = content if isinstance(content, str) else "".join(part.get("text", "⟨image⟩") for part in content)
    calls = (json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", ()))
    return "\n".join(filter(None, [text, *calls]))
