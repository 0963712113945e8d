"""Runs micro-batches through the model: one forward, one backward (1F1B), which without `pp` is a plain loop.

`torch.distributed.pipelining` fixes shapes at its first step, and its 1F1B wants a micro-batch for each stage. Here
every rank works out each shape from the batch, so lengths may change and a batch may be one row.
"""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from shardwright.families.context import Mode
from shardwright.families.routing import Routing
from shardwright.parallel import pipeline
from shardwright.parallel.fsdp.shard import HEAD, unsharded
from shardwright.parallel.state import ParallelState
from shardwright.runtime import seeds
from shardwright.runtime.comm import collectives
from shardwright.step.batch import ROUTES
from shardwright.step.shares import MicroBatch

# Runs on the last stage with the head's weights unsharded, on the head's input (T', C).
HeadFn = Callable[[MicroBatch, Tensor], Tensor]
# Runs on the last stage once the model's forward has closed, on what `HeadFn` made.
FinishFn = Callable[[MicroBatch, Tensor], Tensor]
# Runs on every stage with its routers' logits. What it returns is added to the loss.
RouterFn = Callable[[MicroBatch, list[Tensor]], Tensor | None]


@dataclass
class _InFlight:
    received: Tensor | None
    output: Tensor  # hidden states, or on the last stage what `head_fn` made
    router_loss: Tensor | None


class Schedule:
    """Runs this rank's pipeline stage on micro-batches, and exchanges hidden states with its neighbours."""

    def __init__(
        self, state: ParallelState, head_fn: HeadFn, router_fn: RouterFn | None = None, finish: FinishFn | None = None
    ) -> None:
        self.state, self.group = state, state.mesh.pipeline
        self.head_fn, self.router_fn, self.finish_fn = head_fn, router_fn, finish
        self.is_last = self.group.index == self.group.size - 1

    def _forward(self, micro: MicroBatch, received: Tensor | None) -> _InFlight:
        state, routers = self.state, self.state.routers if self.router_fn else None
        recording: Any = routers.recording() if routers else nullcontext([])
        documents = micro.documents() if state.packing.gathering else None
        with (
            seeds.seeded(micro.seed, micro.device),
            recording as router_logits,
            state.forward(Mode.TRAIN, micro.attention, micro.lengths(state.unscaled_length), documents) as context,
            micro.insert.applied(state.spec, state.blocks) if micro.insert else nullcontext(),
        ):
            if (routes := micro.batch.columns.get(ROUTES)) is not None:
                given = micro.on_device(routes[micro.tokens.ravel()]).long()
                context.routing = Routing(given, state.mesh.tensor.index)
            output = pipeline.run_stage(state, micro.inputs(), received)
            if self.is_last:
                with unsharded(context, HEAD) as outputs:
                    outputs.append(output := self.head_fn(micro, output.flatten(0, -2)))
        if self.is_last and self.finish_fn:
            output = self.finish_fn(micro, output)
        if not self.is_last:
            pipeline.verify_output(state, output, self._between(micro, "meta"))
        return _InFlight(received, output, self.router_fn(micro, router_logits) if self.router_fn else None)

    def _between(self, micro: MicroBatch, device: str | None = None) -> Tensor:
        rows, length = micro.tokens.shape
        return pipeline.between_stages(self.state, rows, length // self.state.mesh.layout.between_blocks, device)

    def _send_recv(self, step: int, sent: Tensor | None, coming: MicroBatch | None) -> Tensor | None:
        """Sends to and receives from one neighbour at once: two ranks that both only sent would wait for ever."""
        peer = self.group.index + step
        if not 0 <= peer < self.group.size:
            return None
        sends = [] if sent is None else [(peer, sent.detach())]
        receives = [] if coming is None else [(peer, self._between(coming))]
        return next(iter(collectives.send_receive(sends, receives, self.group).wait()), None)

    def forward_only(self, micro_batches: list[MicroBatch]) -> list[Tensor]:
        """Runs each micro-batch's forward.

        Returns what `head_fn` made of each, on the last stage, and elsewhere nothing.
        """
        results = []
        for micro in micro_batches:
            output = self._forward(micro, self._send_recv(-1, None, micro)).output
            self._send_recv(+1, output, None)
            if self.is_last:
                results.append(output)
        return results

    def forward_backward(self, micro_batches: list[MicroBatch]) -> None:
        """Runs all forwards and backwards in the 1F1B order, which adds the gradients to `.grad`."""
        count = len(micro_batches)
        warmup = min(self.group.size - 1 - self.group.index, count)  # forwards that this stage runs ahead
        flying: deque[_InFlight] = deque()
        with self.state.units.accumulating(count):
            received = self._send_recv(-1, None, micro_batches[0])
            for tick in range(count + warmup):
                sent = None
                if tick < count:
                    received = None if received is None else received.requires_grad_()
                    flying.append(self._forward(micro_batches[tick], received))
                    sent = flying[-1].output
                grad = self._send_recv(+1, sent, micro_batches[tick - warmup] if tick >= warmup else None)
                if tick >= warmup:
                    self.state.units.no_sync = tick - warmup < count - 1
                    grad = _backward(flying.popleft(), grad)
                received = self._send_recv(-1, grad, micro_batches[tick + 1] if tick + 1 < count else None)


def _backward(flight: _InFlight, grad: Tensor | None) -> Tensor | None:
    """Returns the gradient of what the stage received."""
    roots = [
        (x, g) for x, g in ((flight.output, grad), (flight.router_loss, None)) if x is not None and x.requires_grad
    ]
    if roots:
        torch.autograd.backward([x for x, _ in roots], [g for _, g in roots])
    return None if flight.received is None else flight.received.grad
