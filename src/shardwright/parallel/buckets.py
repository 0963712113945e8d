"""Moves several parameters, or their gradients, in one collective, packed and unpacked by one kernel each."""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from shardwright.parallel.placement import Weight
from shardwright.runtime import collectives, private, transfer
from shardwright.runtime.collectives import Pending
from shardwright.runtime.lazy import brought

ALIGNMENT = 16  # bytes. NCCL moves a rank's part in vectors of this size only if it starts on a multiple of it


def _padding(count: int, dtype: torch.dtype) -> int:
    return -count % (ALIGNMENT // dtype.itemsize)


def cast(tensors: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
    """Tensors of one type, contiguous and in `dtype`."""
    tensors = [x.contiguous() for x in tensors]
    if not tensors or tensors[0].dtype == dtype:
        return tensors
    made = [torch.empty_like(x, dtype=dtype) for x in tensors]
    private.copy_all(made, tensors)
    return made


class Bucket:
    """Weights that have the same groups and types. In a message each has a slot, of one size on all ranks."""

    def __init__(self, weights: list[Weight]) -> None:
        self.weights, first = weights, weights[0]
        self.gather, self.reduce, self.device = first.gather, first.reduce, first.mesh.device
        self.stored, self.compute, self.on_host = first.stored, first.compute, first.on_host
        self.is_copied = self.gather.size > 1 or self.on_host  # into storage that can be released and refilled
        self.packs_gradients = self.is_copied or self.reduce.size > 1
        self._slots = {w: w.slot_rows() * math.prod(w.used_shape[1:]) for w in weights}
        self._orders = {w: w.row_order() for w in weights}
        self.held: Tensor | None = None  # gradients of earlier micro-batches, not yet summed over replicas

    def _spans(self, weights: list[Weight]) -> list[tuple[Weight, slice]]:
        starts = accumulate((self._slots[w] for w in weights), initial=0)
        return [(w, slice(start, start + self._slots[w])) for w, start in zip(weights, starts, strict=False)]

    def fetch(self, into: list[Tensor] | None = None) -> Pending[list[Tensor]]:
        """The weights as the modules use them. `into` refills earlier results whose storage was released."""
        if self.weights[0].offloaded:
            parts = [(w.parameter, self.device, self.compute, w.box) for w in self.weights]
            return transfer.in_background(lambda: [brought(*part) for part in parts], self.device)
        if not self.is_copied:
            return Pending(lambda: cast([private.local(w.parameter) for w in self.weights], self.compute))
        width = sum(self._slots.values())
        rows = torch.empty(
            self.gather.size, width + _padding(width, self.compute), dtype=self.compute, device=self.device
        )
        if self.on_host:
            uploading = transfer.SideCopy(self.device, "upload", rows)
            with uploading.issuing():
                arriving = [self._gather(rows), uploading]
        else:
            arriving = [self._gather(rows)]
        return Pending(lambda: self._unpack(rows, into), arriving)

    def _gather(self, rows: Tensor) -> Pending[Tensor]:
        shards = [private.local(w.parameter).reshape(-1).to(self.device, non_blocking=True) for w in self.weights]
        mine, spans = rows[self.gather.index], self._spans(self.weights)
        private.copy_all([mine[span][: len(shard)] for (_, span), shard in zip(spans, shards, strict=True)], shards)
        return collectives.all_gather_rows(rows, self.gather)

    def _unpack(self, rows: Tensor, into: list[Tensor] | None) -> list[Tensor]:
        homes = [self._storage(w, into[i] if into else None) for i, w in enumerate(self.weights)]
        orders = [self._orders[w] for w in self.weights]
        slots = [home if order is None else torch.empty_like(home) for home, order in zip(homes, orders, strict=True)]
        padding = rows.new_empty(len(rows), rows.shape[1] - sum(self._slots.values()))
        targets = [x for x in (*slots, padding) if x.numel()]
        torch.split_with_sizes_copy(rows, [x.shape[1] for x in targets], 1, out=targets)
        wholes = []
        for weight, home, gathered, order in zip(self.weights, homes, slots, orders, strict=True):
            whole = home.view(-1)[: weight.used_shape.numel()].view(weight.used_shape)
            if order is not None:
                torch.index_select(gathered.view(-1, *weight.used_shape[1:]), 0, order, out=whole)
            wholes.append(whole.data)
        return wholes

    def _storage(self, weight: Weight, released: Tensor | None) -> Tensor:
        """(ranks, slot). It is a tensor of its own, so that autograd does not see a refill as a change."""
        shape = self.gather.size, self._slots[weight]
        if released is None:
            return torch.empty(shape, dtype=self.compute, device=self.device)
        released.untyped_storage().resize_(math.prod(shape) * self.compute.itemsize)
        return released.new_empty(0).set_(released.untyped_storage(), 0, shape, (shape[1], 1))

    def scatter(self, grads: dict[Weight, Tensor | None]) -> Pending[Tensor]:
        """Sums gradients over the ranks that shard them, each rank getting its slots.

        A flag for each weight follows the slots, to tell a gradient of zero from one that no rank has.
        """
        width = sum(self._slots[w] for w in grads) + len(grads)
        padding = _padding(width, self.stored)
        flags = torch.ones(self.gather.size, len(grads) + padding, dtype=self.compute, device=self.device)
        for index, grad in enumerate(grads.values()):
            if grad is None:
                flags[:, index].zero_()
        parts = [self._in_slot_order(weight, grad) for weight, grad in grads.items() if self._slots[weight]]
        rows = torch.empty(self.gather.size, width + padding, dtype=self.stored, device=self.device)
        private.chunk_cat([*parts, flags], rows)
        return collectives.reduce_scatter(rows, self.gather)

    def _in_slot_order(self, weight: Weight, grad: Tensor | None) -> Tensor:
        if grad is None:
            grad = torch.zeros(weight.used_shape, dtype=self.compute, device=self.device)
        if (order := self._orders[weight]) is None:
            return torch.atleast_1d(grad.contiguous())
        return grad.new_zeros(self.gather.size * weight.slot_rows(), *grad.shape[1:]).index_copy_(0, order, grad)

    def sum_replicas(self, scattered: Tensor) -> Pending[Tensor]:
        """The result is where the parameters are."""
        summing = collectives.all_reduce(scattered, self.reduce)
        if not self.on_host or self.weights[0].home == self.device:
            return summing
        host = transfer.host_buffer(scattered.shape, self.stored, self.device)
        leaving = transfer.SideCopy(self.device, "download", scattered)
        with leaving.issuing():
            host.copy_(summing.wait(), non_blocking=True)

        def arrive() -> Tensor:
            leaving.synchronize()  # by now the device has another block's work to go on with
            return host

        return Pending(arrive)

    def split(self, summed: Tensor, absent: dict[Weight, bool]) -> dict[Weight, Tensor | None]:
        """Each weight's gradient, from what `scatter` made. Only one that was `absent` here waits for the device."""
        spans = self._spans(list(absent))
        flags = summed[spans[-1][1].stop :][: len(spans)].tolist() if any(absent.values()) else [1] * len(spans)
        return {
            w: summed[span][: w.local_shape.numel()].view(w.local_shape) if flag else None
            for (w, span), flag in zip(spans, flags, strict=True)
        }
