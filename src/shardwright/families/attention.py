"""The function that we register with transformers' `AttentionInterface`. It is on only while we run the model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface

from shardwright.errors import ShardwrightError
from shardwright.families.attention_heads import Heads
from shardwright.families.context import ATTENTION, current
from shardwright.kernels.attention.geometry import Pattern
from shardwright.kernels.attention.tiled import Softmax
from shardwright.runtime.partition import pick

# On an attention module that holds all heads: the output columns that this rank needs, the count of all columns,
# and what to put in the others.
OWN_COLUMNS = "_shardwright_columns"


@dataclass(frozen=True)
class Mask(Pattern):
    """Takes the place of the (L, L) attention mask. Some families state their window here and nowhere else."""

    known: bool = True  # models also make masks that none of their layers uses

    def __getitem__(self, index: Any) -> "Mask":
        """Gemma 4 takes the rows of the tokens whose logits are wanted, which in a step are all."""
        if isinstance(index, tuple) and all(part in (slice(None), slice(0, None)) for part in index):
            return self
        raise TypeError("a part of a Mask was asked for")

    def to(self, *_: Any, **__: Any) -> "Mask":
        """Returns itself, for a model that moves its mask to a device."""
        return self


def _mask(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> Mask:
    """Reads the window off a few rows of the model's own mask function."""
    span = local_size or 64
    queries = torch.tensor([0, 1, span - 1, span, span + 1, 2 * span + 1], device="cpu")[:, None]
    keys = torch.tensor([0, 1, 2, span - 1, span, span + 1, span + 2, 2 * span + 1, 2 * span + 2], device="cpu")
    expected = (keys <= queries) & (queries - keys < (local_size or 4 * span))
    zero = torch.zeros((), dtype=torch.long, device="cpu")
    found = mask_function(zero, zero, queries, keys).cpu().expand_as(expected)
    return Mask(local_size, known=torch.equal(found, expected))


def chunked_mask(_: Any, config: Any, **__: Any) -> Mask:
    """Returns the `Mask` of chunked attention, in which a token sees only its own chunk of positions."""
    return Mask(chunk=config.attention_chunk_size)


def with_true_positions(forward: Callable[..., Any], module: Any, hidden_states: Tensor, **kwargs: Any) -> Any:
    """Runs Llama 4's attention with each token's position in its own document.

    It scales a query by its place in the row plus the cache's length, so a fake cache makes up the difference.
    """
    positions = current().positions(hidden_states[0])
    offsets = positions - torch.arange(len(positions), device=positions.device)
    cache = SimpleNamespace(get_seq_length=lambda *_: offsets, update=lambda k, v, *_, **__: (k, v))
    return forward(module, hidden_states, **kwargs | {"cache" if "cache" in kwargs else "past_key_values": cache})


def at_true_positions(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Looks up a table of positions. BART and its kin give it their own count of the row's tokens, as one vector."""
    if (counted := kwargs.get("position_ids")) is not None and counted.ndim == 1:
        given = current().inputs.get("position_ids")  # which also knows of shared prefixes
        kwargs["position_ids"] = current().positions(counted) if given is None else given[0]
    return forward(*args, **kwargs)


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
    if not isinstance(attention_mask, Mask) or query.shape[0] != 1:
        raise ShardwrightError("it builds its own attention mask")
    if not attention_mask.known:
        raise ShardwrightError("its attention mask is neither causal nor a sliding window")
    softmax = Softmax(query.shape[-1] ** -0.5 if scaling is None else scaling, softcap, dropout)
    # Latent attention has values narrower than its keys; the kernels want one width.
    width = max(query.shape[-1], value.shape[-1])
    q, k, v = (x.squeeze(0).transpose(0, 1) for x in (query, key, value))
    q, k = (x if x.dtype == v.dtype else x.to(v.dtype) for x in (q, k))
    q, k, v = (x if x.shape[-1] == width else pad(x, (0, width - x.shape[-1])) for x in (q, k, v))
    own = None
    if OWN_COLUMNS in vars(module):
        columns, total, blank = getattr(module, OWN_COLUMNS)
        own = range(columns.start * q.shape[1] // total, -(-columns.stop * q.shape[1] // total))
        heads = Heads(own, q.shape[1] // k.shape[1])
        q, k, v = pick(q, 1, own), heads.even_out(pick(k, 1, heads.kv)), heads.even_out(pick(v, 1, heads.kv))
        s_aux = None if s_aux is None else pick(s_aux, 0, own)
    context = current()
    assert context.row is not None
    if context.both_ways[attention_mask.window is not None]:
        attention_mask = replace(attention_mask, ahead=True)
    out = context.row(q, k, v, s_aux, attention_mask, softmax)
    context.calls["attention"] += 1
    if own is not None:
        out = pad(out, (0, 0, own.start, query.shape[1] - own.stop), value=blank)
    return (out if width == value.shape[-1] else out[..., : value.shape[-1]].contiguous())[None], None


AttentionInterface.register(ATTENTION, torch.compiler.disable(_attention))
AttentionMaskInterface.register(ATTENTION, _mask)
