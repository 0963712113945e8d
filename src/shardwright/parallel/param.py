"""One placement for each parameter: which part a rank stores, and whom it needs to use it and to sum its gradient."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardwright.parallel.mesh import REPLICA_AXES, SHARD_AXES, Mesh
from shardwright.runtime import devices, private
from shardwright.runtime.comm.collectives import Group

Owners = list[tuple[nn.Module, str]]
MOST_PADDING = 1 / 16  # that is cheaper than the extra copy which sharding a later dim costs


@dataclass(frozen=True)
class Placement:
    """What the model-parallel axes do with a parameter. By default each of their ranks has it whole."""

    splits: Mapping[str, int] = field(default_factory=dict)  # the dim that each axis divides
    gathered: tuple[str, ...] = ()  # axes that split it for storage only, as ZeRO does
    partial: tuple[str, ...] = ()  # axes over which its gradient is a partial sum
    view: Callable[[Tensor], Tensor] | None = None  # what the module is shown in its place


@dataclass(frozen=True)
class Codec:
    """The types that a parameter is stored in, and gathered and computed in."""

    stored: torch.dtype
    compute: torch.dtype
    reduced: torch.dtype | None = None  # of its gradient between ranks, if that is not the stored one

    def decode(self, shards: Sequence[Tensor]) -> list[Tensor]:
        """Casts stored shards to the compute type."""
        return cast(shards, self.compute)


def cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Returns tensors of one type, contiguous and in `dtype`, by one kernel."""
    tensors = [x.contiguous() for x in tensors]
    if not tensors or tensors[0].dtype == dtype:
        return tensors
    made = [torch.empty_like(x, dtype=dtype) for x in tensors]
    private.copy_all(made, tensors)
    return made


def shard_dim(shape: Sequence[int], ranks: int) -> int:
    """Returns the dim that FSDP shards: the first that divides with little padding, or else the one with least.

    So 8 stacked experts can be spread over 64 ranks.
    """
    padding = [max(MOST_PADDING, -size % ranks / max(1, size)) for size in shape]
    return padding.index(min(padding)) if padding else 0


class Param:
    """One parameter, as this rank holds it."""

    def __init__(
        self, name: str, owners: Owners, placement: Placement, codec: Codec, mesh: Mesh, offloaded: bool = False
    ) -> None:
        self.name, self.owners, self.placement, self.codec, self.mesh = name, owners, placement, codec, mesh
        self.parameter: nn.Parameter = getattr(*owners[0])
        self.shape = shape = self.parameter.shape
        self.offloaded = offloaded  # the parameter is then whole and plain, and `box` is cut from it at each use
        self.on_host = False  # its shard, its gradient and so its optimizer state are in host memory
        self.stages: Group | None = None  # the ranks of other pipeline stages that hold it too
        self.rounding: Callable[[Tensor], Tensor] | None = None  # of its shard, for a forward. Gradients bypass it
        self._like: Tensor | None = None

        others = [axis for axis in (*REPLICA_AXES, *SHARD_AXES) if axis not in placement.splits]
        # A scalar cannot be sharded, so it is replicated over those axes too.
        self._shard_axes = shard_axes = [axis for axis in others if shape and axis in SHARD_AXES]
        replica_axes = [axis for axis in others if axis not in shard_axes]
        self.gather = mesh.group(*shard_axes, *placement.gathered, purpose="weights")
        self.reduce = mesh.group(*replica_axes, *placement.partial, purpose="replicas")

        box, largest = [range(size) for size in shape], list(shape)
        for dim in set(placement.splits.values()):
            axes = [axis for axis, cut in placement.splits.items() if cut == dim]
            parts = mesh.parts(shape[dim], *axes)
            box[dim], largest[dim] = parts[mesh.index(*axes)], len(parts[0])
        self.module_shape = self.used_shape = shape if placement.gathered else torch.Size(map(len, box))
        self.shard_dim = dim = 0 if placement.gathered else self._choose_shard_dim(largest)
        if shape:
            rows = mesh.parts(len(box[dim]), *shard_axes)[mesh.index(*shard_axes)]
            box[dim] = box[dim][rows.start : rows.stop]
        self.box = tuple(slice(part.start, part.start + len(part)) for part in box)
        self.local_shape = torch.Size(map(len, box))
        # In a collective, every rank's shard is padded to this shape.
        self.slot_shape = torch.Size(
            -(-size // self.gather.size) if index == dim else size for index, size in enumerate(self.used_shape)
        )

    def _choose_shard_dim(self, shape: Sequence[int]) -> int:
        return shard_dim(shape, self.gather.size)

    @property
    def local(self) -> Tensor:
        """What this rank stores."""
        return private.local(self.parameter)

    def for_forward(self) -> Tensor:
        """Returns this rank's shard on its device, with the values that a forward sees."""
        shard = self.local.to(self.mesh.device, non_blocking=True)
        return shard if self.rounding is None else self.rounding(shard.detach())

    @property
    def is_first_copy(self) -> bool:
        """True on exactly one of the ranks that store this same shard."""
        tensor_copy = 0 if "tensor" in self.placement.splits else self.mesh.tensor.index
        return not (self.reduce.index or tensor_copy or (self.stages and self.stages.index))

    @property
    def home(self) -> torch.device:
        """The device on which this rank stores it."""
        return torch.device("cpu") if self.on_host and self.mesh.device.type != "meta" else self.mesh.device

    def empty(self, shape: Sequence[int]) -> Tensor:
        """Allocates a tensor of the stored type on its `home`."""
        pinned = self.on_host and devices.is_accelerator(self.mesh.device)
        return torch.empty(shape, dtype=self.codec.stored, device=self.home, pin_memory=pinned)

    def distributed(self, local: Tensor) -> Tensor:
        """Returns `local` as a DTensor, if this layout's parameters and gradients are."""
        mesh = self.mesh.device_mesh
        if mesh is None or self.offloaded:
            return local
        if self._like is None or self._like.dtype != local.dtype:
            dims = dict.fromkeys(self._shard_axes, self.shard_dim) | dict(self.placement.splits)
            placements = [Shard(dims[axis]) if axis in dims else Replicate() for axis in mesh.mesh_dim_names or ()]
            blank, stride = torch.empty_like(local, device="meta"), torch.empty(self.shape, device="meta").stride()
            self._like = DTensor.from_local(blank, mesh, placements, shape=self.shape, stride=stride)
        return private.distributed_like(local, self._like)

    def store(self, local: Tensor) -> None:
        """Makes `local` this rank's shard, and gives the new parameter to the modules that own it."""
        self.parameter = nn.Parameter(self.distributed(local), self.parameter.requires_grad)
        for module, name in self.owners:
            setattr(module, name, self.parameter)

    def row_order(self) -> Tensor | None:
        """Returns each row's index among the gathered slots, or None unless two axes shard it and mix their order."""
        axes = *self._shard_axes, *self.placement.gathered
        if sum(self.mesh.size(axis) > 1 for axis in axes) < 2:
            return None
        order, slot = np.zeros(self.used_shape[self.shard_dim], np.int64), self.slot_shape[self.shard_dim]
        for member, rows in enumerate(self.mesh.parts(len(order), *axes)):
            order[rows.start : rows.stop] = member * slot + np.arange(len(rows))
        return torch.from_numpy(order).to(self.mesh.device)
