"""Samples from a laid-out model: divides the requests among its ranks, holds its weights, and picks the way."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch

from shardwright.errors import ShardwrightError, some
from shardwright.generate import budget, own, probe, tree
from shardwright.generate.cache import Cache, Footprint
from shardwright.generate.drawing import Distribution
from shardwright.generate.engine import Engine, Listener
from shardwright.generate.requests import NOT_FINITE, Completion, Request, Stops, deal
from shardwright.generate.scheduler import Scheduler
from shardwright.parallel.fsdp import resident
from shardwright.parallel.state import ParallelState
from shardwright.runtime import devices
from shardwright.runtime.comm import collectives, control
from shardwright.runtime.logs import log, warn_once

CALL = "sw.generate"
_footprints: "WeakKeyDictionary[ParallelState, Footprint]" = WeakKeyDictionary()


@dataclass(frozen=True)
class Settings:
    """All that a call's samples have in common."""

    distribution: Distribution
    stops: Stops
    batch_size: int | None = None  # sequences that a rank runs at once
    cache_memory: int | None = None  # a rank's bytes
    rules: Mapping[str, Any] = field(default_factory=dict)  # options that only transformers' `generate` applies


def sample(state: ParallelState, requests: Sequence[Request], settings: Settings, listener: Listener) -> None:
    """Draws the samples. All ranks give the same requests, and each sample's tokens go to one rank's `listener`.

    A rank returns when its own samples have ended, unless others need its weights.
    """
    mesh, device = state.mesh, state.mesh.device
    apart, together = mesh.group("ddp", "fsdp", "ring", "ulysses"), mesh.group("pp", "tensor", purpose="samples")
    slow, way = _for_own_generate(state, requests, settings)
    fast = [request for request in requests if (request.index, request.number) not in slow]
    room, needed = budget.free_bytes(device, CALL), resident.bytes_needed(state)
    fits = all(control.gather(CALL, needed <= budget.WEIGHTS_SHARE * room)) and not state.options.offload
    in_lockstep = mesh.layout.ep > 1 or (not fits and resident.is_shared(state) and apart.size > 1)
    if not fits and not state.options.offload:
        log.info("the gathered weights would not fit beside the cache, so each token gathers them block by block")

    def listen_if(is_first: bool) -> Listener:
        return listener if is_first else lambda *_: None

    with _evaluating(state), ExitStack() as stack:
        if fits:
            stack.enter_context(resident.weights(state))
        if fast:
            samples = tree.samples(deal(fast, apart.size)[apart.index])
            allowed = settings.cache_memory or int(budget.CACHE_SHARE * (room - needed * fits))
            scheduler, cache = _prepared(state, samples, settings, allowed, together)
            may_capture = fits and not cache.footprint.reads_on_host
            engine = Engine(state, cache, settings.distribution, in_lockstep)
            engine.run(scheduler, listen_if(together.index == 0), may_capture)
        if way is not None:
            # `generate` cannot lend weights between its own steps, so ranks in lockstep all run the same batches.
            rest = [request for request in requests if (request.index, request.number) in slow]
            mine, peers = (rest, mesh.world) if in_lockstep else (deal(rest, apart.size)[apart.index], together)
            shared = settings.distribution, settings.stops, settings.rules, way, peers
            for batch in own.batches(state, mine, settings.batch_size or own.BATCH, way.pads):
                own.run(state, batch, *shared, listen_if(peers.index == 0))


def collected(
    state: ParallelState, requests: Sequence[Request], settings: Settings
) -> dict[tuple[int, int], Completion]:
    """Draws the samples, and gives all of them to every rank, by their prompt's index and their number."""
    mine: dict[tuple[int, int], Completion] = {}
    sample(
        state,
        requests,
        settings,
        lambda request, completion: mine.update({(request.index, request.number): completion}),
    )
    found = {key: one for theirs in control.gather(CALL, mine, patient=True) for key, one in theirs.items()}
    verify_finite(f"prompt {index}" for (index, _), one in sorted(found.items()) if one.finish_reason == NOT_FINITE)
    return found


def verify_finite(broken: Iterable[str]) -> None:
    """Raises if there are prompts whose logits were not finite."""
    if named := list(dict.fromkeys(broken)):
        raise ShardwrightError(
            f"the model's logits are not finite for {some(named, 3)}; its weights may have diverged, so go back to "
            "an earlier checkpoint"
        )


def _for_own_generate(
    state: ParallelState, requests: Sequence[Request], settings: Settings
) -> tuple[set[tuple[int, int]], own.Way | None]:
    """The requests that the model's own `generate` must take, and how."""
    slow, reason = requests, state.packing.obstacle or probe.obstacle(state.spec)
    if settings.rules:
        reason = f"its generation config has {some(list(settings.rules), 3)}"
    elif reason is None:
        slow = [request for request in requests if own.is_rescaled(state, request)]
        reason = (
            f"its rotary frequencies depend on the length from {state.unscaled_length} tokens on, which some may reach"
        )
    if not slow:
        return set(), None
    if state.mesh.pipeline.size > 1:
        raise ShardwrightError(f"{state.spec.family} cannot be sampled from under pp, because {reason}; use fsdp or tp")
    way = own.probe(state.spec)
    warn_once(f"{state.spec.family} samples by its own generate, which is slower, because {reason}")
    if not way.equals_forward:
        warn_once(
            f"{state.spec.family} generates by other logits than it trains on; the log-probabilities are of those"
        )
    # Some of the rules look at a row's padding too.
    return {(x.index, x.number) for x in slow}, replace(way, pads=way.pads and not settings.rules)


def _prepared(
    state: ParallelState, samples: list[tree.Sample], settings: Settings, allowed: int, together: collectives.Group
) -> tuple[Scheduler, Cache]:
    if state not in _footprints:
        _footprints[state] = Engine.measure(state)
    footprint, device = _footprints[state], state.mesh.device
    # Ranks that share their samples must have one schedule, so all go by the neediest.
    every = control.gather(CALL, (footprint.token_bytes, footprint.slot_bytes, -allowed))
    token_bytes, slot_bytes, least = map(max, zip(*(every[rank] for rank in together.ranks), strict=True))
    sequences, chunk = budget.LIMITS.get(devices.kind(device), budget.ACCELERATOR_LIMITS)
    sizes = Footprint(token_bytes, slot_bytes), -least, settings.batch_size or sequences, chunk
    capacity = control.together(CALL, lambda: budget.capacity(samples, *sizes))
    return Scheduler(samples, capacity, settings.stops, state.mesh.pipeline.size), Cache(capacity, device, footprint)


@contextmanager
def _evaluating(state: ParallelState) -> Iterator[None]:
    """Turns off dropout, gradients and compiling, for which each step would be a new shape."""
    training = [module for module in state.spec.model.modules() if module.training]
    with torch.no_grad(), ExitStack() as undo:
        for module in training:
            module.training = False
            undo.callback(setattr, module, "training", True)
        if state.options.compile:
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield
