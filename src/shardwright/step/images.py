"""Encodes a batch's images, each once on one rank, and brings every rank the features of its own tokens.

The towers run before the text, outside the micro-batches, so ranks need not have equally many images. If they are
trained, the features' gradients go back the same way after the last micro-batch.
"""

import heapq
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint

from shardwright.errors import ShardwrightError
from shardwright.families.probe.images import probe_images
from shardwright.families.vision import interface
from shardwright.families.vision.images import Image, Inputs
from shardwright.families.vision.merging import Merge
from shardwright.parallel.state import ParallelState
from shardwright.parallel.towers import Run
from shardwright.runtime import seeds
from shardwright.runtime.comm import control, mappings
from shardwright.runtime.comm.collectives import Group
from shardwright.runtime.memory.transfer import upload
from shardwright.step.batch import IMAGE, Batch

CALL = "encoding images"
READ_AHEAD = 4  # images that threads decode while the towers run


class _Offer(NamedTuple):
    can_encode: bool
    trains: bool
    cached: list[int]  # of the batch's keys
    kinds: set[str]


@dataclass(frozen=True)
class Features:
    """A table with a row for each token of each distinct image. Each rank of `group` has a consecutive part of it."""

    state: ParallelState
    group: Group  # the ranks that have this batch
    merge: Merge
    mine: Tensor  # (rows, streams, C)
    bounds: list[int]  # of the ranks' parts
    rows_of: dict[int, range]  # by key

    def placed(self, batch: Batch) -> Batch:
        """Returns the batch with the column IMAGE, or refuses one whose tokens do not fit its images."""
        return batch.with_images_placed([len(self.rows_of[image.key]) for image in batch.images])

    def indices(self, batch: Batch, tokens: np.ndarray) -> np.ndarray:
        """Returns the row of each of these tokens, which are all of images."""
        if not len(tokens):
            return np.zeros(0, np.int64)
        image, row = batch.columns[IMAGE][tokens].T
        return np.array([self.rows_of[one.key].start for one in batch.images])[image] + row

    @property
    def is_wanted(self) -> bool:
        """Whether this rank's stage takes features."""
        return self.state.mesh.pipeline.index == 0 or any(name in self.state.blocks for name, _ in self.merge.added)

    def fetch(self, indices: np.ndarray) -> Tensor:
        """Returns these rows. All ranks call it, each with its own."""
        wanted, places = np.unique(indices, return_inverse=True)
        begins = np.diff(wanted, prepend=-2) > 1
        every = control.gather(CALL, (wanted[begins], wanted[np.roll(begins, -1)] + 1))
        low, high = self.bounds[self.group.index : self.group.index + 2]
        flat, device, sent = self.mine.flatten(1), self.mine.device, []
        for starts, stops in (every[rank] for rank in self.group.ranks):
            runs = map(np.arange, starts.clip(low, high) - low, stops.clip(low, high) - low)
            sent.append(np.concatenate([np.zeros(0, np.int64), *runs]))
        rows = embedding(upload(np.concatenate(sent), device), flat)
        if self.group.size > 1:
            shapes = [(count, flat.shape[1]) for count in np.diff(np.searchsorted(wanted, self.bounds)).tolist()]
            rows = torch.cat(mappings.exchange(rows.split(list(map(len, sent))), shapes, self.group))
        return embedding(upload(places, device), rows).unflatten(1, self.mine.shape[1:])


def encode(state: ParallelState, images: Sequence[Image], local: bool = False, seed: int | None = None) -> Features:
    """Encodes this rank's share of the images. All ranks call it; with `local`, each data rank with its own."""
    mesh, towers, cache = state.mesh, state.towers, state.towers.cache
    group = mesh.group("pp", "ring", "ulysses", "tensor") if local else mesh.world
    distinct = {image.key: image for image in images}
    trains = towers.are_trained and torch.is_grad_enabled()
    mine = _Offer(towers.are_here, trains, [key for key in distinct if key in cache], {x.kind for x in images})
    offers = control.gather(CALL, mine)
    keys = _dealt(distinct, [offers[rank] for rank in group.ranks])[group.index]
    fresh = [distinct[key] for key in keys if key not in cache]
    with towers.opened() as (run, outputs):
        # Ranks need not idle during a probe, and the image that it takes need not be encoded again.
        early = {}
        if any(offer.kinds - towers.merges.keys() for offer in offers):
            some = [] if towers.are_trained or not interface.tower_inputs(state.spec.model, "image") else fresh[:1]
            early = control.together(CALL, lambda: {x.key: run(x.kind, x.inputs()) for x in some})
        merge = _merge(state, images, offers, run, early)

        def encoded(image: Image, inputs: Inputs) -> Tensor:
            with seeds.seeded(None if seed is None else seeds.derive(seed, image.key), mesh.device):
                return merge.rows(early.pop(image.key, None) or run(image.kind, inputs)).to(state.options.dtype)

        def encode_mine() -> dict[int, int]:
            for image, inputs in zip(fresh, _read(fresh), strict=True):
                if trains and state.activity.checkpoints_blocks:
                    made[image.key] = checkpoint(encoded, image, inputs, use_reentrant=False)
                else:
                    made[image.key] = encoded(image, inputs)
                if not towers.are_trained:
                    cache[image.key] = made[image.key]
            made.update({key: cache[key] for key in keys if key not in made})
            return {key: len(made[key]) for key in keys}

        made: dict[int, Tensor] = {}
        counts = control.gather_results(CALL, encode_mine, patient=True)
        shape = 0, 1 + len(merge.added), state.spec.embedding.weight.shape[-1]
        nothing = torch.zeros(shape, dtype=state.options.dtype, device=mesh.device)
        nothing.requires_grad_(any(offer.trains for offer in offers))
        outputs.append(torch.cat([nothing, *(made.pop(key) for key in keys)]))
    cache.trim(but=distinct)
    bounds, rows_of, end = [0], {}, 0
    for rank in group.ranks:
        for key, count in counts[rank].items():
            rows_of[key] = range(end, end := end + count)
        bounds.append(end)
    return Features(state, group, merge, outputs[0], bounds, rows_of)


def _dealt(images: dict[int, Image], offers: list[_Offer]) -> list[list[int]]:
    """The keys that each rank provides. The dearest goes first, to the rank that has least, unless one has kept it."""
    kept = {key: rank for rank, offer in enumerate(offers) for key in offer.cached}
    dealt, loads = [list[int]() for _ in offers], [(0, rank) for rank, offer in enumerate(offers) if offer.can_encode]
    for key in sorted(images, key=lambda key: -images[key].cost):
        load, rank = loads[0]
        if key not in kept:
            heapq.heapreplace(loads, (load + images[key].cost, rank))
        dealt[kept.get(key, rank)].append(key)
    return dealt


def _merge(
    state: ParallelState, images: Sequence[Image], offers: list[_Offer], run: Run, early: dict[int, Any]
) -> Merge:
    """The first rank that has an image of a new kind runs the probe for all."""
    merges, kinds = state.towers.merges, sorted({kind for offer in offers for kind in offer.kinds})
    for kind in (kind for kind in kinds if kind not in merges):
        prober = next(rank for rank, offer in enumerate(offers) if offer.can_encode and kind in offer.kinds)

        own = [image for image in images if image.kind == kind]
        own = own if own and own[0].with_next else sorted(own, key=lambda image: (image.key not in early, image.cost))
        probe = partial(probe_images, state.spec, state.packing, own, run, early.get(own[0].key) if own else None)
        found = control.gather_results(CALL, probe if prober == state.mesh.world.index else Merge, patient=True)
        merges[kind] = found[prober]
    if len({merges[kind] for kind in kinds}) > 1:
        raise ShardwrightError(
            f"{state.spec.family} treats images and video differently; keep them in separate batches"
        )
    return merges[kinds[0]]


def _read(images: Collection[Image]) -> Iterator[Inputs]:
    with ThreadPoolExecutor(READ_AHEAD, "shardwright-images") as threads:
        coming = deque()  # type: ignore[var-annotated]
        for image in images:
            coming.append(threads.submit(image.inputs))
            if len(coming) > READ_AHEAD:
                yield coming.popleft().result()
        yield from (last.result() for last in coming)


def axes(state: ParallelState, batch: Batch, span: range) -> np.ndarray | None:
    """Returns the positions (axes, tokens) of a span of documents, or None if they are the batch's own."""
    if not (batch.types[span.start : span.stop].any() and interface.has_axes(state.spec.model)):
        return None
    parts, start = [], span.start
    for length in batch.lengths(span):
        own = slice(start, start := start + length)
        parts.append(batch.positions[None, own])
        if (types := batch.types[own]).any():
            found = batch.columns[IMAGE][own][types > 0, 0]
            images = [batch.images[index] for index in dict.fromkeys(found.tolist())]
            parts[-1] = interface.axes(state.spec.model, batch.ids[own], types, images) + batch.positions[own.start]
    count = max(map(len, parts))
    return np.concatenate([np.broadcast_to(part, (count, part.shape[1])) for part in parts], 1)
