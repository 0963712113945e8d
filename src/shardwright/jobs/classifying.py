"""Joins a classifier to its rows: how they are read, what their labels mean, and the head that they need."""

import copy
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Any

from shardwright.config.data import DataOptions, TrainDataOptions
from shardwright.data import corpus, labels, prompts
from shardwright.data.corpus import Corpus
from shardwright.data.fields import is_blank, key_of
from shardwright.data.rows import Reading
from shardwright.data.scored import Classified
from shardwright.data.source import Source
from shardwright.errors import ShardwrightError, counted, some
from shardwright.families import classifier
from shardwright.models.blueprint import Blueprint
from shardwright.models.outputs import Outputs
from shardwright.runtime.comm import control
from shardwright.runtime.logs import log


def as_scored(blueprint: Blueprint, reading: Reading, options: DataOptions) -> Reading:
    """Returns the reading of a job that has no objective. For a classifier, the first row says if rows are pairs."""
    if not blueprint.classifies or not options.data or "random" in options.data:
        return reading

    def objective() -> str:
        with closing(rows := prompts.rows_of(options.selection.sources[0])):  # type: ignore[type-var]
            row = next((row for _, row, *_ in rows if row), None)
        if not isinstance(row, Mapping):
            return reading.objective
        is_pair = any(key_of(name) in ("rejected", "rejected_ids") and not is_blank(x) for name, x in row.items())
        return "reward" if is_pair and not reading.column else "classify"

    found = control.from_first(corpus.CALL, objective)
    return replace(reading, objective=found, label_column=getattr(options, "label_column", None))


def classified(*corpora: Corpus) -> list[Classified]:
    """Returns the sources of these corpora whose rows may have a label."""
    return [part for one in corpora for part in corpus.sources_of(one) if isinstance(part, Classified)]


def code_labels(outputs: Outputs, problem_type: str | None, *corpora: Corpus, has_indices: bool = True) -> str:
    """Gives each source its labels as numbers, or refuses one that these outputs lack. Returns the kind of problem."""
    problem = problem_type or outputs.problem_type
    if problem is None:
        has_lists = any(isinstance(x, list) for part in classified(*corpora) for x in part.given_labels())
        several = classifier.SEVERAL_LABELS if has_lists else classifier.ONE_LABEL
        problem = classifier.REGRESSION if len(outputs.names) == 1 else several
    if problem == classifier.ONE_LABEL and len(outputs.names) == 1:
        raise ShardwrightError(
            f"the model has one output, so no class could be wrong; use --problem-type {classifier.REGRESSION}"
        )
    for part in classified(*corpora):
        part.code(labels.Coder(outputs.names, problem, has_indices))
    return problem


def _declared(settings: TrainDataOptions) -> tuple[str, ...]:
    """The classes' names, where a data set has them beside its numbers."""
    wanted, found = [key_of(settings.label_column)] if settings.label_column else ["label", "labels"], set()
    for source in settings.selection.sources:
        features = Source.open(source).features()
        own: Any = next((feature for name, feature in features.items() if key_of(name) in wanted), {})
        own = own[0] if isinstance(own, list) else own.get("feature", own)
        found.add(tuple(own.get("names", ())))
    if len(found - {()}) > 1:
        raise ShardwrightError("the data sets number their classes differently; write the labels as names")
    return max(found)


def for_training(blueprint: Blueprint, settings: TrainDataOptions, data: Corpus, *held_out: Corpus) -> Blueprint:
    """Returns the blueprint of the classifier that these rows train, and codes their labels."""
    outputs = Outputs.of(blueprint.config) if blueprint.classifies else None
    if settings.objective == "reward":
        names = outputs.names if outputs and len(outputs.names) == 1 else Outputs.counted(1).names
        problem = classifier.REGRESSION  # or transformers' pipeline would give the score's sigmoid
    else:
        has_indices = True
        if outputs is None:
            given = [label for part in classified(data) for label in part.given_labels()]
            problem = settings.problem_type or labels.problem_in(given)
            declared = (
                () if problem == classifier.REGRESSION else control.from_first(corpus.CALL, lambda: _declared(settings))
            )
            outputs, has_indices = Outputs(declared or tuple(labels.names_in(given, problem)), problem), bool(declared)
        names, problem = (
            outputs.names,
            code_labels(outputs, settings.problem_type, data, *held_out, has_indices=has_indices),
        )
        log.info(f"the problem is {problem}, with {counted(len(names), 'output')}: {some(names)}")
    padding, tokenizer = classifier.padding_id(blueprint.config), blueprint.tokenizer_if_any()
    if tokenizer is not None and (padding is None or not blueprint.classifies):  # as TRL sets it
        if tokenizer.pad_token is None and tokenizer.eos_token is not None:
            (tokenizer := copy.deepcopy(tokenizer)).pad_token = tokenizer.eos_token
            blueprint = replace(blueprint, own_tokenizer=tokenizer)
        padding = tokenizer.pad_token_id
    return blueprint.with_head(Outputs(names, problem, padding), renames=True)
