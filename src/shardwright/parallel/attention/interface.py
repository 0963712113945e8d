"""Our attention, as transformers calls it. It is switched on only while we run the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from shardwright.errors import ShardwrightError
from shardwright.parallel import ring, ulysses
from shardwright.parallel.attention.geometry import Zigzag
from shardwright.parallel.attention.kernels import Softmax
from shardwright.parallel.heads import Heads, pick
from shardwright.runtime import seeds
from shardwright.runtime.collectives import Group

NAME = "shardwright"
# On an attention module that holds all heads: the output columns that this rank needs, the count of all columns,
# and what to put in the others.
OWN_COLUMNS = "_shardwright_columns"


@dataclass(frozen=True)
class Stream:
    """One micro-batch of documents, joined in one row and spread over the sequence ranks."""

    zigzag: Zigzag
    ring: Group
    ulysses: Group
    rank: int = 0  # keeps dropout apart between ranks that share a random stream

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, window: int | None, softmax: Softmax
    ) -> Tensor:
        seed = seeds.derive(seeds.draw(), self.rank) if softmax.dropout else None
        around = ring.Ring(self.ring, self.zigzag, window, softmax, seed)
        return ulysses.attend(q, k, v, sinks, self.ulysses, partial(ring.attend, ring=around))


@dataclass(frozen=True)
class Mask:
    """Stands in for the length-by-length mask. Some families state their window here and nowhere else."""

    window: int | None


_stream: ContextVar[Stream] = ContextVar("stream")


def is_streaming() -> bool:
    return _stream.get(None) is not None


@contextmanager
def streaming(config: Any, stream: Stream | None) -> Iterator[None]:
    if stream is None:
        yield
        return
    before, token = config._attn_implementation, _stream.set(stream)
    config._attn_implementation = {"": NAME}
    try:
        yield
    finally:
        config._attn_implementation = {"": before}
        _stream.reset(token)


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    """Reads the window off a few rows of the model's own mask function, and refuses any other pattern."""
    span = local_size or 64
    queries = torch.tensor([0, 1, span - 1, span, span + 1, 2 * span + 1], device="cpu")[:, None]
    keys = torch.tensor([0, 1, 2, span - 1, span, span + 1, span + 2, 2 * span + 1, 2 * span + 2], device="cpu")
    expected = (keys <= queries) & (queries - keys < (local_size or 4 * span))
    zero = torch.zeros((), dtype=torch.long, device="cpu")
    if not torch.equal(mask_function(zero, zero, queries, keys).cpu().expand_as(expected), expected):
        raise ShardwrightError("its attention mask is neither causal nor a sliding window")
    return Mask(local_size)


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if not isinstance(attention_mask, Mask) or len(query) != 1:
        raise ShardwrightError("it builds its own attention mask")
    softmax = Softmax(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, dropout)
    # Latent attention has values narrower than its keys; the kernels want one width.
    width = max(query.shape[-1], value.shape[-1])
    q, k, v = (x.squeeze(0).transpose(0, 1).to(value.dtype) for x in (query, key, value))
    q, k, v = (x if x.shape[-1] == width else pad(x, (0, width - x.shape[-1])) for x in (q, k, v))
    own = None
    if hasattr(module, OWN_COLUMNS):
        columns, total, blank = getattr(module, OWN_COLUMNS)
        own = range(columns.start * q.shape[1] // total, -(-columns.stop * q.shape[1] // total))
        heads = Heads(own, q.shape[1] // k.shape[1])
        q, k, v = pick(q, 1, own), heads.even_out(pick(k, 1, heads.kv)), heads.even_out(pick(v, 1, heads.kv))
        s_aux = None if s_aux is None else pick(s_aux, 0, own)
    out = _stream.get().attend(q, k, v, s_aux, attention_mask.window, softmax)
    if own is not None:
        out = pad(out, (0, 0, own.start, query.shape[1] - own.stop), value=blank)
    return (out if width == value.shape[-1] else out[..., : value.shape[-1]].contiguous())[None], None


AttentionInterface.register(NAME, torch.compiler.disable(_attention))
AttentionMaskInterface.register(NAME, _mask)
