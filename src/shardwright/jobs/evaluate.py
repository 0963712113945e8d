"""Perplexity or a classifier's figures, and distance from another model."""

import math
from dataclasses import dataclass, replace

import numpy as np

from shardwright.config.inference import EvalOptions
from shardwright.config.shared import MemoryOptions
from shardwright.data import corpus
from shardwright.errors import ShardwrightError
from shardwright.jobs import classifying, scores
from shardwright.models import control_tokens, inference
from shardwright.models.blueprint import Blueprint
from shardwright.parallel.state import state_of
from shardwright.plan.automatic import choose_for_whole_batches
from shardwright.runtime.comm import control
from shardwright.runtime.memory import usage
from shardwright.runtime.progress import Progress, silent
from shardwright.step import divergence, scoring
from shardwright.step.divergence import Sums

RANDOM_SAMPLES = 8
TOKENS_AT_ONCE = {"cpu": 2048}  # on a data rank: enough to be worth fetching a block's weights for
ACCELERATOR_TOKENS_AT_ONCE = 16384


@dataclass(frozen=True)
class Report:
    """The figures of `eval`. Those about the second model are None without one."""

    perplexity: float
    tokens: int  # that were predicted
    kl: float | None
    top_token_agreement: float | None
    against_perplexity: float | None
    peak_memory_bytes: int


def evaluate(options: EvalOptions, progress: Progress = silent) -> Report | scores.Report:
    """Scores a model on the data's labels, and with `--against`, compares its predictions with another model's."""
    blueprint = Blueprint.of(options)
    second = None if options.against is None else Blueprint.read(options.against, None, options.trust_remote_code)
    if not blueprint.classifies:
        if second:
            second.verify_language_model("a comparison of perplexities")
        if options.out or options.label_column:
            raise ShardwrightError(f"{blueprint.name} is no classifier; leave out --out and --label-column")
    asked, length = options.length, blueprint.length(options.length)
    if options.layout == "auto":
        memory = MemoryOptions(cpu_offload=bool(options.offload))
        layout, _ = choose_for_whole_batches(blueprint, options.dtype, asked, None, memory, frozen=True)
        options = replace(options, layout=layout)
    if second and second.vocabulary != blueprint.vocabulary:
        raise ShardwrightError(
            f"the models have {blueprint.vocabulary} and {second.vocabulary} tokens; compare two with one tokenizer"
        )
    reading, longest = blueprint.reading(options.column, not options.all_tokens), None if asked else blueprint.positions
    reading = classifying.as_scored(blueprint, reading, options)
    sequences = corpus.read(options.selection, blueprint.tokenizer, reading, length, packing=None, longest=longest)
    if asked is None:
        corpus.verify_whole(sequences)
    if second:
        tokenizers = blueprint.tokenizer_if_any(), second.tokenizer_if_any()
        control_tokens.verify_same_meaning(*tokenizers, corpus.tokens_used(sequences), second.name)
    count = min(options.samples or (RANDOM_SAMPLES if sequences.endless else len(sequences)), len(sequences))
    models = [one for one in (blueprint, second) if one]
    if blueprint.classifies:
        scores.prepare(options, sequences, models)
    for one in models:
        inference.verify(one, options)
    states = [state_of(inference.load(one, options)) for one in models]
    state, other = states[0], states[1] if second else None
    mesh = state.mesh
    at_once = TOKENS_AT_ONCE.get(mesh.device.type, ACCELERATOR_TOKENS_AT_ONCE)
    rows = mesh.data.size * mesh.pipeline.size * max(1, at_once // sequences.length)
    progress(0, count, "")
    if blueprint.classifies:
        usual = np.median(np.concatenate([part.lengths for part in corpus.sources_of(sequences)]))
        rows = mesh.data.size * mesh.pipeline.size * max(1, at_once // int(2 * usual + 1))
        batches = [range(start, min(start + rows, count)) for start in range(0, count, rows)]
        return scores.evaluate(options, sequences, states, batches, progress)
    sums = Sums()
    for start in range(0, count, rows):
        batch = corpus.batch_of(sequences, range(start, min(start + rows, count)))
        if other:
            sums += divergence.compare(state, other, batch)
        else:
            total, labelled = scoring.summed_loss(state, batch)
            sums += Sums(labelled, total)
        progress(min(start + rows, count), count, f"perplexity {_perplexity(sums.loss, sums):.3f}")
    peak, tokens = max(control.gather("eval", usage.peak_bytes(mesh.device))), int(sums.tokens)
    if other is None:
        return Report(_perplexity(sums.loss, sums), tokens, None, None, None, peak)
    distance = sums.kl / tokens, sums.agreements / tokens
    return Report(_perplexity(sums.loss, sums), tokens, *distance, _perplexity(sums.other_loss, sums), peak)


def _perplexity(loss: float, sums: Sums) -> float:
    mean = loss / max(1, sums.tokens)
    return math.inf if mean > 700 else math.exp(mean)
