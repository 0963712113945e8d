"""Log-probabilities of labels from hidden states, a chunk of tokens at a time, so that whole logits never exist."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from shardwright.families.head import LogitTransform
from shardwright.families.hooks import swapped
from shardwright.kernels import matmul
from shardwright.kernels.attention.tiled import wide
from shardwright.parallel.state import ParallelState
from shardwright.runtime import devices, private
from shardwright.runtime.comm import collectives, mappings
from shardwright.runtime.comm.collectives import Group
from shardwright.runtime.partition import worth_running

# (most logits, most tokens) in a chunk. Each chunk rereads the head and its gradient, so chunks must not be small.
CHUNK_LIMITS = {"cpu": (1 << 24, 1024)}
ACCELERATOR_CHUNK_LIMITS = (1 << 28, 8192)


def chunk_tokens(vocabulary: int, kind: str) -> int:
    logits, most = CHUNK_LIMITS.get(kind, ACCELERATOR_CHUNK_LIMITS)
    return max(64, min(most, logits // vocabulary))


def chunks(tokens: int, vocabulary: int, device: torch.device) -> list[slice]:
    """At least one, so that a rank with no labels still takes part in the backward."""
    count = max(1, -(-tokens // chunk_tokens(vocabulary, devices.kind(device))))
    return [slice(tokens * i // count, tokens * (i + 1) // count) for i in range(count)]


@dataclass(frozen=True)
class Scorer:
    targets: Tensor
    transform: LogitTransform
    group: Group  # splits the vocabulary
    own: range
    parts: list[slice]

    def columns(self, part: slice) -> tuple[Tensor, Tensor]:
        """Each target's column on this rank, and whether this rank has it; both (tokens, 1)."""
        shifted = self.targets[part, None] - self.own.start
        return shifted.clamp(0, len(self.own) - 1), (shifted >= 0) & (shifted < len(self.own))

    def run(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, upstream: Tensor | None, needs: tuple[bool, ...]
    ) -> tuple[Tensor, list[Tensor | None]]:
        """The scores, and given their gradient `upstream`, the gradients that `needs` asks for."""
        dtype = wide(hidden.dtype)
        scores = hidden.new_empty(len(hidden), dtype=dtype)
        dhidden = torch.empty_like(hidden) if needs[0] else None
        dweight: Tensor | None = None
        dbias = hidden.new_zeros(len(weight), dtype=dtype) if needs[2] else None
        for part in worth_running(self.parts, hidden):
            logits = self.transform(matmul.product(hidden[part], weight.T, bias).to(dtype))
            slope = (
                None if upstream is None or self.transform.cap is None else 1 - (logits / self.transform.cap).square_()
            )
            columns, held = self.columns(part)
            picked, peak = logits.gather(1, columns) * held, logits.amax(1, keepdim=True)
            # One fused pass over the logits gives the probabilities, and the largest of them gives the log-sum-exp.
            chances = torch.softmax(logits, 1)
            del logits
            if chances.is_cpu:  # its softmax adds up in a row, and loses two digits over a real vocabulary
                chances /= chances.sum(1, keepdim=True)
            # It is kept apart from the peak: GPT-2's logits are in the hundreds, and their sum would lose digits.
            excess = -chances.amax(1, keepdim=True).log()
            if self.group.size > 1:
                gathered = collectives.all_gather(torch.stack([peak, excess, picked]), self.group)
                peaks, excesses, picks = gathered.unbind(1)
                peak, picked = peaks.amax(0), picks.sum(0)
                masses = peaks - peak + excesses
                excess = masses.logsumexp(0)
                chances.mul_((masses[self.group.index] - excess).exp())
            scores[part] = (picked - peak - excess)[:, 0]
            if upstream is None:
                del chances
                continue
            errors = chances.scatter_add_(1, columns, -held.to(dtype))
            errors = (errors if slope is None else errors.mul_(slope)).to(hidden.dtype)
            factor = upstream[part, None] * -self.transform.scale  # applied on the narrow side of each product
            if dhidden is not None:
                dhidden[part] = matmul.product(errors, weight) * factor
            if needs[1]:
                scaled = (hidden[part] * factor).to(hidden.dtype)
                dweight = matmul.over_rows(errors, scaled, dweight).to(dtype)
            if dbias is not None:
                dbias += factor[:, 0] @ errors.to(dtype)
            del chances, errors, slope  # or they would live on beside the next chunk's
        return scores, [dhidden, None if dweight is None else dweight.to(weight.dtype), dbias]


class _Scores(torch.autograd.Function):
    """Computes the logits again in the backward."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, scorer: Scorer) -> Tensor:
        ctx.save_for_backward(hidden, weight, bias)
        ctx.scorer = scorer
        return scorer.run(hidden, weight, bias, None, (False, False, False))[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.scorer.run(*ctx.saved_tensors, grad, ctx.needs_input_grad)[1], None


class _Total(torch.autograd.Function):
    """The scores' gradient is known beforehand, so the forward finds all gradients while it has the logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, scorer: Scorer, weights: Any) -> Tensor:
        upstream = hidden.new_ones(len(hidden), dtype=wide(hidden.dtype)) * weights
        scores, ctx.grads = scorer.run(hidden, weight, bias, upstream, ctx.needs_input_grad)
        return (scores * upstream).sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(None if found is None else found.mul_(grad) for found in grads), None, None


def score(state: ParallelState, hidden: Tensor, targets: Tensor, weights: float | Tensor | None = None) -> Tensor:
    """Each target's log-probability given hidden (tokens, C); or with `weights`, their weighted sum."""
    head, group, transform = state.spec.head, state.mesh.tensor, state.trunk.transform
    assert transform is not None
    parts = chunks(len(hidden), -(-state.vocabulary // group.size), hidden.device)
    scorer = Scorer(targets, transform, group, state.own_vocabulary, parts)
    hidden = mappings.copy_to_tensor_parallel(hidden.to(head.weight.dtype), group)
    if type(head) is not nn.Linear or private.has_hooks(head) or "forward" in vars(head):
        scores = _through_module(head, hidden, scorer)
    elif weights is not None and torch.is_grad_enabled():
        return _Total.apply(hidden, head.weight, head.bias, scorer, weights)
    else:
        scores = _Scores.apply(hidden, head.weight, head.bias, scorer)
    return scores if weights is None else (scores * weights).sum()


def _through_module(head: nn.Module, hidden: Tensor, scorer: Scorer) -> Tensor:
    """For a head with a hook or an adapter, which must be called."""
    slots = {(module, name): p for module in head.modules() for name, p in module.named_parameters(recurse=False)}

    def one(rows: Tensor, part: slice) -> Tensor:
        with swapped(slots):
            logits = scorer.transform(head(rows).to(wide(rows.dtype)))
        columns, held = scorer.columns(part)
        peak = collectives.all_gather(logits.detach().amax(1, keepdim=True), scorer.group).amax(0)
        sums = torch.cat([(logits - peak).exp().sum(1, keepdim=True), (logits.gather(1, columns) - peak) * held], 1)
        total, picked = mappings.reduce_from_tensor_parallel(sums, scorer.group).unbind(1)
        return picked - total.log()

    return torch.cat([checkpoint(one, hidden[part], part, use_reentrant=False) for part in scorer.parts])
