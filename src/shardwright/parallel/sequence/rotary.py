"""Gives each document the rotary frequencies that it would get alone, where a scheme depends on the length.

LongRoPE and dynamic NTK scaling choose their frequencies by the largest position in a call. A rank holds pieces of
several documents, so the module is called once for each length that matters, and each token takes its own result.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwright.families.packed import is_packed
from shardwright.parallel.context import ForwardContext
from shardwright.runtime.memory import transfer
from shardwright.runtime.patching import wrap_forward


def length_dependent(model: nn.Module) -> list[Any]:
    return [
        module
        for module in model.modules()
        if "Rotary" in type(module).__name__
        and any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope"))
    ]


def unscaled_length(model: nn.Module) -> int | None:
    """The length up to which all documents get the same frequencies. None if they always do."""
    lengths = []
    for config in (module.config for module in length_dependent(model)):
        given: Any = config.rope_parameters
        schemes = [given, *(inner for inner in given.values() if isinstance(inner, dict))]
        lengths += [config.max_position_embeddings, *(x.get("original_max_position_embeddings") for x in schemes)]
    return min(filter(None, lengths), default=None)


@contextmanager
def by_document(modules: list[nn.Module], context: ForwardContext) -> Iterator[None]:
    with ExitStack() as wrappers:
        for module in modules:
            wrappers.enter_context(wrap_forward(module, partial(_run, context)))
        yield


def _run(
    context: ForwardContext, forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any
) -> Any:
    def alone(positions: Tensor) -> Any:
        forward(x, torch.zeros_like(positions[..., :1]), *args, **kwargs)  # or it keeps a longer call's frequencies
        return forward(x, positions, *args, **kwargs)

    if context.lengths is None or (context.attention is not None and not is_packed()):  # these are whole documents
        return alone(position_ids)
    parts: list[Tensor] = []
    for length in np.unique(context.lengths).tolist():
        last = torch.full_like(position_ids[..., :1], length - 1)
        output = alone(torch.cat([position_ids.clamp(max=length - 1), last], -1))
        own = [part[:, :-1] for part in ([output] if isinstance(output, Tensor) else output)]
        if parts:
            mask = transfer.upload(context.lengths == length, x.device)[..., None]
            own = [torch.where(mask, new, old) for new, old in zip(own, parts, strict=True)]
        parts = own
    return parts[0] if isinstance(output, Tensor) else tuple(parts)
