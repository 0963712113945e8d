"""Probes of how a model treats its tokens: whether we can compute its loss, and pack and split its sequence."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from shardwright.parallel.attention.interface import Stream, streaming
from shardwright.parallel.head import Trunk
from shardwright.parallel.probe.trial import Failed, Trial, close
from shardwright.parallel.router import Routers, wants_router_loss


def _our_logits(trial: Trial, inputs: dict[str, Any]) -> Tensor:
    trunk = Trunk(trial.anatomy, trial.logits.shape[-1])
    hidden = trunk(**inputs)
    assert trunk.squash is not None
    return trunk.squash(trial.anatomy.head(hidden))


@torch.no_grad()
def verify_loss(trial: Trial) -> None:
    """Our head and loss must give the model's own."""
    inputs, _ = trial.inputs(packed=False)
    with ExitStack() as stack:
        routers = Routers.of(trial.anatomy) if wants_router_loss(trial.anatomy) else None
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
    ids, model, short = trial.ids, trial.anatomy.model, trial.ids.shape[1] // 2 + 1
    mask = torch.ones_like(ids)
    mask[0, short:] = 0
    padded = model(input_ids=ids, attention_mask=mask, use_cache=False, return_dict=True).logits
    alone = model(input_ids=ids[:1, :short], attention_mask=mask[:1, :short], use_cache=False, return_dict=True).logits
    if not close(padded[:1, :short], alone):
        raise Failed("its result for a row depends on the padding or on the other rows, so the batch cannot be split")


@dataclass(frozen=True)
class _Shuffled(Stream):
    """Puts shuffled tokens back in order for attention, and nowhere else."""

    order: Tensor = field(default_factory=Tensor)
    calls: list[None] = field(default_factory=list)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:  # type: ignore[override]
        self.calls.append(None)
        back = self.order.argsort()
        return super().attend(q[back], k[back], v[back], *rest)[self.order]


@torch.no_grad()
def verify_packing(trial: Trial) -> None:
    """With two documents shuffled into one row, anything but attention that mixes or counts tokens shows."""
    inputs, stream = trial.inputs(packed=True)
    assert stream is not None
    order = torch.randperm(trial.ids.numel(), generator=torch.Generator().manual_seed(0))
    shuffled = _Shuffled(stream.zigzag, stream.ring, stream.ulysses, order=order)
    try:
        with streaming(trial.anatomy.config, shuffled):
            logits = _our_logits(trial, {name: value[:, order] for name, value in inputs.items()})
    except (TypeError, AttributeError) as error:
        if "Mask" not in str(error):
            raise
        raise Failed("it applies the attention mask itself, outside transformers' attention interface") from None
    if not shuffled.calls:
        raise Failed("it never calls transformers' attention interface")
    if not close(logits[0], trial.logits.flatten(0, 1)[order]):
        raise Failed(
            "it mixes tokens, or counts them, outside its attention function (recurrence, convolution or ALiBi, say)"
        )
