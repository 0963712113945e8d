"""Places the ranks of a job on a layout's axes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch.distributed.device_mesh import DeviceMesh

from shardwright.parallel.layout import Layout
from shardwright.runtime.comm import job
from shardwright.runtime.comm.collectives import Group, new_group

# Outermost first. Neighbouring ranks share a host, so the chattiest axes come last.
ORDER = ("pp", "ddp", "fsdp", "ring", "ulysses", "tensor")


class Mesh:
    """The groups that this rank belongs to. Making one is a collective call."""

    def __init__(self, layout: Layout, zero: int) -> None:
        self.layout, self.zero, self.device = layout, zero, job.join().device
        self._grid = np.arange(layout.ranks).reshape([getattr(layout, axis) for axis in ORDER])
        self._groups: dict[object, Group] = {}
        # Ranks that see different tokens either shard a weight among them or replicate it.
        self.data_axes = "ddp", "fsdp", "ring", "ulysses"
        self.shard_axes: tuple[str, ...] = self.data_axes[1:] if zero else ()
        self.replica_axes = tuple(axis for axis in self.data_axes if axis not in self.shard_axes)
        self.world = self.group(*ORDER)
        self.data = self.group("ddp", "fsdp")
        self.ring = self.group("ring")
        self.ulysses = self.group("ulysses")
        self.tensor = self.group("tensor")
        self.pipeline = self.group("pp", purpose="stages")
        self.shard = self.group(*self.shard_axes, purpose="weights")
        self.replica = self.group(*self.replica_axes, purpose="replicas")
        self.device_mesh = self._device_mesh()

    def group(self, *axes: str, purpose: str = "") -> Group:
        """The ranks that differ from this one along `axes` only."""
        if (axes, purpose) not in self._groups:
            dims = [dim for dim, axis in enumerate(ORDER) if axis in axes]
            size = math.prod(self._grid.shape[dim] for dim in dims)
            lines = np.moveaxis(self._grid, dims, range(-len(dims), 0)).reshape(-1, size)
            self._groups[axes, purpose] = new_group(lines.tolist(), purpose)
        return self._groups[axes, purpose]

    def stages(self, indices: Sequence[int]) -> Group:
        """This rank and its twins on the pipeline stages `indices`; this rank alone if it is on another."""
        lines = self._grid.reshape(self.layout.pp, -1).T
        alone = np.delete(lines, indices, axis=1).reshape(-1, 1)
        return new_group(lines[:, list(indices)].tolist() + alone.tolist())

    def _device_mesh(self) -> DeviceMesh | None:
        """The one mesh of all this stage's DTensors, or None where no weight is split.

        The tensor axis comes before the shard axis, so two plain `Shard` placements nest in the order that we cut.
        """
        if self.shard.size * self.tensor.size == 1 or job.fake.get():
            return None
        stage = self._grid[self.pipeline.index].reshape(self.replica.size, self.shard.size, self.tensor.size)
        axes = {"replicate": self.replica, "tensor": self.tensor, "shard": self.shard}
        used = {name: group for name, group in axes.items() if group.size > 1}
        ranks = torch.tensor(stage.transpose(0, 2, 1).reshape([group.size for group in used.values()]).tolist())
        handles = [group.handle for group in used.values() if group.handle is not None]
        return DeviceMesh.from_group(
            handles if len(handles) > 1 else handles[0], self.device.type, ranks, mesh_dim_names=tuple(used)
        )
