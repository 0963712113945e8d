"""One source's documents, cut and packed into sequences of at most `length` tokens."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from shardwright.data import cache, shapes
from shardwright.data.fields import FORM, STOP, UNREAD
from shardwright.data.packing import PACKINGS
from shardwright.errors import ShardwrightError, counted
from shardwright.runtime import seeds

SLAB = 1 << 20  # tokens that are looked at at once


class Empty(ShardwrightError):
    """A source has nothing to train on."""


@dataclass(frozen=True)
class Fit:
    """What happens to documents that are long or short, besides the cut at the length."""

    longest: int = 0  # a row that cannot be split stays whole up to this, in a sequence of its own
    drops: bool = False  # a longer one is left out, and not cut
    least: int = 0


class Tokenized:
    """A corpus of one data source.

    Running text is cut into windows, and any other row is cut short. With `packing`, short ones share sequences.
    """

    endless = False

    def __init__(
        self,
        name: str,
        cached: cache.Cached,
        length: int,
        fit: Fit,
        seed: int | None = None,
        packing: str | None = None,
    ) -> None:
        self.name, self.cached, self.digest, self.length = name, cached, cached.digest, length
        stops, first_label, continuous = (cached.documents[field] for field in ("stop", "first_label", "continuous"))
        self.lengths = sizes = np.diff(stops, prepend=0)  # of the documents, before any cut
        shapes.verify_alike(cached.notes)
        limits = np.where(continuous, length, max(length, fit.longest))
        in_time = (first_label > 0) & (continuous | (first_label < limits))
        unfit = (first_label > 0) & ((~continuous & (sizes > limits) & fit.drops) | (sizes < fit.least))
        useful, self.unfit = self._wanted(in_time & ~unfit) & ~unfit, int(unfit.sum())
        windows = np.where(continuous, sizes // length + (sizes % length >= max(1, fit.least)), 1) * useful
        long, in_time = useful & (sizes > limits), in_time | unfit
        self.split, self.cut = 0 if cached.is_text else int((long & continuous).sum()), int((long & ~continuous).sum())
        self.unlabelled, self.answer_too_late = int((first_label <= 0).sum()), int((~in_time & (first_label > 0)).sum())
        if not windows.sum():
            raise Empty(
                f"{name} has no token to predict within a length of {length}; give it text or answers, "
                "or raise --length" + "".join(f". Note: {note}" for note in self.warnings()[:2])
            )
        self._owner = owner = np.repeat(np.arange(len(sizes)), windows)
        within = np.arange(len(owner)) - np.repeat(np.cumsum(windows) - windows, windows)
        self._starts = (stops - sizes)[owner] + within * length  # in the order of the files
        self._sizes = cached.images.before_images(np.minimum(stops[owner], self._starts + limits[owner])) - self._starts
        self._order, self._offsets = np.arange(len(owner)), np.arange(len(owner) + 1)
        if packing and not cached.is_text:
            if seed is not None:
                self._order = np.random.default_rng(seeds.derive(seed, "rows")).permutation(len(owner))
            order, self._offsets = PACKINGS[packing](self._sizes[self._order], length)
            self._order = self._order[order]
        self.tokens, self.capacity = int(self._sizes.sum()), len(self) * length

    def _wanted(self, useful: np.ndarray) -> np.ndarray:
        """Which documents are taken, of those that have a label within the length."""
        return useful

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def documents(self, index: int) -> list[np.ndarray]:
        """Returns the documents of one sequence."""
        return [self._read(at) for at in self._order[self._offsets[index] : self._offsets[index + 1]]]

    def in_file_order(self) -> Iterator[np.ndarray]:
        """Yields the documents, after any cut, in the order of the files."""
        return map(self._read, range(len(self._starts)))

    def _read(self, document: int) -> np.ndarray:
        return self._document(self._starts[document], self._sizes[document])

    def _document(self, start: int, size: int) -> np.ndarray:
        return self.cached.images.given_to(self._copy(start, size), start)

    def _copy(self, start: int, size: int) -> np.ndarray:
        found = np.array(self.cached.tokens[start : start + size])
        with suppress(AttributeError):
            self.cached.tokens.base.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]  # or read pages count as ours
        return found

    def labels(self) -> tuple[int, int]:
        """Counts how many tokens are predicted, and how many labels are lost to `length`."""
        starts, stops = self.cached.documents["stop"] - self.lengths, self.cached.documents["stop"]
        cuts = np.where(self.cached.documents["continuous"], stops, np.minimum(starts + self.length, stops))
        ranges = [(self._starts + 1, self._starts + self._sizes), (cuts, stops)]
        counts = [0, 0]
        for at in range(0, len(self.cached.tokens), SLAB):
            before = np.append(0, np.cumsum(self._copy(at, SLAB) >= 0, dtype=np.int32))
            for index, (first, last) in enumerate(ranges):
                near = slice(np.searchsorted(last, at), np.searchsorted(first, at + SLAB))
                low, high = (before[np.clip(x[near] - at, 0, len(before) - 1)] for x in (first, last))
                counts[index] += int((high - low).sum())
        return counts[0], counts[1]

    def images(self) -> tuple[int, int]:
        """Counts its images after any cut, and their placeholders."""
        index = self.cached.images
        first, last = index.between(self._starts, self._starts + self._sizes)
        before = np.append(0, index.entries["tokens"].cumsum())
        return int((last - first).sum()), int((before[last] - before[first]).sum())

    def tokens_used(self, labelled: bool = False) -> set[int]:
        """Returns the token ids that occur in it, or with `labelled`, those that are trained on."""
        found: set[int] = set()
        for at in range(0, len(self.cached.tokens), SLAB):
            stored = self._copy(at, SLAB)
            ids = stored[stored >= 0] if labelled else np.maximum(stored, ~stored)
            found.update(np.flatnonzero(np.bincount(ids)).tolist())
        return found

    def whole_documents(self, lengths: np.ndarray | None) -> Iterator[np.ndarray]:
        """Yields its uncut documents, or those that have one of these lengths."""
        for index in np.flatnonzero((lengths is None or np.isin(self.lengths, lengths)) & (self.lengths > 0)):
            yield self._document(self.cached.documents["stop"][index] - self.lengths[index], self.lengths[index])

    def _notes(self, sign: str) -> list[str]:
        return [note[1:] for note in self.cached.notes if note.startswith(sign)]

    @property
    def stops(self) -> list[str]:
        """The tokens that end its answers. An empty one stands for a template that has none."""
        return self._notes(STOP)

    @property
    def unread(self) -> list[str]:
        """The names of the fields that were ignored."""
        return self._notes(UNREAD)

    def warnings(self) -> list[str]:
        """Lists what the user should be warned of in this source."""
        notes = (
            (note, *about) for note, about in self.cached.notes.items() if not note.startswith((STOP, UNREAD, FORM))
        )
        found = [f"{note} ({f'{count:,} times, first' if count > 1 else 'once,'} at {at})" for note, count, at in notes]
        if self.unfit:
            found.append(
                f"{self.unfit:,} of the {len(self.lengths):,} documents of {self.name} are too long or too short, "
                "and are left out"
            )
        if self.cut or self.answer_too_late:
            found.append(
                f"{self.cut + self.answer_too_late:,} of the {len(self.lengths):,} documents of {self.name} lose their "
                f"end at a length of {self.length:,}; the longest has {self.lengths.max():,} tokens"
            )
        return found

    def __str__(self) -> str:
        counts = {
            "split into windows": self.split,
            "cut short": self.cut,
            "left out for having no label": self.unlabelled + self.answer_too_late,
        }
        images, image_tokens = self.images()
        rows, kind = self.cached.rows, "file" if self.cached.is_text else "row"
        return (
            f"{self.name}: {counted(rows, kind)}, {self.tokens:,} tokens, {counted(len(self), 'sequence')} "
            f"of up to {self.length:,}"
            + f"; {image_tokens:,} of the tokens are for {counted(images, 'image')}" * bool(images)
            + "".join(f"; {count:,} {what}" for what, count in counts.items() if count)
        )
