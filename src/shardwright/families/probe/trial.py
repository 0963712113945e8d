"""What the probes share: a miniature, a few tokens, and ways to compare and to trace."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwright.families.context import ForwardContext, Mode, Scope
from shardwright.families.head import Head
from shardwright.families.mixers import gathered
from shardwright.families.mixers.gathered import Gathering
from shardwright.families.mixers.patches import running
from shardwright.families.spec import ModelSpec
from shardwright.kernels.attention.geometry import Pattern
from shardwright.kernels.attention.tiled import Softmax
from shardwright.runtime import private
from shardwright.runtime.comm.collectives import ALONE
from shardwright.runtime.tokens import TokenPlacement

LENGTH = 11


class Failed(Exception):
    """The model lacks a property. The message completes "because ..."."""


@dataclass(frozen=True)
class Trial:
    """A miniature model, two random documents, and what its own forward makes of them."""

    spec: ModelSpec
    ids: Tensor  # two documents of one length
    logits: Tensor  # by the model's own eager forward
    loss: Tensor

    @classmethod
    def of(cls, spec: ModelSpec, seed: int) -> "Trial":
        """Runs the miniature on random tokens."""
        length = min(LENGTH, spec.position_limit or LENGTH)
        vocabulary = (head := spec.head_kind(spec)).vocabulary
        ids = torch.randint(
            min(4, vocabulary - 1), vocabulary, (2, length), generator=torch.Generator().manual_seed(seed)
        )
        writes = [private.write_count(p) for p in spec.model.parameters()]
        with torch.no_grad():
            mask, labels = torch.ones_like(ids), head.probe_labels(ids)
            logits, output = head.own_forward(input_ids=ids, attention_mask=mask, labels=labels)
        if writes != [private.write_count(p) for p in spec.model.parameters()]:
            raise Failed("it changes its own weights while it runs")
        if not logits.isfinite().all():
            raise Failed("its narrow copy gives logits that are not finite")
        return cls(spec, ids, logits, output.loss)

    @property
    def head(self) -> Head:
        """A new head on one rank, which has learned nothing from an earlier forward."""
        return self.spec.head_kind(self.spec)

    def padded(self) -> dict[str, Any]:
        """Returns the model's inputs with a row for each document."""
        return {"input_ids": self.ids, "attention_mask": torch.ones_like(self.ids)}

    def packed(
        self, order: Tensor, plan: Gathering | None = None, axes: Tensor | None = None, images: Tensor | None = None
    ) -> tuple[dict[str, Any], Scope]:
        """Returns inputs with both documents in one row, in this order, and what enters the context to run them in.

        `axes` (axes, 2, L) are the positions, if those are not the usual. `images` numbers each token's image, from 1.
        """
        ids, length = self.ids.view(1, -1)[:, order], self.ids.shape[1]
        row = _Row(TokenPlacement(ALONE, order.numpy()[None], [length] * 2, ids.device), order, images)
        context = ForwardContext(Mode.TRAIN, self.spec, row)
        if plan is not None:
            documents = [{"input_ids": one, "attention_mask": torch.ones_like(one)} for one in self.ids.split(1)]
            for document, own in zip(documents, () if axes is None else axes.split(1, 1), strict=False):
                document["position_ids"] = own
            with running(context):
                context.records = gathered.record(self.spec, plan, documents, order)
        positions = order[None] % length if axes is None else axes.flatten(1)[:, None, order]
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions}
        return inputs, partial(running, context)


@dataclass(frozen=True)
class _Row:
    """Two documents of one length, on one rank. Slot i has token `order[i]`."""

    spread: TokenPlacement
    order: Tensor
    images: Tensor | None

    def tokens(self, x: Tensor) -> TokenPlacement:
        if len(x) != len(self.order):
            raise Failed("it mixes rows that are not its tokens")
        return self.spread

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, pattern: Pattern, softmax: Softmax
    ) -> Tensor:
        """Attention as it is defined."""
        k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        scores, length = torch.einsum("qhd,khd->hqk", q, k) * softmax.scale, self.spread.lengths[0]
        if softmax.softcap:
            scores = (scores / softmax.softcap).tanh() * softmax.softcap
        behind, position = self.order[:, None] - self.order, self.order[:, None] % length
        seen = (behind >= 0) & (behind <= position % (pattern.chunk or length)) & (behind < (pattern.window or length))
        if pattern.keys is not None:
            seen &= (pattern.keys[:, :, None] == self.order).any(1)
        elif pattern.ahead and self.images is not None:
            own = self.images[self.order]
            seen |= (behind < 0) & (own[:, None] == own) & (own > 0)
        scores = scores.masked_fill(~seen, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v).contiguous()


def close(ours: Tensor, theirs: Tensor) -> bool:
    """Returns whether two results are equal up to rounding.

    Rounding stays a hundred times below this bound, and a fault in one layer of a hundred stays above it.
    """
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= 2e-4 * theirs.norm())


def sources(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Returns the leaves of the autograd graph that these tensors depend on."""
    tensors = list(tensors)
    leaves = {x for x in tensors if x.requires_grad and x.grad_fn is None}
    seen: set[Any] = set()
    stack: list[Any] = [x.grad_fn for x in tensors]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            if hasattr(node, "variable"):
                leaves.add(node.variable)
            stack += [following for following, _ in node.next_functions]
    return leaves


def cut(x: Tensor, leaves: list[Tensor]) -> Tensor:
    """Returns `x` with a new leaf in place of its whole history, and adds the leaf to `leaves`."""
    leaves.append(x.detach().requires_grad_())
    return leaves[-1].clone()
