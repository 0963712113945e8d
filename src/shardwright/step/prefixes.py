"""Finds the documents that begin alike, so that what they share is computed once. All of it is host work.

They form a tree. Each node is a segment of tokens, which attends causally to itself, and to all its ancestors. A
recurrence or a convolution goes on from its parent's state.
"""

import re
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from torch import nn

from shardwright.families.mixers.patches import follows_prefix_trees
from shardwright.parallel.state import ParallelState
from shardwright.step.batch import Batch

SHORTEST = 8  # tokens in a shared segment
DEEPEST = 4  # shared segments in a document. Each level costs an attention call and a merge
LEAST_SAVING = 1 / 16  # of the tokens, which pays for those
_NOISE = re.compile("drop|jitter|noise")


@dataclass(frozen=True)
class Tree:
    """The documents of a micro-batch as a prefix tree of segments.

    The segments come depth first, so each one's descendants follow it. Tokens are counted from the span's start.
    """

    lengths: list[int]
    parents: list[int]  # -1 for a root
    tokens: np.ndarray  # those that are computed, segment after segment
    sources: np.ndarray  # for every token, the one that is computed in its place


def _is_noisy(module: nn.Module) -> bool:
    owners = vars(module), getattr(getattr(module, "config", None), "__dict__", {})
    rates = (x for owner in owners for name, x in owner.items() if type(x) is float and _NOISE.search(name))
    return module.training and (any(rates) or (isinstance(module, nn.Dropout) and module.p > 0))


def is_exact(state: ParallelState) -> bool:
    """Returns whether sharing prefixes gives this model's own numbers.

    Under dropout it does not, since each row draws its own masks.
    """
    is_able = follows_prefix_trees(state.spec) and not (state.packing.obstacle or state.packing.gathering)
    return is_able and not any(map(_is_noisy, state.spec.model.modules()))


def _documents(batch: Batch, spans: list[range]) -> list[np.ndarray]:
    """A key for each token. Tokens are alike only at the same position, and of the same image."""
    parts = (slice(span.start, span.stop) for span in spans)
    return [(batch.ids[part] << 32 | batch.positions[part]) ^ batch.image_keys[part] for part in parts]


def _common(documents: list[np.ndarray]) -> np.ndarray:
    """How many first tokens each has in common with the next."""
    differences = (a[: len(b)] != b[: len(a)] for a, b in pairwise(documents))
    return np.array([np.append(differs, True).argmax() for differs in differences], np.int64)


def _sorted(documents: list[np.ndarray]) -> list[int]:
    return sorted(range(len(documents)), key=lambda index: documents[index].tobytes())


def any_alike(batch: Batch) -> bool:
    """Returns whether any two documents have the same first tokens. It is a quick test, which most batches fail."""
    starts = np.flatnonzero(batch.starts)
    heads = [batch.ids[start : start + SHORTEST].tobytes() for start in starts]
    return len(set(heads)) < len(heads)


def sharing_saves_enough(batch: Batch) -> bool:
    """Returns whether to keep rows beside those that begin alike. A short system prompt is not worth it."""
    return tree(batch, range(len(batch.ids))) is not None


def grouped(batch: Batch) -> Batch:
    """Reorders rows so that those that begin alike are neighbours, and go to one rank and one micro-batch."""
    rows = (batch.tokens_of(range(row, row + 1)) for row in range(batch.shape[0]))
    firsts = _documents(batch, [row[: batch.lengths(row)[0]] if row else row for row in rows])
    order = _sorted(firsts)
    gain = _common([firsts[row] for row in order]).sum() - _common(firsts).sum()
    return batch.reordered(order) if gain >= LEAST_SAVING * len(batch.ids) else batch


def tree(batch: Batch, span: range) -> Tree | None:
    """Returns the prefix tree of the documents in `span`, or None if sharing would save too little."""
    offsets = np.cumsum([0, *batch.lengths(span)]).tolist()
    documents = _documents(batch, [span[start:stop] for start, stop in pairwise(offsets)])
    if len(documents) < 2:
        return None
    order, sources = _sorted(documents), np.arange(len(span))
    common = _common([documents[index] for index in order])
    segments: list[range] = []
    parents: list[int] = []
    waiting = [(0, len(order), 0, -1, 0)]  # sorted documents, and what is known of them
    while waiting:
        low, high, done, parent, depth = waiting.pop()
        first, is_leaf = offsets[order[low]], high - low == 1
        stop = len(documents[order[low]]) if is_leaf else int(common[low : high - 1].min())
        if stop > done and (is_leaf or (stop - done >= SHORTEST and depth < DEEPEST)):
            segments.append(range(first + done, first + stop))
            parents.append(parent)
            for other in order[low + 1 : high]:
                sources[offsets[other] + done : offsets[other] + stop] = np.arange(first + done, first + stop)
            done, parent, depth = stop, len(segments) - 1, depth + 1
        if not is_leaf:
            forks = [low, *(low + 1 + np.flatnonzero(common[low : high - 1] == stop)).tolist(), high]
            waiting += reversed([(a, b, done, parent, depth) for a, b in pairwise(forks)])
    lengths = list(map(len, segments))
    if sum(lengths) > (1 - LEAST_SAVING) * len(span):
        return None
    return Tree(lengths, parents, np.concatenate([np.arange(run.start, run.stop) for run in segments]), sources)
