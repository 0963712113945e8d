"""What a run tells of its samples: figures for each step, and a file of samples to read."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from shardwright.data.questions import Question
from shardwright.jobs.train.online.episodes import Episode
from shardwright.jobs.train.output import ROLLOUTS
from shardwright.runtime import output
from shardwright.step.objectives import Totals

GROUPS = 8  # of each step, that the file gets
Groups = Sequence[Sequence[Episode]]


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


def of_step(groups: Groups, weights: Mapping[str, float]) -> dict[str, float]:
    """Returns a step's figures. The entropy is estimated by the sampled tokens' mean surprise."""
    episodes = [episode for group in groups for episode in group]
    surprise = -sum(float(document.logprobs.sum()) for x in episodes for document in x.documents)
    found = {
        "max_length": float(max(x.length for x in episodes)),
        "entropy": surprise / sum(x.length for x in episodes),
    }
    return totals(groups, weights).means() | found


def keep_up_to(out: Path, step: int) -> None:
    """Drops the file's lines of later steps, which a resumed run repeats."""
    with output.explained(out / ROLLOUTS), (out / ROLLOUTS).open("a+b") as file:
        kept = file.seek(0)
        with suppress(ValueError, KeyError, TypeError):
            for line in file:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
                kept += len(line)
        file.truncate(kept)


def add(out: Path, step: int, questions: Sequence[Question], groups: Groups) -> None:
    """Appends a line for each answer of a step's first groups."""
    with (
        output.explained(out / ROLLOUTS),
        (out / ROLLOUTS).open("a", encoding="utf-8", errors="backslashreplace") as file,
    ):
        for question, group in zip(questions[:GROUPS], groups, strict=False):
            for one in group:
                rewards = {name: None if np.isnan(value) else value for name, value in one.rewards.items()}
                row = {"step": step, "row": question.place, "prompt": question.prompt, "completion": one.completion}
                row |= {"rewards": rewards, "cut_off": one.is_cut} | ({"notes": one.notes} if one.notes else {})
                print(json.dumps(row, ensure_ascii=False, default=str), file=file)
