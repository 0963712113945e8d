"""Data parallelism and ZeRO (Rajbhandari et al., 2019): brings each block its weights, and takes its gradients home.

Forward, a block's weights are cast to the compute type and all-gathered while the block before it runs. Under ZeRO-3
their storage is released afterwards, and refilled one block ahead of the backward. Gradients are reduce-scattered in
float32, then all-reduced over replicas.

The three steps of that reduction are three autograd nodes. The backward visits nodes in the reverse order of their
making, so making a node one block earlier lets the step before it run behind one more block of compute. Gradients
reach `.grad` through autograd itself, and hooks on parameters see them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.parallel.buckets import Bucket, cast
from shardwright.parallel.placement import Weight
from shardwright.runtime.collectives import Pending

Slots = dict[tuple[nn.Module, str], Tensor]


class Unit:
    """Weights that are fetched together: a block's, the head's, or all the others."""

    def __init__(self, weights: list[Weight], releases: bool) -> None:
        alike = defaultdict(list)
        for w in weights:
            alike[w.gather.ranks, w.reduce.ranks, w.stored, w.compute].append(w)
        self.buckets = [Bucket(members) for members in alike.values()]
        self.releases = releases and any(bucket.is_copied for bucket in self.buckets)
        self.kept: list[list[Tensor]] | None = None  # fetched for an earlier micro-batch


class Schedule:
    """The units in the order of their use, and what lasts across the micro-batches of a step."""

    def __init__(self, units: list[Unit]) -> None:
        self.units = units
        self.keeps = False
        self.defers = False  # more micro-batches follow, so replicas need not hear of this one yet

    @contextmanager
    def micro_batches(self, several: bool) -> Iterator[None]:
        self.keeps = several
        try:
            yield
        finally:
            self.keeps = self.defers = False
            for unit in self.units:
                unit.kept = None
                for bucket in unit.buckets:
                    bucket.held = None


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
    """The way home for the gradients of one use of a unit."""

    def __init__(self, unit: Unit, schedule: Schedule, trained: list[Weight]) -> None:
        self.unit, self.schedule, self.trained = unit, schedule, trained
        self.moving: list[tuple[Bucket, dict[Weight, bool], Pending[Tensor]]] = []
        self.ready: dict[Weight, Tensor | None] = {}

    def scatter(self, *grads: Tensor | None) -> list[None]:
        found = dict(zip(self.trained, grads, strict=True))
        for bucket in self.unit.buckets:
            mine = {w: found[w] for w in bucket.weights if w in found}
            if not bucket.packs_gradients:
                present = {w: g for w, g in mine.items() if g is not None}
                self.ready.update(zip(present, cast(list(present.values()), bucket.stored), strict=True))
            elif mine:
                self.moving.append((bucket, {w: g is None for w, g in mine.items()}, bucket.scatter(mine)))
        return [None]

    def sum_replicas(self, _: None) -> list[None]:
        scattering, self.moving = self.moving, []
        for bucket, absent, pending in scattering:
            summed = pending.wait() if bucket.held is None else bucket.held.add_(pending.wait())
            bucket.held = summed if self.schedule.defers and bucket.reduce.size > 1 else None
            if bucket.held is None:
                self.moving.append((bucket, absent, bucket.sum_replicas(summed)))
        return [None]

    def deliver(self, _: None) -> list[Tensor | None]:
        grads, self.ready = self.ready, {}
        while self.moving:
            bucket, absent, pending = self.moving.pop()
            grads |= bucket.split(pending.wait(), absent)
        return [None if (grad := grads.get(w)) is None else w.distributed(grad) for w in self.trained]


class Use:
    """One call of a unit, from the first fetch to the last gradient."""

    def __init__(self, unit: Unit, schedule: Schedule) -> None:
        self.unit, self.schedule = unit, schedule
        self._fetching: list[Pending[list[Tensor]]] | None = None
        self._released: list[list[Tensor]] | None = None
        self._started = False
        self._token: Tensor | None = None
        weights = [w for bucket in unit.buckets for w in bucket.weights]
        self.tracks = torch.is_grad_enabled()
        trained = [w for w in weights if w.parameter.requires_grad and self.tracks]
        self._reduction = _Reduction(unit, schedule, trained)
        if trained:
            self._link(self._reduction.deliver, *(w.parameter for w in trained))

    def _link(self, backward: Callable[..., Any], *inputs: Tensor) -> None:
        device = self.unit.buckets[0].device  # nodes of one device run on one thread, in order
        (self._token,) = _Backward.apply(lambda: [torch.empty(0, device=device)], backward, *inputs)

    def prefetch(self) -> None:
        if not self._started:
            self._started = True
            if self._token is not None:
                self._link(self._reduction.sum_replicas, self._token)
            if self.unit.kept is None:
                self._fetching = [bucket.fetch() for bucket in self.unit.buckets]

    def arrive(self) -> list[list[Tensor]]:
        fetching, self._fetching = self._fetching or [], None
        return [pending.wait() for pending in fetching]

    def take(self) -> Slots:
        self.prefetch()
        fetched = self.arrive() or self.unit.kept or []
        if self.unit.releases:
            self._released = fetched
        elif self.schedule.keeps:
            self.unit.kept = fetched
        values = {
            w: x for b, xs in zip(self.unit.buckets, fetched, strict=True) for w, x in zip(b.weights, xs, strict=True)
        }
        if trained := self._reduction.trained:
            token, self._token = self._token, None
            linked = _Backward.apply(lambda: [values[w].detach() for w in trained], self._reduction.scatter, token)
            values.update(zip(trained, linked, strict=True))
        shown = {w: x if w.rule.view is None else w.rule.view(x) for w, x in values.items()}
        return {owner: x for w, x in shown.items() for owner in w.owners}

    def release(self) -> None:
        for bucket, tensors in zip(self.unit.buckets, self._released or [], strict=False):
            if bucket.is_copied:
                for tensor in tensors:
                    tensor.untyped_storage().resize_(0)

    def refill(self) -> None:
        if self._released is not None:
            pairs = zip(self.unit.buckets, self._released, strict=True)
            self._fetching = [bucket.fetch(into=tensors) for bucket, tensors in pairs if bucket.is_copied]
            self._released = None  # from here on, the autograd graph decides how long they live


class Walk:
    """One forward pass through the units."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._ahead: dict[int, Use] = {}
        self._last: Use | None = None

    def enter(self, index: int) -> tuple[Use, Slots]:
        units = self._schedule.units
        use = self._ahead.pop(index, None)
        if use is not None and use.tracks != torch.is_grad_enabled():  # the model runs some blocks without gradients
            use.arrive()
            use = None
        use = use or Use(units[index], self._schedule)
        slots = use.take()
        for later in (index + 2, index + 1):
            if later < len(units) and later not in self._ahead:
                self._ahead[later] = Use(units[later], self._schedule)
        if index + 1 in self._ahead:
            self._ahead[index + 1].prefetch()
        return use, slots

    def leave(self, use: Use, outputs: list[Tensor]) -> None:
        outputs = [x for x in outputs if x.requires_grad]
        if not outputs:
            return
        before, self._last = self._last, use
        use.release()

        def ahead_of_backward(_: Tensor) -> None:
            use.refill()
            use.arrive()
            if before is not None:
                before.refill()

        for output in outputs:
            output.register_hook(ahead_of_backward)

    def close(self) -> None:
        """Completes fetches for units that the model turned out to skip."""
        while self._ahead:
            self._ahead.popitem()[1].arrive()
