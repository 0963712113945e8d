"""Fills a model that the user built and wrapped: plain, DDP or FSDP2, on meta or not."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from transformers import PreTrainedModel

from shardwright.errors import ShardwrightError, some
from shardwright.models.checkpoint import Checkpoint
from shardwright.runtime import private
from shardwright.runtime.comm import control, job
from shardwright.weights import hub, initial, keys
from shardwright.weights.pieces import Piece, piece_of

CALL = "sw.load_checkpoint"


@dataclass(frozen=True)
class Loaded:
    """The keys that did not match, as `load_state_dict` reports them."""

    missing_keys: list[str]
    unexpected_keys: list[str]
    misshapen_keys: list[str]


def load_checkpoint(wrapped: nn.Module, path: str | Path, strict: bool, broadcast: bool) -> Loaded:
    """Fills a model's tensors where they are. Each rank reads only the slices that its own sharding gives it."""
    model, device = _unwrapped(wrapped), job.join().device
    checkpoint = Checkpoint.of_files(CALL, model, lambda: hub.weights_at(path), broadcast)
    verdict = checkpoint.verdict
    if strict and (complaint := verdict.complaint(unexpected=True)):
        raise ShardwrightError(f"{path} does not fit the model: {complaint}; pass strict=False to load the rest")
    _settle_ties(model, checkpoint, wrapped=isinstance(wrapped, DistributedDataParallel))

    state = {name: x for name, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    tensors = {
        next(name for name in names if name in verdict.dtypes or name == names[-1]): state[names[0]]
        for names in keys.ties(model, declared=False)
    }
    unset = [name for name, x in tensors.items() if x.is_meta and name not in verdict.dtypes]
    checkpoint.initialize(CALL, model, unset)
    control.together(
        CALL, lambda: initial.fill_buffers(model, device, refresh=isinstance(model, PreTrainedModel), saved=False)
    )
    for tensor in tensors.values():
        if tensor.is_meta:
            _give_memory(tensor, device)

    mine = {name: piece for name, x in tensors.items() if (piece := piece_of(name, x))}
    checkpoint.fill(CALL, list(mine.values()))
    for name, tensor in tensors.items():
        if name not in mine and name in verdict.dtypes:
            whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            checkpoint.fill(CALL, [Piece.whole(name, whole)])
            if isinstance(tensor, DTensor):
                whole = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
            private.local(tensor).copy_(private.local(whole))
    return Loaded(verdict.missing, verdict.unexpected, list(verdict.misshapen))


def _unwrapped(model: Any) -> Any:
    while True:
        inner = model.module if isinstance(model, DistributedDataParallel) else private.uncompiled(model)
        if inner is model:
            return model
        model = inner


def _settle_ties(model: Any, checkpoint: Checkpoint, wrapped: bool) -> None:
    """Ties come out as from_pretrained makes them, also where `to_empty` has undone one."""
    state, apart = model.state_dict(keep_vars=True), checkpoint.verdict.untie
    changes = {
        name: names[0]
        for names in keys.ties(model)
        for name in names[1:]
        if (state[name] is state[names[0]]) == (name in apart)
    }
    if changes and (wrapped or any(isinstance(state[name], DTensor) for name in changes)):
        advice = "build it with tie_word_embeddings=False" if apart else "call its tie_weights() before wrapping it"
        raise ShardwrightError(
            f"the checkpoint and the wrapped model disagree on whether {some(changes)} is tied; {advice}"
        )
    checkpoint.untie(model)
    for name, source in changes.items():
        if name not in apart:
            path, _, leaf = name.rpartition(".")
            setattr(model.get_submodule(path), leaf, state[source])


def _give_memory(tensor: Tensor, device: torch.device) -> None:
    """The object stays the same, so ties, optimizers and FSDP's own references hold."""
    real = torch.empty_like(tensor, device=tensor.device_mesh.device_type if isinstance(tensor, DTensor) else device)
    torch.utils.swap_tensors(
        tensor, nn.Parameter(real, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else real
    )
