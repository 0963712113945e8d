"""Samples a batch's episodes in rounds of one turn, and scores them.

Each prompt's group belongs to one rank, which has its environments and calls its tools and rewards. The sampler runs on
a thread meanwhile. A turn that another rank has sampled reaches its owner at the end of the round.
"""

import queue
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
from transformers import TrainerState

from shardwright.data.chat.messages import Message, as_dict
from shardwright.data.examples import Chat, Completion
from shardwright.data.questions import Question, Questions
from shardwright.errors import Interrupted, ShardwrightError, some
from shardwright.generate import requests, sampler
from shardwright.generate.engine import Listener
from shardwright.generate.requests import NOT_FINITE, Request
from shardwright.jobs.answering.calling import Call
from shardwright.jobs.answering.episodes import Dialogue, Episode
from shardwright.jobs.answering.rewards import Rewards
from shardwright.jobs.answering.tools import Toolbox, Workplace, result_of
from shardwright.parallel.state import ParallelState
from shardwright.runtime import devices, seeds
from shardwright.runtime.comm import control
from shardwright.runtime.logs import log

CALL = "sampling a batch"
MOST_WARNINGS = 20  # of failed tools and rewards that are not finite, in a run


class Source(Protocol):
    """What draws samples. All ranks call it with the same requests, and each turn goes to one rank's listener."""

    def __call__(self, asked: Sequence[Request], listener: Listener) -> None: ...


def sampling(state: ParallelState, settings: sampler.Settings) -> Source:
    """Returns the source that is the model itself."""
    return lambda asked, listener: sampler.sample(state, asked, settings, listener)


@dataclass(frozen=True)
class Order:
    """The episodes that are wanted: `count` for each of these prompts."""

    data: Questions
    indices: Sequence[int]
    count: int
    max_new_tokens: int
    seed: int

    def request(self, group: int, number: int, prompt: np.ndarray, turn: int = 0, used: int = 0) -> Request:
        """Returns the request for one turn, after `used` tokens of its answer."""
        limit = min(self.max_new_tokens - used, self.data.length - len(prompt))
        return Request(group, number, prompt, limit, seeds.derive(self.seed, group, number, turn))

    def first_turns(self) -> list[Request]:
        """Returns the requests that the episodes begin with, unless an environment adds to their prompts."""
        prompts = (self.data.rows[index].ids for index in self.indices)
        return [self.request(group, k, ids) for group, ids in enumerate(prompts) for k in range(self.count)]


@dataclass
class _Running:
    """An episode on the rank that owns it."""

    question: Question
    place: Workplace
    asked: Chat | Completion
    request: Request | None  # its next turn
    episode: Episode
    history: list[Message] = field(default_factory=list)
    turns: int = 0


class Roller:
    """Makes and scores episodes. All ranks make one, and call it together."""

    def __init__(
        self, state: ParallelState, dialogue: Dialogue, toolbox: Toolbox, rewards: Rewards, max_turns: int
    ) -> None:
        self._state, self.dialogue, self.toolbox, self.rewards, self.max_turns = (
            state,
            dialogue,
            toolbox,
            rewards,
            max_turns,
        )
        self._thread, self._warnings = devices.thread(state.mesh.device, "shardwright-sampler"), 0

    def roll(
        self, order: Order, source: Source, progress: TrainerState
    ) -> tuple[list[list[Episode]], dict[str, float]]:
        """Returns each prompt's episodes, and the means of what the rewards have logged."""
        owned = sorted({x.index for x in sampler.heard_here(self._state, order.first_turns()) if not x.number})
        mine = _Groups(self, order, progress)
        mine.attempt(mine.start, owned)
        while asked := [x for theirs in control.gather_results(CALL, mine.next_turns, patient=True) for x in theirs]:
            strays = []
            with self._beside(source, asked) as turns:
                for request, answer in turns:
                    if request.index in owned:
                        mine.attempt(mine.take, request, answer)
                    else:
                        strays.append((request, answer))
            for request, answer in (
                x for theirs in control.gather_results(CALL, partial(mine.passed, strays), True) for x in theirs
            ):
                if request.index in owned:
                    mine.attempt(mine.take, request, answer)
            mine.attempt(mine.end_round)
        every = control.gather(CALL, (mine.episodes(), dict(self.rewards.logged), self.rewards.complaints))
        self.rewards.logged.clear()
        self.rewards.complaints = []
        for complaint in (complaint for _, _, theirs in every for complaint in theirs):
            if (count := self._warnings + 1) <= MOST_WARNINGS:
                self._warnings = count
                log.warning(complaint + (". More of these will not be logged" if count == MOST_WARNINGS else ""))
        groups = {group: episodes for theirs, _, _ in every for group, episodes in theirs.items()}
        names = sorted({name for _, theirs, _ in every for name in theirs})
        logged = {name: float(np.mean([x for _, theirs, _ in every for x in theirs.get(name, ())])) for name in names}
        ordered = [groups[group] for group in range(len(order.indices))]
        self.rewards.judge([episode for group in ordered for episode in group])
        return ordered, logged

    @contextmanager
    def _beside(self, source: Source, asked: list[Request]) -> Iterator[Iterator[tuple[Request, requests.Completion]]]:
        """Samples on the thread, and gives this one each turn as it ends."""
        ended, is_left = queue.SimpleQueue[Any](), False

        def listen(request: Request, answer: requests.Completion) -> None:
            if is_left:
                raise KeyboardInterrupt
            if answer.finish_reason:
                ended.put((request, answer))

        sampling = self._thread.submit(copy_context().run, source, asked, listen)
        sampling.add_done_callback(lambda _: ended.put(None))
        try:
            yield iter(ended.get, None)
        finally:
            is_left = True
        sampling.result()


class _Groups:
    """The groups that this rank owns. A failure is kept until all ranks can raise it together."""

    def __init__(self, roller: Roller, order: Order, progress: TrainerState) -> None:
        self._roller, self._order, self._progress = roller, order, progress
        self._groups: dict[int, list[_Running]] = {}
        self._open: dict[int, int] = {}  # of each group's episodes
        self._calling: list[tuple[_Running, Request, list[int], Message, list[Call]]] = []
        self._scoring: list[Callable[[], None]] = []
        self._failure: ShardwrightError | None = None

    def attempt(self, work: Callable[..., None], *args: Any) -> None:
        try:
            if self._failure is None:
                work(*args)
        except ShardwrightError as error:
            self._failure = Interrupted(str(error))

    def passed(self, value: Any) -> Any:
        if self._failure is not None:
            raise self._failure
        return value

    def next_turns(self) -> list[Request]:
        return self.passed([one.request for group in self._groups.values() for one in group if one.request])

    def episodes(self) -> dict[int, list[Episode]]:
        for one in (one for group in self._groups.values() for one in group):
            self._roller.toolbox.leave(one.place)
        return {index: [one.episode for one in group] for index, group in self._groups.items()}

    def start(self, owned: list[int]) -> None:
        order = self._order
        for group in owned:
            question, self._groups[group], self._open[group] = order.data.rows[order.indices[group]], [], order.count
            for number in range(order.count):
                place, asked = self._roller.toolbox.enter(question)
                ids = self._roller.dialogue.ids(asked) if place.kind else question.ids
                if (request := order.request(group, number, ids)).limit < 1:
                    raise ShardwrightError(
                        f"with what its environment observes, {question.place} has {len(ids):,} tokens and no room for "
                        "an answer; shorten it, or raise --length"
                    )
                self._groups[group].append(_Running(question, place, asked, request, Episode.of(ids)))

    def take(self, request: Request, answer: requests.Completion) -> None:
        """Adds a turn to its episode, and starts its calls if it has any."""
        one, roller = self._groups[request.index][request.number], self._roller
        if answer.finish_reason == NOT_FINITE:
            sampler.verify_finite([one.question.place])
        episode, one.request, one.turns = one.episode, None, one.turns + 1
        episode.add(answer)
        if not (one.place.functions and isinstance(one.asked, Chat)):
            episode.completion = roller.dialogue.plain(one.asked, answer.token_ids)
            return self._end(request.index)
        message = roller.dialogue.message(self._chat(one), request.prompt, answer)
        episode.completion.append(as_dict(message))
        if not message.calls or one.turns == roller.max_turns:
            episode.is_cut |= bool(message.calls)
            return self._end(request.index)
        calls = [roller.toolbox.begin(one.place, call, one.question.place) for call in message.calls]
        return self._calling.append((one, request, answer.token_ids, message, calls))

    def _chat(self, one: _Running) -> Chat:
        assert isinstance(one.asked, Chat)
        return replace(one.asked, prompt=one.asked.prompt + one.history)

    def end_round(self) -> None:
        """Waits for the calls, and makes the next turns. After the last round, it waits for the rewards."""
        order, calling, self._calling = self._order, self._calling, []
        for one, request, answer, message, calls in calling:
            before, episode = self._chat(one), one.episode
            results = [result_of(*pair) for pair in zip(message.calls, calls, strict=True)]
            one.history += [message, *(result for result, _ in results)]
            failed = [f"{call.name} {how}" for call, (_, how) in zip(message.calls, results, strict=True) if how]
            episode.calls, episode.failed_calls = episode.calls + len(calls), episode.failed_calls + len(failed)
            if failed:
                complaint = f"the tool {some(failed, 1)}, for {one.question.place}; the model was told so"
                self._roller.rewards.complaints.append(complaint)
            room = order.max_new_tokens - len(episode.completion_ids)
            try:
                goes_on = self._roller.dialogue.go_on(episode, before, self._chat(one), answer, room, order.data.length)
            except ShardwrightError as error:  # such as two calls at once, where the template takes one
                self._roller.rewards.complaints.append(f"an answer to {one.question.place} ends early, as {error}")
                goes_on = False
            if goes_on:
                used = len(episode.completion_ids)
                one.request = order.request(request.index, request.number, episode.documents[-1].ids, one.turns, used)
            else:
                episode.is_cut = True
                self._end(request.index)
        if not any(self._open.values()):
            while self._scoring:
                self._scoring.pop(0)()

    def _end(self, index: int) -> None:
        self._open[index] -= 1
        if not self._open[index]:
            group, names = self._groups[index], self._order.data.names
            question = group[0].question
            columns = question.given()
            given = {name: [columns.get(name)] * len(group) for name in names}
            given["prompts"] = [replace(question, example=one.asked).prompt for one in group]
            episodes, places = [one.episode for one in group], [one.place for one in group]
            self._scoring.append(
                self._roller.rewards.begin(question.place, episodes, places, given | {"trainer_state": self._progress})
            )
