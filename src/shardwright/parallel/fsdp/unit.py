"""Unshards a block's weights ahead of its use, and reduces its gradients behind the next block's compute.

Forward, a block's weights are cast to the compute type and all-gathered while the block before it runs. Under ZeRO-3
their storage is freed afterwards, and refilled one block ahead of the backward. Gradients are reduce-scattered, by
default in float32, then all-reduced over replicas.

The three steps of that reduction are three autograd nodes. The backward visits nodes in the reverse order of their
making, so making a node one block earlier lets the step before it run behind one more block of compute. Gradients
reach `.grad` through autograd itself, and hooks on parameters see them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from shardwright.families.hooks import Slots
from shardwright.parallel.fsdp.bucket import Bucket, QuantizedBucket
from shardwright.parallel.param import Param, cast
from shardwright.parallel.quantized import QuantizedParam
from shardwright.runtime.comm.collectives import Pending


class Unit:
    """Parameters that are unsharded together, as one FSDP unit's are."""

    def __init__(self, params: list[Param], reshard_after_forward: bool) -> None:
        alike: dict[Any, list[Any]] = defaultdict(list)
        for param in params:
            alike[param.gather.ranks, param.reduce.ranks, param.codec].append(param)
        self.buckets = [(QuantizedBucket if isinstance(ps[0], QuantizedParam) else Bucket)(ps) for ps in alike.values()]
        is_quantized = any(isinstance(bucket, QuantizedBucket) for bucket in self.buckets)  # and so never kept decoded
        self.reshards = is_quantized or (reshard_after_forward and any(bucket.is_freed for bucket in self.buckets))
        self.kept: list[list[Tensor]] | None = None  # unsharded for an earlier micro-batch


class Units(list[Unit]):
    """A model's units in the order of their use, and what lasts across the micro-batches of a step."""

    keep_unsharded = False
    no_sync = False  # more micro-batches follow, so the all-reduce over replicas can wait

    @contextmanager
    def accumulating(self, micro_batches: int) -> Iterator[None]:
        """Keeps gathered weights and partial gradients between the micro-batches of a step, and drops them after it."""
        self.keep_unsharded = micro_batches > 1
        try:
            yield
        finally:
            self.keep_unsharded = self.no_sync = False
            for unit in self:
                unit.kept = None
                for bucket in unit.buckets:
                    bucket.accumulated = None


def shown(values: dict[Param, Tensor]) -> Slots:
    """Returns what each module is shown, given its parameters' gathered values."""
    views = {p: x if p.placement.view is None else p.placement.view(x) for p, x in values.items()}
    return {owner: x for p, x in views.items() for owner in p.owners}


class _Backward(torch.autograd.Function):
    """A node that makes `outputs()` now, and calls `backward` with their gradients later."""

    @staticmethod
    def forward(ctx: Any, outputs: Callable[[], list[Tensor]], backward: Callable[..., Any], *inputs: Tensor) -> Any:
        ctx.set_materialize_grads(False)
        ctx.call = backward
        return tuple(outputs())

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        return None, None, *ctx.call(*grads)


class _Reduction:
    """Reduce-scatters one block's gradients, all-reduces them over replicas, and hands them to autograd."""

    def __init__(self, unit: Unit, units: Units, trained: list[Param]) -> None:
        self.unit, self.units, self.trained = unit, units, trained
        self.in_flight: list[tuple[Bucket, dict[Param, bool], Pending[Tensor]]] = []
        self.ready: dict[Param, Tensor | None] = {}

    def reduce_scatter(self, *grads: Tensor | None) -> list[None]:
        found = dict(zip(self.trained, grads, strict=True))
        for bucket in self.unit.buckets:
            mine = {p: found[p] for p in bucket.params if p in found}
            if not bucket.reduces_gradients:
                present = {p: g for p, g in mine.items() if g is not None}
                self.ready.update(zip(present, cast(list(present.values()), bucket.codec.stored), strict=True))
            elif mine:
                self.in_flight.append((bucket, {p: g is None for p, g in mine.items()}, bucket.reduce_scatter(mine)))
        return [None]

    def all_reduce(self, _: None) -> list[None]:
        scattering, self.in_flight = self.in_flight, []
        for bucket, absent, pending in scattering:
            summed = pending.wait() if bucket.accumulated is None else bucket.accumulated.add_(pending.wait())
            bucket.accumulated = summed if self.units.no_sync and bucket.reduce.size > 1 else None
            if bucket.accumulated is None:
                self.in_flight.append((bucket, absent, bucket.all_reduce(summed)))
        return [None]

    def deliver(self, _: None) -> list[Tensor | None]:
        grads, self.ready = self.ready, {}
        while self.in_flight:
            bucket, absent, pending = self.in_flight.pop()
            grads |= bucket.split(pending.wait(), absent)
        return [None if (grad := grads.get(p)) is None else p.distributed(grad) for p in self.trained]


class UnitCall:
    """One call of a unit, from its prefetch to its last gradient."""

    def __init__(self, unit: Unit, units: Units) -> None:
        self.unit, self.units, self.grad_enabled = unit, units, torch.is_grad_enabled()
        self._gathering: list[Pending[list[Tensor]]] = []
        self._resharded: list[list[Tensor]] = []
        self._started = False
        self._token: Tensor | None = None  # chains the reduction's nodes
        params = [p for bucket in unit.buckets for p in bucket.params if not p.offloaded]
        self._reduction = _Reduction(
            unit, units, [p for p in params if p.parameter.requires_grad and self.grad_enabled]
        )
        if self._reduction.trained:
            self._link(self._reduction.deliver, *(p.parameter for p in self._reduction.trained))

    def _link(self, backward: Callable[..., Any], *inputs: Tensor) -> None:
        device = self.unit.buckets[0].device  # nodes of one device run on one thread, in order
        (self._token,) = _Backward.apply(lambda: [torch.empty(0, device=device)], backward, *inputs)

    def prefetch(self) -> None:
        """Starts the all-gather, if it has not begun."""
        if self._started:
            return
        self._started = True
        if self._token is not None:
            self._link(self._reduction.all_reduce, self._token)
        if self.unit.kept is None:
            self._gathering = [bucket.all_gather() for bucket in self.unit.buckets]

    def wait(self) -> list[list[Tensor]]:
        """Waits for the all-gather, and returns each bucket's weights."""
        gathering, self._gathering = self._gathering, []
        return [pending.wait() for pending in gathering]

    def unshard(self) -> Slots:
        """Returns the whole weights for the unit's modules. Their gradients will be reduce-scattered."""
        self.prefetch()
        gathered = self.wait() or self.unit.kept or []
        if self.unit.reshards:
            self._resharded = gathered
        elif self.units.keep_unsharded:
            self.unit.kept = gathered
        pairs = zip(self.unit.buckets, gathered, strict=True)
        values = {p: x for bucket, tensors in pairs for p, x in zip(bucket.params, tensors, strict=True)}
        if trained := self._reduction.trained:
            token, self._token = self._token, None
            linked = _Backward.apply(
                lambda: [values[p].detach() for p in trained], self._reduction.reduce_scatter, token
            )
            values.update(zip(trained, linked, strict=True))
        return shown(values)

    def _freeable(self) -> list[tuple[Bucket, list[Tensor]]]:
        return [pair for pair in zip(self.unit.buckets, self._resharded, strict=False) if pair[0].is_freed]

    def reshard(self) -> None:
        """Frees the gathered weights' memory, under ZeRO-3."""
        for _, tensors in self._freeable():
            for tensor in tensors:
                tensor.untyped_storage().resize_(0)

    def prefetch_for_backward(self) -> None:
        """Starts gathering the freed weights again, into the same tensors."""
        if self._resharded:
            self._gathering = [bucket.all_gather(into=tensors) for bucket, tensors in self._freeable()]
            self._resharded = []  # from here on, the autograd graph decides how long they live


class Prefetcher:
    """Goes through the units in one forward, starting each one's all-gather while the one before it runs."""

    def __init__(self, units: Units) -> None:
        self._units = units
        self._ahead: dict[int, UnitCall] = {}
        self._last: UnitCall | None = None

    def unshard(self, index: int, prefetch: bool = True) -> tuple[UnitCall, Slots]:
        """Gathers one unit's weights, and starts gathering the next one's."""
        index %= len(self._units)
        call = self._ahead.pop(index, None)
        if call is not None and call.grad_enabled != torch.is_grad_enabled():  # some blocks run without gradients
            call.wait()
            call = None
        call = call or UnitCall(self._units[index], self._units)
        weights = call.unshard()
        if prefetch:
            for later in (index + 2, index + 1):
                if later < len(self._units) and later not in self._ahead:
                    self._ahead[later] = UnitCall(self._units[later], self._units)
            if index + 1 in self._ahead:
                self._ahead[index + 1].prefetch()
        return call, weights

    def reshard(self, call: UnitCall, outputs: list[Tensor]) -> None:
        """Frees a unit's weights, and has the gradients of its `outputs` gather them again."""
        outputs = [x for x in outputs if x.requires_grad]
        if not outputs:
            return
        before, self._last = self._last, call
        call.reshard()

        def pre_backward(_: Tensor) -> None:
            call.prefetch_for_backward()
            call.wait()
            if before is not None:
                before.prefetch_for_backward()

        for output in outputs:
            output.register_hook(pre_backward)

    def close(self) -> None:
        """Completes the prefetches of units that the model turned out to skip."""
        while self._ahead:
            self._ahead.popitem()[1].wait()
