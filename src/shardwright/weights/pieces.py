"""Fills the parts of tensors that ranks hold, and collects them again, with a bounded amount in transit."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardwright.errors import ShardwrightError
from shardwright.runtime import private
from shardwright.runtime.comm import collectives, control, job
from shardwright.runtime.memory import usage
from shardwright.runtime.memory.lazy import brought
from shardwright.runtime.partition import chunk
from shardwright.weights import files
from shardwright.weights.files import Box, Readable

BUCKET_BYTES = 1 << 23


@dataclass(frozen=True)
class Piece:
    """The part `box` of a tensor of size `shape`."""

    name: str
    shape: torch.Size
    box: Box
    local: Tensor

    @classmethod
    def whole(cls, name: str, tensor: Tensor) -> "Piece":
        return cls(name, tensor.shape, files.whole(tensor.shape), tensor.detach())

    def take(self, slab: Box, values: Tensor) -> None:
        """Copies what it holds of some whole rows."""
        if not slab:
            self.local.copy_(values)
            return
        mine, start = self.box[0], slab[0].start
        first, last = max(mine.start, start), min(mine.stop, slab[0].stop)
        if first < last:
            self.local[first - mine.start : last - mine.start].copy_(
                values[(slice(first - start, last - start), *self.box[1:])]
            )


def piece_of(name: str, tensor: Tensor) -> Piece | None:
    """Returns the part of a tensor or DTensor that this rank holds, or None if that is not one block of it."""
    parts = [range(size) for size in tensor.shape]
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        for axis, (placement, index) in enumerate(zip(tensor.placements, mesh.get_coordinate() or (), strict=False)):
            if type(placement) is Shard:
                mine = chunk(len(parts[placement.dim]), mesh.size(axis), index)
                parts[placement.dim] = parts[placement.dim][mine.start : mine.stop]
            elif type(placement) is not Replicate:
                return None
    return Piece(name, tensor.shape, tuple(slice(p.start, p.start + len(p)) for p in parts), private.local(tensor))


def fill(call: str, pieces: list[Piece], sources: Mapping[str, Readable]) -> None:
    """Fills this rank's pieces, which it reads for itself. All ranks call it."""

    def read() -> None:
        for piece in pieces:
            usage.prefault(piece.local)
            sources[piece.name].read_into(piece.local, piece.box)

    control.together(call, read)


def fill_from_first(call: str, pieces: list[Piece], sources: Mapping[str, Readable]) -> None:
    """Fills every rank's pieces from rank 0, which alone reads, and broadcasts rows in buckets."""
    if job.size() == 1:
        fill(call, pieces, sources)
        return
    mine = {piece.name: piece for piece in pieces}
    wanted = dict.fromkeys(name for names in control.gather(call, list(mine), patient=True) for name in names)
    table = control.from_first(call, lambda: [(name, sources[name].shape, sources[name].dtype) for name in wanted])
    device, failure = job.join().device, None
    for bucket, size in _buckets(table):
        flat = torch.empty(size, dtype=torch.uint8, device=device)
        views = [
            flat[at:].view(dtype)[: files.box_shape(box).numel()].view(files.box_shape(box))
            for _, box, dtype, at in bucket
        ]
        try:
            for (name, box, _, _), view in zip(bucket, views, strict=True):
                if job.rank() == 0 and failure is None:
                    sources[name].read_into(view, box)
        except ShardwrightError as error:
            failure = error  # the others are waiting for a bucket, and hear of it at the end
        collectives.broadcast(flat, 0, collectives.everyone())
        for (name, box, _, _), view in zip(bucket, views, strict=True):
            if name in mine:
                mine[name].take(box, view)
    if failure := control.gather(call, failure)[0]:
        raise failure


def _buckets(
    table: list[tuple[str, torch.Size, torch.dtype]],
) -> Iterator[tuple[list[tuple[str, Box, torch.dtype, int]], int]]:
    bucket: list[tuple[str, Box, torch.dtype, int]] = []
    size = 0
    for name, shape, dtype in table:
        for box in files.slabs(shape, dtype.itemsize):
            bucket.append((name, box, dtype, size))
            size += -(-files.box_shape(box).numel() * dtype.itemsize // 16) * 16
            if size >= BUCKET_BYTES:
                yield bucket, size
                bucket, size = [], 0
    if bucket:
        yield bucket, size


class Collector:
    """Brings whole tensors to rank 0, one at a time. Each part of each tensor must be offered by one rank only."""

    def __init__(self, call: str, pieces: list[Piece]) -> None:
        self._mine = {piece.name: piece for piece in pieces}
        self.shapes: dict[str, torch.Size] = {}
        self.dtypes: dict[str, torch.dtype] = {}
        self._holders: dict[str, list[tuple[int, Box]]] = defaultdict(list)
        offers = control.gather(call, [(p.name, p.shape, p.local.dtype, p.box) for p in pieces])
        for rank, offer in enumerate(offers):
            for name, shape, dtype, box in offer:
                self.shapes[name], self.dtypes[name] = shape, dtype
                if files.box_shape(box).numel():
                    self._holders[name].append((rank, box))

    def collect(self, name: str, dtype: torch.dtype) -> Tensor | None:
        """Gathers one tensor on rank 0's host, and returns None elsewhere. All ranks call it, in one order."""
        device, world = job.join().device, collectives.everyone()
        if job.rank() != 0:
            if any(rank == job.rank() for rank, _ in self._holders[name]):
                collectives.send_receive([(0, brought(self._mine[name].local, device, dtype))], [], world).wait()
            return None
        tensor = torch.empty(self.shapes[name], dtype=dtype, device="cpu")
        for rank, box in self._holders[name]:
            if rank == 0:
                tensor[box] = self._mine[name].local
            else:
                part = torch.empty(files.box_shape(box), dtype=dtype, device=device)
                tensor[box] = collectives.send_receive([], [(rank, part)], world).wait()[0]
        return tensor
