"""Runs a scheduler's steps on this rank's part of a laid-out model, and brings the tokens back to the host.

The ranks of the `tp` and `pp` axes work on the same samples, and each runs the same scheduler. A drawn token stays on
the device, where the next step reads it. The host learns of it a few steps later, so it never waits for an idle device.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from shardwright.families.head import VocabularyHead
from shardwright.families.routing import UNKNOWN, Routing
from shardwright.generate import graphs
from shardwright.generate.cache import Cache, CachedRow, Footprint
from shardwright.generate.drawing import Distribution
from shardwright.generate.images import Sight
from shardwright.generate.requests import Completion, Request, Stops
from shardwright.generate.scheduler import Capacity, Scheduler, Step
from shardwright.kernels.attention.tiled import wide
from shardwright.parallel import pipeline
from shardwright.parallel.fsdp.shard import HEAD, unsharded
from shardwright.parallel.state import ParallelState
from shardwright.runtime import accelerators, devices
from shardwright.runtime.comm import collectives, control
from shardwright.runtime.comm.collectives import Pending
from shardwright.runtime.memory import transfer

# Called with each token that reaches the host. A completion that has ended has its finish reason.
Listener = Callable[[Request, Completion], None]
STEPS_A_DOWNLOAD = 4  # on an accelerator. A sample that has stopped runs for one to two times as many more
TICKS_A_ROLL_CALL = 8  # of ranks that must go on together


@dataclass(frozen=True)
class _Drawn:
    """The tokens of a step, on their way from the rank that drew them."""

    tick: int
    step: Step
    slots: Tensor
    result: Pending[Tensor]


class Engine:
    """One call's forwards. With `in_lockstep`, they need the ranks that have other samples, so all stop at once."""

    def __init__(
        self,
        state: ParallelState,
        cache: Cache,
        distribution: Distribution,
        in_lockstep: bool,
        routers: int = 0,
        sight: Sight | None = None,
    ) -> None:
        """With `routers`, their count, each token's experts are recorded."""
        assert isinstance(state.head, VocabularyHead)
        self._state, self._head, self._cache, self._distribution = state, state.head, cache, distribution
        self._stages, self._device, self._in_lockstep = state.mesh.pipeline, state.mesh.device, in_lockstep
        self._peers = state.mesh.group("pp", "tensor", purpose="samples")
        self._is_last = self._stages.index == self._stages.size - 1
        self._sight = sight
        self._routers, self._sending = routers, deque[Pending[list[Tensor]]]()
        self._seen: Tensor | None = None  # (slots, V), for the repetition penalty
        if distribution.repetition_penalty != 1:
            self._seen = torch.zeros(len(cache.newest), state.head.outputs, dtype=torch.bool, device=self._device)

    @classmethod
    def measure(cls, state: ParallelState) -> Footprint:
        """Finds what this rank's layers keep, by running one token. All ranks call it."""
        cache = Cache(capacity := Capacity(0, 0, 16, 1, 1), state.mesh.device)
        engine = cls(state, cache, Distribution(), in_lockstep=True)
        engine._forward(Scheduler([], capacity, Stops()).step([], [], rows=1))
        engine._finish_sends(0)
        return cache.stop_measuring()

    def run(self, scheduler: Scheduler, listener: Listener, may_capture: bool, on_tick: Callable[[], None]) -> None:
        """Runs until all the scheduler's samples have ended."""
        is_gpu = accelerators.of(self._device.type).cuda_like
        may_capture = may_capture and self._peers.size == 1 and not self._in_lockstep
        may_capture = may_capture and not graphs.has_users_hooks(self._state.spec.model)
        replay = graphs.Graphs(self._device) if is_gpu and may_capture else None
        flying, downloads = deque[_Drawn](), _Downloads(self._device)
        try:
            is_idle = False
            for tick in count():
                while flying and flying[0].tick <= tick - self._stages.size:
                    result = (drawn := flying.popleft()).result.wait()
                    self._cache.newest.index_copy_(0, drawn.slots, result[len(result) - len(drawn.slots) :, 0].long())
                    downloads.add(drawn.step, result)
                for step, values in downloads.arrived(is_idle):
                    self._take(step, values, scheduler, listener)
                on_tick()
                if self._all_have_ended(tick, not scheduler.unfinished):
                    break
                reading, decoding = scheduler.plan(tick)
                is_idle = not (reading or decoding)
                if is_idle and not self._in_lockstep:
                    continue
                graph = replay if replay and replay.is_possible and not reading else None
                step = scheduler.step(reading, decoding, graphs.padded(len(decoding)) if graph else int(is_idle))
                step = self._sight.shown(step) if self._sight and reading else step
                self._note_prompts(step)
                result = graph.run(self._forward, step) if graph else self._forward(step)
                if rows := sum(len(part) for _, part in step.parts) if self._routers else len(step.samples):
                    slots = transfer.upload(step.by_sample[1, : len(step.samples)], self._device)
                    flying.append(_Drawn(tick, step, slots, collectives.all_reduce(result[:rows], self._peers)))
            for drawn in flying:
                drawn.result.wait()
            self._finish_sends(0)
        finally:
            self._cache.clear()
            if replay:
                replay.close()

    def _take(self, step: Step, values: np.ndarray, scheduler: Scheduler, listener: Listener) -> None:
        done = 0
        for node, part in step.parts if self._routers else ():
            routes = values[done : (done := done + len(part)), 2:].reshape(len(part), self._routers, -1)
            if node.routes is None:
                node.routes = np.zeros((node.most, *routes.shape[1:]), np.int16)
            node.routes[part.start : part.stop] = routes + UNKNOWN
        drawn = values[len(values) - len(step.samples) :, :2].tolist()
        for sample, (token, logprob) in zip(step.samples, drawn, strict=True):
            if not (completion := sample.completion).finish_reason:  # or it has run on past its stop
                scheduler.accept(sample, int(token), logprob)
                if completion.finish_reason and sample.routes is not None:
                    *shared, own = (node.routes for node in sample.path() if node.routes is not None)
                    completion.routes = [*shared, own[: len(sample.given) + len(completion.token_ids) - 1]]
                request = sample.request
                listener(self._sight.originals[request.index, request.number] if self._sight else request, completion)

    def _all_have_ended(self, tick: int, has_ended: bool) -> bool:
        if not self._in_lockstep:
            return has_ended
        return tick % TICKS_A_ROLL_CALL == 0 and all(control.gather("sampling", has_ended))

    def _note_prompts(self, step: Step) -> None:
        if self._seen is not None and step.begun:
            begun = [step.samples[index] for index in step.begun]
            seen = np.zeros((len(begun), self._seen.shape[1]), bool)
            for row, sample in zip(seen, begun, strict=True):
                prompt = self._sight.real(sample.request.prompt) if self._sight else sample.request.prompt
                row[prompt[prompt < len(row)]] = row[sample.completion.token_ids] = True
            slots = transfer.upload(step.by_sample[1, step.begun], self._device)
            self._seen.index_copy_(0, slots, transfer.upload(seen, self._device))

    def _forward(self, step: Step, message: Tensor | None = None) -> Tensor:
        """Returns each sample's token and its log-probability (B, 2) on the rank that draws, and zeros elsewhere.

        Where experts are recorded, there is a row for every token, with those of this rank's routers after that.
        """
        state, stages, row = self._state, self._stages, CachedRow(self._cache, step, message)
        received, logits = None, None
        if stages.index:
            empty = pipeline.between_stages(state, 1, len(row.positions))
            received = collectives.send_receive([], [(stages.index - 1, empty)], stages).wait()[0]
        seeing = step.insert.applied(state.spec, state.blocks) if step.insert else nullcontext()
        with state.forward(row.mode, row, past=row) as context, seeing:
            context.routing = routing = Routing() if self._routers else None
            output = pipeline.run_stage(state, row.inputs(), received)
            if self._is_last:
                with unsharded(context, HEAD):
                    logits = self._head.projection()(output[0, row.decoding])
        if not self._is_last:
            pipeline.verify_output(state, output, pipeline.between_stages(state, 1, len(row.positions), "meta"))
            self._sending.append(collectives.send_receive([(stages.index + 1, output)], [], stages))
            self._finish_sends(stages.size)
        drawn = self._draw(row, logits)
        if routing is None:
            return drawn
        routes = drawn.new_zeros(len(row.positions), self._routers, state.spec.top_k or 0)
        for router, chosen in routing.made.items() if state.mesh.tensor.index == 0 else ():
            routes[:, router] = chosen - UNKNOWN
        return torch.cat([pad(drawn, (0, 0, row.decoding.start, 0)), routes.flatten(1)], 1)

    def _draw(self, row: CachedRow, logits: Tensor | None) -> Tensor:
        state = self._state
        if logits is not None and len(logits):
            logits = self._head.gathered(logits)
        if logits is None or not len(logits) or state.mesh.tensor.index:
            return torch.zeros(len(row.slots), 2, dtype=wide(state.options.dtype), device=self._device)
        logits = self._head.transform.widened(logits)
        if self._seen is not None:
            seen = self._seen.index_select(0, row.slots).scatter_(1, row.ids[row.decoding, None], True)
            self._seen.index_copy_(0, row.slots, seen)
            logits = self._distribution.penalized(logits, seen)
        return self._distribution.draw(logits, row.seeds, row.steps)

    def _finish_sends(self, but: int) -> None:
        while len(self._sending) > but:
            self._sending.popleft().wait()


class _Downloads:
    """Copies results to the host a few steps at a time, and waits for a copy only once the next has been issued."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._lags = device, devices.is_accelerator(device)
        self._added = list[tuple[Step, Tensor]]()
        self._copies = deque[tuple[list[tuple[Step, int]], Tensor, torch.Event | None]]()

    def add(self, step: Step, result: Tensor) -> None:
        self._added.append((step, result))

    def arrived(self, is_idle: bool) -> Iterator[tuple[Step, np.ndarray]]:
        """Yields the results that are due. With nothing else for the device to do, that is all of them."""
        takes_all = is_idle or not self._lags
        if len(self._added) >= (1 if takes_all else STEPS_A_DOWNLOAD):
            values, done = torch.cat([result for _, result in self._added]), None
            if self._lags:
                values = transfer.host_buffer(values.shape, values.dtype, self._device).copy_(values, non_blocking=True)
                done = torch.accelerator.current_stream(self._device).record_event()
            self._copies.append(([(step, len(result)) for step, result in self._added], values, done))
            self._added = []
        while len(self._copies) > (not takes_all):
            steps, values, done = self._copies.popleft()
            if done is not None:
                done.synchronize()
            for (step, _), part in zip(steps, values.split([rows for _, rows in steps]), strict=True):
                yield step, part.numpy()
