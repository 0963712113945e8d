"""Moves several parameters, or their gradients, in one collective."""

import math
from itertools import accumulate

import torch
from torch import Tensor

from shardwright.parallel.placement import Weight
from shardwright.runtime import collectives, private, transfer
from shardwright.runtime.collectives import Pending
from shardwright.runtime.lazy import brought


class Bucket:
    """Weights that have the same groups and types. In a message each has a slot, of one size on all ranks."""

    def __init__(self, weights: list[Weight]) -> None:
        self.weights = weights
        first = weights[0]
        self.gather, self.reduce, self.compute, self.device = (
            first.gather,
            first.reduce,
            first.compute,
            first.mesh.device,
        )
        self.is_copied = self.gather.size > 1 or first.on_host  # into storage that can be released and refilled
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
            return Pending(lambda: [private.local(w.parameter).to(self.device, self.compute) for w in self.weights])
        spans = self._spans(self.weights)
        rows = torch.empty(self.gather.size, spans[-1][1].stop, dtype=self.compute, device=self.device)
        mine = rows[self.gather.index]
        for weight, span in spans:
            local = private.local(weight.parameter)
            mine[span.start : span.start + local.numel()].copy_(local.reshape(-1), non_blocking=True)
        gathering = collectives.all_gather_rows(rows, self.gather)

        def unpack() -> list[Tensor]:
            gathered = gathering.wait()
            return [self._unpack(w, gathered[:, span], into[i] if into else None) for i, (w, span) in enumerate(spans)]

        return Pending(unpack)

    def _unpack(self, weight: Weight, slots: Tensor, into: Tensor | None) -> Tensor:
        # Written through a tensor of its own, so that autograd does not see a refill as a change.
        padded = slots.new_empty(slots.shape if into is None else 0)
        if into is not None:
            into.untyped_storage().resize_(slots.numel() * slots.element_size())
            padded.set_(into.untyped_storage(), 0, slots.shape, (slots.shape[1], 1))
        whole = padded.view(-1)[: weight.used_shape.numel()].view(weight.used_shape)
        if (order := self._orders[weight]) is None:
            padded.copy_(slots)
        else:
            torch.index_select(slots.reshape(-1, *weight.used_shape[1:]), 0, order, out=whole)
        return whole.data

    def scatter(self, grads: dict[Weight, Tensor | None]) -> Pending[Tensor]:
        """Sums gradients over the ranks that shard them, each rank getting its slots.

        A flag for each weight follows the slots, to tell a gradient of zero from one that no rank has.
        """
        spans = self._spans(list(grads))
        width = spans[-1][1].stop
        rows = torch.empty(self.gather.size, width + len(spans), dtype=spans[0][0].stored, device=self.device)
        rows[:, width:] = 1
        for index, (weight, span) in enumerate(spans):
            grad, order = grads[weight], self._orders[weight]
            if grad is None:
                rows[:, span] = 0
                rows[:, width + index] = 0
                continue
            if order is not None:
                grad = grad.new_zeros(self.gather.size * weight.slot_rows(), *grad.shape[1:]).index_copy_(
                    0, order, grad
                )
            flat, slot = grad.reshape(-1), self._slots[weight]
            full, rest = divmod(flat.numel(), slot) if slot else (0, 0)
            rows[:full, span] = flat[: full * slot].view(full, slot)
            if full < self.gather.size:
                rows[full:, span] = 0
                rows[full, span][:rest] = flat[full * slot :]
        return collectives.reduce_scatter(rows, self.gather)

    def split(self, summed: Tensor, absent: dict[Weight, bool]) -> dict[Weight, Tensor | None]:
        """Each weight's gradient, from what `scatter` made. Only one that was `absent` here waits for the device."""
        spans = self._spans(list(absent))
        flags = summed[spans[-1][1].stop :].tolist() if any(absent.values()) else [1] * len(spans)
        return {
            w: summed[span][: w.local_shape.numel()].view(w.local_shape) if flag else None
            for (w, span), flag in zip(spans, flags, strict=True)
        }
