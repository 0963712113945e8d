"""What the probes share: a miniature, a few tokens, and ways to compare and to trace."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwright.families.attention import Attention
from shardwright.families.regions import features
from shardwright.families.spec import ModelSpec
from shardwright.kernels.attention.tiled import Softmax
from shardwright.runtime import private

LENGTH = 11


class Failed(Exception):
    """The model lacks a property. The message completes "because ..."."""


@dataclass(frozen=True)
class Trial:
    spec: ModelSpec
    ids: Tensor  # two documents of one length
    logits: Tensor  # by the model's own eager forward
    loss: Tensor

    @classmethod
    def of(cls, spec: ModelSpec, seed: int) -> "Trial":
        length = min(LENGTH, spec.position_limit or LENGTH)
        vocabulary = min(features(spec.head)[1], len(spec.embedding.weight))
        ids = torch.randint(
            min(4, vocabulary - 1), vocabulary, (2, length), generator=torch.Generator().manual_seed(seed)
        )
        writes = [private.write_count(p) for p in spec.model.parameters()]
        with torch.no_grad():
            output = spec.model(
                input_ids=ids, attention_mask=torch.ones_like(ids), labels=ids, use_cache=False, return_dict=True
            )
        if writes != [private.write_count(p) for p in spec.model.parameters()]:
            raise Failed("it changes its own weights while it runs")
        if not output.logits.isfinite().all():
            raise Failed("its narrow copy gives logits that are not finite")
        return cls(spec, ids, output.logits, output.loss)

    def inputs(self, packed: bool) -> tuple[dict[str, Any], Attention | None]:
        if not packed:
            return {"input_ids": self.ids, "attention_mask": torch.ones_like(self.ids)}, None
        ids, length = self.ids.view(1, -1), self.ids.shape[1]
        inputs = {
            "input_ids": ids,
            "attention_mask": torch.ones_like(ids),
            "position_ids": torch.arange(length).repeat(1, 2),
        }
        return inputs, partial(_dense_attention, length)


def _dense_attention(
    length: int, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, window: int | None, softmax: Softmax
) -> Tensor:
    """Causal attention within documents of one length, as it is defined."""
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores, rows = torch.einsum("qhd,khd->hqk", q, k) * softmax.scale, torch.arange(len(q))
    if softmax.softcap:
        scores = (scores / softmax.softcap).tanh() * softmax.softcap
    behind = rows[:, None] - rows
    seen = (behind >= 0) & (behind <= rows[:, None] % length) & (behind < (window or length))
    scores = scores.masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v).contiguous()


def close(ours: Tensor, theirs: Tensor) -> bool:
    """Rounding stays a hundred times below this bound, and a fault in one layer of a hundred stays above it."""
    return ours.shape == theirs.shape and bool((ours - theirs).norm() <= 2e-4 * theirs.norm())


def sources(tensors: Iterable[Tensor]) -> set[Tensor]:
    """The leaves of the autograd graph that these tensors depend on."""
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
    """`x` with a new leaf for its whole history. The leaf is added to `leaves`."""
    leaves.append(x.detach().requires_grad_())
    return leaves[-1].clone()
