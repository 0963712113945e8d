"""The function that we register with transformers' `AttentionInterface`. It is on only while we run the model."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from shardwright.errors import ShardwrightError
from shardwright.families import internals
from shardwright.families.heads import Heads
from shardwright.kernels.attention.tiled import Softmax
from shardwright.runtime.partition import pick

NAME = "shardwright"
# On an attention module that holds all heads: the output columns that this rank needs, the count of all columns,
# and what to put in the others.
OWN_COLUMNS = "_shardwright_columns"


# (q, k, v, sinks, window, softmax) to the output. q and the output are (T', H, D), and k and v (T', G, D).
Attention = Callable[[Tensor, Tensor, Tensor, Tensor | None, int | None, Softmax], Tensor]


@dataclass(frozen=True)
class Mask:
    """Stands in for the length-by-length mask. Some families state their window here and nowhere else."""

    window: int | None

    def __getitem__(self, index: Any) -> "Mask":
        """Gemma 4 takes the rows of the tokens whose logits are wanted, which in a step are all."""
        if isinstance(index, tuple) and all(part in (slice(None), slice(0, None)) for part in index):
            return self
        raise TypeError("a part of a Mask was asked for")


_current: ContextVar[Attention] = ContextVar("attention")  # carries it across the model's own forward


def is_packed() -> bool:
    return _current.get(None) is not None


@contextmanager
def using_attention(config: Any, attention: Attention | None) -> Iterator[None]:
    """Inside, the model takes one row of packed documents. With None, nothing changes."""
    if attention is None:
        yield
        return
    before, token = internals.attention_name(config), _current.set(attention)
    internals.set_attention(config, NAME)
    try:
        yield
    finally:
        internals.set_attention(config, before)
        _current.reset(token)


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
    out = _current.get()(q, k, v, s_aux, attention_mask.window, softmax)
    if own is not None:
        out = pad(out, (0, 0, own.start, query.shape[1] - own.stop), value=blank)
    return (out if width == value.shape[-1] else out[..., : value.shape[-1]].contiguous())[None], None


AttentionInterface.register(NAME, torch.compiler.disable(_attention))
AttentionMaskInterface.register(NAME, _mask)
