"""Redistributes a tensor between placements, one mesh axis at a time. `autoshard` prices these same steps.

A tensor that is replicated on every axis is a plain tensor. A gradient always has its tensor's placements, with
Replicate for Partial. So the backward pass's communication can be predicted from the forward pass.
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


def without_partials(placements: Placements) -> Placements:
    """Returns the placements with Replicate for each Partial, as they are after an all-reduce."""
    return tuple(Replicate() if p.is_partial() else p for p in placements)


def steps(source: Placements, target: Placements) -> Iterator[tuple[int, Placement, Placement]]:
    """Yields the single-axis redistributions from `source` to `target`, each as (axis, from, to).

    Shards of one dim nest in the order of the axes, so an inner shard is gathered before an outer one changes.
    """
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
    """Yields (axis, collective, bytes that a rank sends) for each step of a redistribution that communicates.

    `size` is the full tensor's bytes, and `shape` is the mesh's.
    """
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
    """Returns a tensor's placements. A plain tensor counts as replicated."""
    return tuple(x.placements) if isinstance(x, DTensor) else (Replicate(),) * mesh.ndim


def _from_local(local: Tensor, mesh: DeviceMesh, placements: Placements, shape: Sequence[int]) -> DTensor:
    stride = torch.empty(tuple(shape), device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def from_local_shard(local: Tensor, mesh: DeviceMesh, placements: Placements, shape: Sequence[int]) -> Tensor:
    """Wraps this rank's contiguous shard as a DTensor of the full `shape`. A replicated tensor stays plain."""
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


class _LocalShard(torch.autograd.Function):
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
        local = _moved(grad, mesh, arriving, without_partials(source), shape).contiguous()
        if distributed:
            local = _from_local(local, mesh, without_partials(source), shape)
        return local, None, None, None, None


def local_shard(
    x: Tensor, mesh: DeviceMesh, target: Placements, grad: Placements | None = None, known: Tensor | None = None
) -> Tensor:
    """Redistributes `x` to `target`, differentiably, and returns this rank's shard as a plain tensor.

    `grad` gives the placements that the shard's gradient will have. `known` is the result, if it has been computed
    already, which saves the forward pass's communication.
    """
    grad = grad or without_partials(target)
    if not isinstance(x, DTensor) and all(p.is_replicate() for p in (*target, *grad)):
        return x
    return _LocalShard.apply(x, mesh, target, grad, [] if known is None else [private.local(known)])


def move(x: Tensor, mesh: DeviceMesh, target: Placements) -> Tensor:
    """Redistributes `x` to `target`, differentiably. The result is a DTensor, unless it is fully replicated."""
    target = tuple(Shard(p.dim % x.ndim) if isinstance(p, Shard) else p for p in target)
    if isinstance(x, DTensor) and x.placements == target and not all(p.is_replicate() for p in target):
        return x
    local = local_shard(x, mesh, target)
    return local if local is x else from_local_shard(local.contiguous(), mesh, target, x.shape)


def reduce_partials(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """All-reduces `x` along each mesh axis on which it is a partial sum."""
    return move(x, mesh, without_partials(placements_of(x, mesh)))


def whole(x: Any) -> Any:
    """Gathers a DTensor into a full, plain tensor on every rank. Anything else is returned as it is."""
    return move(x, x.device_mesh, (Replicate(),) * x.device_mesh.ndim) if isinstance(x, DTensor) else x
