"""Cuts the tensors that a processor gives for a batch into its images, by their shapes alone."""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from shardwright.errors import ShardwrightError, brief
from shardwright.families import towers
from shardwright.families.vision import interface
from shardwright.families.vision.images import IMAGES, TYPES, Image, Inputs

Take = Callable[[int, int], Inputs]  # the inputs of the images from one index up to another


def take_images(model: Any, batch: Mapping[str, Any]) -> tuple[list[Image], np.ndarray | None, dict[str, Any]]:
    """Returns a batch's images, the types (B, L) of its tokens if it has any, and its other entries.

    Types follow from the tokens, so a batch that lacks them still gets the positions and masks of its images.
    """
    rest, images = {name: value for name, value in batch.items() if value is not None}, list[Image]()
    if IMAGES in rest:
        return *rest.pop(IMAGES), rest  # type: ignore[return-value]
    for kind in TYPES if any(towers.MEDIA.search(str(name)) for name in rest) else ():
        names, grids = interface.tower_inputs(model, kind), interface.grid_inputs(model, kind)
        if any(name in rest for name in names):
            given = {name: _tensor(name, rest.pop(name)) for name in dict.fromkeys(names + grids) if name in rest}
            images += _split(kind, given, grids)
    towers.verify_no_media(rest, model.config.model_type)
    if not images:
        is_typed = model.config.get_text_config() is not model.config
        zeros = [name for name in interface.TYPE_NAMES if name in rest and not _tensor(name, rest[name]).any()]
        return [], None, {name: value for name, value in rest.items() if not (is_typed and name in zeros)}
    ids = _tensor("input_ids", rest.get("input_ids")).numpy()
    types = np.zeros(ids.shape, np.int8)
    for kind in {image.kind for image in images}:
        types[ids == interface.placeholder(model.config, kind)] = TYPES[kind]
    for name in (name for name in interface.TYPE_NAMES if name in rest):
        given_types = _tensor(name, rest.pop(name)).numpy()
        if name in interface.type_inputs(model) and not np.array_equal(given_types, types):
            raise ShardwrightError(
                f"{name} marks other tokens than the placeholders of the batch's images, and we can prove only those; "
                "pass it as the processor gives it, or if you did, use plain transformers"
            )
    return images, types, rest


def _tensor(name: str, value: Any) -> torch.Tensor:
    try:
        return torch.as_tensor(value).detach().cpu()
    except (ValueError, TypeError, RuntimeError) as error:
        raise ShardwrightError(
            f'{name} is not a table of numbers ({brief(error)}); call the processor with return_tensors="pt"'
        ) from None


def _split(kind: str, given: Inputs, grids: list[str]) -> list[Image]:
    count, take = _ways(given)
    found = []
    for inputs in (take(index, index + 1) for index in range(count)):
        hashed = hashlib.sha256(repr([(name, x.dtype, x.shape) for name, x in inputs.items()]).encode())
        for x in inputs.values():
            hashed.update(x.flatten().contiguous().view(torch.uint8).numpy().data)
        key, cost = int.from_bytes(hashed.digest()[:8], signed=True), max(x.numel() for x in inputs.values())
        found.append(Image(kind, key, cost, partial(dict, inputs), {x: inputs[x] for x in grids if x in inputs}))
    return [replace(found[0], with_next=partial(dict, take(0, 2))), *found[1:]] if count > 1 else found


def _ways(given: Inputs) -> tuple[int, Take]:
    """The count of images, and how to take some. Tensors of no form that we know stay whole, as one image."""
    pixels = max(given.values(), key=torch.numel)
    if not pixels.numel():
        return 0, lambda *_: given
    if any(not x.ndim for x in given.values()):
        return 1, lambda *_: given
    grid = next((x for name, x in given.items() if "grid" in name and x.ndim == 2 and x is not pixels), None)
    # The patches of all images in one list, with a grid for each.
    if grid is not None and all(len(x) == (grid.prod(1).sum() if x is pixels else len(grid)) for x in given.values()):
        ends = [0, *grid.prod(1).cumsum(0).tolist()]
        return len(grid), lambda a, b: {n: x[ends[a] : ends[b]] if x is pixels else x[a:b] for n, x in given.items()}
    # The same, in one strip that is a patch high.
    sizes = given.get("target_sizes", torch.zeros(0, 0)).prod(-1) * pixels.shape[-2:][0]
    if len(given) == 2 and len(pixels) == 1 and sizes.ndim == 1 and sizes.sum() == pixels.shape[-1]:
        ends = [0, *sizes.cumsum(0).tolist()]
        return len(sizes), lambda a, b: {
            n: x[..., ends[a] : ends[b]] if x is pixels else x[a:b] for n, x in given.items()
        }
    # Tiles for each row, padded with tiles of zeros.
    is_tiled = pixels.ndim == 5 and not any("video" in name for name in given)
    if is_tiled and all(
        x is pixels or ("mask" in name and x.shape[:2] == pixels.shape[:2]) for name, x in given.items()
    ):
        tiles = pixels.flatten(2).any(2).flatten().nonzero()[:, 0]
        return len(tiles), lambda a, b: {name: x.flatten(0, 1)[tiles[a:b]][None] for name, x in given.items()}
    # A count of parts ties one tensor's entries to another's, even where they happen to be equally many.
    if all(len(x) == len(pixels) and "num_" not in name for name, x in given.items()):
        return len(pixels), lambda a, b: {name: x[a:b] for name, x in given.items()}
    return 1, lambda *_: given
