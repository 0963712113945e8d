"""Samples from a laid-out model: divides the requests among its ranks, holds its weights, and picks the way."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch

from shardwright.errors import ShardwrightError, some
from shardwright.families.vision.images import images_of
from shardwright.generate import budget, images, own, probe, tree
from shardwright.generate.cache import Cache, Footprint
from shardwright.generate.drawing import Distribution
from shardwright.generate.engine import Engine, Listener
from shardwright.generate.requests import NOT_FINITE, Completion, Request, Stops, deal
from shardwright.generate.scheduler import Scheduler
from shardwright.parallel.fsdp import resident
from shardwright.parallel.state import ParallelState
from shardwright.runtime import devices
from shardwright.runtime.comm import control
from shardwright.runtime.comm.collectives import Group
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
    routers: int = 0  # whose choices are recorded: all that `routing.watch` has counted, or none


def sample(
    state: ParallelState,
    requests: Sequence[Request],
    settings: Settings,
    listener: Listener,
    on_tick: Callable[[], None] = lambda: None,
) -> None:
    """Draws the samples. All ranks give the same requests, and each sample's tokens go to one rank's `listener`.

    A rank returns when its own samples have ended, unless others need its weights.
    """
    (apart, together), mesh = _groups(state), state.mesh
    reason = state.packing.obstacle or probe.obstacle(state.spec)
    reason = f"its generation config has {some(list(settings.rules), 3)}" if settings.rules else reason
    room, needed = budget.free_bytes(mesh.device, CALL), resident.bytes_needed(state)
    fits = all(control.gather(CALL, needed <= budget.WEIGHTS_SHARE * room)) and not state.options.offload
    in_lockstep = mesh.layout.ep > 1 or (not fits and resident.is_shared(state) and apart.size > 1)
    if not fits and not state.options.offload:
        log.info("the gathered weights would not fit beside the cache, so each token gathers them block by block")
    room -= needed if fits else resident.bytes_in_transit(state)

    def listen_if(is_first: bool) -> Listener:
        return listener if is_first else lambda *_: None

    with _evaluating(state), resident.weights(state) if fits else nullcontext():
        fast, slow = list[Request](), dict[str, list[Request]]()
        sizes = None if reason else _sizes(state, settings.cache_memory or max(0, int(budget.CACHE_SHARE * room)))
        for request in requests:
            why = reason or (sizes and _obstacle(state, request, settings, *sizes))
            (slow.setdefault(why, []) if why else fast).append(request)
        for why, some_requests in slow.items():
            images.verify(some_requests, why)
        way = _own_way(state, list(slow), settings) if slow else None
        for hands in images.waves(deal(fast, apart.size)) if fast else ():
            assert sizes is not None
            every = [request for hand in hands for request in hand]
            sight = images.Sight(state, every, hands[apart.index]) if any(images_of(x.prompt) for x in every) else None
            samples = tree.samples(sight.requests if sight else hands[apart.index])
            sequences, chunk = budget.LIMITS.get(devices.kind(mesh.device), budget.ACCELERATOR_LIMITS)
            limits = settings.batch_size or sequences, chunk
            capacity = control.together(CALL, partial(budget.capacity, samples, *sizes, *limits))
            cache = Cache(capacity, mesh.device, _footprints[state])
            engine = Engine(state, cache, settings.distribution, in_lockstep, settings.routers, sight)
            scheduler = Scheduler(
                samples, capacity, settings.stops, mesh.pipeline.size, sight.first_unbroken if sight else None
            )
            engine.run(scheduler, listen_if(together.index == 0), fits and not cache.footprint.reads_on_host, on_tick)
        if way is not None:
            # `generate` cannot lend weights between its own steps, so ranks in lockstep all run the same batches.
            rest = [request for some in slow.values() for request in some]
            mine, peers = (rest, mesh.world) if in_lockstep else (deal(rest, apart.size)[apart.index], together)
            shared = settings.distribution, settings.stops, settings.rules, way, peers
            for batch in own.batches(state, mine, settings.batch_size or own.BATCH, way.pads):
                own.run(state, batch, *shared, listen_if(peers.index == 0))


def _groups(state: ParallelState) -> tuple[Group, Group]:
    """The ranks that have other samples than this one, and those that have the same."""
    return state.mesh.group("ddp", "fsdp", "ring", "ulysses"), state.mesh.group("pp", "tensor", purpose="samples")


def heard_here(state: ParallelState, requests: Sequence[Request]) -> list[Request]:
    """Returns the requests that `sample` would give this rank's listener, if the cache takes them all."""
    apart, together = _groups(state)
    return [] if together.index else deal(requests, apart.size)[apart.index]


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


def _sizes(state: ParallelState, allowed: int) -> tuple[Footprint, int]:
    """The largest footprint and the smallest budget of any rank, so that all decide alike."""
    if state not in _footprints:
        _footprints[state] = Engine.measure(state)
    every = control.gather(CALL, (_footprints[state].token_bytes, _footprints[state].slot_bytes, -allowed))
    token_bytes, slot_bytes, least = map(max, zip(*every, strict=True))
    return Footprint(token_bytes, slot_bytes), -least


def _obstacle(state: ParallelState, request: Request, settings: Settings, footprint: Footprint, allowed: int) -> str:
    """Why the model's own `generate` must take this request, if it must."""
    if own.is_rescaled(state, request):
        return (
            f"its rotary frequencies depend on the length from {state.unscaled_length} tokens on, which some may reach"
        )
    # transformers' cache grows only as it is used, and drops what has left a window.
    if not settings.cache_memory and budget.outgrows(len(request.prompt) + request.limit, footprint, allowed):
        return "a prompt with all its max_new_tokens would not fit in the paged cache"
    return ""


def _own_way(state: ParallelState, reasons: list[str], settings: Settings) -> own.Way:
    family = state.spec.family
    if state.mesh.pipeline.size > 1:
        raise ShardwrightError(f"{family} cannot be sampled from under pp, because {reasons[0]}; use fsdp or tp")
    way = own.probe(state.spec)
    for reason in reasons:
        warn_once(f"{family} samples by its own generate, which is slower, because {reason}")
    if not way.equals_forward:
        warn_once(f"{family} generates by other logits than it trains on; the log-probabilities are of those")
    return replace(way, pads=way.pads and not settings.rules)  # some of the rules look at a row's padding too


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
