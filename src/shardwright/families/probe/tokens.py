"""Probes of how a model treats its tokens: whether we can compute its loss, and pack and split its sequence."""

from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.families import classifier
from shardwright.families.hooks import first_of
from shardwright.families.mixers import gathered
from shardwright.families.mixers.gathered import Gathering
from shardwright.families.mixers.patches import mixing_calls
from shardwright.families.probe.trial import Failed, Trial, close
from shardwright.families.router import Routers
from shardwright.runtime.patching import wrap_forward


def _our_logits(trial: Trial, inputs: dict[str, Any]) -> Tensor:
    head = trial.head
    return head.logits(head.input_of(**inputs))


@torch.no_grad()
def verify_loss(trial: Trial) -> None:
    """Raises `Failed` unless our head and loss give the model's own logits and loss."""
    inputs = trial.padded()
    with ExitStack() as stack:
        routers = Routers.of(trial.spec)
        routed = stack.enter_context(routers.recording()) if routers else []
        logits = _our_logits(trial, inputs)
    if not close(logits, trial.logits):
        raise Failed("its logits are not those of its head")
    if trial.head.pools:
        _verify_pooling(trial)
    real = torch.ones(trial.ids.numel())
    extra = routers.loss(routed, real, routers.tally(routed, real)) if routers else 0.0
    losses = trial.head.probe_losses(logits, trial.head.probe_labels(trial.ids))
    if not any(abs(loss + extra - trial.loss) <= 2e-6 * trial.loss for loss in losses):
        raise Failed("its loss has a term besides cross-entropy and the usual router loss; turn that off in its config")


def _verify_pooling(trial: Trial) -> None:
    """One document ends in the padding token, and the other has it inside."""
    ids, config = trial.ids.clone(), trial.spec.model.config
    ids[0, -2:] = ids[1, 3] = classifier.padding_id(config) or 0
    every, output = trial.head.own_forward(input_ids=ids, attention_mask=torch.ones_like(ids))
    tokens = classifier.scored_tokens(ids.flatten().numpy(), np.array([0, ids.shape[1]]), config)
    if every.ndim != 3 or not close(every.flatten(0, 1)[tokens], output.logits):
        raise Failed("it does not score a document by its last token")


@torch.no_grad()
def verify_padding(trial: Trial) -> None:
    """Raises `Failed` unless a row that is padded on the right equals itself alone."""
    ids, head, short = trial.ids, trial.head, trial.ids.shape[1] // 2 + 1
    mask = torch.ones_like(ids)
    mask[0, short:] = 0
    padded = head.own_forward(input_ids=ids, attention_mask=mask)[0]
    alone = head.own_forward(input_ids=ids[:1, :short], attention_mask=mask[:1, :short])[0]
    if not close(padded[:1, :short], alone):
        raise Failed("its result for a row depends on the padding or on the other rows, so the batch cannot be split")


def _shuffle(trial: Trial) -> Tensor:
    return torch.randperm(trial.ids.numel(), generator=torch.Generator().manual_seed(0))


def _around_blocks(trial: Trial, wrapper: Any) -> ExitStack:
    undo = ExitStack()
    for name, block in trial.spec.blocks.items():
        undo.enter_context(wrap_forward(block, partial(wrapper, name)))
    return undo


def _packed_logits(trial: Trial, plan: Gathering | None, around_block: Any) -> tuple[Tensor, int]:
    """With the tokens shuffled everywhere but inside our functions. It also counts attention's calls."""
    with gathered.install(trial.spec, plan or Gathering()), _around_blocks(trial, around_block):
        inputs, scope = trial.packed(_shuffle(trial), plan)
        with scope() as context:
            return _our_logits(trial, inputs)[0], context.calls["attention"]


@torch.no_grad()
def verify_packing(trial: Trial, plan: Gathering | None = None) -> dict[str, int]:
    """Raises `Failed` unless two documents that are shuffled into one row give their own logits.

    So anything shows that mixes or counts tokens outside our functions. It returns how many convolutions and scans each
    block sends our way.
    """
    mixes = {}

    def count(name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        before, output = mixing_calls(), forward(*args, **kwargs)
        mixes[name] = mixing_calls() - before
        return output

    try:
        logits, attended = _packed_logits(trial, plan, count)
    except (TypeError, AttributeError) as error:
        if "Mask" not in str(error):
            raise
        raise Failed("it applies the attention mask itself, outside transformers' attention interface") from None
    if close(logits, trial.logits.flatten(0, 1)[_shuffle(trial)]):
        return mixes
    if not attended and not any(mixes.values()):
        raise Failed("it never calls transformers' attention interface")
    raise Failed("it mixes tokens, or counts them, in a way of its own")


def _block_outputs(trial: Trial) -> dict[str, Any]:
    outputs = {}

    def record(name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        outputs[name] = output.clone() if isinstance(output, Tensor) else (output[0].clone(), *output[1:])
        return output

    with _around_blocks(trial, record):
        _our_logits(trial, trial.padded())
    return outputs


@torch.no_grad()
def unpackable_layers(trial: Trial, plan: Gathering | None = None) -> frozenset[str]:
    """Returns the blocks that fail the test of `verify_packing`, each given a right input, or that never run."""
    sound = set[str]()

    def compare(name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = truths[name]
        expected = first_of(output).flatten(0, 1)[_shuffle(trial)][None]
        with suppress(Exception):
            if close(first_of(output := forward(*args, **kwargs)), expected):
                sound.add(name)
        return expected if isinstance(output, Tensor) else (expected, *output[1:])

    with suppress(Exception):  # whatever the model's own code makes of it
        truths = _block_outputs(trial)
        _packed_logits(trial, plan, compare)
    return frozenset(trial.spec.blocks.keys() - sound)


@torch.no_grad()
def least_gathering(trial: Trial) -> Gathering:
    """Returns the least that must run on whole documents: in each block some mixers, all of them, or the block."""
    layers, output = trial.spec.layers, next(iter(_block_outputs(trial).values()))
    outputs = None if isinstance(output, Tensor) else len(output)

    def ways(name: str) -> list[list[str]]:
        mixers = layers[name].mixers
        attentions, others = ([m.name for m in mixers if (m.kind == "attention") == wanted] for wanted in (True, False))
        # Experts exchange and count their tokens once a layer, so they stay split.
        return [others, attentions, attentions + others, [] if layers[name].experts else [name]]

    # Gathering the embedding costs less than gathering a whole block.
    for embedding, depth in ((False, 3), (True, 3), (False, 4), (True, 4)):
        chosen: dict[str, list[str]] = {}
        for level in range(depth + 1):
            modules = tuple((module, name) for name, names in chosen.items() for module in names)
            faulty = unpackable_layers(trial, plan := Gathering(modules, embedding, outputs))
            if not faulty:
                return plan
            if level < depth:
                chosen |= {name: ways(name)[level] for name in layers if name in faulty}
    raise Failed("it mixes tokens, or counts them, outside the layers that we can run on the gathered sequence")
