"""Shows rotary schemes that depend on the length the whole batch's largest position, whatever piece a rank holds."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def length_dependent(model: nn.Module) -> list[nn.Module]:
    return [
        module
        for module in model.modules()
        if "Rotary" in type(module).__name__
        and any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope"))
    ]


@contextmanager
def reaching(modules: list[nn.Module], largest: int | None) -> Iterator[None]:
    """Appends that position to what each module is asked for, and takes it off the answer."""

    def extended(positions: Tensor) -> Tensor:
        return torch.cat([positions, torch.full_like(positions[..., :1], largest or 0)], -1)

    def extend(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": extended(kwargs["position_ids"])}
        return (args[0], extended(args[1]), *args[2:]), kwargs

    def trim(_: nn.Module, args: Any, output: Any) -> Any:
        return output[:, :-1] if isinstance(output, Tensor) else tuple(x[:, :-1] for x in output)

    with ExitStack() as hooks:
        if largest is not None:
            for module in modules:
                hooks.enter_context(module.register_forward_pre_hook(extend, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(trim, prepend=True))
        yield
