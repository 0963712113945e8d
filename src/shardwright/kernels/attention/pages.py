"""The block table of one forward over a paged KV cache: where each sequence's keys are, and which a query sees.

A layer's keys are (pages, G, D, P) and its values (pages, G, P, D). A page holds up to P consecutive tokens of one
sequence. Any page may be part full, so a shared prefix can end at any token, and is never copied.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from shardwright.kernels.attention.geometry import Pattern
from shardwright.runtime.memory.transfer import upload

T = TypeVar("T")
UNUSED = (1 << 31) - 1  # the start of a table's entry that has no page


@dataclass(frozen=True)
class Sequences:
    """What the host knows of a forward's sequences. Chunks of prompts come first, then those that decode one token."""

    pages: np.ndarray  # (S, W)
    starts: np.ndarray  # (S, W + 1): the position of each page's first token
    positions: np.ndarray  # (T,)
    chunks: list[range]  # each one's tokens in the forward
    # Runs of the decoding sequences, each with the most pages that one of its sequences has.
    groups: list[tuple[range, int]]
    page: int  # P
    partial: int  # the most pages of one sequence that are part full

    @cached_property
    def fresh(self) -> int:
        """How many of the first chunks begin their sequences."""
        return sum(1 for _ in takewhile(lambda rows: not self.positions[rows.start], self.chunks))


@dataclass(frozen=True)
class BlockTable:
    """The sequences, with their arrays on the device. Decoding reads only those, so it can be replayed as a graph."""

    host: Sequences
    pages: Tensor
    starts: Tensor
    positions: Tensor
    _memo: dict[Hashable, Any] = field(default_factory=dict)

    @cached_property
    def prefilled(self) -> int:
        """How many tokens the chunks have."""
        return sum(map(len, self.host.chunks))

    def once(self, key: Hashable, make: Callable[[], T]) -> T:
        """Makes something at the first layer that asks, and gives the others the same."""
        if key not in self._memo:
            self._memo[key] = make()
        return self._memo[key]

    def lowest(self, pattern: Pattern) -> Tensor:
        """Returns the first position (T,) that each query sees."""

        def make() -> Tensor:
            low = self.positions - self.positions % (pattern.chunk or UNUSED)
            return low if pattern.window is None else torch.maximum(low, self.positions - (pattern.window - 1))

        return self.once(("lowest", pattern.window, pattern.chunk), make)

    def entries(self, sequences: slice | Tensor, positions: Tensor) -> Tensor:
        """Returns the entry of the table that holds one position of each of these sequences."""
        return torch.searchsorted(self.starts[sequences], positions[:, None].contiguous(), right=True)[:, 0] - 1

    def places(self, sequence: int, last: int) -> tuple[Tensor, Tensor]:
        """Returns the page, and the place in it, of each of a sequence's tokens up to the forward's token `last`."""

        def make() -> tuple[Tensor, Tensor]:
            positions, starts = np.arange(self.host.positions[last] + 1), self.host.starts[sequence]
            entries = np.searchsorted(starts, positions, "right") - 1
            both = upload(
                np.stack([self.host.pages[sequence, entries], positions - starts[entries]]), self.pages.device
            )
            return both[0], both[1]

        return self.once(("places", sequence), make)
