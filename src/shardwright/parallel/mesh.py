"""Places the ranks of a job on a layout's axes."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from shardwright.config.layout import Layout
from shardwright.runtime.comm import job
from shardwright.runtime.comm.collectives import Group, new_group
from shardwright.runtime.partition import chunk

# Outermost first. Neighbouring ranks share a host, so the chattiest axes come last.
ORDER = ("pp", "ddp", "fsdp", "ring", "ulysses", "tensor")
# The same ranks, by what they do with weights. Those that see different tokens either replicate a weight or shard it.
# The `expert_` axes do so too, but with the experts' weights: of those, each of their ranks has other experts.
WEIGHT_ORDER = ("pp", "replicate", "expert_replicate", "shard", "expert_shard", "tensor")
# Axes that cut one dim of a weight cut it in this order, as a DTensor's `Shard` placements nest.
NESTING = ("replicate", "expert_replicate", "tensor", "expert_shard", "shard")
REPLICA_AXES, SHARD_AXES = ("replicate", "expert_replicate"), ("shard", "expert_shard")
EXPERT_AXES = ("expert_replicate", "expert_shard", "tensor")


class Mesh:
    """The process groups that this rank belongs to under a layout. Making one is a collective call."""

    def __init__(self, layout: Layout, zero: int) -> None:
        self.layout, self.zero, self.device = layout, zero, job.join().device
        self._ranks = np.arange(layout.ranks)
        shard, spread = layout.fsdp * layout.sequence if zero else 1, layout.expert // layout.tensor
        replicas, inner = layout.data * layout.sequence // shard, math.gcd(spread, shard)
        self._sizes = {axis: getattr(layout, axis) for axis in ORDER} | {
            "replicate": replicas * inner // spread,
            "expert_replicate": spread // inner,
            "shard": shard // inner,
            "expert_shard": inner,
        }
        self._groups: dict[object, Group] = {}
        self._parts: dict[object, list[range]] = {}
        self.world = self.group(*ORDER)
        self.data = self.group("ddp", "fsdp")
        self.ring = self.group("ring")
        self.ulysses = self.group("ulysses")
        self.tensor = self.group("tensor")
        self.sequence = self.group("ring", "ulysses")
        self.between_blocks = self.group("ring", "ulysses", "tensor") if layout.between_blocks > 1 else self.sequence
        self.pipeline = self.group("pp", purpose="stages")
        self.replica = self.group("replicate", purpose="replicas")
        self.device_mesh = self._device_mesh()

    def _grid(self, order: Sequence[str]) -> np.ndarray:
        return self._ranks.reshape([self._sizes[axis] for axis in order])

    def group(self, *axes: str, purpose: str = "") -> Group:
        """Returns the ranks that differ from this one along `axes` only, all of `ORDER` or all of `WEIGHT_ORDER`."""
        if (axes, purpose) not in self._groups:
            order = ORDER if set(axes) <= set(ORDER) else WEIGHT_ORDER
            dims = sorted(map(order.index, axes))
            lines = np.moveaxis(self._grid(order), dims, range(-len(dims), 0)).reshape(-1, self.size(*axes))
            self._groups[axes, purpose] = new_group(lines.tolist(), purpose)
        return self._groups[axes, purpose]

    def size(self, *axes: str) -> int:
        """Returns the product of these axes' sizes."""
        return math.prod(self._sizes[axis] for axis in axes)

    def index(self, *axes: str) -> int:
        """Returns this rank's index in the group of these weight axes."""
        index, place = 0, np.unravel_index(self.world.index, self._grid(WEIGHT_ORDER).shape)
        for axis, coordinate in zip(WEIGHT_ORDER, place, strict=True):
            if axis in axes:
                index = index * self._sizes[axis] + int(coordinate)
        return index

    def parts(self, length: int, *axes: str) -> list[range]:
        """Returns the range that each rank in the group of these weight axes has of a dim that they all cut."""
        if (length, axes) not in self._parts:
            outer, parts = sorted(axes, key=WEIGHT_ORDER.index), []
            for place in product(*(range(self._sizes[axis]) for axis in outer)):
                part = range(length)
                for axis in sorted(axes, key=NESTING.index):
                    mine = chunk(len(part), self._sizes[axis], place[outer.index(axis)])
                    part = part[mine.start : mine.stop]
                parts.append(part)
            self._parts[length, axes] = parts
        return self._parts[length, axes]

    def stages(self, indices: Sequence[int]) -> Group:
        """Returns the group of this rank's twins on the pipeline stages `indices`; on another, this rank alone."""
        lines = self._ranks.reshape(self.layout.pp, -1).T
        alone = np.delete(lines, indices, axis=1).reshape(-1, 1)
        return new_group(lines[:, list(indices)].tolist() + alone.tolist())

    def _device_mesh(self) -> DeviceMesh | None:
        """The one mesh of all this stage's DTensors, or None where no weight is split."""
        if self.replica.size * self.pipeline.size == self.world.size or job.fake.get():
            return None
        purposes = dict.fromkeys(REPLICA_AXES, "replicas") | dict.fromkeys(SHARD_AXES, "weights")
        used = {axis: self.group(axis, purpose=purposes.get(axis, "")) for axis in NESTING if self._sizes[axis] > 1}
        stage = self._grid(WEIGHT_ORDER).transpose(0, *map(WEIGHT_ORDER.index, NESTING))[self.pipeline.index]
        ranks = torch.tensor(stage.reshape([group.size for group in used.values()]).tolist())
        handles = [group.handle for group in used.values() if group.handle is not None]
        return DeviceMesh.from_group(
            handles if len(handles) > 1 else handles[0], self.device.type, ranks, mesh_dim_names=tuple(used)
        )
