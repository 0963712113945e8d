"""Cuts a length into pieces, one for each rank."""

from collections.abc import Sequence
from typing import TypeVar

from torch import Tensor

T = TypeVar("T")


def chunk(length: int, parts: int, index: int) -> range:
    """Returns a shard's range as DTensor's `Shard` cuts them: rounded up, so the last ones may be short or empty."""
    step = -(-length // parts)
    return range(min(index * step, length), min((index + 1) * step, length))


def share(length: int, parts: int, index: int) -> range:
    """Returns one of `parts` ranges whose sizes differ by at most one. The first is never empty."""
    return range(-(-length * index // parts), -(-length * (index + 1) // parts))


def pick(x: Tensor, dim: int, part: range) -> Tensor:
    """Returns the view of `x` that has the indices `part` along `dim`."""
    return x.narrow(dim, part.start, len(part))


def worth_running(parts: Sequence[T], like: Tensor) -> Sequence[T]:
    """Returns a loop's parts, or in a dry run on meta only the first and last few, which show the peak of all."""
    return [*parts[:2], *parts[-2:]] if like.is_meta and len(parts) > 16 else parts
