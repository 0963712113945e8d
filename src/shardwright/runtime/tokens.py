"""Where the tokens of some packed documents are among a group of ranks, and the moves that put them in order.

Each rank has T' slots, which hold any of the N tokens, or padding. What is computed for padding means nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.runtime.comm import collectives, mappings
from shardwright.runtime.comm.collectives import ALONE, Group
from shardwright.runtime.memory.transfer import upload
from shardwright.runtime.partition import pick

Shares = Sequence[Sequence[range]]  # for each rank, the heads that it takes of each tensor


@dataclass(frozen=True)
class Halo:
    """The tokens of this rank whose predecessors are not simply in the slots before them."""

    slots: Tensor
    mask: Tensor  # (T',): true at those slots
    # From x (T', C) to x itself, and each one's predecessors and itself: (slots, reach + 1, C). The backward adds to
    # the first result's gradient in place, so pass that to one operator that makes a new gradient.
    fetch: Callable[[Tensor], tuple[Tensor, Tensor]]


class TokenPlacement:
    """The placement of packed documents' tokens on a group of ranks, with the collectives that reorder them.

    `held` is (ranks, T'): each slot's token among the joined documents, or -1 for padding.

    With `parents`, the documents are the segments of a tree of shared prefixes, depth first. Each goes on from its
    parent, unless that is -1.
    """

    def __init__(
        self, group: Group, held: np.ndarray, lengths: Sequence[int], device: torch.device, parents: Sequence[int] = ()
    ) -> None:
        self.parents = list(parents)
        self.group, self.held, self.lengths, self.device = group, held, list(lengths), device
        self.starts = np.cumsum([0, *lengths])
        flat = held.reshape(-1)
        self._where = np.empty(self.starts[-1], np.int64)  # each token's slot among all ranks'
        self._where[flat[flat >= 0]] = np.flatnonzero(flat >= 0)
        self._is_ordered = bool((self._where == np.arange(len(self._where))).all())
        self._halos: dict[int, Halo | None] = {}

    def start_of(self, tokens: np.ndarray) -> np.ndarray:
        """Returns the first token of each token's document."""
        return self.starts[np.searchsorted(self.starts, tokens, "right") - 1]

    @cached_property
    def _previous(self) -> np.ndarray:
        """(N + 1,): the token before each, or -1. The last entry is that of -1."""
        previous = np.append(np.arange(-1, self.starts[-1] - 1), -1)
        parents = np.array(self.parents or [-1] * len(self.lengths))
        previous[self.starts[:-1]] = self.starts[parents + 1] - 1
        return previous

    @cached_property
    def unshared(self) -> tuple["TokenPlacement", Tensor, Tensor]:
        """The tree as whole documents on one rank: those, each of their tokens among ours, and one of them for ours."""
        paths: list[np.ndarray] = []
        for index, parent in enumerate(self.parents):
            own = np.arange(*self.starts[index : index + 2])
            paths.append(own if parent < 0 else np.concatenate([paths[parent], own]))
        leaves = [path for index, path in enumerate(paths) if index not in self.parents]
        copies = np.concatenate(leaves)
        whole = TokenPlacement(ALONE, np.arange(len(copies))[None], list(map(len, leaves)), self.device)
        return whole, upload(copies, self.device), upload(np.unique(copies, return_index=True)[1], self.device)

    @cached_property
    def levels(self) -> list[tuple[list[int], "TokenPlacement"]]:
        """The tree's segments by their depth, from the roots: their indices, and those segments alone on one rank."""
        found, level = [], [-1]
        while level := [index for index, parent in enumerate(self.parents) if parent in level]:
            lengths = [self.lengths[index] for index in level]
            found.append((level, TokenPlacement(ALONE, np.arange(sum(lengths))[None], lengths, self.device)))
        return found

    @cached_property
    def positions(self) -> Tensor:
        """(T',): the position of each of this rank's tokens in its document."""
        assert not self.parents
        mine = self.held[self.group.index].clip(0)
        return upload(mine - self.start_of(mine), self.device)

    @cached_property
    def cu_seqlens(self) -> Tensor:
        """The offsets of the documents, as flash attention's `cu_seqlens`."""
        return upload(self.starts, self.device)

    @cached_property
    def cu_seqlens_on_host(self) -> Tensor:
        """The same on the host. It is made once, since fla remembers what it derives from a tensor by its identity."""
        return torch.from_numpy(self.starts)

    @cached_property
    def documents(self) -> Tensor:
        """(N,): the index of each token's document, as Mamba's `seq_idx`."""
        return upload(np.repeat(np.arange(len(self.lengths), dtype=np.int32), self.lengths), self.device)

    def runs(self, rank: int) -> list[range]:
        """Splits a rank's slots into runs that hold consecutive tokens of one document."""
        held = self.held[rank]
        firsts = self._where[self.starts[:-1]] - rank * len(held)
        breaks = np.flatnonzero((np.diff(held) != (held[:-1] >= 0)) | ((held[:-1] < 0) != (held[1:] < 0))) + 1
        edges = np.unique([0, *breaks, *firsts[(firsts >= 0) & (firsts < len(held))], len(held)]).tolist()
        return [range(a, b) for a, b in pairwise(edges) if held[a] >= 0]

    @cached_property
    def _where_on_device(self) -> Tensor:
        return upload(self._where, self.device)

    @cached_property
    def _mine_on_device(self) -> Tensor:
        return upload(self.held[self.group.index].clip(0), self.device)

    def _in_order(self, x: Tensor) -> Tensor:
        """All ranks' slots to (N, ...)."""
        return x[: len(self._where)] if self._is_ordered else x.index_select(0, self._where_on_device)

    def _in_slots(self, x: Tensor) -> Tensor:
        if self._is_ordered and len(x) == self.held.size:
            return x
        slots = (x.new_empty if len(x) == self.held.size else x.new_zeros)(self.held.size, *x.shape[1:])
        return slots.index_copy_(0, self._where_on_device, x)

    def gather(self, x: Tensor) -> Tensor:
        """All-gathers the tokens in order, from (T', ...) to (N, ...), for work of which each rank keeps a part."""
        return self._in_order(mappings.all_gather_sequence(x.reshape(len(x), -1), self.group)).view(-1, *x.shape[1:])

    def own(self, x: Tensor) -> Tensor:
        """Selects this rank's tokens, from (N, ...) to (T', ...)."""
        return x.index_select(0, self._mine_on_device)

    def to_heads(self, tensors: Sequence[Tensor], shares: Shares) -> Sequence[Tensor]:
        """Trades tokens for heads as Ulysses does, from (T', H, F) to (N, H', F).

        It takes one all-to-all for each dtype. Ranks may share heads.
        """
        if self.group.size == 1 and self._is_ordered and self.held.size == len(self._where):
            return tensors
        heads = [x.shape[1] for x in tensors]
        return _Moved.apply(partial(self._to_heads, shares), partial(self._from_heads, shares, heads), *tensors)

    def from_heads(self, x: Tensor, shares: Sequence[range]) -> Tensor:
        """Trades heads back for tokens, from (N, H', F) to (T', H, F)."""
        if self.group.size == 1 and self._is_ordered and self.held.size == len(self._where):
            return x
        nested = [[part] for part in shares]
        return _Moved.apply(partial(self._from_heads, nested, [shares[-1].stop]), partial(self._to_heads, nested), x)[0]

    def _all_to_all(self, flat: Tensor, out: list[int], back: list[int]) -> Tensor:
        return flat if self.group.size == 1 else collectives.all_to_all(flat, out, back, self.group).wait()

    def _to_heads(self, shares: Shares, *tensors: Tensor) -> list[Tensor]:
        found, slots = {}, self.held.shape[1]
        for members, widths in _messages(shares, tensors):
            sizes, mine = [slots * sum(row) for row in widths], widths[self.group.index]
            flat = tensors[members[0]].new_empty(sum(sizes))
            for block, parts, row in zip(flat.split(sizes), shares, widths, strict=True):
                for columns, index in zip(block.view(slots, sum(row)).split(row, 1), members, strict=True):
                    source = pick(tensors[index], 1, parts[index])
                    columns.view(source.shape).copy_(source)
            arrived = self._all_to_all(flat, sizes, [slots * sum(mine)] * self.group.size)
            ordered = self._in_order(arrived.view(self.held.size, sum(mine)))
            for columns, index in zip(ordered.split(mine, 1), members, strict=True):
                found[index] = columns.view(len(ordered), len(shares[self.group.index][index]), tensors[index].shape[2])
        return [found[index] for index in range(len(tensors))]

    def _from_heads(self, shares: Shares, heads: list[int], *tensors: Tensor) -> list[Tensor]:
        slots = self.held.shape[1]
        shared = [sum(len(parts[index]) for parts in shares) > count for index, count in enumerate(heads)]
        found = [
            (x.new_zeros if summed else x.new_empty)(slots, count, x.shape[2])
            for x, count, summed in zip(tensors, heads, shared, strict=True)
        ]
        for members, widths in _messages(shares, tensors):
            sizes, rows = [slots * sum(row) for row in widths], [tensors[index].flatten(1) for index in members]
            flat = self._in_slots(torch.cat(rows, 1) if len(rows) > 1 else rows[0]).reshape(-1)
            arrived = self._all_to_all(flat, [sizes[self.group.index]] * self.group.size, sizes)
            for block, parts, row in zip(arrived.split(sizes), shares, widths, strict=True):
                for columns, index in zip(block.view(slots, sum(row)).split(row, 1), members, strict=True):
                    target = pick(found[index], 1, parts[index])
                    (target.add_ if shared[index] else target.copy_)(columns.view(target.shape))
        return found

    def halo(self, reach: int) -> Halo | None:
        """Plans the halo exchange for work that looks `reach` tokens back, such as a causal convolution.

        That work sees zeros before a document. Returns None if no rank has a halo.
        """
        if reach not in self._halos:
            self._halos[reach] = self._halo(reach)
        return self._halos[reach]

    def _windows(self, rank: int, reach: int) -> tuple[np.ndarray, np.ndarray]:
        """A rank's slots in the halo, and for each the slots among all ranks' that it looks at; -1 for a zero."""
        held = self.held[rank]
        runs = [run for run in self.runs(rank) if run.start or self._previous[held[0]] >= 0]
        slots = np.array([slot for run in runs for slot in run[:reach]], np.int64)
        columns = [held[slots]]
        for _ in range(reach):
            columns.insert(0, self._previous[columns[0]])
        tokens = np.stack(columns, 1)
        return slots, np.where(tokens >= 0, self._where[tokens.clip(0)], -1)

    def _halo(self, reach: int) -> Halo | None:
        group, length = self.group, self.held.shape[1]
        every = [self._windows(rank, reach) for rank in range(group.size)]
        if not any(len(slots) for slots, _ in every):
            return None
        # Each rank sends itself what it needs too, so that the backward touches the whole row once.
        needs = [np.unique(windows[windows >= 0]) for _, windows in every]
        sent = [need[need // length == group.index] % length for need in needs]
        coming = np.bincount(needs[group.index] // length, minlength=group.size).tolist()
        slots, windows = every[group.index]
        places = np.where(windows >= 0, np.searchsorted(needs[group.index], windows), sum(coming))
        taken, placed = upload(np.concatenate(sent), self.device), upload(places.reshape(-1), self.device)

        def fetch(x: Tensor) -> tuple[Tensor, Tensor]:
            x, rows = _Taken.apply(x, taken)
            if group.size > 1:
                rows = mappings.AllToAll(rows, list(map(len, sent)), coming, group).wait()
            rows = torch.cat([rows, rows.new_zeros(1, x.shape[1])])
            return x, rows.index_select(0, placed).view(len(slots), reach + 1, x.shape[1])

        return Halo(upload(slots, self.device), upload(np.isin(np.arange(length), slots), self.device), fetch)


def _messages(shares: Shares, tensors: Sequence[Tensor]) -> list[tuple[list[int], list[list[int]]]]:
    """For each type: which tensors have it, and for each rank their widths in a row of its message."""
    kinds = dict.fromkeys(x.dtype for x in tensors)
    groups = [[index for index, x in enumerate(tensors) if x.dtype == dtype] for dtype in kinds]
    return [(one, [[len(parts[i]) * tensors[i].shape[2] for i in one] for parts in shares]) for one in groups]


class _Taken(torch.autograd.Function):
    """A tensor and a few of its rows. Autograd would spread their gradient over zeros, and add two whole tensors."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        ctx.rows = rows
        return x.detach(), x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, of_rows: Tensor) -> tuple[Tensor, None]:
        return grad.index_add_(0, ctx.rows, of_rows), None


class _Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, there: Callable[..., Any], back: Callable[..., Any], *tensors: Tensor) -> Any:
        ctx.back = back
        return tuple(x.detach() for x in there(*tensors))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        return None, None, *ctx.back(*grads)
