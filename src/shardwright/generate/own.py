"""Samples by the model's own `generate`, with our draws, for what the paged cache cannot do exactly."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList

from shardwright.families.context import ForwardContext, Mode
from shardwright.families.probe.trial import Trial, close
from shardwright.families.probe.verdicts import needed_for, probed
from shardwright.families.spec import ModelSpec
from shardwright.generate.drawing import Distribution
from shardwright.generate.engine import Listener
from shardwright.generate.requests import Completion, Request, Stops
from shardwright.parallel.state import ParallelState
from shardwright.runtime.comm import collectives
from shardwright.runtime.comm.collectives import Group
from shardwright.runtime.patching import replace_attributes, wrap_forward

BATCH = 16  # sequences at once, by default


@dataclass(frozen=True)
class Way:
    """How a family's `generate` is to be run."""

    pads: bool  # prompts of unlike lengths may share a batch
    caches: bool
    equals_forward: bool = True  # XLNet's and XLM's add a token of their own, and predict that


def probe(spec: ModelSpec) -> Way:
    """Returns the fastest way that gives the logits of the model's whole forward, if one does."""
    with needed_for(spec, "be sampled from", "use plain transformers for this model"):
        return probed(spec, "own sampling", _fastest)


def _fastest(trial: Trial) -> Way:
    # These pool keys in blocks that begin at the row's start, and that a miniature's few tokens may not fill.
    pools = any(re.search("Indexer|Compressor", kind.__name__) for kind in trial.spec.classes)
    for way in (Way(not pools, True), Way(False, True), Way(False, False)):
        with suppress(Exception):  # whatever the model's own code makes of padding, or of a cache
            if _is_exact(trial, way):
                return way
    _is_exact(trial, way := Way(False, True, equals_forward=False))  # it must at least run
    return way


def _is_exact(trial: Trial, way: Way) -> bool:
    rows, lengths, found = torch.arange(2), torch.tensor([7, 2 if way.pads else 7]), list[Tensor]()

    def choose(logits: Tensor) -> tuple[Tensor, Tensor]:
        found.append(logits.clone())
        return trial.ids[rows, lengths + len(found) - 1], torch.zeros(2, dtype=torch.bool)

    prompts = [ids[:length].numpy() for ids, length in zip(trial.ids, lengths, strict=True)]
    _generate(trial.spec, prompts, trial.ids.shape[1] - 7, choose, {"use_cache": way.caches}, trial.ids.device)
    return close(torch.stack(found), torch.stack([trial.logits[rows, lengths - 1 + i] for i in range(len(found))]))


def _generate(
    spec: ModelSpec,
    prompts: Sequence[np.ndarray],
    steps: int,
    choose: Callable[[Tensor], tuple[Tensor, Tensor]],
    options: Mapping[str, Any],
    device: torch.device,
) -> None:
    """`choose` gets each step's logits, after the rules in `options`. It returns the tokens, and which rows ended."""
    model, width, ended = spec.model, max(map(len, prompts)), list[Tensor]()

    def force(_: Tensor, logits: Tensor) -> Tensor:
        tokens, *ended[:] = choose(logits)
        return torch.full_like(logits, -torch.inf).scatter_(1, tokens[:, None], 0)

    # A row is padded with a token of its own, so a penalty on repeats finds none that it would not alone.
    ids = np.stack([np.pad(prompt, (width - len(prompt), 0), "edge") for prompt in prompts])
    mask = np.stack([np.arange(width) >= width - len(prompt) for prompt in prompts])
    routers = {"output_router_logits": False} if getattr(spec.config, "output_router_logits", False) else {}
    with (
        replace_attributes(model, generation_config=type(model.generation_config)()),
        replace_attributes(spec.config, **routers),
        ForwardContext(Mode.PREFILL, spec).entered(),
        nullcontext() if options["use_cache"] else wrap_forward(model, _as_whole_rows),
    ):
        type(model).generate(
            model,
            torch.tensor(ids, dtype=torch.long, device=device),
            attention_mask=torch.tensor(mask, dtype=torch.long, device=device),
            max_new_tokens=steps,
            pad_token_id=0,
            synced_gpus=False,
            logits_processor=LogitsProcessorList([force]),
            stopping_criteria=StoppingCriteriaList([lambda *_, **__: ended[0]]),
            **options,
        )


def _as_whole_rows(forward: Callable[..., Any], /, **inputs: Any) -> Any:
    """`generate` counts positions from 0, where RoBERTa and its kin begin after their padding token."""
    return forward(**{name: x for name, x in inputs.items() if name != "position_ids"})


def batches(state: ParallelState, requests: Sequence[Request], most: int, pads: bool) -> Iterator[list[Request]]:
    """Groups requests of like length, so that each gets the answer that it would alone."""
    positions, batch = state.spec.position_limit, list[Request]()
    for request in sorted(
        requests, key=lambda request: (is_rescaled(state, request), len(request.prompt)), reverse=True
    ):
        width, limit = len((batch or [request])[0].prompt), max(x.limit for x in (*batch, request))
        is_alike = len(request.prompt) == width or (pads and not is_rescaled(state, batch[0]))
        if batch and (len(batch) == most or not is_alike or width + limit > (positions or width + limit)):
            yield batch
            batch = []
        batch.append(request)
    yield from [batch] if batch else []


def is_rescaled(state: ParallelState, request: Request) -> bool:
    """Returns whether a sample may pass the length beyond which the rotary frequencies depend on the length."""
    return state.unscaled_length is not None and len(request.prompt) + request.limit > state.unscaled_length


def run(
    state: ParallelState,
    batch: list[Request],
    distribution: Distribution,
    stops: Stops,
    rules: Mapping[str, Any],
    way: Way,
    peers: Group,
    listener: Listener,
) -> None:
    """Samples one batch, which all of `peers` run. `rules` are options of `generate`."""
    completions, device = [Completion() for _ in batch], state.mesh.device
    tensor = partial(torch.tensor, device=device)
    seeds, steps = tensor([request.seed for request in batch]), tensor([0] * len(batch))

    def choose(logits: Tensor) -> tuple[Tensor, Tensor]:
        drawn = collectives.broadcast(distribution.draw(logits, seeds, steps), 0, peers)
        steps.add_(1)
        for request, completion, (token, logprob) in zip(batch, completions, drawn.tolist(), strict=True):
            if not completion.finish_reason:
                stops.add(completion, int(token), logprob, request.limit)
                listener(request, completion)
        return drawn[:, 0].long(), tensor([bool(completion.finish_reason) for completion in completions])

    options = {"repetition_penalty": distribution.repetition_penalty, **rules}
    # RecurrentGemma would take a prompt of one token for a later step, and go on from the last call's state.
    options["use_cache"] = way.caches and (len(batch[0].prompt) > 1 or not way.equals_forward)
    options["eos_token_id"] = sorted(stops.tokens) or None  # which some rules hold back or force
    _generate(state.spec, [x.prompt for x in batch], max(x.limit for x in batch), choose, options, device)
