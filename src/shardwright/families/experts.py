"""A layer's experts, as transformers' experts interface describes them, with any LoRA that peft has put on them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from shardwright.families import internals, peft
from shardwright.families.faster import activations
from shardwright.families.spec import ModelSpec
from shardwright.kernels import fused
from shardwright.kernels.gated import Gated
from shardwright.kernels.grouped import Groups
from shardwright.runtime.partition import pick


@dataclass(frozen=True)
class Experts:
    """One layer's experts, with their matrices stacked.

    Their module is called with tokens (T, C), and for each the chosen experts (T, K) and their weights (T, K).
    """

    name: str
    module: Any
    count: int
    adapters: list[Any]  # peft nests a layer round the module for each matrix that it adapts
    rounders: dict[str, Callable[[Tensor], Tensor]] = field(default_factory=dict)  # of a matrix's input, by its name

    @classmethod
    def all_of(cls, spec: ModelSpec) -> list["Experts"]:
        """Returns the model's experts that go through transformers' interface. Call it before they are spread."""
        found = []
        for name, module in (pair for layer in spec.layers.values() for pair in layer.experts.items()):
            down = getattr(module, "down_proj", None)
            if internals.has_experts_interface(module) and isinstance(down, Tensor):
                adapters, outer = [], name
                while outer.endswith(".base_layer"):
                    adapters.append(spec.model.get_submodule(outer := outer.removesuffix(".base_layer")))
                found.append(cls(name, module, len(down), adapters))
        return found

    @property
    def matrices(self) -> tuple[str, str]:
        """The names of the stacked matrices: the inner one, then the outer."""
        return "gate_up_proj" if self.module.has_gate else "up_proj", "down_proj"

    def stacked(self) -> list[nn.Parameter]:
        """Returns the parameters whose first dim is the expert."""
        biases = [f"{name}_bias" for name in self.matrices] if self.module.has_bias else []
        return [getattr(self.module, name) for name in (*self.matrices, *biases)]

    def run(self, x: Tensor, chosen: Tensor, weights: Tensor, groups: Groups, own: range) -> Tensor:
        """Runs rows x, sorted by their expert `chosen`, through it, times `weights`. The module holds experts `own`."""
        module, (up, down) = self.module, self.matrices
        inner, norm = self._linear(up, x, chosen, groups, own), internals.post_expert_norm(module)
        if norm is None and not module.has_bias and down not in self.rounders:
            # So the wide output need not be kept for the weights' gradient.
            return self._linear(down, self._activated(inner, weights).to(x.dtype), chosen, groups, own)
        out = self._linear(down, self._activated(inner).to(x.dtype), chosen, groups, own)
        return ((out if norm is None else norm(out, chosen)) * weights[:, None]).to(x.dtype)

    @cached_property
    def _gated(self) -> Gated | None:
        first = getattr(self.module, self.matrices[0])
        return activations.of_experts(self.module, first.shape[2 if self.module.is_transposed else 1])

    def _activated(self, inner: Tensor, weights: Tensor | None = None) -> Tensor:
        if fused.available(inner.device) and self._gated is not None:
            return self._gated(inner, None, weights)
        out = internals.expert_activation(self.module)(inner)
        return out if weights is None else out * weights[:, None]

    def _linear(self, name: str, x: Tensor, chosen: Tensor, groups: Groups, own: range) -> Tensor:
        weight, x = getattr(self.module, name), self.rounders[name](x) if name in self.rounders else x
        out = groups.product(x.to(weight.dtype), weight if self.module.is_transposed else weight.mT)
        for first, second in self._low_rank(name, own):
            out = out + groups.product(groups.product(x.to(first.dtype), first), second).to(out.dtype)
        if self.module.has_bias:
            out = out + nn.functional.embedding(chosen - own.start, getattr(self.module, f"{name}_bias"))
        return out

    def _low_rank(self, name: str, own: range) -> Iterator[tuple[Tensor, Tensor]]:
        for layer in self.adapters:
            if layer.parameter_name == name:
                for left, right in peft.expert_factors(layer, self.count):
                    first, second = (left, right) if self.module.is_transposed else (right.mT, left.mT)
                    yield pick(first, 0, own).contiguous(), pick(second, 0, own).contiguous()


def run_all(module: Any, rounders: Mapping[str, Callable[[Tensor], Tensor]], _: Any, x: Tensor) -> Tensor:
    """Runs Llama 4's experts, each of which is given every token, and rounds the inputs of the named matrices."""

    def product(name: str, rows: Tensor) -> Tensor:
        return (rounders[name](rows) if name in rounders else rows) @ getattr(module, name)

    gate, up = product("gate_up_proj", x.unflatten(0, (module.num_experts, -1))).chunk(2, -1)
    return product("down_proj", module.act_fn(gate) * up).flatten(0, 1)


def arguments(args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the tokens, choices and weights of a call of the experts, whether given by position or by name."""
    x, chosen, weights = (
        *args,
        *(kwargs[name] for name in ("hidden_states", "top_k_index", "top_k_weights")[len(args) :]),
    )
    return x, chosen, weights
