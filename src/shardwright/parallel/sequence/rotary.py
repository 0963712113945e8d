"""Gives each document the rotary frequencies that it would get alone, where a scheme depends on the length.

LongRoPE and dynamic NTK scaling choose their frequencies by the largest position in a call. A rank holds pieces of
several documents, so the module is called once for each length that matters, and each token takes its own result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwright.families.context import current
from shardwright.runtime.memory import transfer


def length_dependent(model: nn.Module) -> list[Any]:
    """Returns the model's rotary embeddings whose frequencies depend on the sequence's length."""
    return [
        module
        for module in model.modules()
        if "Rotary" in type(module).__name__
        and any(kind in str(getattr(module, "rope_type", "")) for kind in ("dynamic", "longrope"))
    ]


def unscaled_length(model: nn.Module) -> int | None:
    """Returns the length up to which all documents get the same frequencies, or None if they always do."""
    lengths = []
    for config in (module.config for module in length_dependent(model)):
        given: Any = config.rope_parameters
        schemes = [given, *(inner for inner in given.values() if isinstance(inner, dict))]
        lengths += [config.max_position_embeddings, *(x.get("original_max_position_embeddings") for x in schemes)]
    return min(filter(None, lengths), default=None)


def by_document(forward: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Runs a rotary embedding so that each token gets the frequencies of its own document's length."""

    def alone(positions: Tensor) -> Any:
        forward(x, torch.zeros_like(positions[..., :1]), *args, **kwargs)  # or it keeps a longer call's frequencies
        return forward(x, positions, *args, **kwargs)

    if (lengths := current().lengths) is None:  # these are whole documents
        return alone(position_ids)
    parts: list[Tensor] = []
    for length in np.unique(lengths).tolist():
        last = torch.full_like(position_ids[..., :1], length - 1)
        output = alone(torch.cat([position_ids.clamp(max=length - 1), last], -1))
        own = [part[:, :-1] for part in ([output] if isinstance(output, Tensor) else output)]
        if parts:
            mask = transfer.upload(lengths == length, x.device)[..., None]
            own = [torch.where(mask, new, old) for new, old in zip(own, parts, strict=True)]
        parts = own
    return parts[0] if isinstance(output, Tensor) else tuple(parts)
