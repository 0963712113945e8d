"""Tokens' scores from their hidden states, a chunk of tokens at a time, so that whole logits never exist."""

from collections.abc import Callable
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
from shardwright.runtime.comm import mappings
from shardwright.runtime.partition import worth_running
from shardwright.step.criteria import Criterion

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
    criterion: Criterion
    transform: LogitTransform
    parts: list[slice]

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
            logits, cap = self.transform(matmul.product(hidden[part], weight.T, bias).to(dtype)), self.transform.cap
            slope = None if upstream is None or cap is None else 1 - (logits / cap).square_()
            scores[part], errors = self.criterion.compare(logits, part, upstream is not None)
            del logits
            if upstream is None or errors is None:
                continue
            errors = (errors if slope is None else errors.mul_(slope)).to(hidden.dtype)
            factor = upstream[part, None] * -self.transform.scale  # applied on the narrow side of each product
            if dhidden is not None:
                dhidden[part] = matmul.product(errors, weight) * factor
            if needs[1]:
                scaled = (hidden[part] * factor).to(hidden.dtype)
                dweight = matmul.weight_grad(errors, scaled, dweight).to(dtype)
            if dbias is not None:
                dbias += factor[:, 0] @ errors.to(dtype)
            del errors, slope  # or they would live on beside the next chunk's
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


class _Compared(torch.autograd.Function):
    """From logits that autograd follows."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, criterion: Criterion, part: slice) -> Tensor:
        scores, errors = criterion.compare(logits.clone(), part, ctx.needs_input_grad[0])
        ctx.save_for_backward(errors)
        return scores.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.saved_tensors[0] * -grad[:, None], None, None


def score(state: ParallelState, hidden: Tensor, criterion: Criterion, weights: float | Tensor | None = None) -> Tensor:
    """Each token's score given hidden (tokens, C); or with `weights`, their weighted sum."""
    head, group, transform = state.spec.head, state.mesh.tensor, state.trunk.transform
    assert transform is not None
    parts = chunks(len(hidden), criterion.buffers * -(-state.vocabulary // group.size), hidden.device)
    scorer = Scorer(criterion, transform, parts)
    hidden = mappings.copy_to_tensor_parallel(hidden.to(head.weight.dtype), group)
    if not _is_plain(head):
        logits_of = projection(state)

        def one(rows: Tensor, part: slice) -> Tensor:
            return _Compared.apply(logits_of(rows), criterion, part)

        scores = torch.cat([checkpoint(one, hidden[part], part, use_reentrant=False) for part in parts])
    elif weights is not None and torch.is_grad_enabled():
        return _Total.apply(hidden, head.weight, head.bias, scorer, weights)
    else:
        scores = _Scores.apply(hidden, head.weight, head.bias, scorer)
    return scores if weights is None else (scores * weights).sum()


def _is_plain(head: nn.Module) -> bool:
    """A head with a hook or an adapter must be called."""
    return type(head) is nn.Linear and not private.has_hooks(head) and "forward" not in vars(head)


def projection(state: ParallelState) -> Callable[[Tensor], Tensor]:
    """From (tokens, C) to logits (tokens, V'). It keeps the weights that the head has now, which are unsharded."""
    head, transform = state.spec.head, state.trunk.transform
    slots = {(module, name): p for module in head.modules() for name, p in module.named_parameters(recurse=False)}

    def project(rows: Tensor) -> Tensor:
        assert transform is not None
        with swapped(slots):
            rows = rows.to(head.weight.dtype)
            is_direct = _is_plain(head) and not torch.is_grad_enabled()
            logits = matmul.product(rows, head.weight.T, head.bias) if is_direct else head(rows)
        return transform(logits.to(wide(logits.dtype)))

    return project
