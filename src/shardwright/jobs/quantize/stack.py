"""Runs one part of a model at a time: its embedding, one block, or its head. The rest has no weights meanwhile.

A block's other arguments (positions, masks) come from the model's own forward, in which every block is a stand-in.
Where blocks share tensors, their arguments are recorded once, so that what a block leaves in them reaches later ones.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shardwright.errors import ShardwrightError
from shardwright.families import internals
from shardwright.families.hooks import Arguments, Slots, first_of, hidden_of, swapped, with_hidden
from shardwright.families.mixers.patches import using_row
from shardwright.families.probe.trial import Failed
from shardwright.families.probe.verdicts import probe_packing, probe_sharing_chain
from shardwright.families.spec import ModelSpec
from shardwright.families.vision.images import runs, types_of
from shardwright.families.vision.merging import Insert
from shardwright.kernels import matmul
from shardwright.parallel.sequence.attention import PackedAttention
from shardwright.runtime import private
from shardwright.runtime.comm import job
from shardwright.runtime.memory.store import OffloadStore
from shardwright.runtime.patching import wrap_forward

TOKENS_FOR_THE_FIRST = 32  # its squared error counts once more for every so many tokens of the document


@dataclass(frozen=True)
class Samples:
    """A micro-batch. It has no padding: samples are packed in a row, or are rows of one length."""

    documents: list[np.ndarray]
    attention: PackedAttention | None
    insert: Callable[[], Insert] | None = None  # brings its images' features from the store
    axes: np.ndarray | None = None  # its positions, where images give them several axes
    typed_as: Sequence[str] = ()  # as a `MicroBatch`'s

    @property
    def tokens(self) -> int:
        return sum(map(len, self.documents))

    @cached_property
    def emphasis(self) -> Tensor:
        """A weight for each token's error. A document's first token counts for more, as all later ones attend to it.

        The weights are powers of two, so multiplying by them rounds nothing.
        """
        parts = [np.ones(len(ids), np.float32) for ids in self.documents]
        for part in parts:
            part[0] = 2 ** round(np.log2(1 + len(part) / TOKENS_FOR_THE_FIRST) / 2)
        return torch.from_numpy(np.concatenate(parts)).to(job.join().device)

    def inputs(self) -> dict[str, Tensor]:
        """Returns the keyword arguments of the model's forward, on this rank's device."""
        arrays = {"input_ids": np.concatenate(self.documents)[None] if self.attention else np.stack(self.documents)}
        arrays["attention_mask"] = np.ones_like(arrays["input_ids"])
        arrays |= {name: np.stack(list(map(types_of, self.documents))) for name in self.typed_as}
        if self.axes is not None:
            arrays["position_ids"] = self.axes
        elif self.attention:
            arrays["position_ids"] = np.concatenate([np.arange(len(ids)) for ids in self.documents])[None]
        return {name: torch.from_numpy(array).to(job.join().device, torch.int64) for name, array in arrays.items()}


def _attention(documents: list[np.ndarray]) -> PackedAttention:
    lengths = list(map(len, documents))
    return PackedAttention.on_one_rank(
        lengths, runs(np.concatenate(list(map(types_of, documents))), np.cumsum(lengths))
    )


class Calls:
    """Every block's arguments for one micro-batch. Its tensors wait in the store, each once."""

    def __init__(self, calls: list[Arguments], store: OffloadStore) -> None:
        held: dict[int, Callable[[], Any]] = {}

        def hold(x: Any) -> Callable[[], Any]:
            if id(x) not in held:
                held[id(x)] = store.put(x.contiguous()) if isinstance(x, Tensor) else lambda: x
            return held[id(x)]

        bare = [with_hidden(*call, None) for call in calls]  # type: ignore[arg-type]
        self._calls = [([*map(hold, args)], {key: hold(x) for key, x in kwargs.items()}) for args, kwargs in bare]

    def __getitem__(self, index: int) -> Arguments:
        args, kwargs = self._calls[index]
        return tuple(x() for x in args), {key: x() for key, x in kwargs.items()}


class _Reached(Exception):
    """Leaves the model's forward with a block's arguments."""


class Stack:
    """Runs a model's embedding, any one block or its head on its own, with only that part's weights in memory."""

    def __init__(self, spec: ModelSpec) -> None:
        try:
            self.packs, chain = not probe_packing(spec).obstacle, probe_sharing_chain(spec)
        except (Failed, ShardwrightError) as error:
            reason = error if isinstance(error, Failed) else error.__cause__
            raise ShardwrightError(
                f"{spec.family} cannot be quantized block by block, because {reason}; use the model as it is"
            ) from None
        self.spec, self.chain = spec, chain
        self.head = spec.head_kind(spec)
        matmul.apply(spec.blocks.values(), job.join().device)
        self._forwards = [block.forward for block in spec.blocks.values()]
        self._wanted: int | None = None
        self._fed: Tensor | None = None
        self._recorded: list[Arguments] | None = None

    def hollow_out(self) -> None:
        """Gives every parameter zeros that take no memory, and every block a stand-in."""
        for module in self.spec.model.modules():
            slots = private.parameter_slots(module)
            for name, like in list(module.named_parameters(recurse=False)):
                zero = torch.zeros((), dtype=like.dtype, device=job.join().device)
                slots[name] = nn.Parameter(zero.expand(like.shape), requires_grad=False)
        for index, block in enumerate(self.spec.blocks.values()):
            wrap_forward(block, partial(self._stand_in, index))

    def _stand_in(self, index: int, _: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._recorded is not None:
            self._recorded.append((args, kwargs))
        if index == self._wanted:
            raise _Reached(args, kwargs)
        return self.chain.as_output(hidden_of(args, kwargs) if self._fed is None else self._fed)

    def slots(self, tensors: dict[str, Tensor]) -> Slots:
        """Maps those of these tensors that are parameters to their modules' slots, each cast to its compute type."""
        found = {}
        for name, tensor in tensors.items():
            path, _, leaf = name.rpartition(".")
            module = self.spec.model.get_submodule(path)
            if (like := private.parameter_slots(module).get(leaf)) is not None:
                found[module, leaf] = tensor.to(
                    torch.float32 if internals.needs_float32(self.spec.model, name) else like.dtype
                )
        return found

    def batched(self, documents: list[np.ndarray], tokens: int) -> list[Samples]:
        """Groups documents into micro-batches of about so many tokens."""
        packs = self.packs
        groups: list[list[np.ndarray]] = []
        for ids in documents if packs else sorted(documents, key=len):
            if (
                not groups
                or sum(map(len, groups[-1])) + len(ids) > tokens
                or not (packs or len(groups[-1][0]) == len(ids))
            ):
                groups.append([])
            groups[-1].append(ids)
        return [Samples(group, _attention(group) if packs else None) for group in groups]

    @contextmanager
    def running(self, samples: Samples, weights: Slots) -> Iterator[None]:
        """Puts these weights into the model, and makes its attention respect these samples' documents."""
        seeing = samples.insert().applied(self.spec, ()) if samples.insert else nullcontext()
        with swapped(weights), using_row(self.spec, samples.attention), seeing:
            yield

    def _arguments(self, index: int, samples: Samples) -> Arguments:
        self._wanted = index
        try:
            self.spec.model(**samples.inputs(), use_cache=False)
        except _Reached as reached:
            return reached.args[0], reached.args[1]
        finally:
            self._wanted = None
        raise ShardwrightError(f"{self.spec.family} skipped its layer {index}; use the model as it is")

    def embed(self, samples: Samples, weights: Slots) -> Tensor:
        """Returns the first block's input."""
        with self.running(samples, weights):
            return hidden_of(*self._arguments(0, samples))

    def record(self, samples: Samples, weights: Slots, store: OffloadStore) -> Calls | None:
        """Records every block's arguments, if the blocks share tensors through them."""
        if not self.chain.sharing:
            return None
        self._recorded = []
        try:
            with self.running(samples, weights):
                self._arguments(len(self._forwards) - 1, samples)
            return Calls(self._recorded, store)
        finally:
            self._recorded = None

    def block(self, index: int, samples: Samples, hidden: Tensor, calls: Calls | None) -> Callable[[], Tensor]:
        """Returns a function that computes one block's output. Make it and call it inside `running`."""
        args, kwargs = with_hidden(*(calls[index] if calls else self._arguments(index, samples)), hidden)
        name, insert = list(self.spec.blocks)[index], samples.insert
        after = (lambda x: insert().after(name, x)) if insert else (lambda x: x)
        return lambda: after(first_of(self._forwards[index](*args, **kwargs)))

    def head_input(self, samples: Samples, hidden: Tensor, weights: Slots) -> Tensor:
        """Takes the last block's output through the final norm, and returns the head's input (tokens, width)."""
        self._fed = hidden
        try:
            with self.running(samples, weights):
                return self.head.input_of(**samples.inputs()).flatten(0, -2)
        finally:
            self._fed = None
