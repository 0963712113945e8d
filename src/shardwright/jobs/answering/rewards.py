"""Calls the reward functions as TRL does, once for each group of answers, so that no layout changes what they see."""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from itertools import product
from typing import Any

import numpy as np

from shardwright.config.online import RewardOptions
from shardwright.errors import Interrupted
from shardwright.jobs.answering import calling
from shardwright.jobs.answering.calling import Call, described
from shardwright.jobs.answering.episodes import Episode
from shardwright.jobs.answering.judges import Judge
from shardwright.jobs.answering.tools import Toolbox, Workplace
from shardwright.parallel.state import ParallelState
from shardwright.step.objectives import Totals

Groups = Sequence[Sequence[Episode]]


class Rewards:
    """A run's reward functions and models, and the environments that score their own episodes."""

    def __init__(self, options: RewardOptions, toolbox: Toolbox, judges: Mapping[str, Judge]) -> None:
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
            (name, episodes, call_of(function, deepcopy(given) | shared, self._seconds, f"the reward {name} for {row}"))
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

    def _values(self, name: str, row: str, call: Call, count: int) -> list[float]:
        values, are_finite = values_of(call, f"the reward {name}", row, count, is_list=name in self._functions)
        if not are_finite:
            self.complaints.append(f"the reward {name} is not finite for an answer to {row}, and counts as None there")
        return values


def call_of(function: Callable[..., Any], arguments: dict[str, Any], seconds: float, what: str) -> Call:
    """Calls a reward or a metric with those of the arguments that it takes."""
    taken = inspect.signature(function).parameters
    if not any(one.kind is one.VAR_KEYWORD for one in taken.values()):
        arguments = {name: value for name, value in arguments.items() if name in taken}
    return Call(function, arguments, seconds, what)


def values_of(call: Call, what: str, row: str, count: int, is_list: bool = True) -> tuple[list[float], bool]:
    """Waits for a call's scores. Returns them with NaN for None, and whether all the others were finite."""
    try:
        found = call.result()
    except Exception as error:
        raise Interrupted(f"{what} {described(error)}, for {row}; mend it") from None
    try:
        listed = list(found) if is_list else [found]
        values = [math.nan if value is None else float(value) for value in listed]
    except (TypeError, ValueError, RuntimeError):
        listed, values = [], []
    if len(values) != count or isinstance(found, str | dict):
        raise Interrupted(f"{what} gave {found!r:.100} for {row}; return {count} numbers or Nones, one for each answer")
    are_finite = all(given is None or math.isfinite(value) for given, value in zip(listed, values, strict=True))
    return [value if math.isfinite(value) else math.nan for value in values], are_finite


def held_out_totals(groups: Groups, weights: Mapping[str, float]) -> Totals:
    """Returns the figures of answers to held-out prompts. The loss is the negative of the reward."""
    total, count = (found := totals(groups, weights)).get("reward", (0.0, 0))
    return Totals(loss=(-total, count)) + found


def summed_rewards(groups: Groups, weights: Mapping[str, float]) -> np.ndarray:
    """Returns each answer's weighted sum (groups, generations), which is NaN if no reward has scored it."""
    each = np.array([[[x.rewards.get(name, np.nan) for name in weights] for x in group] for group in groups])
    return np.where(np.isnan(each).all(2), np.nan, np.nansum(each * list(weights.values()), 2))


def totals(groups: Groups, weights: Mapping[str, float]) -> Totals:
    """Returns the figures that are means over answers."""
    episodes = [episode for group in groups for episode in group]
    values = {"reward": summed_rewards(groups, weights).ravel()} if weights else {}
    values |= {f"rewards/{name}": np.array([x.rewards.get(name, np.nan) for x in episodes]) for name in weights}
    values |= {"length": np.array([x.length for x in episodes]), "cut_off": np.array([x.is_cut for x in episodes])}
    if any(x.calls for x in episodes):
        values |= {"tool_calls": np.array([x.calls for x in episodes])}
        values |= {"failed_tool_calls": np.array([x.failed_calls for x in episodes])}
    return Totals.of({name: x[~np.isnan(x)] for name, x in values.items()})
