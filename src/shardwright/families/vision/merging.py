"""Puts images' features into a forward of text, whose tokens may be packed, shuffled or split over ranks.

The model's own forward runs as it does on text, with placeholders for the images. Hooks then do to those tokens what
the probe has seen the model do. So nothing here needs a whole document.
"""

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.families.context import current
from shardwright.families.hooks import change_output
from shardwright.families.spec import ModelSpec
from shardwright.families.vision import interface
from shardwright.families.vision.interface import Stream
from shardwright.runtime.comm import mappings
from shardwright.runtime.comm.collectives import ALONE, Group
from shardwright.runtime.memory.transfer import upload


@dataclass(frozen=True)
class Merge:
    """What a model does with an image's features, as its probe has shown."""

    added: tuple[tuple[str, Stream], ...] = ()  # each block to whose output a further stream is added
    adds: bool = False  # the embedding is added to the placeholder's, and does not replace it
    both_ways: tuple[bool, bool] = (False, False)  # an image's tokens see each other: in full and in sliding layers

    def rows(self, output: Any) -> Tensor:
        """Returns the features (tokens, streams, C) in what the towers gave."""
        names = interface.EMBEDDING, *(stream for _, stream in self.added)
        return torch.stack([interface.rows(output, name) for name in names], 1)


@dataclass
class Insert:
    """The features of one forward. There may be none, so that all ranks have the same graph."""

    merge: Merge
    rows: Tensor  # (n, streams, C)
    slots: np.ndarray  # (n,): where each goes, among the forward's flattened tokens
    count: int  # of those tokens
    group: Group = ALONE  # the tensor axis, whose ranks each find the whole gradient of tokens that they all hold

    def _into(self, x: Tensor, stream: int, adds: bool) -> Tensor:
        flat, rows, slots = x.flatten(0, -2), self.rows[:, stream].to(x.dtype), self.slots
        if len(flat) < self.count:  # between blocks, each rank of the tensor axis has a piece
            mine = np.flatnonzero(slots // len(flat) == self.group.index)
            rows, slots = rows.index_select(0, upload(mine, x.device)), slots[mine] % len(flat)
        elif self.group.size > 1:
            rows = mappings.scale_gradient(rows, 1 / self.group.size)
        return (flat.index_add if adds else flat.index_copy)(0, upload(slots, x.device), rows).view_as(x)

    def after(self, block: str, hidden: Tensor) -> Tensor:
        """Returns a block's output, with any features that the model adds there."""
        streams = {name: index for index, (name, _) in enumerate(self.merge.added, 1)}
        return self._into(hidden, streams[block], adds=True) if block in streams else hidden

    @contextmanager
    def applied(self, spec: ModelSpec, blocks: Collection[str]) -> Iterator[None]:
        """Has the running forward take the features, at the embedding and after these blocks."""

        def embed(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if kwargs.get("inputs_embeds") is None:
                raise ShardwrightError("it does not give its text model embeddings")
            return args, kwargs | {"inputs_embeds": self._into(kwargs["inputs_embeds"], 0, self.merge.adds)}

        current().both_ways = self.merge.both_ways
        with ExitStack() as undo:
            undo.enter_context(spec.model.get_decoder().register_forward_pre_hook(embed, with_kwargs=True))
            for name in (name for name, _ in self.merge.added if name in blocks):
                undo.enter_context(change_output(spec.blocks[name], partial(self.after, name), first=True))
            yield
