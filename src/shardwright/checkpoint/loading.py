"""Fills a model and its optimizer from a checkpoint of any layout. Nothing changes until all of it has been checked."""

from pathlib import Path
from typing import Any

import torch

from shardwright.checkpoint import migrations
from shardwright.checkpoint.folder import Folder
from shardwright.checkpoint.saving import optimized
from shardwright.errors import ShardwrightError, some
from shardwright.families import peft
from shardwright.models import lora
from shardwright.models.loading import saved_buffers
from shardwright.models.origin import ORIGIN
from shardwright.parallel.state import ParallelState
from shardwright.runtime import private
from shardwright.runtime.comm import control, job
from shardwright.runtime.progress import announced
from shardwright.weights import pieces, shards
from shardwright.weights.pieces import Piece

CALL = "sw.load_state"
KERNEL_CHOICES = ("params", "fused", "foreach", "capturable")  # they belong to this machine, and not to the run


def _sees(first: Folder) -> bool:
    try:
        return Folder.open(first.path).record == first.record and all(
            (first.path / f).exists() for f in first.record["files"]
        )
    except ShardwrightError:
        return False


@announced("reading the checkpoint")
def load(path: Path, state: ParallelState, optimizer: torch.optim.Optimizer) -> Any:
    """Restores the weights, the optimizer and the random state, and returns the saved `extra`. All ranks call it."""
    found = control.from_first(CALL, lambda: Folder.open(path))
    shared, names = all(control.gather(CALL, _sees(found))), list(found.record["files"])
    mine = names[job.rank() :: job.size()] if shared else [] if job.rank() else names
    control.together(CALL, lambda: found.verify(mine))
    values, shapes = control.from_first(CALL, found.values), found.record["shapes"]

    model = state.spec.model
    found.verify_base((origin := getattr(model, ORIGIN)).fingerprint, origin.name)
    targets = [Piece(w.name, w.shape, w.box, private.local(w.parameter)) for w in state.params] + saved_buffers(model)
    stored_as = migrations.tensor_naming(shapes, bool(state.spec.towers))
    set_aside = tuple(f"model.{name}." for name in state.spec.towers)
    if any(name.startswith(tuple(f"optimizer.{tower}." for tower in state.spec.towers)) for name in shapes):
        raise ShardwrightError(f"{path} has trained towers, which would be lost; load the model with train_towers=True")
    if peft.configs(model):
        trained = {weight.name for weight in state.params if weight.parameter.requires_grad}
        targets = [
            p
            for p in targets
            if p.name in trained or lora.belongs(model, p.name) or f"model.{stored_as(p.name)}" in shapes
        ]
    targets = [Piece(f"model.{stored_as(p.name)}", p.shape, p.box, p.local) for p in targets]
    every = control.gather(CALL, {p.name: list(p.shape) for p in targets})
    ours = {name: shape for theirs in every for name, shape in theirs.items()}
    stored = {
        name: shape for name, shape in shapes.items() if name.startswith("model.") and not name.startswith(set_aside)
    }
    if differing := [name.removeprefix("model.") for name in ours | stored if ours.get(name) != stored.get(name)]:
        raise ShardwrightError(
            f"{path} is of another model, in which {some(differing, 3)} differ; use the same model and adapters"
        )

    def verify_optimizer() -> None:
        entries = values["parameters"]
        grouped = all(
            entries.get(stored_as(weight.name), {}).get("group") == group
            for weight, group in optimized(state, optimizer)
        )
        if not grouped or (type(optimizer).__name__, len(optimizer.param_groups)) != (
            values["optimizer"],
            len(values["groups"]),
        ):
            raise ShardwrightError(
                f"{path} is of {values['optimizer']} with {len(values['groups'])} groups of {len(entries)} parameters "
                f"in all; make the optimizer as that run did"
            )

    control.together(CALL, verify_optimizer)
    sources = control.together(
        CALL, lambda: shards.open_all(found.path, found.record["files"], shapes) if shared or job.rank() == 0 else {}
    )
    optimizer.state.clear()
    restored = {}
    for index, (weight, _) in enumerate(optimized(state, optimizer)):
        entry = values["parameters"][stored_as(weight.name)]
        # Moments that are to be encoded wait on the host: decoded, they might not fit the device.
        is_encoded = weight.parameter in getattr(optimizer, "encoded", {})
        moments = {
            key: torch.empty(weight.local_shape, dtype=torch.bfloat16, device="cpu")
            if is_encoded
            else torch.empty_like(weight.parameter, requires_grad=False)
            for key in entry["moments"]
        }
        targets += [
            Piece(f"optimizer.{stored_as(weight.name)}.{key}", weight.shape, weight.box, private.local(x))
            for key, x in moments.items()
        ]
        if moments or entry["values"]:
            restored[index] = entry["values"] | moments
    (pieces.fill if shared else pieces.fill_from_first)(CALL, targets, sources)
    origin.carried = control.together(CALL, found.carried if job.rank() == 0 else dict) or origin.carried
    groups = [
        now | {key: value for key, value in then.items() if key not in KERNEL_CHOICES}
        for now, then in zip(optimizer.state_dict()["param_groups"], values["groups"], strict=True)
    ]
    optimizer.load_state_dict({"state": restored, "param_groups": groups})

    on_host, on_device = values["random"][job.rank() if len(values["random"]) == job.size() else 0]
    torch.set_rng_state(on_host)
    if on_device is not None and state.mesh.device.type != "cpu":
        torch.get_device_module(state.mesh.device).set_rng_state(on_device)
    return values["extra"]
