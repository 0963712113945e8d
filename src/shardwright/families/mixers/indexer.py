"""Attention whose keys an indexer chooses (DeepSeek's DSA, Qwen's QSA), without length-by-length scores or masks.

The family's own indexer runs twice. The first run stops where it has each token's small key, and those are gathered.
Then it scores a tile of this rank's queries at a time, against the keys of their document up to that tile.
"""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.families.attention import Mask
from shardwright.families.context import current
from shardwright.families.hooks import EarlyExit
from shardwright.runtime import devices
from shardwright.runtime.partition import pick, worth_running

# Pairs of a query and a key in a tile. Each has a score for each of the indexer's heads, of which there are up to 64.
TILE_PAIRS = {"cpu": 1 << 17}
ACCELERATOR_TILE_PAIRS = 1 << 22
UNKNOWN = "its indexer is of a kind that we do not know"
_keys: ContextVar[Callable[[Tensor], Tensor]] = ContextVar("keys")  # from those of the tokens that the indexer is given


def prepare(own: Callable[..., Any], states: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Calls the family's function that prepares an indexer's keys, with the keys that `choose` has set."""
    return own(_keys.get(lambda same: same)(states), *args, **kwargs)


def _leave(states: Tensor) -> Tensor:
    raise EarlyExit(states)


def _with_keys(keys: Callable[[Tensor], Tensor], run: Callable[[], Tensor]) -> Tensor:
    (variables := copy_context()).run(_keys.set, keys)
    return variables.run(run)


def mask(_: Any, config: Any, topk_indices: Tensor, **__: Any) -> Mask:
    """Returns the indexer's choice as a `Mask`, in place of a dense mask."""
    return Mask(keys=topk_indices[0], known=topk_indices.ndim == 3)


def _cut(value: Any, slots: range, length: int) -> Any:
    if isinstance(value, tuple):
        return tuple(_cut(part, slots, length) for part in value)
    return pick(value, 1, slots) if isinstance(value, Tensor) and value.shape[:2] == (1, length) else value


@torch.no_grad()
def choose(forward: Callable[..., Tensor], module: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Returns the keys (1, T', K) that each query attends to, as tokens of the joined documents or -1."""
    if args:
        raise ShardwrightError(UNKNOWN)
    hidden = kwargs["hidden_states"][0]
    tokens, length, device = current().tokens(hidden), len(hidden), hidden.device
    try:
        _with_keys(_leave, partial(forward, module, **kwargs))
        raise ShardwrightError(UNKNOWN)
    except EarlyExit as reached:
        keys = tokens.gather(reached.args[0][0])[None]
    held, pairs = tokens.held[tokens.group.index], TILE_PAIRS.get(devices.kind(device), ACCELERATOR_TILE_PAIRS)
    counts = torch.arange(max(tokens.lengths) + 1, device=device)  # its mask is the count of tokens before each
    tiles = []
    for run in tokens.runs(tokens.group.index):
        start = int(tokens.start_of(held[run.start]))
        height = max(16, pairs // (int(held[run[-1]]) + 1 - start))
        for slots in (run[top : top + height] for top in range(0, len(run), height)):
            tiles.append((slots, start, int(held[slots[-1]]) + 1))

    def score(slots: range, start: int, stop: int) -> Tensor:
        given = {name: _cut(value, slots, length) for name, value in kwargs.items()}
        given["attention_mask"] = counts[: stop - start + 1]
        return _with_keys(lambda _: keys[:, start:stop], partial(forward, module, **given))

    blank = score(range(1), 0, 1)  # a rank that has only padding must know the shape too
    chosen = blank.new_full((1, length, *blank.shape[2:]), -1)
    for slots, start, stop in worth_running(tiles, hidden):
        found = score(slots, start, stop)
        chosen[:, slots.start : slots.stop] = torch.where(found < 0, -1, found + start)
    return chosen
