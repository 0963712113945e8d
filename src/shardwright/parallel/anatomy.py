"""Finds the parts that every causal language model has: an embedding, a stack of blocks and a head."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.runtime import private

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Anatomy:
    model: Any
    config: Any  # of the text model
    blocks: dict[str, nn.Module]
    embedding_name: str
    head_name: str

    @classmethod
    def of(cls, model: Any) -> "Anatomy":
        head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
        if head is None or not model.can_generate() or model.config.is_encoder_decoder:
            raise ShardwrightError(
                f"{type(model).__name__} is not a causal language model of transformers; "
                "layouts take what AutoModelForCausalLM builds"
            )
        names = {module: name for name, module in model.named_modules()}
        decoder = model.get_decoder()
        stacks = _stacks(decoder) or _stacks(model)
        if not stacks or model.get_input_embeddings() not in names:
            raise ShardwrightError(
                f"{type(model).__name__} has no embedding and list of blocks, which every layout needs"
            )
        stack = max(stacks, key=lambda blocks: sum(p.numel() for p in blocks.parameters()))
        config = getattr(decoder, "config", model.config).get_text_config()
        return cls(
            model, config, {names[block]: block for block in stack}, names[model.get_input_embeddings()], names[head]
        )

    @property
    def family(self) -> str:
        return str(self.model.config.model_type)

    @property
    def embedding(self) -> Any:
        return self.model.get_submodule(self.embedding_name)

    @property
    def head(self) -> Any:
        return self.model.get_submodule(self.head_name)

    @property
    def multiplying_weights(self) -> int:
        """How many weights multiply each token: the head's and the blocks', with only the experts that are chosen."""
        chosen = getattr(self.config, "num_experts_per_tok", None)
        sizes = (
            p.numel() // len(p) * chosen if chosen and p.ndim == 3 and "expert" in name else p.numel()
            for block in self.blocks.values()
            for name, p in block.named_parameters()
        )
        return sum(sizes) + self.head.weight.numel()

    @property
    def position_limit(self) -> int | None:
        """How many positions a model with a table of them has. Rotary and ALiBi models have no limit."""
        return position_limit(self.config)


def position_limit(config: Any) -> int | None:
    text = config.get_text_config()
    limit = getattr(text, "max_position_embeddings", None)
    unlimited = (
        getattr(text, "rope_parameters", None) or getattr(text, "alibi", False) or hasattr(text, "mamba_d_state")
    )
    return limit if isinstance(limit, int) and limit > 0 and not unlimited else None


def _stacks(module: nn.Module) -> list[nn.ModuleList]:
    lists = [m for m in module.modules() if isinstance(m, nn.ModuleList) and len(m)]
    return [m for m in lists if not isinstance(m[0], nn.ModuleList)]


def hidden_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
    """The hidden states among the arguments of a block, an attention or an MLP."""
    return args[0] if args else kwargs["hidden_states"]


def with_hidden(args: tuple[Any, ...], kwargs: dict[str, Any], hidden: Tensor) -> Arguments:
    return ((hidden, *args[1:]), kwargs) if args else (args, kwargs | {"hidden_states": hidden})


def first_of(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


def change_input(module: nn.Module, change: Callable[[Tensor], Tensor]) -> Any:
    """Passes the module's hidden states through `change` on the way in. Returns the hook's handle."""
    return module.register_forward_pre_hook(
        lambda _, args, kwargs: with_hidden(args, kwargs, change(hidden_of(args, kwargs))), with_kwargs=True
    )


def change_output(module: nn.Module, change: Callable[[Tensor], Tensor], first: bool = False) -> Any:
    def hook(_: nn.Module, args: Any, output: Any) -> Any:
        changed = change(first_of(output))
        return changed if isinstance(output, Tensor) else type(output)([changed, *output[1:]])

    return module.register_forward_hook(hook, prepend=first)


@contextmanager
def swapped(values: Mapping[tuple[nn.Module, str], Tensor]) -> Iterator[None]:
    """Puts tensors in the place of parameters, which get their place back afterwards."""
    before = [(private.parameter_slots(module), name) for module, name in values]
    kept = [slots[name] for slots, name in before]
    for (slots, name), value in zip(before, values.values(), strict=True):
        slots[name] = value
    try:
        yield
    finally:
        for (slots, name), value in zip(before, kept, strict=True):
            slots[name] = value
