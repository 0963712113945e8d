"""Patches the functions that mix tokens in a model's own modules, while it runs on a row of packed documents.

Each patch is called with the function that it replaces, then with that one's arguments. The probes test the result.
"""

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial, wraps
from inspect import signature
from typing import Any

import torch
from torch import nn

from shardwright.families import attention
from shardwright.families.context import ForwardContext, Mode, Row, current
from shardwright.families.faster import functions
from shardwright.families.mixers import convolution, indexer, recurrence
from shardwright.families.spec import ModelSpec

Place = tuple[Any, str]
# By the name of a global in a family's modeling module.
MIXING: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": convolution.convolve,
    "torch_chunk_gated_delta_rule": partial(recurrence.scan, recurrence.DELTA_RULE),
    "chunk_kimi_delta_attention": partial(recurrence.scan, recurrence.DELTA_RULE),
    "mamba2_chunk_scan": partial(recurrence.scan, recurrence.MAMBA_2),
    "mamba_selective_scan": partial(recurrence.scan, recurrence.MAMBA_1),
}
OTHERS: dict[str, Callable[..., Any]] = {
    # These do a whole layer at once, past any adapter. Given None, the layer calls the kernels above instead.
    "mamba2_split_conv1d_scan_combined": lambda *_, **__: None,
    "mamba_inner_fn": lambda *_, **__: None,
    # A packed row has no padding, and looking for some would make the host wait.
    "create_recurrent_attention_mask": lambda *_, **__: None,
    "apply_mask_to_padding_states": lambda _, hidden_states, *__, **___: hidden_states,
    "create_chunked_causal_mask": attention.chunked_mask,
    "prepare_indexer_keys": indexer.prepare,
    "prepare_compression_groups": indexer.prepare,
    "build_attention_mask_from_topk": indexer.mask,
}
# These mix no tokens, and are there for speed alone.
FASTER: dict[str, Callable[..., Any]] = {"apply_rotary_pos_emb": functions.rotary}

_lock, _users = threading.Lock(), Counter[Place]()
_originals: dict[Place, Any] = {}


@cache
def _places(classes: frozenset[type]) -> dict[Place, Callable[..., Any]]:
    found: dict[Place, Callable[..., Any]] = {}
    for kind in classes:
        module = sys.modules.get(kind.__module__)
        found |= {(module, name): ours for name, ours in (MIXING | OTHERS | FASTER).items() if hasattr(module, name)}
        prepares = any(ours is indexer.prepare and hasattr(module, name) for name, ours in OTHERS.items())
        if prepares and "forward" in vars(kind) and kind.__name__.endswith("Indexer"):
            found[kind, "forward"] = indexer.choose
        elif kind.__name__ == "Llama4TextAttention":
            found[kind, "forward"] = attention.with_true_positions
        elif issubclass(kind, nn.Embedding) and "position_ids" in signature(kind.forward).parameters:
            found[kind, "forward"] = attention.at_true_positions
    return found


def follows_prefix_trees(spec: ModelSpec) -> bool:
    """Returns whether all of the model's layers can go on from a shared prefix. Indexers and chunks cannot."""
    unable = indexer.choose, attention.with_true_positions
    is_chunked = getattr(spec.config, "attention_chunk_size", None)
    return not is_chunked and not any(ours in unable for ours in _places(spec.classes).values())


@cache  # so that a compiled block meets the same function each time
def _switch(name: str, own: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    @wraps(own, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        if (context := current()).row is None:
            return own(*args, **kwargs)
        context.calls[name] += 1
        return ours(own, *args, **kwargs)

    @wraps(own, updated=())
    def unless_compiled(*args: Any, **kwargs: Any) -> Any:
        return own(*args, **kwargs) if torch.compiler.is_compiling() else run(*args, **kwargs)

    return unless_compiled if name in FASTER else run


@contextmanager
def running(context: ForwardContext) -> Iterator[ForwardContext]:
    """Enters a forward context, and if it has a packed row, patches the model's modules for as long."""
    places = _places(context.spec.classes) if context.spec and context.row else {}
    with _lock:
        for place, ours in places.items():
            if not _users[place]:
                _originals[place] = getattr(*place)
                setattr(*place, _switch(place[1], _originals[place], ours))
            _users[place] += 1
    try:
        with context.entered():
            yield context
    finally:
        with _lock:
            for place in places:
                _users[place] -= 1
                if not _users[place]:
                    setattr(*place, _originals.pop(place))


def using_row(spec: ModelSpec, row: Row | None) -> AbstractContextManager[ForwardContext]:
    """Runs a model that has no layout on one row of packed documents, or with None on ordinary rows."""
    return running(ForwardContext(Mode.TRAIN, spec, row))


def mixing_calls() -> int:
    """Returns how many convolutions and scans the running forward has sent our way so far."""
    return sum(current().calls[name] for name in MIXING)
