"""Writes a checkpoint. Each rank writes its own pieces, or where hosts share no folder, rank 0 writes all."""

import copy
import os
import secrets
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shardwright.checkpoint import folder
from shardwright.errors import ShardwrightError
from shardwright.families import peft
from shardwright.models import lora, saving
from shardwright.models.origin import ORIGIN, Origin
from shardwright.models.precision import Precision
from shardwright.parallel.param import Param
from shardwright.parallel.state import ParallelState
from shardwright.runtime import devices, durable, output, private
from shardwright.runtime.comm import control, job
from shardwright.runtime.memory import usage
from shardwright.weights import shards, writing
from shardwright.weights.pieces import Collector, Piece

CALL = "sw.save_state"


def optimized(state: ParallelState, optimizer: torch.optim.Optimizer) -> list[tuple[Param, int]]:
    """Lists the optimizer's parameters in its own order, each with the index of its group."""
    known = {weight.parameter: weight for weight in state.params}
    if any(p not in known for group in optimizer.param_groups for p in group["params"]):
        raise ShardwrightError(
            "the optimizer has a parameter that the model has not; make it after the layout is applied"
        )
    return [(known[p], index) for index, group in enumerate(optimizer.param_groups) for p in group["params"]]


def _contents(state: ParallelState, optimizer: torch.optim.Optimizer) -> tuple[list[Piece], dict[str, Any]]:
    """This rank's pieces, and the optimizer's small values for each parameter. Under peft, only what is trained."""
    model, small = state.spec.model, {}
    trained = {weight.name for weight in state.params if weight.parameter.requires_grad}
    precision, buffers = Precision(model, getattr(model, ORIGIN), None), dict(model.named_buffers())

    def values_of(piece: Piece) -> Tensor:
        source = precision.unchanged_source(piece.name, piece.local) if piece.name in buffers else None
        return piece.local if source is None else source

    pieces = [
        replace(piece, name=f"model.{piece.name}", local=values_of(piece))
        for piece in saving.first_copies(model)
        if not peft.configs(model) or piece.name in trained or lora.belongs(model, piece.name)
    ]
    portable = getattr(optimizer, "portable", optimizer.state.get)
    for weight, group in optimized(state, optimizer):
        values, moments = {}, []
        for key, value in (portable(weight.parameter) or {}).items():
            if isinstance(value, Tensor) and value.ndim and value.shape == weight.shape:
                moments.append(key)
                piece = Piece(f"optimizer.{weight.name}.{key}", weight.shape, weight.box, private.local(value))
                if weight.is_first_copy:
                    pieces.append(piece)
            elif isinstance(value, Tensor) and value.ndim and state.is_split:
                raise ShardwrightError(
                    f"{type(optimizer).__name__}'s {key} is not shaped like its parameter, "
                    f"so no other layout could resume it; use AdamW, sw.make_optimizer or the layout ddp"
                )
            else:
                values[key] = private.local(value).to("cpu", copy=True) if isinstance(value, Tensor) else value
        if weight.is_first_copy:
            small[weight.name] = {"group": group, "moments": moments, "values": values}
    return pieces, small


class Saving:
    """A checkpoint that is being written.

    All ranks make one, and call `finish`. With `background`, training may go on in between.
    """

    def __init__(
        self,
        path: Path,
        state: ParallelState,
        optimizer: torch.optim.Optimizer,
        extra: Any,
        background: bool,
        history: dict[str, Any] | None = None,
        best: Path | None = None,
    ) -> None:
        """`best` is the folder of the run's best model so far, whose files the checkpoint gets as hard links."""
        self.path, self._model = path.absolute(), state.spec.model
        pieces, small = control.together(CALL, lambda: _contents(state, optimizer))
        device = state.mesh.device
        random = (
            torch.get_rng_state(),
            None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(),
        )
        every = control.gather(CALL, (small, random, {piece.name: list(piece.shape) for piece in pieces}))
        values = {
            "extra": extra,
            "optimizer": type(optimizer).__name__,
            "groups": [
                {k: v for k, v in group.items() if k not in ("params", "param_names")}
                for group in optimizer.param_groups
            ],
            "parameters": {name: entry for theirs, _, _ in every for name, entry in theirs.items()},
            "random": [theirs for _, theirs, _ in every],
        }
        origin = getattr(self._model, ORIGIN)
        dtypes = {
            name: "float32" if state.options.saves_float32 and kind.is_floating_point else devices.dtype_name(kind)
            for name, kind in origin.dtypes.items()
        }
        shapes = {name: shape for _, _, theirs in every for name, shape in theirs.items()}
        self._record: dict[str, Any] = {"shapes": shapes, "source": {"dtypes": dtypes, "keys": copy.copy(origin.keys)}}
        self._record["ties"] = ties = saving.adapter_ties(self._model)
        saved = [name.removeprefix("model.") for name in shapes if name.startswith("model.")]
        self._record["base"] = origin.base(self._model, [*saved, *ties])
        self._record["history"] = history or {}
        self._staging, token = control.from_first(CALL, lambda: self._begin(values, origin, best))
        self._writing: Future[dict[str, shards.Entry]] = Future()
        if not all(control.gather(CALL, token.exists())):
            self._writing.set_result(self._through_first(pieces))
        else:
            # The copy that lets training go on must leave room for it.
            needs = sum(piece.local.nbytes for piece in pieces) * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            background = all(control.gather(CALL, background and 2 * needs < usage.free_bytes(torch.device("cpu"))))
            pieces = [replace(p, local=p.local.to("cpu", copy=background)) if background else p for p in pieces]
            writer = devices.thread(device, "shardwright-checkpoint")
            self._writing = writer.submit(self._write, pieces)
            writer.shutdown(wait=not background)
        if job.rank() == 0:
            token.unlink()

    def _begin(self, values: dict[str, Any], origin: Origin, best: Path | None) -> tuple[durable.Staging, Path]:
        """Writes all but the shards, and a marker file by which each rank can tell whether it sees the folder."""
        data, staging = folder.pickled(values), folder.begin(self.path)
        new = staging.new / self.path.name
        try:
            with output.explained(self.path):
                (new / folder.VALUES).write_bytes(data)
                saving.describe(
                    self._model, origin.folder, new, origin.compute or torch.float32, origin.tokenizer, origin.scheme
                )
                lora.write_configs(self._model, new)
                if origin.carried and not peft.configs(self._model):  # so that it is whole without its source
                    (new / folder.CARRIED).mkdir()
                    with writing.Shards(new / folder.CARRIED, len(origin.carried)) as carried:
                        carried.copy(origin.carried)
                if best is not None and best.is_dir():
                    output.copy_model(best, new / folder.BEST, linked=True)
                (token := new / secrets.token_hex(8)).touch()
        except ShardwrightError:
            staging.discard()
            raise
        return staging, token

    def _file(self, index: int, pieces: list[Piece]) -> dict[str, shards.Entry]:
        with output.explained(self.path):
            return shards.write(self._staging.new / self.path.name, 1 + job.rank() + index * job.size(), pieces)

    def _write(self, pieces: list[Piece]) -> dict[str, shards.Entry]:
        left = {piece.name: piece for piece in pieces if piece.local.numel()}
        entries: dict[str, shards.Entry] = {}
        pieces.clear()
        for index, names in enumerate(shards.grouped((name, piece.local.nbytes) for name, piece in left.items())):
            entries |= self._file(index, [left.pop(name) for name in names])
        return entries

    def _through_first(self, pieces: list[Piece]) -> dict[str, shards.Entry]:
        collector = Collector(CALL, pieces)
        entries: dict[str, shards.Entry] = {}
        sizes = ((name, shape.numel() * collector.dtypes[name].itemsize) for name, shape in collector.shapes.items())
        for index, names in enumerate(shards.grouped(sizes)):
            whole = [Piece.whole(n, x) for n in names if (x := collector.collect(n, collector.dtypes[n])) is not None]
            entries |= self._or_abandon(partial(control.from_first, CALL, partial(self._file, index, whole)))
        return entries

    def _or_abandon(self, work: Any) -> Any:
        try:
            return work()
        except ShardwrightError:
            self._staging.discard()
            raise

    @property
    def is_written(self) -> bool:
        """Whether this rank has written its shards."""
        return self._writing.done()

    def finish(self) -> None:
        """Waits for all ranks' shards, and publishes the checkpoint."""
        written = self._or_abandon(lambda: control.gather_results(CALL, self._writing.result, patient=True))
        record = self._record | {"files": {name: entry for theirs in written for name, entry in theirs.items()}}
        self._or_abandon(lambda: control.from_first(CALL, lambda: folder.commit(self._staging, self.path, record)))
