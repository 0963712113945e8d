"""Collectives with their backward, named as in Megatron's `mappings`.

A tensor is *whole* when all ranks hold the same value and the same, complete gradient. It is *partial* when the
true value, or the true gradient, is the sum over ranks.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwright.runtime import private
from shardwright.runtime.comm import collectives
from shardwright.runtime.comm.collectives import Group, Pending

Move = Callable[[Tensor], Tensor]


class _Paired(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Move, back: Move) -> Tensor:
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.back(grad), None, None


@private.outside_graphs
def _paired(
    x: Tensor, group: Group, there: Callable[[Tensor, Group], Tensor], back: Callable[[Tensor, Group], Tensor]
) -> Tensor:
    if group.size == 1:
        return x
    return _Paired.apply(x, lambda t: there(t, group), lambda t: back(t, group))


def scale_gradient(x: Tensor, factor: float) -> Tensor:
    """Returns `x`, and multiplies its gradient by `factor`. Summed over ranks, that makes an average."""
    return _Paired.apply(x, lambda t: t.view_as(t), lambda grad: grad * factor)


def _same(x: Tensor, group: Group) -> Tensor:
    return x.view_as(x)


def _sum(x: Tensor, group: Group) -> Tensor:
    return collectives.all_reduce(x.clone(memory_format=torch.contiguous_format), group).wait()


def _join(x: Tensor, group: Group) -> Tensor:
    return collectives.all_gather(x, group).movedim(0, -3).flatten(-3, -2).detach()


def _sum_pieces(x: Tensor, group: Group) -> Tensor:
    return collectives.reduce_scatter(x.unflatten(-2, (group.size, -1)).movedim(-3, 0), group).wait()


def _piece(x: Tensor, group: Group) -> Tensor:
    return x.chunk(group.size, -2)[group.index].clone()


def copy_to_tensor_parallel(x: Tensor, group: Group) -> Tensor:
    """Hands a whole tensor to work that each rank does a part of (Megatron's f)."""
    return _paired(x, group, _same, _sum)


def reduce_from_tensor_parallel(x: Tensor, group: Group) -> Tensor:
    """Makes a partial tensor whole (Megatron's g)."""
    return _paired(x, group, _sum, _same)


def all_gather_sequence(x: Tensor, group: Group) -> Tensor:
    """All-gathers along the sequence, from (T', C) to (T, C). The backward is a reduce-scatter."""
    return _paired(x, group, _join, _sum_pieces)


def reduce_scatter_sequence(x: Tensor, group: Group) -> Tensor:
    """Reduce-scatters along the sequence, from a partial (T, C) to (T', C). The backward is an all-gather."""
    return _paired(x, group, _sum_pieces, _join)


def scatter_to_sequence_parallel(x: Tensor, group: Group) -> Tensor:
    """Keeps this rank's shard of the sequence, from a whole (T, C) to (T', C). The backward is an all-gather."""
    return _paired(x, group, _piece, _join)


def gather_from_sequence_parallel(x: Tensor, group: Group) -> Tensor:
    """All-gathers along the sequence, from (T', C) to a whole (T, C). The backward keeps this rank's shard."""
    return _paired(x, group, _join, _piece)


@private.outside_graphs
def exchange(pieces: Sequence[Tensor], shapes: Sequence[Sequence[int]], group: Group) -> list[Tensor]:
    """Sends `pieces[i]` to rank i, and returns what arrives, which from rank i has `shapes[i]`. Sizes may differ."""
    out, back = [piece.numel() for piece in pieces], [math.prod(shape) for shape in shapes]
    arrived = _Paired.apply(
        torch.cat([piece.reshape(-1) for piece in pieces]),
        lambda flat: collectives.all_to_all(flat, out, back, group).wait(),
        lambda flat: collectives.all_to_all(flat, back, out, group).wait(),
    )
    return [flat.view(*shape) for flat, shape in zip(arrived.split(back), shapes, strict=True)]


class AllToAll:
    """An asynchronous all-to-all of consecutive runs of rows, with a backward.

    Work between its making and `wait` overlaps with it, in both directions.
    """

    def __init__(self, rows: Tensor, counts_out: list[int], counts_in: list[int], group: Group) -> None:
        width, flying = rows.shape[1], list[Pending[Tensor]]()

        def start(sending: list[int], coming: list[int], x: Tensor) -> Tensor:
            sizes = ([count * width for count in counts] for counts in (sending, coming))
            flying.append(collectives.all_to_all(x.reshape(-1), *sizes, group))  # type: ignore[call-arg, arg-type]
            return x.new_empty(0)

        def finish(_: Tensor) -> Tensor:
            return flying.pop().wait().view(-1, width).detach()

        self._moves = finish, partial(start, counts_in, counts_out)
        self._token = _Paired.apply(rows, partial(start, counts_out, counts_in), finish)

    def wait(self) -> Tensor:
        """Returns the rows that have arrived."""
        return _Paired.apply(self._token, *self._moves)
