"""The forward context: what our attention, patches and hooks know about the forward that is running.

It is held in a context variable, because the model's own code stands between the caller and those functions. So each
thread has its own, and to any other thread the model runs as transformers wrote it.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from shardwright.families import internals
from shardwright.kernels.attention.geometry import Pattern
from shardwright.kernels.attention.tiled import Softmax
from shardwright.runtime.tokens import TokenPlacement

if TYPE_CHECKING:
    from shardwright.families.spec import ModelSpec

ATTENTION = "shardwright"  # our name in transformers' registry of attention functions
Scope = Callable[[], AbstractContextManager[Any]]


class Mode(Enum):
    """What a forward is for."""

    TRAIN = "train"  # whole documents with no KV cache, as in a training step; also when it is run without gradients
    PREFILL = "prefill"  # prompts, which may fill a KV cache. In the sampler, other sequences may decode beside them
    DECODE = "decode"  # one more token of each sequence, against a KV cache


class Row(Protocol):
    """One row of packed documents, of which other ranks may hold parts."""

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, pattern: Pattern, softmax: Softmax
    ) -> Tensor:
        """Computes attention within each document. q and the output are (T', H, D), and k and v (T', G, D)."""

    def tokens(self, x: Tensor) -> TokenPlacement:
        """Returns which tokens the rows of x (T', ...) are, on this rank and on the others."""


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence in a row, and the slots that its recurrent state is read from and left in."""

    rows: slice
    source: int  # 0, whose state is zeros, at the start of a sequence
    slot: int


class Past(Protocol):
    """What the sampler keeps of the tokens before a row's. The row has `chunks`, and then one token a sequence.

    A layer's tensor is known by the order of the calls in a forward.
    """

    positions: Tensor  # (T,)
    chunks: list[Chunk]
    decoding: slice  # of the row
    sources: Tensor  # as a chunk's, for each decoding token
    slots: Tensor

    def states(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns this call's recurrent states (slots, *shape)."""

    def history(self, x: Tensor) -> Iterator[tuple[range, Tensor]]:
        """Keeps x (T, F). Yields each sequence's rows, and what has been kept (L, F) of its tokens up to the last."""


@dataclass
class ForwardContext:
    """All that one forward needs besides the model's own arguments."""

    mode: Mode
    spec: "ModelSpec | None" = None
    row: Row | None = None  # None where the model runs its own attention, on padded rows
    lengths: np.ndarray | None = None  # of each slot's document, where the rotary frequencies depend on that
    past: Past | None = None  # in the sampler, whose row goes on from earlier ones
    inputs: Mapping[str, Any] = field(default_factory=dict)  # that the model was given with the row
    # Each of these four belongs to a module that imports this one.
    routing: Any = None  # `routing.Routing`, where the choice of experts is recorded or replayed
    records: Any = None  # `gathered.Records`, where some layers run on the gathered sequence
    prefetcher: Any = None  # `fsdp.unit.Prefetcher`, while a laid-out model gathers its weights
    offloader: Any = None  # `activation.offload.ActivationOffloader`
    both_ways: tuple[bool, bool] = (False, False)  # as in `Merge`, if the row has images
    own_attention: str = ""  # the implementation that the config names outside
    calls: Counter[str] = field(default_factory=Counter)  # of attention, and of each patched function
    scopes: list[Scope] = field(default_factory=list)

    @property
    def splits_tokens(self) -> bool:
        """Whether a layout may divide the tokens among its ranks. Otherwise each rank runs whole rows."""
        return self.mode is Mode.TRAIN and self.row is not None

    def tokens(self, x: Tensor) -> TokenPlacement:
        """Returns which tokens of the packed row the rows of x (T', ...) are."""
        assert self.row is not None
        return self.row.tokens(x)

    def positions(self, x: Tensor) -> Tensor:
        """Returns the position in its own document of each row of x (T', ...)."""
        return self.tokens(x).positions if self.past is None else self.past.positions

    @contextmanager
    def scope(self, enter: Scope) -> Iterator[None]:
        """Enters a temporary change to the model, and lists it, so that a recomputation can enter it again."""
        self.scopes.append(enter)
        try:
            with enter():
                yield
        finally:
            self.scopes.pop()

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Makes this the current context, and selects our attention if it has a row and the model's own if not."""
        assert self.spec is not None
        before, token = internals.attention_name(self.spec.config), _current.set(self)
        self.own_attention = self.own_attention or before
        if switches := (wanted := self.own_attention if self.row is None else ATTENTION) != before:
            internals.set_attention(self.spec.config, wanted)
        try:
            yield
        finally:
            if switches:
                internals.set_attention(self.spec.config, before)
            _current.reset(token)

    def on_whole_documents(self) -> AbstractContextManager[None]:
        """Lets the model's code run as it is for a while, within a forward of a packed row."""
        return replace(self, row=None, lengths=None, records=None).entered()


_OUTSIDE = ForwardContext(Mode.PREFILL)  # what a call that is none of ours sees
_current = ContextVar("forward", default=_OUTSIDE)
current: Callable[[], ForwardContext] = _current.get
