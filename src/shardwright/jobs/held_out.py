"""Held-out sets: their names, their overlap with the training data, and their figures."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from shardwright.data import corpus
from shardwright.data.corpus import Corpus
from shardwright.data.source import HELD
from shardwright.runtime.logs import log
from shardwright.step.objectives import Totals

RANDOM_SEQUENCES = 8


def stems(names: Iterable[str]) -> list[str]:
    """Returns what each set is called: its file's stem, unless two have the same."""
    listed = list(names)
    short = [Path(name.removesuffix(HELD)).stem for name in listed]
    return [name if short.count(stem) > 1 else stem for name, stem in zip(listed, short, strict=True)]


def indices_of(data: Corpus) -> range:
    """Returns the indices of a set's sequences that are scored."""
    return range(RANDOM_SEQUENCES if data.endless else len(data))


def batches(indices: Sequence[int], size: int | None) -> Iterator[Sequence[int]]:
    """Cuts sequences into batches."""
    return (indices[at : at + (size or 1)] for at in range(0, len(indices), size or 1))


def means(totals: Totals) -> dict[str, float]:
    """Returns the figures' means. Answers that come in no pairs get the margin between their mean rewards."""
    found = totals.means()
    if {"chosen_reward", "rejected_reward"} <= found.keys():
        found.setdefault("margin", found["chosen_reward"] - found["rejected_reward"])
    return found


def figures_of(sets: Mapping[str, Totals]) -> dict[str, float]:
    """Returns the figures of all the sets together, and with several, each one's as `STEM/NAME`."""
    figures = means(sum(sets.values(), Totals()))
    for stem, totals in sets.items() if len(sets) > 1 else ():
        figures |= {f"{stem}/{name}": value for name, value in means(totals).items()}
    return figures


class Overlap:
    """Counts the documents of one held-out set that are trained on too, and warns of them."""

    def __init__(self, name: str, data: Corpus) -> None:
        self._name, self._unseen = name, Counter(corpus.digests(data))
        self._lengths = np.unique(np.concatenate([[0], *(part.lengths for part in corpus.sources_of(data))]))
        self._total, self.count, self._told = self._unseen.total(), 0, 0

    def add(self, trained: Corpus) -> None:
        """Looks through the training data, or through one more block of a stream."""
        if self._unseen:
            self.count += sum(self._unseen.pop(digest, 0) for digest in corpus.digests(trained, self._lengths))
        if not self._told:
            self.warn()

    def warn(self) -> None:
        """Logs the count, if it has grown."""
        if self.count > self._told:
            self._told = self.count
            log.warning(
                f"{self.count:,} of the {self._total:,} documents of {self._name} are also in the training data, so "
                "its figures are not those of held-out data"
            )
