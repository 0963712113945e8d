"""The load-balancing loss of a mixture of experts (Fedus et al., 2021), split over ranks and micro-batches.

It is E * sum_e(f_e * P_e), where f_e is the share of all tokens, in all layers, that go to expert e, and P_e is their
mean probability for it. Only P has a gradient, so once f is known for the whole batch the loss is a sum over tokens.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.families import internals
from shardwright.families.spec import ModelSpec


@dataclass(frozen=True)
class Routers:
    """A model's routers, and the settings of their load-balancing loss."""

    outputs: dict[nn.Module, int]  # each router, and which of its outputs holds the logits
    experts: int
    top_k: int
    weight: float

    @classmethod
    def of(cls, spec: ModelSpec) -> "Routers | None":
        """Finds the routers, or returns None unless the config turns the loss on, as in transformers."""
        model, config = spec.model, spec.config
        if spec.head_kind.pools:  # a classifier's loss never has it
            return None
        if not (getattr(config, "output_router_logits", False) and getattr(config, "router_aux_loss_coef", 0)):
            return None
        outputs = {}
        for recorder in internals.router_recorders(model):
            kind: Any = getattr(recorder, "target_class", recorder)
            within = getattr(recorder, "layer_name", None)
            for name, module in model.named_modules():
                if isinstance(module, kind) and (within is None or f".{within.strip('.')}." in f".{name}."):
                    outputs[module] = getattr(recorder, "index", 1)
        experts = getattr(model, "num_experts", None) or config.num_experts
        top_k = getattr(model, "num_experts_per_tok", None) or config.num_experts_per_tok
        return cls(outputs, experts, top_k, config.router_aux_loss_coef)

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Collects the logits (T', E) of each router that runs, into the list that it gives."""
        logits: list[Tensor] = []

        @torch.compiler.disable  # or each length of the list would get a graph of its own
        def record(module: nn.Module, _: Any, output: Any) -> None:
            logits.append((output if isinstance(output, Tensor) else output[self.outputs[module]]).flatten(0, -2))

        with ExitStack() as hooks:
            for module in self.outputs:
                hooks.enter_context(module.register_forward_hook(record))
            yield logits

    def tally(self, logits: list[Tensor], real: Tensor) -> Tensor:
        """Counts the tokens sent to each expert, and then all tokens. `real` says how often each one counts."""
        tally = real.new_zeros(self.experts + 1)
        for layer in logits:
            chosen = layer.detach().softmax(-1).topk(self.top_k).indices
            tally.index_add_(0, chosen.flatten(), real.repeat_interleave(self.top_k))
            tally[-1] += real.sum()
        return tally

    def loss(self, logits: list[Tensor], real: Tensor, tally: Tensor) -> Tensor:
        """Returns these tokens' part of the loss, given the whole batch's tally."""
        mass = sum((real @ layer.softmax(-1).to(real.dtype) for layer in logits), torch.zeros_like(tally[:-1]))
        return self.weight * self.experts * (mass * tally[:-1]).sum() / tally[-1].clamp(min=1).square()
