"""All that one forward needs besides the model's own arguments."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from shardwright.parallel.activation.offload import ActivationOffloader
from shardwright.parallel.fsdp.unit import Prefetcher
from shardwright.parallel.sequence.attention import PackedAttention

Scope = Callable[[], AbstractContextManager[Any]]
# The model's inputs for each whole document, and a tensor with a row for each of this rank's slots.
Documents = tuple[list[dict[str, Tensor]], Tensor]


@dataclass
class ForwardContext:
    attention: PackedAttention | None  # None where the model runs its own, on padded rows
    lengths: np.ndarray | None  # of each slot's document, where the rotary frequencies depend on that
    prefetcher: Prefetcher
    documents: Documents | None = None  # where some layers run on the gathered sequence
    offloader: ActivationOffloader | None = None
    scopes: list[Scope] = field(default_factory=list)

    @contextmanager
    def scope(self, enter: Scope) -> Iterator[None]:
        """Enters a temporary change to the model, and lists it, so that a recomputation can enter it again."""
        self.scopes.append(enter)
        try:
            with enter():
                yield
        finally:
            self.scopes.pop()
