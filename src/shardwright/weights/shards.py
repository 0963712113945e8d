"""Pieces of tensors in the sharded safetensors of torch.distributed.checkpoint, which hold no pickle."""

import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, Metadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import SavePlan, TensorWriteData, WriteItem, WriteItemType

from shardwright.errors import ShardwrightError
from shardwright.runtime import output
from shardwright.weights import files
from shardwright.weights.files import Box, Readable
from shardwright.weights.pieces import Piece

FILE_BYTES = 1 << 27  # the writer holds a file in memory
Entry = dict[str, Any]  # of a file: its checksum, and where in its tensor each piece starts


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self, pieces: list[Piece]) -> None:
        super().__init__()
        self._pieces = {piece.name: piece for piece in pieces}

    def create_local_plan(self) -> SavePlan:
        items = []
        for piece in self._pieces.values():
            chunk = ChunkStorageMetadata(torch.Size(part.start for part in piece.box), piece.local.shape)
            data = TensorWriteData(chunk, TensorProperties(piece.local.dtype), piece.shape)
            items.append(WriteItem(MetadataIndex(piece.name, chunk.offsets), WriteItemType.SHARD, tensor_data=data))
        return SavePlan(items)

    def create_global_plan(self, all_plans: list[SavePlan]) -> tuple[list[SavePlan], Metadata]:
        return all_plans, Metadata({})

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self._pieces[write_item.index.fqn].local.cpu().contiguous()


class _Writer(dcp.HuggingFaceStorageWriter):
    def __init__(self, folder: Path, number: int) -> None:
        super().__init__(str(folder), save_distributed=True)
        self._number = number
        self.per_thread_copy_ahead = 0  # it would open a stream on an accelerator, for tensors that are on the host

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return [dataclasses.replace(plan, storage_data={"shard_index": self._number}) for plan in plans]


def grouped(sizes: Iterable[tuple[str, int]]) -> list[list[str]]:
    """Divides tensors among files of about `FILE_BYTES`, and returns the names for each."""
    groups: list[list[str]] = []
    room = 0
    for name, size in sizes:
        if size > room or not groups:
            groups, room = [*groups, []], FILE_BYTES
        groups[-1].append(name)
        room -= size
    return groups


def write(folder: Path, number: int, pieces: list[Piece]) -> dict[str, Entry]:
    """Writes one file, and returns its entry. It makes no collective, so it can run behind training."""
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    try:
        dcp.save({}, storage_writer=_Writer(folder, number), planner=_Planner(pieces), no_dist=True)
    except dcp.CheckpointException as error:
        raise error.failures[0][0] from None
    (file,) = folder.glob(f"shard-{number:05}-*")
    starts = {piece.name: [part.start for part in piece.box] for piece in pieces}
    return {file.name: {"sha256": output.checksum(file), "starts": starts}}


@dataclass(frozen=True)
class Assembled:
    """A readable of a tensor that is stored in pieces, each with the index at which it starts."""

    shape: torch.Size
    dtype: torch.dtype
    parts: list[tuple[list[int], Readable]]

    def read_into(self, out: Tensor, box: Box) -> None:
        for starts, source in self.parts:
            common = [
                (max(part.start, start), min(part.stop, start + size))
                for part, start, size in zip(box, starts, source.shape, strict=True)
            ]
            if all(a < b for a, b in common):
                there = tuple(slice(a - start, b - start) for (a, b), start in zip(common, starts, strict=True))
                here = tuple(slice(a - part.start, b - part.start) for (a, b), part in zip(common, box, strict=True))
                source.read_into(out[here], there)


def open_all(folder: Path, entries: dict[str, Entry], shapes: dict[str, list[int]]) -> dict[str, Readable]:
    """Opens a training checkpoint's shards, and returns a readable for each whole tensor."""
    parts: dict[str, list[tuple[list[int], Readable]]] = defaultdict(list)
    for name, entry in entries.items():
        if "starts" in entry:
            for key, source in files.open_tensors([folder / name]).items():
                parts[key].append((entry["starts"][key], source))
    found: dict[str, Readable] = {}
    for key, shape in shapes.items():
        if sum(source.shape.numel() for _, source in parts[key]) != torch.Size(shape).numel():
            raise ShardwrightError(f"{folder} lacks a part of {key}; use an earlier checkpoint")
        found[key] = Assembled(torch.Size(shape), parts[key][0][1].dtype if parts[key] else torch.float32, parts[key])
    return found
