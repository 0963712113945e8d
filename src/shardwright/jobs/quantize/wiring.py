"""How a block's layers are connected, as a trial on a few tokens shows it."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from shardwright.families.hooks import change_cached


@dataclass
class Trace:
    """The input and output of each module of a block, in the order of their use.

    An attention module counts as entered when it caches its keys.
    """

    start: Tensor
    end: Tensor
    inputs: dict[str, Tensor | None] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        prefix: str,
        block: nn.Module,
        attentions: Mapping[str, nn.Module],
        start: Tensor,
        run: Callable[[], Tensor],
    ) -> "Trace":
        """Records a trace while `run` takes the block's input `start` through it."""
        trace = cls(start, start)

        def enter(name: str, _: nn.Module, args: tuple[Any, ...]) -> None:
            trace.inputs.setdefault(name, args[0] if args and isinstance(args[0], Tensor) else None)

        def leave(name: str, _: nn.Module, args: Any, output: Any) -> None:
            if isinstance(output := output[0] if isinstance(output, tuple) and output else output, Tensor):
                trace.outputs.setdefault(name, output)

        def cache(name: str, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
            trace.inputs.setdefault(name, None)
            return k, v

        with ExitStack() as hooks:
            for name, module in block.named_modules(prefix=prefix):
                hooks.enter_context(module.register_forward_hook(partial(leave, name)))
                if name in attentions:
                    hooks.enter_context(change_cached(module, partial(cache, name)))
                else:
                    hooks.enter_context(module.register_forward_pre_hook(partial(enter, name)))
            trace.end = run()
        return trace

    def sites(self, kinds: Mapping[str, object]) -> list[list[str]]:
        """Orders these layers by their use, and groups those that have one input and one kind. None is no kind."""
        sites: dict[object, list[str]] = {}
        for name, x in self.inputs.items():
            if name in kinds:
                sites.setdefault(name if x is None or kinds[name] is None else (id(x), kinds[name]), []).append(name)
        order, after = list(sites.values()), 0
        for name in kinds:  # one that the trial did not reach follows the one that is defined before it
            if name not in self.inputs:
                order.insert(after, [name])
            after = 1 + next(index for index, names in enumerate(order) if name in names)
        return order

    def branches(self, prefix: str, block: nn.Module) -> dict[str, list[str]]:
        """Finds the block's parts that add to the residual stream, each with the modules whose output is its own.

        It is empty unless the block returns its input and their sum, which one with a norm after each does not.
        """
        names = [f"{prefix}.{name}" for name, part in block.named_children() if "Norm" not in type(part).__name__]
        parts = {name: y for name, y in self.outputs.items() if name in names and y.shape == self.start.shape}
        total = sum(parts.values(), self.start)
        if not (total - self.end).float().norm() < 0.02 * (self.end - self.start).float().norm():
            return {}
        return {name: [inner for inner, x in self.outputs.items() if x is y] for name, y in parts.items()}
