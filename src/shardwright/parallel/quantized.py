"""A frozen, quantized parameter that is stored, sharded and gathered as bytes, and decoded while its block runs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.parallel.mesh import Mesh
from shardwright.parallel.param import Codec, Owners, Param, Placement, shard_dim
from shardwright.runtime.memory.lazy import LazyTensor
from shardwright.weights import files
from shardwright.weights.pieces import Piece
from shardwright.weights.quantized.readables import ByteLayout, QuantizedWeight


class QuantizedParam(Param):
    """A quantized parameter, as this rank holds it.

    `box` is of the values. The shapes and the `shard_dim` are of the bytes, whose last dim is a row.
    """

    def __init__(
        self, name: str, owners: Owners, placement: Placement, byte_layout: ByteLayout, compute: torch.dtype, mesh: Mesh
    ) -> None:
        self._across = getattr(*owners[0]).ndim - (2 if byte_layout.transposed else 1)  # the dim that becomes bytes
        if placement.gathered and self._across == 0:  # bytes are gathered by whole rows only
            placement = Placement(partial=placement.gathered)
        super().__init__(name, owners, placement, Codec(torch.uint8, torch.uint8), mesh)
        self._whole, self._compute, self._columns = byte_layout.encoding, compute, self.box[self._across]
        self.byte_layout = ByteLayout(byte_layout.encoding.narrowed(self._columns), byte_layout.transposed)
        self.shard_dim -= self.shard_dim > self._across
        self.used_shape, self.local_shape, self.slot_shape = (
            torch.Size(self._in_bytes(shape, self.byte_layout.encoding.width))
            for shape in (self.used_shape, self.local_shape, self.slot_shape)
        )

    def _in_bytes(self, by_dim: Sequence[Any], last: Any) -> tuple[Any, ...]:
        return *by_dim[: self._across], *by_dim[self._across + 1 :], last

    def _choose_shard_dim(self, shape: Sequence[int]) -> int:
        dim = shard_dim(self._in_bytes(shape, None)[:-1], self.gather.size)
        return dim + (dim >= self._across)

    @property
    def local(self) -> Tensor:
        return self._rows

    def blank_piece(self) -> Piece:
        """Allocates this rank's rows, still with all their columns. Fill it, and pass its tensor to `keep`."""
        shape, box = (
            self._in_bytes(self.shape, self._whole.width),
            self._in_bytes(self.box, slice(0, self._whole.width)),
        )
        return Piece(self.name, torch.Size(shape), box, self.empty(files.box_shape(box)))

    def keep(self, rows: Tensor) -> None:
        """Stores this rank's columns of these rows."""
        if self.byte_layout.encoding.columns < self._whole.columns:
            whole, rows = rows.flatten(0, -2), self.empty(self.local_shape)
            rows.flatten(0, -2).copy_(self._whole.narrow(whole, self._columns))
        self.store(rows)

    def store(self, local: Tensor) -> None:
        """Keeps the bytes, and gives the module a parameter with no memory, which decodes them when it is read."""
        self._rows, values = local, QuantizedWeight(files.InMemory(local), self.byte_layout)
        self.parameter = nn.Parameter(LazyTensor(_Values(values, self._compute, values.shape)), requires_grad=False)
        for module, name in self.owners:
            setattr(module, name, self.parameter)

    def decode(self, rows: Tensor, freed: Tensor | None) -> Tensor:
        """Decodes gathered bytes to the weight that the module uses. `freed` is an earlier result, to fill again."""
        shape = torch.Size([*rows.shape[:-1], self.byte_layout.encoding.columns])
        if freed is None:
            out = rows.new_empty(shape, dtype=self._compute)
        else:  # through a tensor of its own, so that autograd does not see a change
            freed.untyped_storage().resize_(shape.numel() * freed.itemsize)
            out = freed.new_empty(0).set_(freed.untyped_storage(), 0, (shape.numel(),), (1,)).view(shape)
        self.byte_layout.encoding.decode(rows.flatten(0, -2), out.flatten(0, -2))
        return (out.mT if self.byte_layout.transposed else out).data


@dataclass(frozen=True)
class _Values:
    source: QuantizedWeight
    dtype: torch.dtype
    shape: torch.Size

    def read_into(self, out: Tensor, box: files.Box) -> None:
        self.source.read_into(out, box)

    def writable(self) -> Tensor:
        raise ShardwrightError("a packed weight cannot be written to or viewed; clone it, or load without packed=")
