"""The methods and names that transformers' vision-language models have in common, as its own `generate` uses them."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.errors import ShardwrightError, brief
from shardwright.families.vision.images import Image, Inputs

TYPE_NAMES = ("mm_token_type_ids", "token_type_ids")
# A stream is a tensor of features with a row for each of an image's tokens. It is named by its place in the output.
Stream = tuple[str, Any]
EMBEDDING: Stream = ("pooler_output", None)


@cache
def _names(function: Callable[..., Any]) -> list[str]:
    return [name for name, one in signature(function).parameters.items() if one.kind is one.POSITIONAL_OR_KEYWORD][1:]


def _owner(model: Any, method: str) -> Any:
    return next((part for part in (model.base_model, model) if hasattr(type(part), method)), None)


def _arguments(model: Any, method: str) -> list[str]:
    return [] if (owner := _owner(model, method)) is None else _names(getattr(type(owner), method))


def placeholder(config: Any, kind: str) -> int | None:
    """Returns the token whose embedding a feature replaces."""
    found = (getattr(config, f"{kind}_token_{name}", None) for name in ("id", "index"))
    return next((token for token in found if type(token) is int), None)


def tower_inputs(model: Any, kind: str) -> list[str]:
    """Returns the inputs of the model that go to its towers for this kind. There are none if it has no such towers."""
    names = [name for name in _arguments(model, f"get_{kind}_features") if name in _names(type(model).forward)]
    # Some call a video's pixels as they do an image's, and the model's forward does not.
    return [] if placeholder(model.config, kind) is None or (kind == "video" and "pixel_values" in names) else names


def grid_inputs(model: Any, kind: str) -> list[str]:
    """Returns the inputs of this kind from which the model works out positions."""
    names = set(_arguments(model, "get_rope_index")) - {"input_ids", "attention_mask", *TYPE_NAMES}
    return sorted(name for name in names if (kind == "video") == ("video" in name or "second_per" in name))


def type_inputs(model: Any) -> list[str]:
    """Returns the names by which the model takes its tokens' types."""
    return [name for name in TYPE_NAMES if name in _names(type(model).forward)]


def has_axes(model: Any) -> bool:
    """Returns whether an image's tokens have positions along several axes, as in M-RoPE."""
    return _owner(model, "get_rope_index") is not None


def axes(model: Any, ids: np.ndarray, types: np.ndarray, images: Sequence[Image]) -> np.ndarray:
    """Returns the positions (axes, L) of one document's tokens, by the model's own code, which needs no weights."""
    row, kinds = (torch.tensor(x, dtype=torch.long, device="cpu")[None] for x in (ids, types))
    given = {"input_ids": row, "attention_mask": torch.ones_like(row)} | dict.fromkeys(TYPE_NAMES, kinds)
    for name in {name for image in images for name in image.grids}:
        given[name] = torch.cat([image.grids[name] for image in images if name in image.grids])
    taken = {name: given[name] for name in _arguments(model, "get_rope_index") if name in given}
    try:
        found = _owner(model, "get_rope_index").get_rope_index(**taken)[0][:, 0]
    except (RuntimeError, ValueError, IndexError, TypeError, StopIteration) as error:
        raise ShardwrightError(
            f"the model finds no positions for a row's images ({brief(error)}); pass the row as its processor gives it"
        ) from None
    if (found != found.long()).any():
        raise ShardwrightError("the positions of a video are not whole numbers; use plain transformers for it")
    return found.long().numpy()


def encoder(model: Any, kind: str) -> Callable[..., Any]:
    """Returns the method that runs the model's towers."""
    return getattr(_owner(model, f"get_{kind}_features"), f"get_{kind}_features")


def features(model: Any, kind: str, inputs: Inputs, dtype: torch.dtype, device: torch.device) -> Any:
    """Runs the model's towers, and returns what they give."""
    names = tower_inputs(model, kind)
    given = {
        name: x.to(device, dtype if x.is_floating_point() else None) for name, x in inputs.items() if name in names
    }
    try:
        return encoder(model, kind)(**given, return_dict=True)
    except (ShardwrightError, torch.OutOfMemoryError):
        raise
    except (RuntimeError, ValueError, IndexError, TypeError, AttributeError, AssertionError) as error:
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in given.items())
        raise ShardwrightError(
            f"the model's towers alone fail on {shapes} ({brief(error)}); pass what this model's processor gives"
        ) from error


def _tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for part in value:
            yield from _tensors(part)


def _at(output: Any, stream: Stream) -> Any:
    return output[stream[0]] if stream[1] is None else output[stream[0]][stream[1]]


def rows(output: Any, stream: Stream) -> Tensor:
    """Returns one stream (tokens, C) of what the towers gave."""
    return torch.cat([x.reshape(-1, x.shape[-1]) for x in _tensors(_at(output, stream))])


def streams(output: Any, width: int) -> list[Stream]:
    """Returns the parts of the towers' output that have a row of this width for each token, the embedding first."""

    def count(stream: Stream) -> int:
        parts = list(_tensors(_at(output, stream)))
        is_fit = all(x.is_floating_point() and x.shape[-1:] == (width,) for x in parts)
        return sum(x.numel() for x in parts) * is_fit

    if not isinstance(output, Mapping) or EMBEDDING[0] not in output or not count(EMBEDDING):
        return []
    lists = {name: x for name, x in output.items() if name != EMBEDDING[0] and isinstance(x, list | tuple | dict)}
    others = ((name, at) for name, x in lists.items() for at in (x if isinstance(x, dict) else range(len(x))))
    return [EMBEDDING, *(stream for stream in others if count(stream) == count(EMBEDDING))]


def with_rows(output: Any, given: Mapping[Stream, Tensor]) -> Any:
    """Returns an output of the same form, whose streams have these rows. They are all in each one's first tensor."""

    def filled(value: Any, left: list[Tensor]) -> Any:
        if isinstance(value, Tensor):
            left.append(left[-1][:0])
            return left[-2][(None,) * (value.ndim - 2)]
        return type(value)(filled(part, left) for part in value) if isinstance(value, list | tuple) else value

    made = copy.copy(output)
    for (name, at), x in given.items():
        if at is None:
            made[name] = filled(output[name], [x])
        else:
            made[name] = dict(made[name]) if isinstance(made[name], dict) else list(made[name])
            made[name][at] = filled(output[name][at], [x])
    return made
