"""Which part of a parameter a rank stores, and whom it needs to use it and to sum its gradient."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from shardwright.parallel.mesh import Mesh, chunk
from shardwright.runtime import private
from shardwright.runtime.collectives import Group


@dataclass(frozen=True)
class Rule:
    """What the tensor axis does with a parameter. By default each of its ranks has all of it, and the same gradient."""

    split: int | None = None  # the dim that it divides
    gathered: bool = False  # ... for storage only: it is whole when in use
    partial: bool = False  # it is whole, and each rank finds a part of its gradient
    view: Callable[[Tensor], Tensor] | None = None  # what the module is shown in its place


class Weight:
    """One parameter, as this rank holds it."""

    def __init__(
        self,
        name: str,
        owners: list[tuple[nn.Module, str]],
        rule: Rule,
        mesh: Mesh,
        stored: torch.dtype,
        compute: torch.dtype,
    ) -> None:
        original = getattr(*owners[0])
        self.name, self.owners, self.rule, self.mesh = name, owners, rule, mesh
        self.shape, self.stored, self.compute = original.shape, stored, compute
        self.parameter: nn.Parameter = original
        self.offloaded = False  # the parameter is then whole and plain, and `box` is cut from it at each use
        self.on_host = False  # its part, its gradient and so its optimizer state are in host memory
        self._like: Tensor | None = None
        self.stages: Group | None = None  # the ranks of other pipeline stages that hold it too

        shard_axes = mesh.shard_axes if self.shape else ()
        sum_axes = mesh.replica_axes if self.shape else mesh.replica_axes + mesh.shard_axes
        self.gather = mesh.group(*shard_axes, *["tensor"] * rule.gathered, purpose="weights")
        self.reduce = mesh.group(*sum_axes, *["tensor"] * rule.partial, purpose="replicas")

        box = [range(size) for size in self.shape]
        if rule.split is not None:
            box[rule.split] = chunk(self.shape[rule.split], mesh.tensor.size, mesh.tensor.index)
        self.used_shape = self.shape if rule.gathered else torch.Size(map(len, box))
        if box:
            rows = chunk(len(box[0]), mesh.shard.size, mesh.shard.index)
            box[0] = box[0][rows.start : rows.stop]
        self.box = tuple(slice(part.start, part.start + len(part)) for part in box)
        self.local_shape = torch.Size(map(len, box))

    @property
    def is_first_copy(self) -> bool:
        """True on exactly one of the ranks that store this same part."""
        tensor_copy = self.mesh.tensor.index if self.rule.split is None else 0
        return not (self.reduce.index or tensor_copy or (self.stages and self.stages.index))

    def distributed(self, local: Tensor) -> Tensor:
        """`local` as the type that this layout's parameters and gradients have."""
        mesh = self.mesh.device_mesh
        if mesh is None or self.offloaded:
            return local
        if self._like is not None and self._like.dtype == local.dtype:
            return private.distributed_like(local, self._like)
        dims = {"replicate": None, "tensor": self.rule.split, "shard": 0 if self.shape else None}
        placements: list[Placement] = [
            Replicate() if (dim := dims[axis]) is None else Shard(dim) for axis in mesh.mesh_dim_names or ()
        ]
        stride = torch.empty(self.shape, device="meta").stride()
        self._like = DTensor.from_local(
            torch.empty_like(local, device="meta"), mesh, placements, shape=self.shape, stride=stride
        )
        return private.distributed_like(local, self._like)

    @property
    def home(self) -> torch.device:
        return torch.device("cpu") if self.on_host and self.mesh.device.type != "meta" else self.mesh.device

    def store(self, local: Tensor) -> None:
        self.parameter = nn.Parameter(self.distributed(local), self.parameter.requires_grad)
        for module, name in self.owners:
            setattr(module, name, self.parameter)

    def slot_rows(self) -> int:
        """Rows that each rank's part is padded to, when the parts travel."""
        if self.rule.gathered:
            return len(chunk(len(chunk(self.shape[0], self.mesh.tensor.size, 0)), self.mesh.shard.size, 0))
        return len(chunk(self.used_shape[0], self.gather.size, 0)) if self.shape else 1

    def row_order(self) -> Tensor | None:
        """Where each row is among the gathered slots, unless they are simply in order."""
        tensor, shard = self.mesh.tensor.size, self.mesh.shard.size
        if not self.rule.gathered or shard == 1:
            return None
        slot, order = self.slot_rows(), []
        for t in range(tensor):
            rows = len(chunk(self.shape[0], tensor, t))
            order += [(s * tensor + t) * slot + i for s in range(shard) for i in range(len(chunk(rows, shard, s)))]
        return torch.tensor(order, device=self.mesh.device)
