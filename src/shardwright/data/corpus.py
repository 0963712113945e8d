"""Sequences of at most `length` tokens, and batches of them. Their order depends on the seed alone."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from datetime import date
from fractions import Fraction
from functools import partial
from itertools import count
from typing import Any, Protocol

import numpy as np
import torch

from shardwright.config.data import InMemory, Selection
from shardwright.data import cache, preferences, scored
from shardwright.data.chat.foreign import is_token, with_template
from shardwright.data.rows import Encoder, Reading
from shardwright.data.sequences import Fit, Tokenized
from shardwright.data.source import Source, name_of
from shardwright.data.stream import Stream
from shardwright.errors import ShardwrightError, some
from shardwright.families import internals
from shardwright.families.vision.images import IMAGES, Image, content, images_of, types_of
from shardwright.runtime import seeds
from shardwright.runtime.comm import control
from shardwright.runtime.logs import NOTED, log

CALL = "reading the data"


class Corpus(Protocol):
    """A data set of token sequences, each of one or more packed documents."""

    digest: str
    endless: bool
    length: int

    def __len__(self) -> int: ...

    def documents(self, index: int) -> list[np.ndarray]:
        """Returns one sequence's documents. A token that is not a label is stored as `~id`."""


class RandomTokens:
    """An endless corpus of uniformly random tokens, for `--data random`."""

    endless = True

    def __init__(self, vocabulary: int, length: int, seed: int) -> None:
        self._vocabulary, self.length, self._seed = vocabulary, length, seed
        self.digest = f"random {vocabulary}"

    def __len__(self) -> int:
        return 1 << 40

    def documents(self, index: int) -> list[np.ndarray]:
        return [np.random.default_rng(seeds.derive(self._seed, index)).integers(self._vocabulary, size=self.length)]


class Mixture:
    """Takes sequences from several sources in turn, so that at any point each has had its share to within a few.

    Each source goes through epochs of its own, so the mixture can be read past its length. By default the shares are
    the sources' sizes, and its length is then one epoch of each.
    """

    endless = False

    def __init__(self, parts: Sequence[Tokenized | Stream], weights: Sequence[float] | None, seed: int | None) -> None:
        self.parts, self._weights = parts, list(map(Fraction, weights or map(len, parts)))
        self.length = parts[0].length
        self._orders = [None if seed is None else Order(part, seeds.derive(seed, i)) for i, part in enumerate(parts)]
        self.digest = hashlib.sha256(repr([part.digest for part in parts]).encode()).hexdigest()

    def __len__(self) -> int:
        return sum(len(part) for part, weight in zip(self.parts, self._weights, strict=True) if weight)

    def counts(self, position: int) -> list[int]:
        """Returns how many of the positions before this one each source fills."""
        left, found = sum(self._weights), []
        for weight in self._weights:
            found.append(math.floor(position * weight / left + Fraction(1, 2)) if left else 0)
            position, left = position - found[-1], left - weight
        return found

    def end(self, epochs: float, position: int) -> int:
        """Returns the position after so many epochs, as well as is known at `position`."""
        used = zip(self.parts, self._weights, self.counts(position), strict=True)
        ends = (x.end(epochs, at) if isinstance(x, Stream) else epochs * len(x) for x, weight, at in used if weight)
        return math.ceil(sum(ends))

    def source_of(self, index: int) -> tuple[int, int]:
        """Returns which source fills the position `index`, and how many positions it has filled before."""
        left = sum(self._weights)
        for source, weight in enumerate(self._weights):
            taken, then = (math.floor(count * weight / left + Fraction(1, 2)) for count in (index, index + 1))
            if then > taken:
                return source, taken
            index, left = index - taken, left - weight
        raise AssertionError("the last source with a weight takes every place that is left")

    def locate(self, index: int) -> tuple[Any, int]:
        """Returns the source of a sequence, and its index there."""
        source, position = self.source_of(index)
        part, order = self.parts[source], self._orders[source]
        return part, position % len(part) if order is None else order[position]

    def documents(self, index: int) -> list[np.ndarray]:
        part, own = self.locate(index)
        return part.documents(own)


def locate(corpus: Corpus, index: int) -> tuple[Any, int]:
    """Returns the source of a sequence, and its index there."""
    return corpus.locate(index) if isinstance(corpus, Mixture) else (corpus, index)


def sources_of(corpus: Corpus) -> list[Tokenized]:
    """Lists the tokenized sources of a corpus. A stream's first block stands for it, and random tokens have none."""
    parts = corpus.parts if isinstance(corpus, Mixture) else [corpus]
    return [x.first if isinstance(x, Stream) else x for x in parts if isinstance(x, Stream | Tokenized)]


def streams_of(corpus: Corpus, position: int = 0) -> dict[int, tuple[Stream, int]]:
    """Returns each streamed source by its number, with its own position when the corpus is at this one."""
    parts, counts = (corpus.parts, corpus.counts(position)) if isinstance(corpus, Mixture) else ([corpus], [position])
    return {number: (x, counts[number]) for number, x in enumerate(parts) if isinstance(x, Stream)}


def end_of(corpus: Corpus, epochs: float, position: int) -> int:
    """Returns the position after so many epochs. Of streams it is an estimate, by the data up to `position`."""
    if isinstance(corpus, Mixture | Stream) and streams_of(corpus):
        return corpus.end(epochs, position)
    return math.ceil(epochs * len(corpus))


@dataclass(frozen=True)
class Streaming:
    """Which sources of a run are streamed, and where they go on."""

    asked: Sequence[bool | None]  # for each source. With None, its size decides
    records: Mapping[int, Any]  # by the source's number
    owner: ExitStack  # that closes them
    longest: int | None  # up to which a later row that exceeds the length stays whole


def read(
    data: Selection,
    tokenizer: Callable[[], Any],
    reading: Reading,
    length: int,
    seed: int | None = None,
    packing: str | None = "best fit",
    day: date | None = None,
    quiet: bool = False,
    longest: int | None = None,
    held_out: bool = False,
    streaming: Streaming | None = None,
) -> Corpus:
    """Reads, tokenizes and packs data into a corpus.

    All ranks call it, and one of each host tokenizes. With no seed, rows keep their order.

    `day` is today for a template that writes the date. With `longest`, the length grows up to that, until no chat or
    other row that cannot be split is cut. `held_out` takes the validation split of a data set that has several.
    """
    if "random" in data.sources:
        return RandomTokens(reading.vocabulary, length, seed or 0)
    try:
        found, missing = tokenizer(), None
    except ShardwrightError as error:
        found, missing = None, error

    def needed() -> Any:
        if missing:
            raise missing
        return found

    if name := data.chat_template:
        found = control.together(CALL, lambda: with_template(needed(), name)[0])
    unpacked = (preferences.SOURCES | scored.SOURCES).get(reading.objective)
    reading = replace(reading, per_turn=data.per_turn).with_images(data.max_pixels, data.fetch_images)
    encoders = dict.fromkeys(preferences.SOURCES, preferences.PreferenceEncoder) | dict.fromkeys(
        scored.SOURCES, scored.ScoredEncoder
    )
    encoder = encoders.get(reading.objective, Encoder)(needed, reading)
    day = control.gather(CALL, day or date.today())[0]

    def source(number: int, one: str | InMemory, asked: bool | None) -> cache.Cached | Stream:
        opening = functools.cache(lambda: Source.open(one, held_out, asked))
        if streaming and asked is not False and control.from_first(CALL, lambda: opening().streams(asked)):
            streaming.owner.enter_context(internals.templates_dated(day))
            own, record = seeds.derive(seed, "stream", number), streaming.records.get(number)
            made = Stream(opening, name_of(one), encoder, own, length, record)
            return streaming.owner.enter_context(closing(made))
        with internals.templates_dated(day):
            folder = control.once_a_host(CALL, lambda: cache.build(opening(), encoder, _identity(found, day)))
        return control.together(CALL, lambda: cache.Cached.open(folder, reading))

    opened = list(map(source, count(), data.sources, streaming.asked if streaming else [False] * len(data.sources)))
    caches = [one.cached if isinstance(one, Stream) else one for one in opened]
    length = max(length, min(longest or 0, max(cached.longest_row for cached in caches)))
    fit, kind = (
        Fit(0, data.drops_long_rows, data.min_length),
        unpacked or partial(Tokenized, seed=seed, packing=packing),
    )

    def part_of(number: int, one: cache.Cached | Stream) -> Tokenized | Stream:
        if not isinstance(one, Stream):
            return kind(name_of(data.sources[number]), one, length, fit)
        assert streaming is not None
        own = replace(fit, longest=streaming.longest, drops=True) if streaming.longest else fit
        one.begin(length, own, packing)
        return one

    parts = control.together(CALL, lambda: [part_of(*one) for one in enumerate(opened)])
    made = parts[0] if len(parts) == 1 else Mixture(parts, data.weights, seed)
    if not quiet:
        for part, tokenized in zip(parts, sources_of(made), strict=True):
            log.info(f"{part}" + (f"; not read: {some(tokenized.unread)}" if tokenized.unread else ""), extra=NOTED)
        for warning in warnings(sources_of(made), found, data.weights, held_out):
            log.warning(warning)
    return made


def verify_whole(corpus: Corpus) -> None:
    """Refuses data that the model's positions would cut. Only a --length that the user gave may do that."""
    for part in (part for part in sources_of(corpus) if part.cached.longest_row > part.length):
        raise ShardwrightError(
            f"{part.name} has a row of {part.cached.longest_row:,} tokens, and the model has {part.length:,} "
            f"positions; pass --length {part.length} to cut such rows there, or shorten them"
        )


def tokens_used(corpus: Corpus, labelled: bool = False) -> set[int]:
    """Returns the token ids that occur in the corpus, or with `labelled`, those that are trained on."""
    return {token for part in sources_of(corpus) for token in part.tokens_used(labelled)}


def first_image(corpus: Corpus) -> Image | None:
    """Returns an image of the corpus, if it has any."""
    parts = (part for part in sources_of(corpus) if part.images()[0])
    return next((image for part in parts for document in part.in_file_order() for image in images_of(document)), None)


def digests(corpus: Corpus, lengths: np.ndarray | None = None) -> Iterator[bytes]:
    """Yields a hash of each whole document, or at least of each that has one of these lengths."""
    documents: Iterable[np.ndarray] = (x for part in sources_of(corpus) for x in part.whole_documents(lengths))
    if not (sources_of(corpus) or corpus.endless):
        documents = (document for index in range(len(corpus)) for document in corpus.documents(index))
    return (hashlib.blake2b(content(document), digest_size=8).digest() for document in documents)


def warnings(parts: list[Tokenized], tokenizer: Any, weights: Any = None, held_out: bool = False) -> list[str]:
    """Lists what the user should be warned of in these sources."""
    found = [warning for part in parts for warning in part.warnings()]
    found += [] if held_out else preferences.imbalance(parts, weights)
    if any("" in part.stops for part in parts):
        found.append("the template has no token that ends an answer, so the tokenizer's own ends a chat's last one")
    return found + unknown_stops(parts, tokenizer)


def unknown_stops(parts: list[Tokenized], tokenizer: Any) -> list[str]:
    """Returns a warning for each text that ends the template's answers and is not one token."""
    return [
        f"the template ends an answer with {stop}, which is not one token, so generation would not stop there; "
        f"train with --add-tokens '{stop}'"
        for stop in dict.fromkeys(stop for part in parts for stop in part.stops)
        if stop and not is_token(tokenizer, stop)
    ]


def _identity(tokenizer: Any, day: date) -> str:
    """All about it that decides the tokens."""
    if tokenizer is None:
        return ""
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else repr(sorted(tokenizer.get_vocab().items()))
    settings = sorted((key, value) for key, value in vars(tokenizer).items() if isinstance(value, bool | int | float))
    template = tokenizer.chat_template, "strftime_now" in str(tokenizer.chat_template) and day
    about = type(tokenizer).__name__, rules, settings, template, tokenizer.special_tokens_map
    return hashlib.sha256(repr(about).encode()).hexdigest()


class Order:
    """Maps a position in a run to the index of a sequence. Every epoch is a new shuffle."""

    def __init__(self, corpus: Corpus, seed: int) -> None:
        self._corpus, self._seed = corpus, seed
        self._epoch, self._shuffle = -1, np.zeros(0, np.int64)

    def __getitem__(self, position: int) -> int:
        if self._corpus.endless or isinstance(self._corpus, Mixture | Stream):
            return position
        epoch, offset = divmod(position, len(self._corpus))
        if epoch != self._epoch:
            shuffler = np.random.default_rng(seeds.derive(self._seed, epoch))
            self._epoch, self._shuffle = epoch, shuffler.permutation(len(self._corpus))
        return int(self._shuffle[offset])


def batch_of(corpus: Corpus, indices: Sequence[int]) -> dict[str, Any]:
    """Collates the sequences at `indices` into a batch. A classifier's has a label for each document, if any."""
    batch = as_batch([corpus.documents(index) for index in indices])
    if any(isinstance(part, scored.Scored) for part in sources_of(corpus)):
        tables = [(getattr(part, "targets", None), own) for part, own in (locate(corpus, index) for index in indices)]
        found = [table[own] for table, own in tables if table is not None]
        batch["labels"] = np.array(found) if found else None
    return batch


def as_batch(sequences: Sequence[list[np.ndarray]]) -> dict[str, Any]:
    """Collates sequences of documents into right-padded `input_ids`, `labels`, `attention_mask` and `position_ids`."""
    shape = len(sequences), max(sum(map(len, documents)) for documents in sequences)
    stored, positions, mask = (np.zeros(shape, np.int64) for _ in range(3))
    for row, documents in enumerate(sequences):
        count = sum(map(len, documents))
        stored[row, :count] = np.concatenate(documents)
        positions[row, :count] = np.concatenate([np.arange(len(document)) for document in documents])
        mask[row, :count] = 1
    arrays = {
        "input_ids": np.where(stored < 0, ~stored, stored),
        "labels": np.where((stored < 0) | (mask == 0), -100, stored),
        "attention_mask": mask,
        "position_ids": positions,
    }
    batch: dict[str, Any] = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if images := [image for documents in sequences for document in documents for image in images_of(document)]:
        types = np.zeros(shape, np.int8)
        types[mask > 0] = np.concatenate([types_of(document) for documents in sequences for document in documents])
        batch[IMAGES] = images, types
    return batch
