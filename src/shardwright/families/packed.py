"""The scope in which a stock model takes one row of packed documents, of which other ranks may hold parts.

Inside it, the functions in which the model's tokens meet are ours. To any other thread they are still the model's own.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from shardwright.families import internals
from shardwright.kernels.attention.geometry import Pattern
from shardwright.kernels.attention.tiled import Softmax
from shardwright.runtime.tokens import Tokens


class Row(Protocol):
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, pattern: Pattern, softmax: Softmax
    ) -> Tensor:
        """Attention. q and the output are (T', H, D), and k and v (T', G, D)."""

    def tokens(self, x: Tensor) -> Tokens:
        """Which tokens the rows of x (T', ...) are, on this rank and on the others."""


@dataclass(frozen=True)
class Scope:
    row: Row
    config: Any
    own_attention: str  # the implementation that the config names outside
    calls: Counter[str] = field(default_factory=Counter)  # of attention, and of each function that stands in


_current: ContextVar[Scope | None] = ContextVar("packed", default=None)  # carries it across the model's own forward
current: Callable[[], Scope | None] = _current.get


def is_packed() -> bool:
    return current() is not None


def scope() -> Scope:
    found = current()
    assert found is not None
    return found


@contextmanager
def entered(config: Any, attention: str, new: Scope | None) -> Iterator[None]:
    before, token = internals.attention_name(config), _current.set(new)
    internals.set_attention(config, attention)
    try:
        yield
    finally:
        internals.set_attention(config, before)
        _current.reset(token)


@contextmanager
def unpacked() -> Iterator[None]:
    """Inside a scope, lets the model's code run as it is again."""
    with entered(scope().config, scope().own_attention, None):
        yield
