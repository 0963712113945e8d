"""Cuts a length into pieces, one for each rank."""

from torch import Tensor


def chunk(length: int, parts: int, index: int) -> range:
    """One piece as DTensor's `Shard` cuts them: equal and rounded up, so the last ones may be short or empty."""
    step = -(-length // parts)
    return range(min(index * step, length), min((index + 1) * step, length))


def share(length: int, parts: int, index: int) -> range:
    """One of `parts` pieces whose sizes differ by at most one. The first is never empty."""
    return range(-(-length * index // parts), -(-length * (index + 1) // parts))


def pick(x: Tensor, dim: int, part: range) -> Tensor:
    return x.narrow(dim, part.start, len(part))
