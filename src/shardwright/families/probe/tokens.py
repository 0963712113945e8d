"""Probes of how a model treats its tokens: whether we can compute its loss, and pack and split its sequence."""

from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from shardwright.families.attention import using_attention
from shardwright.families.head import Trunk
from shardwright.families.hooks import first_of
from shardwright.families.probe.trial import Failed, Trial, close
from shardwright.families.router import Routers
from shardwright.runtime.patching import wrap_forward


def _our_logits(trial: Trial, inputs: dict[str, Any]) -> Tensor:
    trunk = Trunk(trial.spec, trial.logits.shape[-1])
    hidden = trunk(**inputs)
    assert trunk.transform is not None
    return trunk.transform(trial.spec.head(hidden))


@torch.no_grad()
def verify_loss(trial: Trial) -> None:
    """Our head and loss must give the model's own."""
    inputs, _ = trial.inputs(packed=False)
    with ExitStack() as stack:
        routers = Routers.of(trial.spec)
        routed = stack.enter_context(routers.recording()) if routers else []
        logits = _our_logits(trial, inputs)
    if not close(logits, trial.logits):
        raise Failed("its logits are not those of its head")
    real = torch.ones(trial.ids.numel())
    extra = routers.loss(routed, real, routers.tally(routed, real)) if routers else 0.0
    # BART's kin expect labels that are already shifted. The loss is the same one.
    losses = [
        cross_entropy(x.flatten(0, 1), y.flatten())
        for x, y in ((logits[:, :-1], trial.ids[:, 1:]), (logits, trial.ids))
    ]
    if not any(abs(loss + extra - trial.loss) <= 2e-6 * trial.loss for loss in losses):
        raise Failed("its loss has a term besides cross-entropy and the usual router loss; turn that off in its config")


@torch.no_grad()
def verify_padding(trial: Trial) -> None:
    """A row that is padded on the right must equal itself alone."""
    ids, model, short = trial.ids, trial.spec.model, trial.ids.shape[1] // 2 + 1
    mask = torch.ones_like(ids)
    mask[0, short:] = 0
    padded = model(input_ids=ids, attention_mask=mask, use_cache=False, return_dict=True).logits
    alone = model(input_ids=ids[:1, :short], attention_mask=mask[:1, :short], use_cache=False, return_dict=True).logits
    if not close(padded[:1, :short], alone):
        raise Failed("its result for a row depends on the padding or on the other rows, so the batch cannot be split")


def _packed_logits(trial: Trial, order: Tensor) -> tuple[Tensor, int]:
    """With the tokens in this order everywhere but inside attention. It also counts attention's calls."""
    (inputs, attention), back, calls = trial.inputs(packed=True), order.argsort(), list[None]()

    def in_order(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
        assert attention is not None
        calls.append(None)
        return attention(q[back], k[back], v[back], *rest)[order]

    with using_attention(trial.spec.config, in_order):
        return _our_logits(trial, {name: value[:, order] for name, value in inputs.items()})[0], len(calls)


def _shuffle(trial: Trial) -> Tensor:
    return torch.randperm(trial.ids.numel(), generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def verify_packing(trial: Trial) -> None:
    """With two documents shuffled into one row, anything but attention that mixes or counts tokens shows."""
    try:
        logits, calls = _packed_logits(trial, order := _shuffle(trial))
    except (TypeError, AttributeError) as error:
        if "Mask" not in str(error):
            raise
        raise Failed("it applies the attention mask itself, outside transformers' attention interface") from None
    if not calls:
        raise Failed("it never calls transformers' attention interface")
    if not close(logits, trial.logits.flatten(0, 1)[order]):
        raise Failed(
            "it mixes tokens, or counts them, outside its attention function (recurrence, convolution or ALiBi, say)"
        )


@torch.no_grad()
def unpackable_layers(trial: Trial) -> frozenset[str]:
    """The same test for each block, whose output is then set right for the next. One that never runs is at fault."""
    spec, order, truths, sound = trial.spec, _shuffle(trial), {}, set()

    def record(name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = forward(*args, **kwargs)
        truths[name] = output, first_of(output).flatten(0, 1)[order][None]
        return output

    def compare(name: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        output, expected = truths[name]
        with suppress(Exception):
            if close(first_of(output := forward(*args, **kwargs)), expected):
                sound.add(name)
        return expected.clone() if isinstance(output, Tensor) else (expected.clone(), *output[1:])

    passes = {record: lambda: _our_logits(trial, trial.inputs(False)[0]), compare: lambda: _packed_logits(trial, order)}
    for wrapper, run in passes.items():
        with ExitStack() as undo, suppress(Exception):  # whatever the model's own code makes of it
            for name, block in spec.blocks.items():
                undo.enter_context(wrap_forward(block, partial(wrapper, name)))
            run()
    return frozenset(spec.blocks.keys() - sound)
