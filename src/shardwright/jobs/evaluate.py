"""Scores a saved model as a run scores its held-out data, and beside a second model."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from transformers import TrainerState

from shardwright.config.inference import EvalOptions
from shardwright.config.shared import MemoryOptions
from shardwright.data import corpus, holding
from shardwright.data.corpus import Corpus
from shardwright.data.questions import Questions
from shardwright.data.source import name_of, numbered
from shardwright.errors import ShardwrightError
from shardwright.generate import sampler
from shardwright.generate.drawing import Distribution
from shardwright.generate.requests import Stops
from shardwright.jobs import classifying, held_out, scores
from shardwright.jobs.answering.episodes import Episode
from shardwright.jobs.answering.exam import Exam, Sample
from shardwright.jobs.answering.rewards import held_out_totals
from shardwright.jobs.answering.rollouts import Order, Roller, sampling
from shardwright.jobs.answering.setting import Setting
from shardwright.jobs.preferring import Reference
from shardwright.models import activations, control_tokens, inference
from shardwright.models.blueprint import Blueprint
from shardwright.parallel.state import ParallelState, state_of
from shardwright.plan.automatic import choose_for_whole_batches
from shardwright.runtime.comm import control
from shardwright.runtime.memory import usage
from shardwright.runtime.progress import Progress, announced, silent
from shardwright.step import divergence
from shardwright.step.divergence import Sums
from shardwright.step.objectives import Totals
from shardwright.weights.offload import parse_size

TOKENS_AT_ONCE = {"cpu": 2048}  # on a data rank: enough to be worth fetching a block's weights for
ACCELERATOR_TOKENS_AT_ONCE = 16384
Sets = dict[str, tuple[Corpus, Sequence[int]]]  # by its stem, each source with the sequences that are scored


@dataclass(frozen=True)
class Report:
    """The figures of `eval`. Those about the second model are None without one, and those of labels under grpo."""

    perplexity: float | None
    tokens: int  # that were predicted
    kl: float | None
    top_token_agreement: float | None
    against_perplexity: float | None
    peak_memory_bytes: int
    figures: dict[str, float]  # as a run's held-out ones
    against_figures: dict[str, float] | None
    samples: list[Sample]
    against_samples: list[Sample] | None


@dataclass
class _Side:
    """One of the models, and what has been found of it."""

    state: ParallelState
    totals: dict[str, Totals] = field(default_factory=lambda: defaultdict(Totals))
    episodes: dict[str, list[Episode]] = field(default_factory=dict)
    samples: list[Sample] = field(default_factory=list)


def evaluate(options: EvalOptions, progress: Progress = silent) -> Report | scores.Report:
    """Scores a model on the data, and with `--against`, another one beside it."""
    blueprint = Blueprint.of(options)
    second = None if options.against is None else Blueprint.read(options.against, None, options.trust_remote_code)
    _verify_models(options, blueprint, second)
    if options.layout == "auto":
        memory = MemoryOptions(cpu_offload=bool(options.offload))
        layout, _ = choose_for_whole_batches(blueprint, options.dtype, options.length, None, memory, frozen=True)
        options = replace(options, layout=layout)
    if options.eval_fraction:
        _, held = holding.split(options.data, options.eval_fraction, options.column, [False] * len(options.data))
        options = replace(options, data=list(held), data_weights=None)
    reading = classifying.as_scored(blueprint, blueprint.reading(options.column, not options.all_tokens), options)
    reading = replace(reading, objective=options.objective) if options.objective in ("dpo", "kto") else reading
    models, setting = [one for one in (blueprint, second) if one], None
    stems = held_out.stems(numbered([name_of(one) for one in options.data]))
    if options.objective == "grpo":
        setting = Setting(options, blueprint)
        every = [setting.read([one], True) for one in options.data]
        sets: Sets = {stem: (one, range(len(one))[: options.samples]) for stem, one in zip(stems, every, strict=True)}
    else:
        sequences = _read(options, reading, models)
        count = len(held_out.indices_of(sequences)) if options.samples is None else min(options.samples, len(sequences))
        sets = _by_source(sequences, count, stems)
    if blueprint.classifies:
        scores.prepare(options, sequences, models)
    given = dict(zip(stems, options.data, strict=True))
    exam = Exam(
        options, blueprint, reading, {stem: (given[stem], data) for stem, (data, _) in sets.items()}, options.samples
    )
    for one in models:  # so that neither is refused once the other is loaded
        activations.wanted(one)
    sides = [_Side(state_of(inference.load(one, options))) for one in models]
    mesh = sides[0].state.mesh
    at_once = TOKENS_AT_ONCE.get(mesh.device.type, ACCELERATOR_TOKENS_AT_ONCE)

    def rows(tokens: float) -> int:
        return options.batch_size or mesh.data.size * mesh.pipeline.size * max(1, at_once // int(tokens))

    if blueprint.classifies:
        size = rows(2 * np.median(np.concatenate([part.lengths for part in corpus.sources_of(sequences)])) + 1)
        progress(0, count, "")
        batches = [range(start, min(start + size, count)) for start in range(0, count, size)]
        return scores.evaluate(options, sequences, [side.state for side in sides], batches, progress)
    sums = _reward(options, setting, sets, sides) if setting else _score(options, sets, sides, rows, progress)
    with announced("sampling answers"):
        for side, stem in ((side, stem) for side in sides for stem in sets):
            found, samples = exam.sit(side.state, stem, side.episodes.get(stem))
            side.totals[stem], side.samples = side.totals[stem] + found, side.samples + samples
    tokens, other = int(sums.tokens), sides[1] if second else None
    is_compared = other is not None and tokens > 0
    return Report(
        perplexity=_perplexity(sums.loss, sums) if tokens else None,
        tokens=tokens,
        kl=sums.kl / tokens if is_compared else None,
        top_token_agreement=sums.agreements / tokens if is_compared else None,
        against_perplexity=_perplexity(sums.other_loss, sums) if is_compared else None,
        peak_memory_bytes=max(control.gather("eval", usage.peak_bytes(mesh.device))),
        figures=held_out.figures_of(sides[0].totals),
        against_figures=held_out.figures_of(other.totals) if other else None,
        samples=sides[0].samples,
        against_samples=other.samples if other else None,
    )


def _verify_models(options: EvalOptions, blueprint: Blueprint, second: Blueprint | None) -> None:
    if options.objective in ("reward", "classify") and not blueprint.classifies:
        raise ShardwrightError(f"{blueprint.name} is no classifier; train one with --objective {options.objective}")
    if options.objective not in ("sft", "reward", "classify"):
        blueprint.verify_language_model(f"--objective {options.objective}")
    if not blueprint.classifies:
        if second:
            second.verify_language_model("a comparison of perplexities")
        if options.out or options.label_column:
            raise ShardwrightError(f"{blueprint.name} is no classifier; leave out --out and --label-column")
    if second and second.vocabulary != blueprint.vocabulary:
        raise ShardwrightError(
            f"the models have {blueprint.vocabulary} and {second.vocabulary} tokens; compare two with one tokenizer"
        )


def _read(options: EvalOptions, reading: Any, models: list[Blueprint]) -> Corpus:
    first, longest = models[0], None if options.length else models[0].positions
    data = corpus.read(
        options.selection, first.tokenizer, reading, first.length(options.length), packing=None, longest=longest
    )
    if options.length is None and options.long_rows == "cut":
        corpus.verify_whole(data)
    for second in models[1:]:
        tokenizers = first.tokenizer_if_any(), second.tokenizer_if_any()
        control_tokens.verify_same_meaning(*tokenizers, corpus.tokens_used(data), second.name)
    return data


def _by_source(data: Corpus, count: int, stems: list[str]) -> Sets:
    """The first `count` sequences of a corpus."""
    if not isinstance(data, corpus.Mixture):
        return {stems[0]: (data, range(count))}
    parts = zip(stems, data.parts, data.counts(count), strict=True)
    return {stem: (part, [at % len(part) for at in range(own)]) for stem, part, own in parts if own}


def _score(
    options: EvalOptions, sets: Sets, sides: list[_Side], rows: Callable[[float], int], progress: Progress
) -> Sums:
    """Scores the labels, and any preferences."""
    state, other, sums, done = sides[0].state, sides[1].state if sides[1:] else None, Sums(), 0
    count, prefers = sum(len(indices) for _, indices in sets.values()), options.objective in ("dpo", "kto")
    if prefers:
        options = replace(options, batch_size=rows(2 * max(data.length for data, _ in sets.values())))
        (reference := Reference(state, options, other)).refer(list(sets.values()), {})
    progress(0, count, "")
    for stem, (data, indices) in sets.items():
        for some in held_out.batches(indices, options.batch_size or rows(data.length)):
            batch = corpus.batch_of(data, some)
            found = divergence.compare(state, other, batch) if other else divergence.measure(state, batch)
            own = {"loss": found.loss, "token_accuracy": found.hits}
            own |= {"loss": found.kl, "cross_entropy": found.loss} if options.objective == "distill" else {}
            theirs = {
                "cross_entropy" if options.objective == "distill" else "loss": found.other_loss,
                "token_accuracy": found.other_hits,
            }
            for side, totals in zip(sides, (own, theirs), strict=False) if not prefers else ():
                side.totals[stem] += Totals({name: (total, int(found.tokens)) for name, total in totals.items()})
            if prefers:
                sides[0].totals[stem] += reference.objective_for(data, some).evaluate(state, batch, None)
            sums, done = sums + found, done + len(some)
            progress(done, count, f"perplexity {_perplexity(sums.loss, sums):.3f}")
    return sums


@announced("sampling answers")
def _reward(options: EvalOptions, setting: Setting, sets: Sets, sides: list[_Side]) -> Sums:
    """Rewards each prompt's likeliest answer."""
    setting.rewards.load_models(sides[0].state, options.batch_size or 8)
    budget = None if options.cache_memory is None else max(1, parse_size(options.cache_memory))
    for side in sides:
        roller = Roller(side.state, setting.dialogue, setting.toolbox, setting.rewards, options.max_turns)
        for stem, (data, indices) in sets.items():
            assert isinstance(data, Questions)
            greedy = sampler.Settings(Distribution(), Stops(setting.stops(data)), None, budget)
            order = Order(data, indices, 1, options.max_new_tokens, 0)
            groups, _ = roller.roll(order, sampling(side.state, greedy), TrainerState())
            side.totals[stem], side.episodes[stem] = (
                held_out_totals(groups, setting.rewards.weights),
                [x for (x,) in groups],
            )
    return Sums()


def _perplexity(loss: float, sums: Sums) -> float:
    mean = loss / max(1, sums.tokens)
    return math.inf if mean > 700 else math.exp(mean)
