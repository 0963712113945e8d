"""The buffers in which ring attention's tensors travel."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from shardwright.runtime.comm.collectives import Group, Pending, send_receive


@dataclass(frozen=True)
class Relay:
    """Passes tensors round a ring, in two buffers for each, which all hops and layers of a step use in turn.

    NCCL keeps the memory of whatever it has sent or received from being reused until the device has got there. The
    host runs far ahead of that, so new tensors at every hop would pile up.
    """

    _buffers: dict[tuple[object, ...], Tensor] = field(default_factory=dict)

    def _like(self, x: Tensor, dtype: torch.dtype, *key: object) -> Tensor:
        if len(self._buffers.get((dtype, *key), ())) < max(1, x.numel()):
            self._buffers[dtype, *key] = x.new_empty(x.numel(), dtype=dtype)
        return self._buffers[dtype, *key][: x.numel()].view(x.shape)

    def pass_on(
        self, what: str, hop: int, tensors: list[Tensor], dtype: torch.dtype, group: Group
    ) -> Pending[list[Tensor]]:
        """Starts sending tensors in `dtype` to the next rank, and receiving the previous rank's.

        After hop 0 they must be what the hop before has received. What arrives is overwritten two hops later.
        """
        if group.is_gloo:  # which lets go of a tensor once it has been waited for
            going, coming = [x.to(dtype) for x in tensors], [x.new_empty(x.shape, dtype=dtype) for x in tensors]
        else:
            going = tensors if hop else [self._like(x, dtype, what, i, 0).copy_(x) for i, x in enumerate(tensors)]
            coming = [self._like(x, dtype, what, i, (hop + 1) % 2) for i, x in enumerate(tensors)]
        after, before = ((group.index + step) % group.size for step in (1, -1))
        return send_receive([(after, x) for x in going], [(before, x) for x in coming], group)
