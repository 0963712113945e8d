"""Takes a tensor from one placement to another, a mesh axis at a time. `autoshard` prices these very steps.

A tensor that is replicated on every axis is a plain tensor. A gradient is always placed as its tensor is, with a
partial sum standing for a replica, so what the backward sends is known from the forward.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from shardwright.maps.format import Placements
from shardwright.runtime import private
from shardwright.runtime.comm import collectives, job


def settled(placements: Placements) -> Placements:
    return tuple(Replicate() if p.is_partial() else p for p in placements)


def steps(source: Placements, target: Placements) -> Iterator[tuple[int, Placement, Placement]]:
    """(axis, from, to). Shards of one dim nest in the axes' order: an inner one is undone before an outer changes."""
    now = list(source)
    for axis in reversed(range(len(now))):
        outer = any(a != b and now[axis] in (a, b) for a, b in zip(source[:axis], target, strict=False))
        if now[axis].is_shard() and (now[axis] != target[axis] or outer):
            yield axis, now[axis], Replicate()
            now[axis] = Replicate()
    yield from ((axis, a, b) for axis, (a, b) in enumerate(zip(now, target, strict=True)) if a != b)


def traffic(
    size: float, source: Placements, target: Placements, shape: Sequence[int]
) -> Iterator[tuple[int, str, float]]:
    """(axis, collective, bytes that a rank sends) for a tensor of `size` bytes in all."""
    for count in (count for count, placement in zip(shape, source, strict=True) if placement.is_shard()):
        size /= count
    for axis, a, b in steps(source, target):
        count = shape[axis]
        if a.is_shard():
            yield axis, "all_gather", size * (count - 1)
        elif a.is_partial():
            yield (
                axis,
                "reduce_scatter" if b.is_shard() else "all_reduce",
                (2 - b.is_shard()) * size * (count - 1) / count,
            )
        size *= count ** (a.is_shard() - b.is_shard())


def placements_of(x: Tensor, mesh: DeviceMesh) -> Placements:
    return tuple(x.placements) if isinstance(x, DTensor) else (Replicate(),) * mesh.ndim


def _from_local(local: Tensor, mesh: DeviceMesh, placements: Placements, shape: Sequence[int]) -> DTensor:
    stride = torch.empty(tuple(shape), device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def assembled(local: Tensor, mesh: DeviceMesh, placements: Placements, shape: Sequence[int]) -> Tensor:
    """`local` must be contiguous."""
    if all(p.is_replicate() for p in placements):
        return local
    return _from_local(local, mesh, placements, shape)


def _moved(local: Tensor, mesh: DeviceMesh, source: Placements, target: Placements, shape: torch.Size) -> Tensor:
    if source == target:
        return local
    for _, kind, size in traffic(shape.numel() * local.element_size(), source, target, mesh.shape):
        collectives.count(kind, int(size))
    x, now = _from_local(local.contiguous(), mesh, source, shape), list(source)
    for axis, _, now[axis] in steps(source, target):  # noqa: B007
        with job.waiting():
            x = x.redistribute(mesh, tuple(now))
    return private.local(x).contiguous()


class _Part(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mesh: DeviceMesh, target: Placements, grad: Placements, known: list[Tensor]
    ) -> Tensor:
        ctx.about = mesh, grad, placements_of(x, mesh), x.shape, isinstance(x, DTensor)
        local = known[0] if known else _moved(private.local(x), mesh, placements_of(x, mesh), target, x.shape)
        return local.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        mesh, arriving, source, shape, distributed = ctx.about
        local = _moved(grad, mesh, arriving, settled(source), shape).contiguous()
        if distributed:
            local = _from_local(local, mesh, settled(source), shape)
        return local, None, None, None, None


def part(
    x: Tensor, mesh: DeviceMesh, target: Placements, grad: Placements | None = None, known: Tensor | None = None
) -> Tensor:
    """This rank's part of `x` under `target`, whose gradient will be placed as `grad`. It may be `known` already."""
    grad = grad or settled(target)
    if not isinstance(x, DTensor) and all(p.is_replicate() for p in (*target, *grad)):
        return x
    return _Part.apply(x, mesh, target, grad, [] if known is None else [private.local(known)])


def move(x: Tensor, mesh: DeviceMesh, target: Placements) -> Tensor:
    target = tuple(Shard(p.dim % x.ndim) if isinstance(p, Shard) else p for p in target)
    if isinstance(x, DTensor) and x.placements == target and not all(p.is_replicate() for p in target):
        return x
    local = part(x, mesh, target)
    return local if local is x else assembled(local.contiguous(), mesh, target, x.shape)


def summed(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """With no axis left as a partial sum."""
    return move(x, mesh, settled(placements_of(x, mesh)))


def whole(x: Any) -> Any:
    return move(x, x.device_mesh, (Replicate(),) * x.device_mesh.ndim) if isinstance(x, DTensor) else x
