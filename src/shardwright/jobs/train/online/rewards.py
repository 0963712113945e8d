"""Calls the reward functions as TRL does, once for each group of answers, so that no layout changes what they see."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from itertools import product
from typing import Any

from shardwright.config.online import OnlineOptions
from shardwright.errors import Interrupted
from shardwright.jobs.train.online import calling
from shardwright.jobs.train.online.calling import Call, described
from shardwright.jobs.train.online.episodes import Episode
from shardwright.jobs.train.online.judges import Judge
from shardwright.jobs.train.online.tools import Toolbox, Workplace
from shardwright.parallel.state import ParallelState


class Rewards:
    """A run's reward functions and models, and the environments that score their own episodes."""

    def __init__(self, options: OnlineOptions, toolbox: Toolbox, judges: Mapping[str, Judge]) -> None:
        """`judges` are the reward models, by their values of `--reward`."""
        self._seconds, self._functions = options.call_timeout, dict[str, Callable[..., Any]]()
        self._judges, names = dict[str, Judge](), list[str]()
        for given in options.reward or ():
            judge = judges.get(given) if isinstance(given, str) else None
            found: dict[str, Any] = {judge.name: judge} if judge else calling.load("--reward", given)
            ((name, scorer),) = found.items()
            names.append(f"{name}_{len(names)}" if name in names else name)
            (self._judges if judge else self._functions)[names[-1]] = scorer
        self.weights = dict(zip(names, options.weights(), strict=True)) | dict.fromkeys(toolbox.scored, 1.0)
        self.logged: dict[str, list[float]] = defaultdict(list)  # by `log_metric`, on this rank
        self.complaints: list[str] = []

    def load_models(self, policy: ParallelState, micro_batch_size: int | None) -> None:
        """Loads the reward models beside the policy. All ranks call it."""
        for judge in dict.fromkeys(self._judges.values()):
            judge.load(policy, micro_batch_size)

    def judge(self, episodes: list[Episode]) -> None:
        """Writes the reward models' scores into all of a batch's episodes. All ranks call it."""
        for name, judge in self._judges.items():
            for episode, score in zip(episodes, judge.scores([x.judged.pop(name) for x in episodes]), strict=True):
                episode.rewards[name] = float(score)

    def begin(
        self, row: str, episodes: list[Episode], places: Sequence[Workplace], given: dict[str, Any]
    ) -> Callable[[], None]:
        """Starts scoring one prompt's answers. The result waits for that, and writes the rewards into the episodes."""

        def log_extra(column: str, values: Sequence[Any]) -> None:
            for episode, value in zip(episodes, values, strict=False):
                episode.notes[str(column)] = str(value)

        for (name, judge), (prompt, episode) in product(
            self._judges.items(), zip(given["prompts"], episodes, strict=True)
        ):
            episode.judged[name] = judge.tokens(prompt, episode.completion, row)
        given |= {
            "completions": [x.completion for x in episodes],
            "completion_ids": [x.completion_ids for x in episodes],
        }
        shared: dict[str, Any] = {
            "log_extra": log_extra,
            "log_metric": lambda name, value: self.logged[name].append(float(value)),
        }
        shared |= {"environments": [place.environment for place in places]} if places[0].kind else {}
        calls = [
            (name, episodes, self._call(function, deepcopy(given) | shared, f"the reward {name} for {row}"))
            for name, function in self._functions.items()
        ]
        for episode, place in zip(episodes, places, strict=True):
            if place.kind in self.weights:
                what = f"the reward {place.kind} for {row}"
                calls.append((place.kind, [episode], Call(place.environment.get_reward, {}, self._seconds, what)))

        def finish() -> None:
            for name, scored, call in calls:
                values = self._values(name, row, call, len(scored))
                for episode, value in zip(scored, values, strict=True):
                    episode.rewards[name] = value

        return finish

    def _call(self, function: Callable[..., Any], arguments: dict[str, Any], what: str) -> Call:
        taken = inspect.signature(function).parameters
        if not any(one.kind is one.VAR_KEYWORD for one in taken.values()):
            arguments = {name: value for name, value in arguments.items() if name in taken}
        return Call(function, arguments, self._seconds, what)

    def _values(self, name: str, row: str, call: Call, count: int) -> list[float]:
        try:
            found = call.result()
        except Exception as error:
            raise Interrupted(f"the reward {name} {described(error)}, for {row}; mend it") from None
        try:
            listed = list(found) if name in self._functions else [found]
            values = [math.nan if value is None else float(value) for value in listed]
        except (TypeError, ValueError, RuntimeError):
            listed, values = [], []
        if len(values) != count or isinstance(found, str | dict):
            raise Interrupted(
                f"the reward {name} gave {found!r:.100} for {row}; return {count} numbers or Nones, one for each answer"
            )
        if any(given is not None and not math.isfinite(value) for given, value in zip(listed, values, strict=True)):
            self.complaints.append(f"the reward {name} is not finite for an answer to {row}, and counts as None there")
        return [value if math.isfinite(value) else math.nan for value in values]
