"""Divides a batch: its rows over data ranks and micro-batches, and their tokens over sequence ranks."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from shardwright.config.train import TrainOptions
from shardwright.errors import ShardwrightError
from shardwright.families.mixers.gathered import Documents
from shardwright.families.vision import interface
from shardwright.families.vision.images import runs
from shardwright.families.vision.merging import Insert
from shardwright.parallel.sequence.attention import PackedAttention
from shardwright.parallel.sequence.relay import Relay
from shardwright.parallel.sequence.zigzag import Zigzag
from shardwright.parallel.state import ParallelState
from shardwright.runtime import seeds
from shardwright.runtime.comm import collectives, control
from shardwright.runtime.memory import transfer
from shardwright.runtime.partition import share
from shardwright.step import balancing, images, prefixes
from shardwright.step.batch import IGNORED, IMAGE, Batch

PADDING = -1  # a slot that only makes shapes agree: it attends to nothing, and has no label


@dataclass(frozen=True)
class MicroBatch:
    """The tokens that this rank runs in one forward. A slot is a place in its input, which holds a token or padding."""

    batch: Batch
    tokens: np.ndarray  # (B', L'): each slot's token in the batch, or PADDING
    span: range  # the batch's tokens that this rank and its sequence's other ranks run
    attention: PackedAttention | None
    seed: int | None
    device: torch.device
    tree: prefixes.Tree | None = None  # where documents share their first tokens
    insert: Insert | None = None  # if the step has images, on any rank
    axes: np.ndarray | None = None  # (axes, span): the positions, where images give them several axes
    typed_as: Sequence[str] = ()  # the inputs that tell a model which makes its own masks where the images are

    def on_device(self, array: np.ndarray) -> Tensor:
        """Copies a host array to the device, without waiting for it."""
        return transfer.upload(array, self.device)

    def _of_slots(self, values: np.ndarray, padding: int) -> np.ndarray:
        if not len(values):
            return np.full_like(self.tokens, padding)
        found = values.take(self.tokens)
        found[self.tokens == PADDING] = padding
        return found

    def inputs(self) -> dict[str, Tensor]:
        """Returns the model's `input_ids`, `attention_mask` and, where it needs them, `position_ids`."""
        if self.device.type == "meta" and self.attention is not None:  # a dry run, perhaps of millions of tokens
            names = "input_ids", "attention_mask", "position_ids"
            return {name: self.on_device(self.tokens) for name in names}
        real = self.tokens != PADDING
        positions = self._of_slots(self.batch.positions, 0)
        # With a mask present, transformers does not wait for the device to look for packing in the positions.
        mask = real if self.attention is None and real.any() else np.ones_like(real)
        arrays = {"input_ids": self._of_slots(self.batch.ids, 0), "attention_mask": mask.astype(np.int64)}
        arrays |= {name: self._of_slots(self.batch.types, 0).astype(np.int64) for name in self.typed_as}
        if self.axes is not None:
            arrays["position_ids"] = self.axes[:, np.where(real, self.tokens - self.span.start, 0)]
        elif self.attention is not None or (positions != np.arange(real.shape[1]))[real].any():
            arrays["position_ids"] = positions
        return {name: self.on_device(array) for name, array in arrays.items()}

    def lengths(self, least: int | None) -> np.ndarray | None:
        """Returns the length of each slot's document, by its last position, and at least `least`.

        None if that is None.
        """
        if least is None:
            return None
        batch, starts = self.batch, np.flatnonzero(self.batch.starts)
        ends = np.maximum.reduceat(batch.positions, starts) + 1 if len(starts) else starts
        return self._of_slots(np.repeat(ends.clip(min=least), np.diff(starts, append=len(batch.ids))), least)

    def documents(self) -> Documents:
        """Returns the model's inputs for each whole document alone. Padding alone is one document of one token."""
        starts = np.cumsum([self.span.start, *self.batch.lengths(self.span)])
        rows = [np.arange(start, stop)[None] for start, stop in pairwise(starts)] or [np.full((1, 1), PADDING)]
        inputs = [replace(self, tokens=row, attention=None).inputs() for row in rows]
        return inputs, torch.empty(self.tokens.shape[1], 0, device=self.device)

    def slots(self, labelled: bool) -> tuple[np.ndarray, np.ndarray]:
        """Returns the flat slots and batch indices of the tokens that this rank computes, or of those with a target.

        A slot repeats where documents share a prefix.
        """
        if self.tree is not None:
            held, where = self.tokens.ravel(), np.full(len(self.span), -1)
            where[held[held != PADDING] - self.span.start] = np.flatnonzero(held != PADDING)
            slots, tokens = where[self.tree.sources], np.arange(self.span.start, self.span.stop)
            kept = (slots >= 0) & (self.batch.targets[tokens] != IGNORED) if labelled else slots >= 0
            return slots[kept], tokens[kept]
        chosen = self._of_slots(self.batch.targets, IGNORED) != IGNORED if labelled else self.tokens != PADDING
        return np.flatnonzero(chosen), self.tokens[chosen]

    def counts(self) -> Tensor:
        """Returns how many of the batch's tokens each slot computes: 0 for padding, and several in a shared prefix."""
        return self.on_device(np.bincount(self.slots(labelled=False)[0], minlength=self.tokens.size))

    @cached_property
    def _labelled(self) -> tuple[np.ndarray, np.ndarray]:
        return self.slots(labelled=True)

    @property
    def labelled_tokens(self) -> np.ndarray:
        """The indices in the batch of the tokens that have a target, and whose hidden states this rank holds."""
        return self._labelled[1]

    def column(self, values: np.ndarray) -> Tensor:
        """Returns the entries of any of the batch's columns for `labelled_tokens`, on the device."""
        return self.on_device(values[self.labelled_tokens])

    def labelled(self, hidden: Tensor) -> Tensor:
        """Returns the rows of hidden states (T', C) for `labelled_tokens`."""
        slots = self.on_device(self._labelled[0])
        # An embedding's backward adds up repeats in a fixed order, so the tensor axis's ranks round alike.
        return hidden.index_select(0, slots) if self.tree is None else embedding(slots, hidden)


@dataclass(frozen=True)
class Work:
    """This rank's share of one batch, as micro-batches."""

    batch: Batch
    micro_batches: list[MicroBatch]
    labelled: int  # over all data ranks
    trainable: bool  # on any pipeline stage
    local: bool  # each data rank has a batch of its own

    def for_model(self, state: ParallelState) -> list[MicroBatch]:
        """Returns the same tokens on this rank, arranged for another model under the same layout. All ranks call it."""
        micro_batches = []
        for micro in self.micro_batches:
            relay = micro.attention.relay if micro.attention else Relay()
            slots, attention = _placed(state, self.batch, micro.span, micro.tree, relay)
            micro_batches.append(replace(micro, tokens=slots, attention=attention))
        if self.micro_batches[0].insert is None:
            return micro_batches
        features = images.encode(state, self.batch.images, self.local)

        def verify() -> None:
            counts = np.bincount(self.batch.columns[IMAGE][self.batch.types > 0, 0]).tolist()
            if counts != [len(features.rows_of[image.key]) for image in self.batch.images]:
                raise ShardwrightError("the two models make other counts of tokens of an image; use two of one family")

        control.together(images.CALL, verify)
        return _with_features(state, features, micro_batches)

    @contextmanager
    def towers_last(self) -> Iterator[None]:
        """Cuts the graph at the images' features. Afterwards, one backward takes all their gradients to the towers."""
        inserts = [micro.insert for micro in self.micro_batches if micro.insert and micro.insert.rows.requires_grad]
        features = [insert.rows for insert in inserts]
        for insert in inserts:
            insert.rows = insert.rows.detach().requires_grad_()
        yield
        grads = [torch.zeros_like(x.rows) if x.rows.grad is None else x.rows.grad for x in inserts]
        if features:
            torch.autograd.backward(features, grads)


class _Summary(NamedTuple):
    owner: int  # ranks with the same one must have the same batch
    digest: bytes
    options: tuple[object, ...]
    rows: int
    labelled: int
    trainable: bool
    seed: int | None
    unfinished: bool
    has_images: bool


def _agree(
    call: str, states: list[ParallelState], given: Any, size: int | None, local: bool, columns: Sequence[str]
) -> tuple[Batch, list[_Summary]]:
    state, *others = states
    training = state.spec.model.training
    read: list[Batch] = []

    def summarise() -> tuple[Any, ...]:
        TrainOptions.verify(micro_batch_size=size)
        state.verify_unchanged()
        read.append(batch := Batch.read(given, state, columns))
        for other in others:
            other.verify_unchanged()
            batch.verify(other)
        options = size, local, training, torch.is_grad_enabled()
        trainable = any(weight.parameter.requires_grad for weight in state.params)
        sizes = batch.shape[0], batch.labelled
        seed = seeds.draw() if training else None
        facts = trainable, seed, collectives.unfinished(), bool(batch.images)
        return state.mesh.data.index * local, batch.digest, options, *sizes, *facts

    summaries = [_Summary(*values) for values in control.gather_results(call, summarise)]
    collectives.settle([theirs.unfinished for theirs in summaries])
    digests: dict[int, bytes] = {}
    for rank, theirs in enumerate(summaries):
        if theirs.options != summaries[0].options:
            raise ShardwrightError(
                f"ranks 0 and {rank} called {call} with different options or modes; make them the same"
            )
        if digests.setdefault(theirs.owner, theirs.digest) != theirs.digest:
            rule = (
                "ranks with one sw.data_rank the same batch"
                if local
                else "every rank the same whole batch, or pass local=True"
            )
            raise ShardwrightError(f"rank {rank} was given a different batch in {call}; give {rule}")
    return read[0], summaries


def divide(
    call: str,
    state: ParallelState,
    given: Any,
    micro_batch_size: int | None = None,
    local: bool = False,
    others: Sequence[ParallelState] = (),
    columns: Sequence[str] = (),
) -> Work:
    """Checks that the ranks agree on a batch, and cuts this rank's share of it into micro-batches.

    All ranks get equally many, if need be of padding alone, so that their collectives pair up. `others` are models
    that will run the same micro-batches, and `columns` are as in `Batch.read`.
    """
    mesh = state.mesh
    batch, summaries = _agree(call, [state, *others], given, micro_batch_size, local, columns)
    state.activity.recent_calls.append(call.partition(" ")[0])
    batches = {theirs.owner: theirs for theirs in summaries}.values()
    step_seed, features = summaries[0].seed, None
    if any(theirs.has_images for theirs in summaries):
        features = images.encode(state, batch.images, local, step_seed)
        batch = control.together(call, partial(features.placed, batch))
    rows = range(batch.shape[0]) if local else share(batch.shape[0], mesh.data.size, mesh.data.index)
    most = max(theirs.rows for theirs in batches) if local else -(-batch.shape[0] // mesh.data.size)
    size = micro_batch_size or (1 if mesh.pipeline.size > 1 else most)
    # A dry run's rows are all alike, and stand for rows that are not.
    sharing = mesh.device.type != "meta" and prefixes.any_alike(batch) and all(map(prefixes.is_exact, [state, *others]))
    sharing = sharing and all(batch.max_position < (one.unscaled_length or math.inf) for one in (state, *others))
    if sharing and prefixes.sharing_saves_enough(batch):
        batch = prefixes.grouped(batch) if size < batch.shape[0] else batch
    elif not (local or state.packing.obstacle or mesh.device.type == "meta"):
        batch = balancing.balanced(state.spec, batch, mesh.data.size, size)
    # Ranks that compute the same activations must drop the same ones, and all others must not.
    groups = mesh.data, mesh.ring, mesh.ulysses, mesh.pipeline
    place = *(group.index for group in groups), mesh.tensor.index % mesh.layout.between_blocks
    micro_batches, relay = [], Relay()
    for start in range(0, most, size):
        tokens = batch.tokens_of(rows[start : start + size]) if rows[start : start + size] else range(0)
        tree = prefixes.tree(batch, tokens) if sharing else None
        slots, attention = _placed(state, batch, tokens, tree, relay)
        seed = None if step_seed is None else seeds.derive(step_seed, place, start)
        micro_batches.append(MicroBatch(batch, slots, tokens, attention, seed, mesh.device, tree))
    if features is not None:
        micro_batches = _with_features(state, features, micro_batches)
    labelled, trainable = sum(theirs.labelled for theirs in batches), any(theirs.trainable for theirs in summaries)
    return Work(batch, micro_batches, labelled, trainable, local)


def _with_features(state: ParallelState, features: images.Features, given: list[MicroBatch]) -> list[MicroBatch]:
    """Gives each micro-batch the features and the positions of its images."""
    batch = given[0].batch
    axes = control.together(images.CALL, lambda: [images.axes(state, batch, micro.span) for micro in given])
    slots = [np.flatnonzero(micro._of_slots(batch.types, 0) * features.is_wanted) for micro in given]
    tokens = np.concatenate([micro.tokens.ravel()[own] for micro, own in zip(given, slots, strict=True)])
    rows = features.fetch(features.indices(batch, tokens)).split(list(map(len, slots)))
    inserts = (Insert(features.merge, rows[i], slots[i], x.tokens.size, state.mesh.tensor) for i, x in enumerate(given))
    names = interface.type_inputs(state.spec.model) if state.packing.obstacle else ()
    return [
        replace(x, insert=insert, axes=own, typed_as=names) for x, insert, own in zip(given, inserts, axes, strict=True)
    ]


def _placed(
    state: ParallelState, batch: Batch, tokens: range, tree: prefixes.Tree | None, relay: Relay
) -> tuple[np.ndarray, PackedAttention | None]:
    """One row of all the documents. This rank takes its zigzag part, and of that its Ulysses piece."""
    if state.packing.obstacle:
        return _padded(batch, tokens), None
    mesh = state.mesh
    lengths, parents = (tree.lengths, tree.parents) if tree else (batch.lengths(tokens), [])
    types = batch.types[tokens.start : tokens.stop]
    seen = runs(types[tree.tokens] if tree else types, np.cumsum(lengths)) if batch.images else []
    zigzag = Zigzag(lengths, mesh.ring.size, parents, seen)
    multiple = mesh.ulysses.size * mesh.layout.between_blocks
    longest = max(1, *(zigzag.count(rank) for rank in range(mesh.ring.size)))
    slots = np.full(-(-longest // multiple) * multiple, PADDING)
    mine = zigzag.tokens(mesh.ring.index)
    slots[: len(mine)] = (tree.tokens[mine] if tree else mine) + tokens.start
    holders = mesh.sequence, mesh.between_blocks
    attention = PackedAttention(zigzag, len(slots), mesh.ring, mesh.ulysses, holders, mesh.tensor.index, relay)
    return slots.reshape(mesh.ulysses.size, 1, -1)[mesh.ulysses.index], attention


def _padded(batch: Batch, tokens: range) -> np.ndarray:
    """A row for each document, padded on the right, for a model that runs its own attention."""
    lengths = np.array(batch.lengths(tokens) or [0])
    real = np.arange(max(2, lengths.max())) < lengths[:, None]
    slots = np.full(real.shape, PADDING)
    slots[real] = tokens
    return slots
