"""One description of a model, which the strategies, the planner, LoRA and the quantizer all ask."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from shardwright.errors import ShardwrightError
from shardwright.families.head import HEADS, Head

# Patterns of class names. The first that matches gives a module's kind, and the probes test what follows from it.
MIXERS = {
    "recurrent": r"(Mixer|Mamba\w*|Delta\w+|RecurrentBlock|(Linear|Lightning|RwkvSelf)Attention\w*|LSTMLayer|SSM)$",
    "attention": r"Attention|Attn|MLA$",
    "convolution": r"Conv(1d|olution)?$",
}
ROUTER_NAMES = ("gate", "router", "shared_expert_gate")
TOWERS = "_shardwright_towers"  # on a model
TOP_K = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")


@dataclass(frozen=True)
class Mixer:
    """A module in which tokens meet. The sizes are attention's."""

    name: str
    kind: str  # a key of MIXERS, or "other"
    heads: int = 0
    kv_heads: int = 0
    head_dim: int = 0
    window: int | None = None


@dataclass(frozen=True)
class Layer:
    """One block. The dicts are by each module's name in the model."""

    mixers: list[Mixer]
    tokenwise: dict[str, nn.Module]  # the block's dense MLPs and norms
    experts: dict[str, nn.Module]  # lists of experts, and modules that stack their matrices
    routers: dict[str, nn.Module]
    parameters: int
    active_parameters: int  # those that multiply a token: of stacked experts, only the chosen ones


@dataclass(frozen=True)
class Stack:
    """A module that runs its blocks in turn: the text decoder, or a tower such as a vision encoder."""

    name: str
    blocks: dict[str, nn.Module]  # by name in the model. A projector has none

    @classmethod
    def of(cls, module: nn.Module, names: dict[nn.Module, str]) -> "Stack":
        """Takes the module's largest list of blocks. `names` has each module's name in the model."""
        lists = (m for m in module.modules() if isinstance(m, nn.ModuleList) and len(m))
        flat = (m for m in lists if not isinstance(m[0], nn.ModuleList))
        largest = max(flat, key=lambda blocks: sum(p.numel() for p in blocks.parameters()), default=nn.ModuleList())
        return cls(names.get(module, ""), {names[block]: block for block in largest})


@dataclass(frozen=True)
class ModelSpec:
    """A model as its stacks of blocks, its embedding and its head."""

    model: Any
    config: Any  # of the text model
    decoder: Stack
    embedding_name: str
    head_name: str
    head_kind: type[Head]

    @classmethod
    def of(cls, model: Any) -> "ModelSpec":
        """Finds the parts of a transformers model, or refuses one that no layout takes."""
        kind = next((kind for kind in HEADS if kind.find(model) is not None), None)
        if kind is None or model.config.is_encoder_decoder:
            raise ShardwrightError(
                f"{type(model).__name__} is not a causal language model of transformers; layouts take those, "
                "and the vision-language models and sequence classifiers that are built on one"
            )
        names = {module: name for name, module in model.named_modules()}
        decoder = model.get_decoder()
        stack = next((found for module in (decoder, model) if (found := Stack.of(module, names)).blocks), None)
        if stack is None or model.get_input_embeddings() not in names:
            raise ShardwrightError(
                f"{type(model).__name__} has no embedding and list of blocks, which every layout needs"
            )
        config = getattr(decoder, "config", model.config).get_text_config()
        return cls(model, config, stack, names[model.get_input_embeddings()], names[kind.find(model)], kind)

    @property
    def blocks(self) -> dict[str, nn.Module]:
        """The text decoder's blocks, by name."""
        return self.decoder.blocks

    @property
    def stacks(self) -> list[Stack]:
        """The towers and then the text decoder."""
        names = {module: name for name, module in self.model.named_modules()}
        return [*(Stack.of(self.model.get_submodule(name), names) for name in self.towers), self.decoder]

    @property
    def family(self) -> str:
        """The config's `model_type`."""
        return str(self.model.config.model_type)

    @property
    def embedding(self) -> Any:
        """The input embedding."""
        return self.model.get_submodule(self.embedding_name)

    @property
    def head(self) -> Any:
        """The head's module. A `Head` of the class `head_kind` knows how to run it."""
        return self.model.get_submodule(self.head_name)

    @property
    def outer_norms(self) -> list[nn.Module]:
        """The decoder's norms that are in no block, such as the final one."""
        children = self.model.get_submodule(self.decoder.name).children()
        return [module for module in children if _is_norm(module)]

    @property
    def top_k(self) -> int | None:
        """How many experts each token goes to."""
        return _size(TOP_K, self.config)

    @cached_property
    def layers(self) -> dict[str, Layer]:
        """What each block is made of. Sizes are read at the first use, which must come before the model is split."""
        return {name: self._layer(index, name) for index, name in enumerate(self.blocks)}

    @cached_property
    def classes(self) -> frozenset[type]:
        """The classes of all the model's modules."""
        return frozenset(map(type, self.model.modules()))

    @cached_property
    def active_parameters(self) -> int:
        """How many weights multiply each token, the head's included."""
        return sum(layer.active_parameters for layer in self.layers.values()) + self.head.weight.numel()

    @property
    def attentions(self) -> list[Mixer]:
        """The attention modules of all blocks, in order."""
        return [mixer for layer in self.layers.values() for mixer in layer.mixers if mixer.kind == "attention"]

    @property
    def towers(self) -> list[str]:
        """The modules, such as a vision encoder, that text does not pass through and that were not loaded."""
        return list(getattr(self.model, TOWERS, ()))

    @property
    def position_limit(self) -> int | None:
        """How many positions the model has, or None if it has no limit."""
        return position_limit(self.config)

    def _layer(self, index: int, name: str) -> Layer:
        block = self.blocks[name]
        modules = dict(block.named_modules(prefix=name))
        experts = {path: m for path, m in modules.items() if _is_experts(path, m)}
        routers = {
            path: m
            for path, m in modules.items()
            if "Router" in type(m).__name__ or (experts and set(path.split(".")) & set(ROUTER_NAMES))
        }
        tokenwise = {
            f"{name}.{child}": m
            for child, m in block.named_children()
            if (_is_norm(m) or type(m).__name__.endswith("MLP"))
            and all(p.ndim < 3 for p in m.parameters())
            and not set(m.modules()) & set(experts.values())
        }
        mixers = list(self._mixers(index, name, block))
        if not (mixers or experts or any("MLP" in type(m).__name__ for m in tokenwise.values())):
            mixers = [Mixer(name, "other")]
        total = sum(p.numel() for p in block.parameters())
        stacked = [p for m in experts.values() for p in m.parameters(recurse=False) if p.ndim == 3]
        idle = sum(p.numel() // len(p) * (len(p) - (self.top_k or len(p))) for p in stacked)
        return Layer(mixers, tokenwise, experts, routers, total, total - idle)

    def _mixers(self, index: int, path: str, parent: nn.Module) -> Iterator[Mixer]:
        for child, module in parent.named_children():
            name, title = f"{path}.{child}", type(module).__name__
            kind = next((kind for kind, pattern in MIXERS.items() if re.search(pattern, title)), None)
            if kind and hasattr(module, "num_key_value_groups") and "Attention" in title:
                kind = "attention"  # whatever its family is called
            if kind is None or "DecoderLayer" in title:
                yield from self._mixers(index, name, module)
            elif kind == "attention":
                yield self._attention(index, name, module)
            else:
                yield Mixer(name, kind)

    def _attention(self, index: int, name: str, module: nn.Module) -> Mixer:
        config = self.config
        heads = _size(("num_heads", "num_attention_heads"), module, config) or 1
        readers = _size(("num_key_value_groups",), module)
        kv_heads = heads // readers if readers else _size(("num_key_value_heads",), module, config) or heads
        head_dim = _size(("qk_head_dim", "head_dim", "head_size"), module, config) or config.hidden_size // heads
        kinds = getattr(config, "layer_types", None)
        slides = not kinds or "sliding" in kinds[index % len(kinds)]
        return Mixer(
            name, "attention", heads, kv_heads, head_dim, _size(("sliding_window",), config) if slides else None
        )


def _size(names: tuple[str, ...], *owners: Any) -> int | None:
    """The module's own counts before the config's, which may differ by layer."""
    values = (getattr(owner, name, None) for owner in owners for name in names)
    return next((value for value in values if type(value) is int and value > 0), None)


def _is_norm(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Norm")


def _is_experts(path: str, module: nn.Module) -> bool:
    return "Expert" in type(module).__name__ or (isinstance(module, nn.ModuleList) and path.endswith("experts"))


def is_stacked(module: nn.Module) -> bool:
    """Returns whether a module holds the matrices of all of a layer's experts, as (E, rows, columns)."""
    return _is_experts("", module) and any(p.ndim == 3 for p in module.parameters(recurse=False))


def position_limit(config: Any) -> int | None:
    """Returns how many positions a model with a table of them has. Rotary and ALiBi models have no limit."""
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    unlimited = (
        getattr(text, "rope_parameters", None) or getattr(text, "alibi", False) or hasattr(text, "mamba_d_state")
    )
    return limit if isinstance(limit, int) and limit > 0 and not unlimited else None
