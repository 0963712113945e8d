"""What is checked: a laid-out model, run by our step, or any model or wrapper, run by its own forward."""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright.errors import ShardwrightError
from shardwright.families import internals
from shardwright.jobs.check import reference
from shardwright.jobs.check.reference import Batch, Rows
from shardwright.parallel.state import ParallelState
from shardwright.runtime import private
from shardwright.runtime.comm import job
from shardwright.step import scoring, training
from shardwright.weights.pieces import Piece


class Subject(Protocol):
    """The model under test, as the check runs it."""

    model: nn.Module  # whose modules have the reference's names

    def forward(self, batch: Batch) -> None:
        """Runs a forward without gradients, to be timed."""

    def forward_backward(self, batch: Batch) -> Tensor:
        """Returns the batch's loss, and adds its gradient."""

    def logits(self, batch: Batch) -> Tensor:
        """Returns the logits (T, V) of the real tokens, in the batch's order, or a classifier's scores."""

    def gradient_norm(self) -> float:
        """Returns the norm of the whole gradient."""

    def pieces(self, gradients: bool) -> list[Piece]:
        """Returns this rank's part of each weight, or of each gradient that there is."""


class ParallelSubject:
    """A laid-out model, run by our step."""

    def __init__(self, state: ParallelState) -> None:
        self.state, self.model = state, state.spec.model

    def forward(self, batch: Batch) -> None:
        (scoring.logits if self.state.head.pools else scoring.summed_loss)(self.state, batch)

    def forward_backward(self, batch: Batch) -> Tensor:
        return training.forward_backward(self.state, batch)

    def logits(self, batch: Batch) -> Tensor:
        found = scoring.logits(self.state, batch)
        return found if self.state.head.pools else found.flatten(0, 1)[Rows.of(batch).places]

    def gradient_norm(self) -> float:
        return float(training.gradient_norm(self.state))

    def pieces(self, gradients: bool) -> list[Piece]:
        held = ((w, w.parameter.grad if gradients else w.parameter) for w in self.state.params)
        return [Piece(w.name, w.shape, w.box, private.local(x)) for w, x in held if x is not None]


class PlainSubject:
    """Any model, run by its own forward or by a wrapper's."""

    def __init__(self, model: nn.Module, wrapper: Callable[..., Any]) -> None:
        self.model, self._wrapper, self._device = model, wrapper, job.join().device

    @torch.no_grad()
    def forward(self, batch: Batch) -> None:
        reference.run(self._wrapper, Rows.of(batch), self._device, kernels=True)

    def forward_backward(self, batch: Batch) -> Tensor:
        loss = reference.run(self._wrapper, Rows.of(batch), self._device, kernels=True).loss
        loss.backward()
        return loss.detach()

    @torch.no_grad()
    def logits(self, batch: Batch) -> Tensor:
        return reference.run(self._wrapper, Rows.of(batch), self._device, kernels=True).logits

    def gradient_norm(self) -> float:
        return math.hypot(*(reference.size(piece.local) for piece in self.pieces(gradients=True)))

    def pieces(self, gradients: bool) -> list[Piece]:
        held = ((plain_name(name), p.grad if gradients else p) for name, p in self.model.named_parameters())
        return [
            Piece.whole(name, x.full_tensor() if isinstance(x, DTensor) else x) for name, x in held if x is not None
        ]


def plain_name(name: str) -> str:
    """Returns a module's or a parameter's name without what torch's own wrappers put into it."""
    return ".".join(part for part in name.split(".") if part not in ("_orig_mod", "_checkpoint_wrapped_module"))


def transformed(model: Any, state: ParallelState | None, transform: Callable[[Any], Any] | None) -> Subject:
    """Applies the user's `transform` to a model, and returns the subject that will run the result."""
    attention = internals.attention_name(model.config)
    result = transform(model) if transform else None
    result = model if result is None else result
    if state is None:
        # A transform may also hand back a whole new model of the same kind.
        return PlainSubject(result if type(result) is type(model) else model, result)
    if result is model and internals.attention_name(model.config) == attention:
        return ParallelSubject(state)
    if state.mesh.world.size == 1:
        return PlainSubject(model, result)
    raise ShardwrightError(
        "a layout runs the model with its own attention and loss, "
        "and would bypass this transform's wrapper or attention; "
        "change the model's modules in place, or check it with no layout"
    )
