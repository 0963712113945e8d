"""Records which experts each token goes to, and makes a later forward choose the same (arXiv 2510.11370).

In half precision, a sampler and a trainer round a router's logits differently, and a near tie then sends a token to
another expert. A router ends in a top-k over its experts. Replaying replaces that one call's indices, so the weights
still come from the dense scores, and have their gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwright.families.context import current
from shardwright.families.spec import ModelSpec
from shardwright.runtime.patching import wrap_forward

UNKNOWN = -1  # a token that the sampler never ran, such as an answer's last
WATCHED = "_shardwright_routing"  # on a router


@dataclass
class Routing:
    """One forward's choices of experts: those that it is `given`, or else those that it has made, by router."""

    given: Tensor | None = None  # (T', routers, K)
    piece: int = 0  # of the tokens, where the tensor axis splits them
    made: dict[int, Tensor] = field(default_factory=dict)


def watch(spec: ModelSpec) -> int:
    """Has the model's routers heed the forward context's `routing`, and returns their count."""
    names = [name for layer in spec.layers.values() if layer.experts for name in layer.routers]
    outermost = [name for name in names if not any(name.startswith(f"{other}.") for other in names)]
    routers = [spec.model.get_submodule(name) for name in outermost if "shared" not in name] if spec.top_k else []
    for index, router in enumerate(routers):
        if not hasattr(router, WATCHED):
            wrap_forward(router, torch.compiler.disable(partial(_run, index, spec.top_k)))  # type: ignore[arg-type]
            setattr(router, WATCHED, True)
    return len(routers)


def _run(index: int, top_k: int, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (routing := current().routing) is None:
        return forward(*args, **kwargs)
    with _Choosing(routing, index, top_k):
        return forward(*args, **kwargs)


class _Choosing(TorchFunctionMode):
    def __init__(self, routing: Routing, index: int, top_k: int) -> None:
        super().__init__()
        self._routing, self._index, self._top_k = routing, index, top_k

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        found = func(*args, **(kwargs or {}))
        if func not in (torch.topk, Tensor.topk) or not self._is_of_experts(args[0], found.indices):
            return found
        routing, own = self._routing, found.indices
        if routing.given is None:
            routing.made[self._index] = own
            return found
        given = routing.given[:, self._index]
        given = given if len(given) == len(own) else given.split(len(own))[routing.piece]
        chosen = torch.where(given == UNKNOWN, own, given)
        return type(found)((args[0].gather(1, chosen), chosen))

    def _is_of_experts(self, scores: Tensor, chosen: Tensor) -> bool:
        """DeepSeek's routers first take a top-k of groups, which may be as large."""
        config = current().spec.config  # type: ignore[union-attr]
        return chosen.ndim == 2 and chosen.shape[1] == self._top_k and scores.shape[1] != getattr(config, "n_group", 0)
