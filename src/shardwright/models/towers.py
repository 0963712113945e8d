"""Reads the towers that a model has set aside."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardwright.errors import ShardwrightError, some
from shardwright.families import towers
from shardwright.kernels import matmul
from shardwright.models.blueprint import Blueprint
from shardwright.models.checkpoint import Checkpoint
from shardwright.runtime import private
from shardwright.runtime.comm import job
from shardwright.runtime.progress import announced
from shardwright.weights import initial
from shardwright.weights.pieces import Piece

CALL = "reading the towers"


@announced(CALL)
def read(blueprint: Blueprint, dtype: torch.dtype, opened: Checkpoint | None = None, on_host: bool = False) -> Any:
    """Returns a frozen model that has its towers for images and video, and no other weights. All ranks call it.

    They come from the blueprint's files, unless `opened` has them.
    """
    model, device = replace(blueprint, adapter=None).build(dtype, whole=True), job.join().device
    source, wanted = blueprint.source, {n: p for n, p in towers.parameters(model).items() if "audio" not in n}
    checkpoint = opened or Checkpoint.of_files(
        CALL, model, source.weight_files, blueprint.broadcast, blueprint.growth, blueprint.scheme
    )
    if absent := [
        name for name in wanted if name not in checkpoint.verdict.dtypes or name in checkpoint.verdict.misshapen
    ]:
        raise ShardwrightError(f"the weights of {source.name} lack {some(absent, 3)}; use a complete checkpoint")
    initial.fill_buffers(model, device)
    names, home = towers.find(model), "cpu" if on_host else device
    made = {p: nn.Parameter(torch.empty_like(p, device=home), requires_grad=False) for p in wanted.values()}
    for module in model.modules():
        slots = private.parameter_slots(module)
        slots.update({name: made.get(parameter) for name, parameter in slots.items()})
    within = tuple(f"{name}." for name in names)
    tensors = {name: x for name, x in model.state_dict().items() if name in wanted or name.startswith(within)}
    checkpoint.fill(CALL, [Piece.whole(name, x) for name, x in tensors.items()])
    matmul.apply(map(model.get_submodule, names), device)
    return model
