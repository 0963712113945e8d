"""What training would see of some data. It reads no weights."""

from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from typing import Any

import numpy as np

from shardwright.config.data import PreviewOptions, TrainDataOptions
from shardwright.data import corpus
from shardwright.data.images.processing import loader_of
from shardwright.data.rows import Reading
from shardwright.data.sequences import Tokenized
from shardwright.families.vision.images import images_of, types_of
from shardwright.jobs import classifying
from shardwright.models import vocabulary
from shardwright.models.blueprint import Blueprint

BRIEF_PARTS, BRIEF_CHARACTERS = 6, 80
PERCENTILES = {"least": 0, "median": 50, "90%": 90, "99%": 99, "most": 100}


@dataclass(frozen=True)
class Sample:
    """One document, as the model will see it."""

    input_ids: list[int]
    labels: list[int]  # unshifted. Nothing comes before the first token, so it is never one
    parts: list[tuple[str, bool]]  # its text, and whether each stretch is trained on


@dataclass(frozen=True)
class SourceReport:
    """The totals of one `--data`."""

    name: str
    rows: int
    tokens: int
    sequences: int
    share: float  # of the sequences that training takes
    unread_fields: list[str]


@dataclass(frozen=True)
class Report:
    """The totals of all the data."""

    rows: int  # a text file is one
    tokens: int  # after the cut at `length`, as are the next
    labelled_tokens: int
    images: int
    image_tokens: int
    sequences: int
    length: int
    fill: float  # the share of the sequences that holds tokens
    lengths: dict[str, int]  # of the documents, before the cut
    cut_rows: int
    cut_tokens: int
    cut_labelled_tokens: int
    left_out_rows: int
    sources: list[SourceReport]
    warnings: list[str]
    samples: list[Sample]


def reading_of(blueprint: Blueprint, settings: TrainDataOptions) -> Reading:
    """How training turns this model's rows into tokens and labels."""
    reading = blueprint.reading(settings.column, not settings.all_tokens)
    if settings.scores:
        return replace(reading, objective=settings.objective, label_column=settings.label_column)
    return replace(reading, objective=settings.objective) if settings.prefers else reading


def preview(settings: PreviewOptions) -> Report:
    """Tokenizes and packs the data as training would, and counts what is kept and what is cut."""
    blueprint = Blueprint.of(settings)
    blueprint = vocabulary.extended(blueprint, settings.chat_template, settings.add_tokens or (), complete=False)
    length, reading = blueprint.length(settings.length), reading_of(blueprint, settings)
    reading = classifying.as_scored(blueprint, reading, settings) if settings.objective == "sft" else reading
    tokenizer = blueprint.tokenizer_if_any()
    read = blueprint.tokenizer if tokenizer is None else lambda: tokenizer
    longest = None if settings.length else blueprint.positions
    packing = "best fit" if settings.packing else None
    data = corpus.read(settings.selection, read, reading, length, settings.seed, packing, quiet=True, longest=longest)
    if settings.scores:
        classifying.for_training(blueprint, settings, data)
    parts = corpus.sources_of(data)
    weights = settings.selection.weights or list(map(len, parts))
    sources = [
        SourceReport(part.name, part.cached.rows, part.tokens, len(part), weight / sum(weights), part.unread)
        for part, weight in zip(parts, weights, strict=True)
    ]
    labelled, lost = map(sum, zip(*(part.labels() for part in parts), strict=True))
    images, image_tokens = map(sum, zip(*(part.images() for part in parts), strict=True))
    tokens, sequences = sum(part.tokens for part in parts), sum(map(len, parts))
    lengths = np.concatenate([part.lengths for part in parts])
    spread = np.percentile(lengths[lengths > 0], list(PERCENTILES.values()), method="inverted_cdf")
    first = islice(chain.from_iterable(part.in_file_order() for part in parts), min(settings.show, tokens))
    return Report(
        rows=sum(source.rows for source in sources),
        tokens=tokens,
        labelled_tokens=labelled,
        images=images,
        image_tokens=image_tokens,
        sequences=sequences,
        length=data.length,
        fill=tokens / sum(part.capacity for part in parts),
        lengths=dict(zip(PERCENTILES, map(int, spread), strict=True)),
        cut_rows=sum(part.cut for part in parts),
        cut_tokens=int(lengths.sum()) - tokens,
        cut_labelled_tokens=lost,
        left_out_rows=sum(part.unlabelled + part.answer_too_late + part.unfit for part in parts),
        sources=sources,
        warnings=corpus.warnings(parts, tokenizer, settings.selection.weights),
        samples=[_sample(document, tokenizer) for document in first],
    )


def _sample(stored: np.ndarray, tokenizer: Any) -> Sample:
    ids, labels = np.maximum(stored, ~stored).tolist(), [-100, *np.where(stored < 0, -100, stored)[1:].tolist()]
    parts: list[tuple[str, bool]] = []
    done, trained_at = 0, [label != -100 for label in labels]
    kinds: list[int] = [-1] * len(ids)  # of each token: which image it belongs to
    places = np.flatnonzero(types_of(stored))
    for index, image in enumerate(images_of(stored)):
        own, places = np.split(places, [loader_of(image).tokens])
        kinds[own[0] : own[-1] + 1] = [index] * (own[-1] + 1 - own[0])
        trained_at[own[0] : own[-1] + 1] = [False] * (own[-1] + 1 - own[0])
    for (trained, index), run in groupby(zip(trained_at, kinds, strict=True)):
        stop = done + len(list(run))
        text = _decoded(ids, done, stop, tokenizer) if index < 0 else f"⟨image {index + 1}: {stop - done:,} tokens⟩"
        parts.append((parts.pop()[0] + text, trained) if parts and parts[-1][1] == trained else (text, trained))
        done = stop
    return Sample(ids, labels, parts)


def _decoded(ids: list[int], start: int, stop: int, tokenizer: Any) -> str:
    if tokenizer is None:
        return "".join(f"{token} " for token in ids[start:stop])
    # With the token before it, or some tokenizers would drop a leading space.
    before, text = (tokenizer.decode(ids[max(0, start - 1) : end]) for end in (start, stop))
    return text[len(before) :] if text.startswith(before) else tokenizer.decode(ids[start:stop])


def brief(source: Tokenized, tokenizer: Any) -> str:
    """Renders a source's first document on one line, with its labels marked."""
    parts, half = _sample(next(source.in_file_order()), tokenizer).parts, BRIEF_CHARACTERS // 2
    shown = []
    for text, trained in parts[:BRIEF_PARTS]:
        text = (text if len(text) <= BRIEF_CHARACTERS else f"{text[:half]} … {text[-half:]}").replace("\n", "\\n")
        shown.append(f"⟦{text}⟧" if trained else text)
    return "".join(shown) + (" …" if len(parts) > BRIEF_PARTS else "")
