"""The tokens that a whole text has, from overlapping windows of it, so that memory is bounded and work is shared."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from shardwright.data import spelling
from shardwright.errors import ShardwrightError

WINDOW = 1 << 15  # characters that each adds. Longer ones outgrow the cache, and take a quarter more time
OVERLAP = 1024  # characters of context on both sides of a seam


@dataclass(frozen=True)
class Window:
    """A tokenized piece of a long text."""

    start: int  # in the whole text, as are the offsets
    text: str
    ids: np.ndarray
    offsets: np.ndarray  # (tokens, 2)

    @classmethod
    def of(cls, tokenizer: Any, start: int, text: str) -> "Window":
        """Tokenizes `text`, which begins at the character `start` of the whole."""
        ids, offsets = spelling.tokens(tokenizer, encodable(text))
        return cls(start, text, ids, offsets + start)

    def between(self, start: int, stop: float) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids and offsets of the tokens that begin between these characters."""
        chosen = (self.offsets[:, 0] >= start) & (self.offsets[:, 0] < stop)
        return self.ids[chosen], self.offsets.compress(chosen, 0)

    def agrees(self, other: "Window", seam: int) -> bool:
        """Whether both windows have the same tokens around the character `seam`."""
        around = seam - OVERLAP // 2, seam + OVERLAP // 2
        return all(map(np.array_equal, self.between(*around), other.between(*around)))


def encodable(text: str) -> str:
    """Returns `text`, and refuses one that cannot be encoded as UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ShardwrightError("the text holds half of a surrogate pair, or is not UTF-8; mend it") from None
    return text


def windows(chunks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Cuts a text into overlapping windows, and yields at least one (start, text).

    Each begins with the last `2 * OVERLAP` characters of the one before.
    """
    start, held, at = 0, "", 0
    for chunk in chunks:
        held, at = held[at:] + chunk, 0
        while len(held) - at > WINDOW + 4 * OVERLAP:
            yield start, held[at : at + WINDOW + 2 * OVERLAP]
            start, at = start + WINDOW, at + WINDOW
    yield start, held[at:]


def joined(tokenizer: Any, parts: Iterator[Window]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields a text's token ids and offsets from its windows.

    A seam is made only where both sides agree on the tokens around it.
    """
    held, done = next(parts), 0
    for window in parts:
        seam, before = window.start + OVERLAP, held.text[: window.start - held.start]
        following = window
        if not held.agrees(window, seam):
            # In a long run of one character, tokens depend on where it is entered. So enter it between two.
            entry = int(held.between(held.start, window.start + 1)[1][:, 0].max(initial=held.start))
            following = Window.of(tokenizer, entry, before[entry - held.start :] + window.text)
        if held.agrees(following, seam):
            yield held.between(done, seam)
            held, done = following, seam
        else:  # doubling keeps the time linear
            more = (later.text[2 * OVERLAP :] for later in islice(parts, len(held.text) // WINDOW))
            held = Window.of(tokenizer, held.start, "".join([before, window.text, *more]))
    yield held.between(done, np.inf)


def stored(tokenizer: Any, text: str, spans: list[tuple[int, int]]) -> np.ndarray:
    """Tokenizes `text`.

    Tokens that overlap one of the ordered `spans` are labels, and the others are stored as `~id`.
    """
    if not tokenizer.is_fast:
        raise ShardwrightError(
            "marking answers needs a tokenizer with offsets (tokenizer.json); use rows of text or of input_ids"
        )
    starts, stops = np.array([*(span for span in spans if span[0] < span[1]), (1 << 62, 1 << 62)], np.int64).T
    found = []
    parts = (Window.of(tokenizer, *window) for window in windows([text]))
    for ids, offsets in (
        joined(tokenizer, parts) if len(text) > WINDOW else [spelling.tokens(tokenizer, encodable(text))]
    ):
        # A tokenizer that trims offsets gives a token of spaces none: it is where its end is.
        first = np.where(offsets[:, 0] == offsets[:, 1], np.maximum(offsets[:, 0] - 1, 0), offsets[:, 0])
        nearest = starts[np.searchsorted(stops, first, "right")]
        labelled = nearest < np.maximum(offsets[:, 1], first + 1)
        # The model cannot write a token that begins in its prompt, as "\n\n" does after "<think>\n".
        for index in np.flatnonzero(labelled & (offsets[:, 0] < nearest)):
            labelled[index] = not text[nearest[index] : offsets[index, 1]].isspace()
        found.append(np.where(labelled, ids, ~ids).astype("<i4"))
    return np.concatenate(found)
