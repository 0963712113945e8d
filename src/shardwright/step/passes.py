"""Runs micro-batches through the model: one forward, one backward (1F1B), which without `pp` is a plain loop.

`torch.distributed.pipelining` fixes shapes at its first step, and its 1F1B wants a micro-batch for each stage. Here
every rank works out each shape from the batch, so lengths may change and a batch may be one row.
"""

from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.parallel import stages
from shardwright.parallel.laid_out import LaidOut
from shardwright.runtime import collectives, seeds
from shardwright.step.shares import MicroBatch

# Runs on the last stage with the head's weights in place, on the head's input (slots, C).
Finish = Callable[[MicroBatch, Tensor], Tensor]
# Runs on every stage with its routers' logits. What it returns is added to the loss.
Route = Callable[[MicroBatch, list[Tensor]], Tensor | None]


@dataclass
class _InFlight:
    received: Tensor | None
    output: Tensor  # hidden states, or on the last stage what `finish` made
    extra: Tensor | None


class Stage:
    def __init__(self, state: LaidOut, finish: Finish, route: Route | None = None) -> None:
        self.state, self.finish, self.route = state, finish, route
        self.group = group = state.mesh.pipeline
        self.first, self.last = group.index == 0, group.index == group.size - 1
        precise = getattr(state.anatomy.config, "residual_in_fp32", False)
        self.dtype = torch.promote_types(state.options.dtype, torch.float32) if precise else state.options.dtype

    def _forward(self, micro: MicroBatch, received: Tensor | None) -> _InFlight:
        state = self.state
        recording: AbstractContextManager[list[Tensor]] = nullcontext([])
        if self.route and state.routers:
            recording = state.routers.recording()
        with (
            seeds.seeded(micro.seed, micro.device),
            state.calling(micro.stream, micro.largest),
            stages.between(state.blocks, received, stop=not self.last),
            recording as routed,
        ):
            try:
                hidden = state.trunk(**micro.inputs())
            except stages.StageDone as done:
                output = done.hidden
            else:
                with state.using_head() as outputs:
                    output = self.finish(micro, hidden.flatten(0, -2))
                    outputs.append(output)
        if not self.last and (output.shape, output.dtype) != (self._shape(micro), self.dtype):
            raise ShardwrightError(
                f"{state.anatomy.family} passes {output.dtype} {list(output.shape)} between layers, "
                "which pp does not expect; use fsdp"
            )
        return _InFlight(received, output, self.route(micro, routed) if self.route else None)

    def _shape(self, micro: MicroBatch) -> tuple[int, ...]:
        rows, length = micro.tokens.shape
        state = self.state
        assert state.findings.chain is not None
        width = state.anatomy.config.hidden_size * state.findings.chain.streams
        return rows, length // state.mesh.layout.between_blocks, width

    def _swap(self, step: int, sent: Tensor | None, coming: MicroBatch | None) -> Tensor | None:
        """Sends to and receives from one neighbour at once: two ranks that both only sent would wait for ever."""
        peer = self.group.index + step
        if not 0 <= peer < self.group.size:
            return None
        sends = [] if sent is None else [(peer, sent.detach())]
        receives = (
            [] if coming is None else [(peer, torch.empty(self._shape(coming), dtype=self.dtype, device=coming.device))]
        )
        return next(iter(collectives.send_receive(sends, receives, self.group).wait()), None)

    def forward_only(self, micro_batches: list[MicroBatch]) -> list[Tensor]:
        """What `finish` made of each micro-batch, on the last stage."""
        results = []
        for micro in micro_batches:
            output = self._forward(micro, self._swap(-1, None, micro)).output
            self._swap(+1, output, None)
            results += [output] * self.last
        return results

    def forward_backward(self, micro_batches: list[MicroBatch]) -> None:
        count = len(micro_batches)
        lead = min(self.group.size - 1 - self.group.index, count)  # forwards that this stage runs ahead
        flying: deque[_InFlight] = deque()
        with self.state.schedule.micro_batches(several=count > 1):
            received = self._swap(-1, None, micro_batches[0])
            for tick in range(count + lead):
                sent = None
                if tick < count:
                    flying.append(
                        self._forward(micro_batches[tick], None if received is None else received.requires_grad_())
                    )
                    sent = flying[-1].output
                grad = self._swap(+1, sent, micro_batches[tick - lead] if tick >= lead else None)
                if tick >= lead:
                    self.state.schedule.defers = tick - lead < count - 1
                    grad = _backward(flying.popleft(), grad)
                received = self._swap(-1, grad, micro_batches[tick + 1] if tick + 1 < count else None)


def _backward(flight: _InFlight, grad: Tensor | None) -> Tensor | None:
    """Returns the gradient of what the stage received."""
    roots = [(x, g) for x, g in ((flight.output, grad), (flight.extra, None)) if x is not None and x.requires_grad]
    if roots:
        torch.autograd.backward([x for x, _ in roots], [g for _, g in roots])
    return None if flight.received is None else flight.received.grad
