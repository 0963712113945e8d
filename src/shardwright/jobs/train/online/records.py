"""What a run tells of its samples: figures for each step, and a file of samples to read."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from shardwright.data.questions import Question
from shardwright.jobs.answering.rewards import Groups, totals
from shardwright.jobs.report.records import ROLLOUTS, append

GROUPS = 8  # of each step, that the file gets


def of_step(groups: Groups, weights: Mapping[str, float]) -> dict[str, float]:
    """Returns a step's figures. The entropy is estimated by the sampled tokens' mean surprise."""
    episodes = [episode for group in groups for episode in group]
    surprise = -sum(float(document.logprobs.sum()) for x in episodes for document in x.documents)
    found = {
        "max_length": float(max(x.length for x in episodes)),
        "entropy": surprise / sum(x.length for x in episodes),
    }
    return totals(groups, weights).means() | found


def add(out: Path, step: int, questions: Sequence[Question], groups: Groups) -> None:
    """Appends a line for each answer of a step's first groups."""
    rows = []
    for question, group in zip(questions[:GROUPS], groups, strict=False):
        for one in group:
            rewards = {name: None if np.isnan(value) else value for name, value in one.rewards.items()}
            row = {"row": question.place, "prompt": question.prompt, "completion": one.completion, "rewards": rewards}
            rows.append(row | {"cut_off": one.is_cut} | ({"notes": one.notes} if one.notes else {}))
    append(out / ROLLOUTS, step, rows)
