"""The chunked loss: a head and a criterion, run a chunk of tokens at a time so that whole logits never exist."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardwright.kernels import matmul
from shardwright.kernels.attention.tiled import wide
from shardwright.kernels.criteria import IDENTITY, Criterion, LogitTransform
from shardwright.runtime import devices
from shardwright.runtime.partition import worth_running

# (most logits, most tokens) in a chunk. Each chunk rereads the head and its gradient, so chunks must not be small.
CHUNK_LIMITS = {"cpu": (1 << 24, 1024)}
ACCELERATOR_CHUNK_LIMITS = (1 << 28, 8192)
# A function from the scores of the tokens `part` to a value for each.
PerToken = Callable[[Tensor, slice], Tensor]
# What makes a token's loss of its score: a factor, a factor for each token, or any function of that token alone.
Weights = float | Tensor | PerToken


def chunk_tokens(vocabulary: int, kind: str) -> int:
    """Returns the most tokens in a chunk of logits, on this kind of device."""
    logits, most = CHUNK_LIMITS.get(kind, ACCELERATOR_CHUNK_LIMITS)
    return max(64, min(most, logits // vocabulary))


def chunks(tokens: int, vocabulary: int, device: torch.device) -> list[slice]:
    """Cuts tokens into even chunks: at least one, so that a rank with no labels still takes part in the backward."""
    count = max(1, -(-tokens // chunk_tokens(vocabulary, devices.kind(device))))
    return [slice(tokens * i // count, tokens * (i + 1) // count) for i in range(count)]


@dataclass(frozen=True)
class Scorer:
    """Scores hidden states (T, C) by a criterion on their logits, in the chunks `parts`."""

    criterion: Criterion
    transform: LogitTransform
    parts: list[slice]

    def of_linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None, weights: Weights | None) -> Tensor:
        """Returns each token's score, or with `weights` the sum of their losses, for a head that is these tensors."""
        if weights is not None and torch.is_grad_enabled():
            return _Total.apply(hidden, weight, bias, self, weights)
        scores = _Scores.apply(hidden, weight, bias, self)
        return scores if weights is None else total(scores, weights)

    def of_function(self, hidden: Tensor, logits_of: Callable[[Tensor], Tensor], weights: Weights | None) -> Tensor:
        """Returns the same for any head. Autograd follows each chunk, and computes it again in the backward."""

        def one(rows: Tensor, part: slice) -> Tensor:
            return _Compared.apply(logits_of(rows), self.criterion, part)

        scores = torch.cat([checkpoint(one, hidden[part], part, use_reentrant=False) for part in self.parts])
        return scores if weights is None else total(scores, weights)

    def run(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, upstream: PerToken | None, needs: tuple[bool, ...]
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Returns the scores, and if `upstream` gives the scores' gradient, the gradients that `needs` asks for."""
        dtype = wide(hidden.dtype)
        scores = hidden.new_empty(len(hidden), dtype=dtype)
        dhidden = torch.empty_like(hidden) if needs[0] else None
        dweight: Tensor | None = None
        dbias = hidden.new_zeros(len(weight), dtype=dtype) if needs[2] else None
        for part in worth_running(self.parts, hidden):
            logits = matmul.product(hidden[part], weight.T, bias)
            scores[part], errors = self.criterion.compare(logits, self.transform, part, upstream is not None)
            del logits
            if upstream is None or errors is None:
                continue
            factor = upstream(scores[part], part)[:, None] * -self.transform.scale  # for each product's narrow side
            if dhidden is not None:
                torch.mul(matmul.product(errors, weight), factor, out=dhidden[part])
            if needs[1]:
                scaled = torch.mul(hidden[part], factor, out=torch.empty_like(hidden[part], dtype=errors.dtype))
                dweight = matmul.summed_weight_grad(errors, scaled, dweight)
            if dbias is not None:
                dbias += factor[:, 0] @ errors.to(dtype)
            del errors  # or they would live on beside the next chunk's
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
        return *ctx.scorer.run(*ctx.saved_tensors, lambda _, part: grad[part], ctx.needs_input_grad)[1], None


class _Total(torch.autograd.Function):
    """A token's loss depends on its own score alone, so the forward finds all gradients while it has the logits."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, scorer: Scorer, weights: Any) -> Tensor:
        factors = None if callable(weights) else hidden.new_ones(len(hidden), dtype=wide(hidden.dtype)) * weights

        def upstream(scores: Tensor, part: slice) -> Tensor:
            if factors is not None:
                return factors[part]
            with torch.enable_grad():
                return torch.autograd.grad(weights(leaf := scores.detach().requires_grad_(), part).sum(), leaf)[0]

        scores, ctx.grads = scorer.run(hidden, weight, bias, upstream, ctx.needs_input_grad)
        return total(scores, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        return *(None if found is None else found.mul_(grad) for found in grads), None, None


class _Compared(torch.autograd.Function):
    """From logits that autograd follows."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, criterion: Criterion, part: slice) -> Tensor:
        scores, errors = criterion.compare(logits.clone(), IDENTITY, part, ctx.needs_input_grad[0])
        ctx.save_for_backward(errors)
        return scores.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * -grad[:, None], None, None


def total(scores: Tensor, weights: Weights) -> Tensor:
    """Returns the sum of the tokens' losses."""
    return (weights(scores, slice(None)) if callable(weights) else scores * weights).sum()
