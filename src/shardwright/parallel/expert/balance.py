"""Sums the routers' load-balancing loss over ranks and micro-batches. Only each expert's token count is all-reduced."""

import torch
from torch import Tensor

from shardwright.families.router import Routers
from shardwright.parallel.mesh import Mesh
from shardwright.runtime.comm import collectives


class BalanceLoss:
    """The load-balancing loss of one step. `real` (T',) is how many of the batch's tokens each slot computes."""

    def __init__(self, routers: Routers, mesh: Mesh, dtype: torch.dtype) -> None:
        self._routers, self._mesh, self._pieces = routers, mesh, mesh.layout.between_blocks
        self._counts = torch.zeros(routers.experts + 1, dtype=dtype, device=mesh.device)
        self.is_counted_here = mesh.tensor.index < self._pieces  # under plain tp, the ranks route the same tokens

    def _own(self, real: Tensor) -> Tensor:
        return real.view(self._pieces, -1)[self._mesh.tensor.index % self._pieces].to(self._counts.dtype)

    def count(self, logits: list[Tensor], real: Tensor) -> None:
        """Adds one micro-batch's choices of experts to the counts."""
        if self.is_counted_here:
            self._counts += self._routers.tally(logits, self._own(real))

    def all_reduce(self) -> None:
        """Sums the counts over all ranks. Call it once, before `loss`."""
        collectives.all_reduce(self._counts, self._mesh.world).wait()

    def loss(self, logits: list[Tensor], real: Tensor) -> Tensor:
        """Returns this rank's part of the loss, from one micro-batch's router logits."""
        return self._routers.loss(logits, self._own(real), self._counts)
