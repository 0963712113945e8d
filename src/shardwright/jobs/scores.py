"""`eval` of a classifier: its figures on rows that have labels or are pairs, and each row's scores."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shardwright.config.inference import EvalOptions
from shardwright.data import corpus
from shardwright.data.corpus import Corpus
from shardwright.data.scored import Scored
from shardwright.errors import ShardwrightError
from shardwright.families import classifier
from shardwright.jobs import classifying, held_out
from shardwright.models.blueprint import Blueprint
from shardwright.models.outputs import Outputs
from shardwright.parallel.state import ParallelState
from shardwright.runtime import durable, output, paths
from shardwright.runtime.comm import control
from shardwright.runtime.logs import log
from shardwright.runtime.memory import usage
from shardwright.runtime.progress import Progress
from shardwright.step import classification, scoring
from shardwright.step.classification import BradleyTerry, Classification
from shardwright.step.objectives import Objective, Totals


@dataclass(frozen=True)
class Report:
    """The figures of `eval` for a classifier. Rows with no labels give none."""

    rows: int
    figures: dict[str, float]
    against_figures: dict[str, float] | None
    kl: float | None  # from the second model, for each document
    out: str | None
    peak_memory_bytes: int


def prepare(options: EvalOptions, data: Corpus, models: list[Blueprint]) -> None:
    """Codes the rows' labels, and refuses what cannot be scored, before any weights are read."""
    first, parts = models[0], classifying.classified(data)
    if data.endless or not all(isinstance(part, Scored) for part in corpus.sources_of(data)):
        raise ShardwrightError(f"{first.name} is a classifier, which scores rows; give pairs, or rows with a label")
    outputs = Outputs.of(first.config)
    if not all(one.classifies and Outputs.of(one.config).names == outputs.names for one in models):
        raise ShardwrightError(
            f"{models[1].name} is not a classifier with the labels of {first.name}; compare two such"
        )
    if not parts and len(outputs.names) != 1:
        raise ShardwrightError(f"the rows are pairs, and {first.name} has several outputs; give rows with a label")
    if options.data_weights:
        raise ShardwrightError("a classifier scores each row once; leave out --data-weights")
    if (options.out or options.against) and any(label is None for part in parts for _, label in part.values):
        log.info("not every row has a label, so there are scores and no figures")
    elif parts:
        first.config.problem_type = classifying.code_labels(outputs, None, data)
    if options.out is not None:
        control.from_first("eval", lambda: _verify_out(paths.given(options.out or ""), options))


class InOrder(corpus.Mixture):
    """Several sources, one after another."""

    def locate(self, index: int) -> tuple[Any, int]:
        for part in self.parts:
            if index < len(part):
                break
            index -= len(part)
        return part, index


def _verify_out(file: Path, options: EvalOptions) -> None:
    if file.is_dir() or any(paths.given(x).resolve() == file.resolve() for x in options.data if isinstance(x, str)):
        raise ShardwrightError(f"--out {file} is a folder, or the data itself; name a new file")
    if file.exists() and not options.overwrite:
        raise ShardwrightError(f"{file} exists; name another --out, or pass --overwrite")
    output.verify_writable(file.parent)


def evaluate(
    options: EvalOptions, data: Corpus, states: list[ParallelState], batches: list[range], progress: Progress
) -> Report:
    """Scores these rows with the model, and with any second one."""
    data = InOrder(corpus.sources_of(data), None, None)
    found, rows, config = [list[np.ndarray]() for _ in states], range(batches[-1].stop), states[0].spec.model.config
    for some in batches:
        batch = corpus.batch_of(data, some) | {"labels": None}
        for state, own in zip(states, found, strict=True):
            own.append(scoring.logits(state, batch).cpu().double().numpy())
        progress(some.stop, len(rows), "")
    ours, *theirs = (np.concatenate(own) for own in found)
    if options.out is not None:
        control.from_first("eval", lambda: _write(paths.given(options.out or ""), _lines(data, rows, ours, config)))
    figures = [_figures(data, rows, scores, config, options) for scores in (ours, *theirs)]
    kl = None
    for other in theirs:
        kl = float(classifier.divergences(torch.from_numpy(other), torch.from_numpy(ours), config).mean())
    peak = max(control.gather("eval", usage.peak_bytes(states[0].mesh.device)))
    return Report(len(rows), figures[0], figures[1] if theirs else None, kl, options.out, peak)


def objective_for(data: Corpus, indices: Sequence[int], centering: float = 0.0) -> Objective:
    """Returns the objective of the batch of these rows."""
    if classifying.classified(data):
        return Classification()
    rows = (corpus.locate(data, index) for index in indices)
    return BradleyTerry(np.array([part.values[own][1] or 0 for part, own in rows], np.float64), centering)


def _figures(data: InOrder, rows: range, scores: np.ndarray, config: Any, options: EvalOptions) -> dict[str, float]:
    found, start, each = {}, 0, len(scores) // len(rows)
    for part in data.parts:
        if own := rows[start : start + len(part)]:
            found[part.name] = _totals(data, own, scores[each * own.start : each * own.stop], config, options)
        start += len(part)
    return held_out.figures_of(dict(zip(held_out.stems(found), found.values(), strict=True)))


def _totals(data: Corpus, rows: range, scores: np.ndarray, config: Any, options: EvalOptions) -> Totals:
    if isinstance(objective := objective_for(data, rows, options.center_rewards), BradleyTerry):
        return objective.totals(scores[:, 0])
    located = [corpus.locate(data, row) for row in rows]
    if located[0][0].targets is None:
        return Totals()
    return classification.figures(scores, np.array([part.targets[own] for part, own in located]), config)


def _lines(data: Corpus, rows: range, scores: np.ndarray, config: Any) -> Iterator[dict[str, Any]]:
    names, problem = Outputs.of(config).names, classifier.problem_of(config, True)
    for row, own in zip(rows, scores.reshape(len(rows), -1).tolist(), strict=True):
        part, index = corpus.locate(data, row)
        line = {"row": part.values[index][0]}
        if not classifying.classified(data):
            yield line | {"chosen": own[0], "rejected": own[1]}
        elif problem == classifier.ONE_LABEL:
            yield line | {"scores": own, "prediction": names[np.argmax(own)]}
        elif problem == classifier.SEVERAL_LABELS:
            yield line | {"scores": own, "prediction": [name for name, x in zip(names, own, strict=True) if x > 0]}
        else:
            yield line | {"scores": own, "prediction": own[0] if len(own) == 1 else own}


def _write(file: Path, lines: Iterator[dict[str, Any]]) -> None:
    with output.explained(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        durable.replace_text(file, "".join(json.dumps(line) + "\n" for line in lines))
