"""Runs a model up to its head, so that whole logits never exist, and learns what it does to them afterwards."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.families.spec import ModelSpec
from shardwright.runtime import private


@dataclass(frozen=True)
class LogitTransform:
    """What the model does to its logits after the head: x * scale, or cap * tanh(x * scale / cap)."""

    scale: float = 1.0
    cap: float | None = None

    def __call__(self, x: Tensor) -> Tensor:
        if self.cap is not None:
            return torch.tanh(x * (self.scale / self.cap)) * self.cap
        return x if self.scale == 1 else x * self.scale


class _StandIn(nn.Module):
    """Takes the head's input, and answers with known logits from the host, which cost the device nothing."""

    def __init__(self, head: nn.Module, answer: Tensor) -> None:
        super().__init__()
        self.__dict__.update(real=head, answer=answer, inputs=[])

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def forward(self, hidden: Tensor) -> Tensor:
        self.inputs.append(hidden)
        return self.answer


class Trunk:
    """The model's own forward, with the head cut out of it."""

    def __init__(self, spec: ModelSpec, vocabulary: int) -> None:
        self._spec, self._vocabulary = spec, vocabulary
        self.transform: LogitTransform | None = None  # known after the first run
        self._was_hooked = False

    def __call__(self, **inputs: Any) -> Tensor:
        spec, head = self._spec, self._spec.head
        known = torch.linspace(-60, 60, self._vocabulary, dtype=torch.float64, device="cpu")
        # A hook on the model's output may change the logits, and may come and go.
        hooked, was_hooked = private.has_forward_hooks(spec.model), self._was_hooked
        if fits := self.transform is None or hooked or was_hooked:
            known[:2] = torch.tensor([2.0**-20, 2.0**40])
        stand_in = _StandIn(head, known.view(1, 1, -1).clone())
        if getattr(spec.config, "output_router_logits", False):
            inputs["output_router_logits"] = False  # its own router loss would be of this rank's tokens alone
        spec.model.set_submodule(spec.head_name, stand_in)
        try:
            logits = spec.model(**inputs, use_cache=False, return_dict=True).logits
        finally:
            spec.model.set_submodule(spec.head_name, head)
        if len(stand_in.inputs) != 1:
            raise ShardwrightError(f"{spec.family} does not call its head exactly once, so we cannot compute its loss")
        if fits:
            self.transform = _fit(known, logits.detach().cpu().double().flatten(), spec.family, hooked)
            self._was_hooked = hooked
        return stand_in.inputs[0]


def _fit(x: Tensor, y: Tensor, family: str, hooked: bool) -> LogitTransform:
    """The tiny first value shows the scale and the huge second one the cap. All the others test the fit."""
    if x.shape == y.shape:
        scale = float(y[0] / x[0])
        transform = LogitTransform(scale, float(y[1]) if y[1] < scale * x[1] / 2 else None)
        if torch.allclose(transform(x), y, rtol=1e-5, atol=1e-9):
            return transform
    if hooked:
        raise ShardwrightError(
            "a hook on the model changes its logits, which never exist whole; put it on the head, with "
            "model.get_output_embeddings().register_forward_hook"
        )
    raise ShardwrightError(
        f"{family} changes its logits by more than a scale and a soft cap, so a chunked loss would not be exact"
    )
