"""The probe of whether a model gives its own logits over the sampler's cache."""

from contextlib import ExitStack
from itertools import count

import numpy as np
import torch

from shardwright.families.context import ForwardContext
from shardwright.families.experts import Experts, arguments
from shardwright.families.mixers.patches import running
from shardwright.families.probe.trial import Failed, Trial, close
from shardwright.families.probe.verdicts import PackingVerdict, as_failure, probed
from shardwright.families.spec import ModelSpec
from shardwright.generate import tree
from shardwright.generate.cache import Cache, CachedRow, Footprint
from shardwright.generate.requests import Request, Stops
from shardwright.generate.scheduler import Capacity, Scheduler
from shardwright.runtime.patching import wrap_forward


def obstacle(spec: ModelSpec) -> str | None:
    """Returns why the model cannot run over our cache, or None if it can."""
    return probed(spec, "sampling", _verdict).obstacle


def _verdict(trial: Trial) -> PackingVerdict:
    try:
        with as_failure():
            _verify_cached(trial)
    except Failed as reason:
        return PackingVerdict(str(reason))
    return PackingVerdict()


@torch.no_grad()
def _verify_cached(trial: Trial) -> None:
    """Decodes the trial's documents from prompts that share a prefix, in short chunks and pages."""
    documents, head, found, expected = trial.ids.numpy().astype(np.int32), trial.head, [], []
    prompts = [(0, 6), (0, 6), (0, 8), (1, 1), (1, 9)]
    requests = [Request(i, 0, documents[i][:length], documents.shape[1] + 1 - length, 0) for i, length in prompts]
    scheduler = Scheduler(tree.samples(requests, 2), capacity := Capacity(40, 10, 3, 4, 7), Stops())
    cache = Cache(capacity, trial.ids.device)
    for tick in count():
        if not scheduler.unfinished:
            break
        row = CachedRow(cache, step := scheduler.step(*scheduler.plan(tick)))
        with running(ForwardContext(row.mode, trial.spec, row, past=row)):
            found.append(head.logits(head.input_of(**row.inputs())[0, row.decoding]))
        cache.stop_measuring()
        for sample, slot, position in zip(step.samples, row.slots, row.positions[row.decoding], strict=True):
            expected.append(trial.logits[sample.request.index, position])
            cache.newest[slot] = token = int(documents[sample.request.index].take(int(position) + 1, mode="clip"))
            scheduler.accept(sample, token, 0.0)
    if not close(torch.cat(found), torch.stack(expected)):
        raise Failed("it mixes tokens, or counts them, in a way of its own")


@torch.no_grad()
def footprint(spec: ModelSpec) -> Footprint:
    """Finds what one device would keep, from a model on the meta device. It needs no `obstacle`."""
    capacity = Capacity(0, 0, 16, 1, 1)
    row = CachedRow(
        cache := Cache(capacity, torch.device("meta")), Scheduler([], capacity, Stops()).step([], [], rows=1)
    )
    with ExitStack() as undo, running(ForwardContext(row.mode, spec, row, past=row)):
        for experts in Experts.all_of(spec):  # they keep nothing, and count their tokens
            undo.enter_context(wrap_forward(experts.module, lambda _, *args, **kwargs: arguments(args, kwargs)[0]))
        spec.head_kind(spec).input_of(**row.inputs())
    return cache.stop_measuring()
