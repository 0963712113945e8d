"""Finds a sharding map for a module, or for a model of which only the config is read."""

import os
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shardwright.config.plan import AutoshardOptions, SearchOptions
from shardwright.errors import ShardwrightError
from shardwright.maps.format import ShardingMap, grid_of
from shardwright.maps.search import search
from shardwright.models import sample
from shardwright.models.blueprint import Blueprint
from shardwright.plan import measure
from shardwright.runtime import devices, output, paths
from shardwright.runtime.environment import job_size


@dataclass(frozen=True)
class Report:
    """The map that was found, and the file that it was saved to."""

    map: dict[str, Any]
    out: str | None


def best_map(module: nn.Module, inputs: Any, mesh: Any, options: SearchOptions) -> ShardingMap:
    """Searches for the map with the least predicted time on the hardware that `options` name."""
    hardware = measure.resolve(options.hardware, options.memory, grid_of(mesh).size, options.device)
    return search.autoshard(module, inputs, mesh, hardware, options.time_limit)


def autoshard(options: AutoshardOptions) -> Report:
    """Finds the best map for a model of transformers on a made-up batch, and saves it to `--out`."""
    out = options.out if job_size() is None or os.environ.get("RANK", "0") == "0" else None
    with ExitStack() as stack:
        if out is not None:
            file = paths.given(out)
            stack.enter_context(output.locked(file.parent / f".{file.name}.lock", file))
            if file.exists() and not options.overwrite:
                raise ShardwrightError(f"{out} exists; choose another --out, or pass --overwrite")
        blueprint = Blueprint.of(options)
        model = sample.model(blueprint, devices.parse_dtype(options.dtype) or torch.float32, weights=False)
        inputs = sample.inputs(model, options.batch_size, blueprint.length(options.length, 512))
        found = best_map(model, inputs, options.mesh, options)
        if out is not None:
            found.save(out)
    return Report(found.to_dict(), options.out)
