"""Chooses the samples to calibrate on, and the held-out ones: of the user's data, and of the model's own."""

import hashlib
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np

from shardwright.config.declaration import ROWS
from shardwright.config.quantize import QuantizeOptions
from shardwright.data import corpus
from shardwright.data.source import name_of, numbered
from shardwright.errors import ShardwrightError, counted
from shardwright.families import internals
from shardwright.families.vision.images import content, like
from shardwright.jobs import classifying, held_out
from shardwright.jobs.quantize.original import Original
from shardwright.jobs.quantize.own_samples import KINDS, LENGTH, Author
from shardwright.models.blueprint import Blueprint
from shardwright.runtime.logs import log

DAY = date(2025, 1, 1)  # for a chat template that writes the date, so that any day gives the same model
HELD_OUT = 8  # by default, of each kind
ENOUGH = 16384  # tokens. With fewer, own samples lower the KL even on text like the data
OWN = "own "  # begins the name of a kind that the model wrote


@dataclass
class Chosen:
    """A quantization's samples. They depend on the seed, and not on the ranks."""

    given: list[np.ndarray] = field(default_factory=list)
    own: list[np.ndarray] = field(default_factory=list)
    held_out: list[tuple[str, np.ndarray]] = field(default_factory=list)  # each with its kind
    has_chats: bool = False  # of the user's

    @property
    def calibrating(self) -> list[np.ndarray]:
        return self.given + self.own

    @cached_property
    def digest(self) -> str:
        """A hash of those that decide the result."""
        each = [hashlib.sha256(content(ids)).digest() for ids in self.calibrating]
        return hashlib.sha256(repr(each).encode()).hexdigest()


def is_own(kind: str) -> bool:
    """Whether the model wrote the samples of this kind. The others are named after the user's files."""
    return kind in [OWN + name for name in KINDS]


def of_data(blueprint: Blueprint, settings: QuantizeOptions, wanted: int) -> Chosen:
    """Reads the data. By default, only what calibration leaves over is held out."""
    if not settings.data or not (wanted or settings.held_out != 0):
        return Chosen()
    length, reading = blueprint.length(settings.length), blueprint.reading(settings.column, False)
    reading = classifying.as_scored(blueprint, reading, settings)
    found = corpus.read(settings.selection, blueprint.tokenizer, reading, length, settings.seed, packing=None, day=DAY)
    held = settings.held_out or 0
    if found.endless and wanted + held > ROWS.most:
        raise ShardwrightError(f"--data random has no end; ask for at most {ROWS.most:,} samples of it")
    if len(found) < held + bool(wanted):
        raise ShardwrightError(
            f"the data has only {counted(len(found), 'sample')}; lower --held-out, or give more data"
        )
    if (count := min(wanted, len(found) - held)) < wanted:
        log.info(f"the data has {counted(count, 'sample')} to calibrate on, fewer than the {wanted} asked for")

    def ordered(some: corpus.Corpus) -> Any:
        return corpus.Order(some, settings.seed) if settings.shuffle else range(len(some))

    def documents(part: Any, index: int) -> list[np.ndarray]:
        return [like(x, np.maximum(x, ~x).astype(np.int64)) for x in part.documents(index)]

    order, parts = ordered(found), list(found.parts) if isinstance(found, corpus.Mixture) else [found]
    places = [corpus.locate(found, order[position]) for position in range(count + held)]
    chosen = Chosen([ids for place in places[:count] for ids in documents(*place)])
    chosen.has_chats = any(part.stops for part in corpus.sources_of(found))
    for part, kind in zip(parts, held_out.stems(numbered([name_of(one) for one in settings.data])), strict=False):
        seen = {index for source, index in places[:count] if source is part}  # a mixture repeats a small source
        asked = [index for source, index in places[count:] if source is part]
        further = map(ordered(part).__getitem__, range(len(part))) if settings.held_out is None else iter(asked)
        for index in islice((index for index in further if index not in seen), held or HELD_OUT):
            chosen.held_out += [(kind, ids) for ids in documents(part, index)]
    return chosen


def shortfall(chosen: Chosen, blueprint: Blueprint, settings: QuantizeOptions) -> int:
    """How many samples of the model's own would make up for too little data."""
    if not chosen.given or settings.own_samples is not None:
        return 0
    length = blueprint.length(settings.length, LENGTH)
    return max(0, min(ENOUGH, settings.samples * length) - sum(map(len, chosen.given))) // length


def add_own(chosen: Chosen, original: Original, settings: QuantizeOptions, wanted: int) -> None:
    """Has the model write `wanted` samples to calibrate on, and any that the report lacks. All ranks call it.

    What the user did not ask for is left out if it is not cheap to have.
    """
    asked = 0 if settings.data else settings.held_out or 0
    if not (wanted or asked or settings.held_out is None):
        return
    is_needed = asked or (wanted and settings.own_count)
    try:
        author = Author(original, settings)
        if not (is_needed or author.fits):
            raise ShardwrightError("it does not fit in one rank's memory")
        count = HELD_OUT * len(KINDS) if settings.held_out is None else asked
        with internals.templates_dated(DAY):
            calibrating, held = author.write(wanted, count)
    except ShardwrightError as error:
        cause = str(error).rpartition("; ")[0] or error
        if is_needed:
            way = "leave out --own-samples" if settings.data else "give --data"
            name = original.blueprint.name
            raise ShardwrightError(f"{name} cannot write its own samples, since {cause}; {way}") from None
        log.info(f"the model writes no samples of its own, since {cause}")
        return
    chosen.own += calibrating
    chosen.held_out += [(OWN + kind, ids) for kind, ids in held]
