"""Sequences of at most `length` tokens, and batches of them. Their order depends on the seed alone."""

import hashlib
import mmap
from collections.abc import Callable, Sequence
from contextlib import suppress
from os import PathLike
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from shardwright.data import cache
from shardwright.data.rows import Encoder
from shardwright.errors import ShardwrightError
from shardwright.runtime import seeds
from shardwright.runtime.comm import control
from shardwright.runtime.logs import log


class Corpus(Protocol):
    digest: str
    endless: bool

    def __len__(self) -> int: ...

    def documents(self, index: int) -> list[np.ndarray]:
        """Those of one sequence, in the cache's encoding."""


class RandomTokens:
    endless = True

    def __init__(self, vocabulary: int, length: int, seed: int) -> None:
        self._vocabulary, self._length, self._seed = vocabulary, length, seed
        self.digest = f"random {vocabulary}"

    def __len__(self) -> int:
        return 1 << 40

    def documents(self, index: int) -> list[np.ndarray]:
        return [np.random.default_rng(seeds.derive(self._seed, index)).integers(self._vocabulary, size=self._length)]


class Tokenized:
    """Running text is cut into windows, and any other row is cut short. Short rows share a sequence if `pack`."""

    endless = False

    def __init__(self, name: str, cached: cache.Cached, length: int, seed: int | None, pack: bool) -> None:
        self._tokens, self.digest = cached.tokens, cached.digest
        stops, first_label, continuous = (cached.documents[field] for field in ("stop", "first_label", "continuous"))
        sizes = np.diff(stops, prepend=0)
        useful = (first_label > 0) & (continuous | (first_label < length))
        windows = np.where(continuous, -(-sizes // length), 1) * useful
        if not windows.sum():
            raise ShardwrightError(
                f"{name} has no token to predict within a length of {length}; give it text or answers, "
                "or raise --length"
            )
        owner = np.repeat(np.arange(len(sizes)), windows)
        within = np.arange(len(owner)) - np.repeat(np.cumsum(windows) - windows, windows)
        self._starts = (stops - sizes)[owner] + within * length
        self._sizes = np.minimum(stops[owner] - self._starts, length)
        if seed is not None and pack and not cached.is_text:
            order = np.random.default_rng(seeds.derive(seed, "rows")).permutation(len(owner))
            self._starts, self._sizes = self._starts[order], self._sizes[order]
        self._borders = _packed(self._sizes, length) if pack and not cached.is_text else np.arange(len(owner) + 1)

        long = useful & (sizes > length)
        notes = {
            "split into windows": 0 if cached.is_text else (long & continuous).sum(),
            "cut short": (long & ~continuous).sum(),
            "left out for having no label": (~useful).sum(),
        }
        said = "".join(f"; {count:,} {what}" for what, count in notes.items() if count)
        kind = "file" if cached.is_text else "row"
        log.info(
            f"{name}: {len(sizes):,} {kind}{'' if len(sizes) == 1 else 's'}, {self._sizes.sum():,} tokens, "
            f"{len(self):,} sequences of up to {length:,}{said}"
        )

    def __len__(self) -> int:
        return len(self._borders) - 1

    def documents(self, index: int) -> list[np.ndarray]:
        rows = slice(self._borders[index], self._borders[index + 1])
        found = [
            np.array(self._tokens[start : start + size])
            for start, size in zip(self._starts[rows], self._sizes[rows], strict=True)
        ]
        with suppress(AttributeError):
            self._tokens.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]  # or read pages would count as ours
        return found


def _packed(sizes: np.ndarray, length: int) -> np.ndarray:
    """Fills each sequence with the next rows that fit. What is left over costs nothing, as padding is never run."""
    ends, borders = np.cumsum(sizes), [0]
    while (start := borders[-1]) < len(sizes):
        borders.append(int(np.searchsorted(ends, ends[start] - sizes[start] + length, "right")))
    return np.array(borders)


def read(
    data: Any,
    tokenizer: Callable[[], Any],
    vocabulary: int,
    length: int,
    seed: int | None = None,
    column: str | None = None,
    answers_only: bool = True,
    pack: bool = True,
) -> Corpus:
    """All ranks call it, and one of each host tokenizes. With no seed, rows keep their order."""
    if isinstance(data, str) and data == "random":
        return RandomTokens(vocabulary, length, seed or 0)
    try:
        found, missing = tokenizer(), None
    except ShardwrightError as error:
        found, missing = None, error

    def needed() -> Any:
        if missing:
            raise missing
        return found

    encoder = Encoder(needed, column, answers_only)
    folder = control.once_a_host("reading the data", lambda: cache.build(data, encoder, vocabulary, _identity(found)))
    name = str(data) if isinstance(data, str | PathLike) else "the data"
    return control.together("reading the data", lambda: Tokenized(name, cache.Cached.open(folder), length, seed, pack))


def _identity(tokenizer: Any) -> str:
    if tokenizer is None:
        return ""
    rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else repr(sorted(tokenizer.get_vocab().items()))
    return hashlib.sha256(repr((rules, tokenizer.chat_template, tokenizer.special_tokens_map)).encode()).hexdigest()


class Order:
    """Which sequence comes at each position of a run: every epoch is a new shuffle."""

    def __init__(self, corpus: Corpus, seed: int) -> None:
        self._corpus, self._seed = corpus, seed
        self._epoch, self._shuffle = -1, np.zeros(0, np.int64)

    def __getitem__(self, position: int) -> int:
        if self._corpus.endless:
            return position
        epoch, offset = divmod(position, len(self._corpus))
        if epoch != self._epoch:
            self._epoch, self._shuffle = (
                epoch,
                np.random.default_rng(seeds.derive(self._seed, epoch)).permutation(len(self._corpus)),
            )
        return int(self._shuffle[offset])


def batch_of(corpus: Corpus, indices: Sequence[int]) -> dict[str, Tensor]:
    sequences = [corpus.documents(index) for index in indices]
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
    return {name: torch.from_numpy(array) for name, array in arrays.items()}
