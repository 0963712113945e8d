"""Cuts a length into pieces, one for each rank."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

T = TypeVar("T")


def chunk(length: int, parts: int, index: int) -> range:
    """One piece as DTensor's `Shard` cuts them: equal and rounded up, so the last ones may be short or empty."""
    step = -(-length // parts)
    return range(min(index * step, length), min((index + 1) * step, length))


def share(length: int, parts: int, index: int) -> range:
    """One of `parts` pieces whose sizes differ by at most one. The first is never empty."""
    return range(-(-length * index // parts), -(-length * (index + 1) // parts))


def pick(x: Tensor, dim: int, part: range) -> Tensor:
    return x.narrow(dim, part.start, len(part))


def worth_running(parts: Sequence[T], like: Tensor) -> Sequence[T]:
    """All of a loop's parts. A rehearsal on meta learns the peak of many equal ones from a few."""
    return [*parts[:2], *parts[-2:]] if like.is_meta and len(parts) > 16 else parts
