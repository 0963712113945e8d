"""Moves several parameters, or their gradients, in one collective, copied in and out by one kernel each.

A message is (ranks, width). Each rank's row has a slot for each parameter, of the parameter's `slot_shape`. A large
weight has an all-gather of its own, which needs no copy out.
"""

from typing import Any

import torch
from torch import Tensor

from shardwright.parallel.param import Param
from shardwright.parallel.quantized import QuantizedParam
from shardwright.runtime import private
from shardwright.runtime.comm import collectives
from shardwright.runtime.comm.collectives import Pending
from shardwright.runtime.memory import transfer
from shardwright.runtime.memory.lazy import brought

ALIGNMENT = 16  # bytes. NCCL moves a rank's part in vectors of this size only if it starts on a multiple of it
ALONE_BYTES = 1 << 26  # from which a weight's own all-gather is as efficient as a longer one


def _travels_alone(param: Param) -> bool:
    """Whether a weight is large enough to be gathered by itself, straight into its place, with no copy out."""
    slot = param.slot_shape.numel() * param.codec.compute.itemsize
    in_order = not param.shard_dim and param.row_order() is None and slot % ALIGNMENT == 0
    is_plain = type(param) is Param and not (param.on_host or param.offloaded)
    return is_plain and param.gather.size > 1 and slot * param.gather.size >= ALONE_BYTES and in_order


def _padding(count: int, dtype: torch.dtype) -> int:
    return -count % (ALIGNMENT // dtype.itemsize)


def _shards(row: Tensor, params: list[Param]) -> list[Tensor]:
    """Views of this rank's shards in its row."""
    sizes = [p.slot_shape.numel() for p in params]
    slots = (slot.view(p.slot_shape) for p, slot in zip(params, row[: sum(sizes)].split(sizes), strict=True))
    return [slot[tuple(map(slice, p.local_shape))] for p, slot in zip(params, slots, strict=True)]


def _whole(param: Param, home: Tensor) -> Tensor:
    return home.view(-1)[: param.used_shape.numel()].view(param.used_shape)


class Bucket:
    """Parameters that have the same groups and codec."""

    def __init__(self, params: list[Param]) -> None:
        self.params, first = params, params[0]
        self.gather, self.reduce, self.codec, self.device = first.gather, first.reduce, first.codec, first.mesh.device
        self.is_copied = self.gather.size > 1 or first.on_host
        self.is_freed = self.is_copied  # its weights are in storage that can be freed and refilled
        self.reduces_gradients = self.is_copied or self.reduce.size > 1
        self._alone = [p for p in params if _travels_alone(p)]
        self._joined = [p for p in params if p not in self._alone]
        self._orders = {p: p.row_order() for p in params}
        self._width = sum(p.slot_shape.numel() for p in self._joined)
        self.accumulated: Tensor | None = None  # gradients of earlier micro-batches, not yet summed over replicas

    def _empty(self, width: int, dtype: torch.dtype) -> Tensor:
        return torch.empty(self.gather.size, width, dtype=dtype, device=self.device)

    def all_gather(self, into: list[Tensor] | None = None) -> Pending[list[Tensor]]:
        """Starts gathering the weights in the compute type. `into` refills earlier results whose storage was freed."""
        compute = self.codec.compute
        if self.params[0].offloaded:
            # By its owner, since a quantizer may have put another parameter there.
            parts = [(getattr(*p.owners[0]), self.device, compute, p.box) for p in self.params]
            return transfer.in_background(lambda: [brought(*part) for part in parts], self.device)
        if not self.is_copied:
            return Pending(lambda: self.codec.decode([p.for_forward() for p in self.params]))
        freed = dict(zip(self.params, into or (), strict=False))
        homes = {p: self._storage(p, freed.get(p)) for p in self._alone}
        rows = self._empty(self._width + _padding(self._width, compute), compute)
        if self.params[0].on_host:
            uploading = transfer.SideCopy(self.device, "upload", rows)
            with uploading.issuing():
                arriving = [*self._copy_and_gather(rows, homes), uploading]
        else:
            arriving = self._copy_and_gather(rows, homes)

        def arrive() -> list[Tensor]:
            every = homes | self._copy_out(rows, freed)
            return [_whole(p, every[p]).data for p in self.params]

        return Pending(arrive, arriving)

    def _copy_and_gather(self, rows: Tensor, homes: dict[Param, Tensor]) -> list[Any]:
        messages = [(rows, self._joined), *((home, [p]) for p, home in homes.items())]
        shards = [p.for_forward() for _, params in messages for p in params]
        private.copy_all([slot for x, params in messages for slot in _shards(x[self.gather.index], params)], shards)
        return [collectives.all_gather_rows(x, self.gather) for x, params in messages if params]

    def _copy_out(self, rows: Tensor, freed: dict[Param, Tensor]) -> dict[Param, Tensor]:
        homes = {p: self._storage(p, freed.get(p)) for p in self._joined}
        landed = [x if self._orders[p] is None and not p.shard_dim else torch.empty_like(x) for p, x in homes.items()]
        if targets := [x for x in (*landed, self._empty(rows.shape[1] - self._width, rows.dtype)) if x.numel()]:
            torch.split_with_sizes_copy(rows, [x.shape[1] for x in targets], 1, out=targets)
        for (param, home), slots in zip(homes.items(), landed, strict=True):
            dim, order, whole = param.shard_dim, self._orders[param], _whole(param, home)
            if order is None and not dim:
                continue
            joined = slots.view(len(slots), *param.slot_shape).movedim(0, dim).flatten(dim, dim + 1)
            if order is None:
                whole.copy_(joined.narrow(dim, 0, whole.shape[dim]))
            else:
                torch.index_select(joined, dim, order, out=whole)
        return homes

    def _storage(self, param: Param, freed: Tensor | None) -> Tensor:
        """(ranks, slot). It is a tensor of its own, so that autograd does not see a refill as a change."""
        size = param.slot_shape.numel()
        if freed is None:
            return self._empty(size, self.codec.compute)
        freed.untyped_storage().resize_(self.gather.size * size * freed.itemsize)
        return freed.new_empty(0).set_(freed.untyped_storage(), 0, (self.gather.size, size), (size, 1))

    def reduce_scatter(self, grads: dict[Param, Tensor | None]) -> Pending[Tensor]:
        """Starts summing the gradients, so that each rank gets those of its shards.

        A flag for each parameter follows the slots, to tell a gradient of zero from one that no rank has.
        """
        width = sum(p.slot_shape.numel() for p in grads) + len(grads)
        sent = self.codec.reduced if self.codec.reduced and self.gather.size > 1 else self.codec.stored
        padding = _padding(width, self.codec.reduced or sent)
        flags = self._empty(len(grads) + padding, self.codec.compute).fill_(1)
        for index, grad in enumerate(grads.values()):
            if grad is None:
                flags[:, index].zero_()
        parts = [self._rank_first(param, grad) for param, grad in grads.items() if param.slot_shape.numel()]
        private.chunk_cat([*parts, flags], rows := self._empty(width + padding, sent))
        return self._widened(collectives.reduce_scatter(rows, self.gather))

    def _widened(self, summing: Pending[Tensor]) -> Pending[Tensor]:
        return Pending(lambda: summing.wait().to(self.codec.stored))

    def _rank_first(self, param: Param, grad: Tensor | None) -> Tensor:
        """The gradient, arranged so that chunk i of its first dim is rank i's slot."""
        dim, order, ranks = param.shard_dim, self._orders[param], self.gather.size
        if grad is None:
            grad = torch.zeros(param.used_shape, dtype=self.codec.compute, device=self.device)
        if order is not None:
            shape = [size * ranks if index == dim else size for index, size in enumerate(param.slot_shape)]
            grad = grad.new_zeros(shape).index_copy_(dim, order, grad)
        elif dim and (short := -grad.shape[dim] % ranks):
            grad = torch.nn.functional.pad(grad, [0, 0] * (grad.ndim - 1 - dim) + [0, short])
        return (grad.unflatten(dim, (ranks, -1)).movedim(dim, 0) if dim else torch.atleast_1d(grad)).contiguous()

    def all_reduce(self, scattered: Tensor) -> Pending[Tensor]:
        """Sums over replicas. The result is where the parameters are."""
        sent = scattered.to(self.codec.reduced) if self.codec.reduced and self.reduce.size > 1 else scattered
        summing = self._widened(collectives.all_reduce(sent, self.reduce))
        if self.params[0].home == self.device:
            return summing
        host = transfer.host_buffer(scattered.shape, scattered.dtype, self.device)
        leaving = transfer.SideCopy(self.device, "download", scattered)
        with leaving.issuing():
            host.copy_(summing.wait(), non_blocking=True)

        def arrive() -> Tensor:
            leaving.synchronize()  # by now the device has another block's work to go on with
            return host

        return Pending(arrive)

    def split(self, summed: Tensor, absent: dict[Param, bool]) -> dict[Param, Tensor | None]:
        """Cuts a summed message into each parameter's gradient.

        Only one that was `absent` on this rank makes the host wait, to read its flag. A dry run's ranks are alike.
        """
        params, start = list(absent), sum(p.slot_shape.numel() for p in absent)
        flags = [not missing for missing in absent.values()]
        if not (all(flags) or summed.is_meta):
            flags = summed[start : start + len(params)].tolist()
        found = zip(params, _shards(summed, params), flags, strict=True)
        return {param: shard.contiguous() if flag else None for param, shard, flag in found}


class QuantizedBucket(Bucket):
    """A bucket of quantized weights. It gathers their bytes ahead of time, and decodes them when the block runs."""

    def __init__(self, params: list[QuantizedParam]) -> None:
        super().__init__(list(params))
        self._quantized, self.is_freed = params, True
        self.resident: list[Tensor] | None = None  # bytes that have been gathered for many forwards

    def all_gather(self, into: list[Tensor] | None = None) -> Pending[list[Tensor]]:
        gathering = super().all_gather() if (resident := self.resident) is None else Pending(lambda: resident)

        def decode() -> list[Tensor]:
            found = enumerate(zip(self._quantized, gathering.wait(), strict=True))
            return [param.decode(rows, into[index] if into else None) for index, (param, rows) in found]

        return Pending(decode)
