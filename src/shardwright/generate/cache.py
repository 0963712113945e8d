"""The sampler's cache on the device, and the row through which one forward reads and writes it.

A layer's tensor is made at its first use, in the shape that the layer brings, and is found again by the order of the
calls in a forward. So nothing here knows the model.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

import numpy as np
import torch
from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.families.context import Mode
from shardwright.generate.scheduler import FIRST_PAGE, FIRST_SLOT, Capacity, Step
from shardwright.kernels import fused
from shardwright.kernels.attention import paged
from shardwright.kernels.attention.geometry import Blocks, Pattern, Spans, looking_ahead
from shardwright.kernels.attention.pages import BlockTable
from shardwright.kernels.attention.tiled import Softmax, wide
from shardwright.runtime import private
from shardwright.runtime.memory.transfer import upload
from shardwright.runtime.tokens import TokenPlacement


@dataclass
class Footprint:
    """What a model keeps, as one forward has shown."""

    token_bytes: int = 0
    slot_bytes: int = 0
    borrowed: dict[int, int] = field(default_factory=dict)  # calls that attend to an earlier call's keys and values
    reads_on_host: bool = False  # a layer is told where its tokens are by the host, which a graph could not replay


class Cache:
    """Pages of keys and values, and slots of recurrent state. With no `footprint`, its one forward measures that."""

    def __init__(self, capacity: Capacity, device: torch.device, footprint: Footprint | None = None) -> None:
        self.capacity, self.device, self.footprint = capacity, device, footprint or Footprint()
        self.newest = torch.zeros(FIRST_SLOT + capacity.slots, dtype=torch.long, device=device)  # each slot's token
        self._tensors: dict[object, Tensor] = {}
        self._attended: dict[int, tuple[Tensor, Tensor]] | None = None if footprint else {}

    def pages(self, name: object, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns a layer's pages (pages, *shape). They are not cleared, so the host maps only those that are used."""
        if name not in self._tensors:
            made = self._tensors[name] = torch.empty(
                FIRST_PAGE + self.capacity.pages, *shape, dtype=dtype, device=self.device
            )
            self.footprint.token_bytes += made[0].nbytes // self.capacity.page * (self._attended is not None)
        return self._tensors[name]

    def slots(self, name: object, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Returns a layer's states (slots, *shape), of which the first is zeros."""
        if name not in self._tensors:
            made = self._tensors[name] = torch.empty(len(self.newest), *shape, dtype=dtype, device=self.device)
            self.footprint.slot_bytes += made[0].zero_().nbytes * (self._attended is not None)
        return self._tensors[name]

    def owner(self, call: int, k: Tensor, v: Tensor) -> int:
        """Returns the first call of a forward that has these very keys and values, as in Gemma's sharing layers."""
        if self._attended is not None:
            self._attended[call] = k, v
            same = (
                i for i, (a, b) in self._attended.items() if private.are_one_view(a, k) and private.are_one_view(b, v)
            )
            self.footprint.borrowed[call] = next(same, call)
        return self.footprint.borrowed.get(call, call)

    def stop_measuring(self) -> Footprint:
        """Returns what the first forward has shown."""
        self._attended = None
        return self.footprint

    def clear(self) -> None:
        """Frees the memory now, whatever still refers to the cache."""
        self._tensors.clear()


def packed(step: Step) -> np.ndarray:
    """Returns a step's arrays as one, which takes one copy to the device."""
    return np.concatenate([array.reshape(-1) for array in step.arrays()])


class CachedRow:
    """One forward's tokens. It is the forward context's `Row` and its `Past`. `message` is `packed(step)`, uploaded."""

    def __init__(self, cache: Cache, step: Step, message: Tensor | None = None) -> None:
        message, arrays = upload(packed(step), cache.device) if message is None else message, step.arrays()
        parts = (part.view(x.shape) for part, x in zip(message.split([x.size for x in arrays]), arrays, strict=True))
        pages, starts, self.positions, by_token, by_sample, *axes = parts
        self._position_ids = axes[0][:, None] if axes else self.positions[None]
        pairs = [looking_ahead(rows) for rows in step.images if len(rows) > 1]
        self._ahead = Blocks(Spans([x for x, _ in pairs]), Spans([x for _, x in pairs]), True, None) if pairs else None
        self._cache, self._table, self._calls = (
            cache,
            BlockTable(step.sequences, pages, starts, self.positions),
            count(),
        )
        (given, self._pages, self._offsets), (self.sources, self.slots, self.seeds, self.steps) = by_token, by_sample
        self.chunks, self.decoding = step.chunks, slice(self._table.prefilled, len(step.sequences.positions))
        self.mode = Mode.PREFILL if step.chunks else Mode.DECODE
        read, fed = given[: self.decoding.start], given[self.decoding]
        self.ids = torch.cat([read, torch.where(fed < 0, cache.newest.index_select(0, self.slots), fed)])

    def inputs(self) -> dict[str, Tensor]:
        """Returns the arguments of the model's forward."""
        ids = self.ids[None]
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "position_ids": self._position_ids}

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, pattern: Pattern, softmax: Softmax
    ) -> Tensor:
        cache, (tokens, groups, width), page = self._cache, k.shape, self._cache.capacity.page
        if not tokens == q.shape[0] == self.decoding.stop:
            raise ShardwrightError("it attends to something besides the row of tokens")
        owner = cache.owner(call := next(self._calls), k, v)
        # The plain attention's scores have the keys' type, and would lose too much in half precision.
        keys = cache.pages((owner, "k"), (groups, width, page), k.dtype if fused.available(k.device) else wide(k.dtype))
        values = cache.pages((owner, "v"), (groups, page, width), v.dtype)
        if owner == call:
            keys[self._pages, :, :, self._offsets], values[self._pages, :, self._offsets] = k.to(keys.dtype), v
        ahead = self._ahead if pattern.ahead else None
        asked = paged.Call(keys, values, self._table, pattern, softmax, sinks is not None or ahead is not None)
        return paged.attend(q, k, v, asked, sinks, ahead)

    def tokens(self, x: Tensor) -> TokenPlacement:
        raise ShardwrightError("a layer needs whole documents")

    def states(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self._cache.slots(next(self._calls), shape, dtype)

    def history(self, x: Tensor) -> Iterator[tuple[range, Tensor]]:
        self._cache.footprint.reads_on_host = True
        kept = self._cache.pages(next(self._calls), (self._cache.capacity.page, *x.shape[1:]), x.dtype)
        kept[self._pages, self._offsets] = x
        singles = (range(row, row + 1) for row in range(self.decoding.start, self.decoding.stop))
        for sequence, rows in enumerate([*self._table.host.chunks, *singles]):
            yield rows, kept[self._table.places(sequence, rows[-1])]
