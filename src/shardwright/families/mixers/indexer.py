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
    """Returns the keys (1, T', K) that each query attends to, as tokens of the joined documents or -1.

    In the sampler they are positions in the query's own sequence.
    """
    if args:
        raise ShardwrightError(UNKNOWN)
    hidden = kwargs["hidden_states"][0]
    try:
        _with_keys(_leave, partial(forward, module, **kwargs))
        raise ShardwrightError(UNKNOWN)
    except EarlyExit as reached:
        small = reached.args[0][0]
    past, length, device = current().past, len(hidden), hidden.device
    runs = _runs(hidden, small) if past is None else [(rows, keys, 0) for rows, keys in past.history(small)]
    pairs, tiles = TILE_PAIRS.get(devices.kind(device), ACCELERATOR_TILE_PAIRS), []
    for run, keys, start in runs:
        height = max(16, pairs // len(keys))
        for slots in (run[top : top + height] for top in range(0, len(run), height)):
            tiles.append((slots, keys[: len(keys) - run.stop + slots.stop], start))
    # Its mask is the count of tokens before each.
    counts = torch.arange(max((len(keys) for _, keys, _ in runs), default=1) + 1, device=device)

    def score(slots: range, keys: Tensor) -> Tensor:
        given = {name: _cut(value, slots, length) for name, value in kwargs.items()}
        given["attention_mask"] = counts[: len(keys) + 1]
        return _with_keys(lambda _: keys[None], partial(forward, module, **given))

    blank = score(range(1), small[:1])  # a rank that has only padding must know the shape too
    chosen = blank.new_full((1, length, *blank.shape[2:]), -1)
    for slots, keys, start in worth_running(tiles, hidden):
        found = score(slots, keys)
        chosen[:, slots.start : slots.stop] = torch.where(found < 0, -1, found + start)
    return chosen


def _runs(hidden: Tensor, small: Tensor) -> list[tuple[range, Tensor, int]]:
    """This rank's runs of consecutive tokens, each with its document's keys up to its end, and the document's start."""
    tokens = current().tokens(hidden)
    keys, held, runs = tokens.gather(small), tokens.held[tokens.group.index], tokens.runs(tokens.group.index)
    starts = [int(tokens.start_of(held[run.start])) for run in runs]
    return [(run, keys[start : int(held[run[-1]]) + 1], start) for run, start in zip(runs, starts, strict=True)]
