"""The model to quantize: a weightless twin of it, and where each of its tensors is read from."""

import copy
import hashlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright.errors import ShardwrightError
from shardwright.families import internals, towers
from shardwright.families.spec import ModelSpec
from shardwright.jobs.quantize.settings import CALL
from shardwright.models import loading
from shardwright.models.blueprint import Blueprint
from shardwright.models.checkpoint import Checkpoint
from shardwright.parallel.state import ATTRIBUTE
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.runtime.memory import usage
from shardwright.weights import experts, files, hub, initial, keys
from shardwright.weights.pieces import Piece


@dataclass
class Subject:
    blueprint: Blueprint
    spec: ModelSpec  # of the twin
    dtype: torch.dtype  # the compute type
    open: Callable[[], Checkpoint]  # may download, so it comes after the refusals

    @classmethod
    def of_files(cls, blueprint: Blueprint, dtype: torch.dtype) -> "Subject":
        if blueprint.scheme.format == "pack-quantized" and not blueprint.adapter:
            raise ShardwrightError(f"{blueprint.name} is already quantized; start from the original model")
        if blueprint.scheme:
            log.warning(f"{blueprint.source.name} is quantized by {blueprint.scheme}, whose error will add to ours")
        twin = blueprint.build(dtype).requires_grad_(False)
        return cls(blueprint, ModelSpec.of(twin), dtype, lambda: loading.open_merged(blueprint, twin))

    @classmethod
    def of_model(cls, model: Any, dtype: torch.dtype) -> "Subject":
        """The user's own model is read, and never changed."""
        ModelSpec.of(model)
        state, layout = model.state_dict(), getattr(model, ATTRIBUTE, None)
        split = any(isinstance(x, DTensor) for x in state.values()) or (layout and layout.mesh.pipeline.size > 1)
        if split or any(x.is_meta for x in state.values()):
            raise ShardwrightError(
                "this rank lacks some of the model's weights; give its folder, or use sw.offloaded()"
            )
        if getattr(model, "is_quantized", False):
            raise ShardwrightError("the model is already quantized; start from the original model")
        origin = getattr(model, loading.ORIGIN, None)
        folder = origin.folder if origin else hub.locate_cached(model.config.name_or_path)
        source = hub.Source(
            model.config.name_or_path or type(model).__name__, folder or Path(__file__).with_name("none")
        )
        blueprint = Blueprint(source, model.config, model.generation_config, False, False)
        with torch.device("meta"):
            twin = (
                internals.from_config(type(model), copy.deepcopy(model.config), dtype=dtype)
                .eval()
                .requires_grad_(False)
            )
        twin.generation_config = model.generation_config
        if ModelSpec.of(model).towers:
            towers.set_aside(twin)
        tensors: dict[str, files.Readable] = {name: files.InMemory(x) for name, x in state.items()}

        def open_state() -> Checkpoint:
            tied = {name for names in keys.ties(model, declared=False) for name in names[1:]}
            apart = [name for names in keys.ties(twin) for name in names[1:] if name not in tied]
            dtypes = {name: x.dtype for name, x in state.items()}
            if set(dtypes) != set(twin.state_dict()):
                raise ShardwrightError("the model has other tensors than its config builds; merge any adapter first")
            checkpoint = Checkpoint(
                tensors, keys.Verdict([], [], {}, apart, {}, dtypes), False, origin.carried if origin else {}
            )
            checkpoint.untie(twin)
            return checkpoint

        return cls(blueprint, ModelSpec.of(twin), dtype, open_state)

    def as_loaded(self) -> "Subject":
        """With the modules that transformers will load the result into."""
        if not (lists := internals.separate_experts(self.spec.model)):
            return self
        twin = copy.deepcopy(self.spec.model)
        for name, kind in lists.items():
            with torch.device("meta"):
                twin.set_submodule(name, kind(self.spec.config).to(self.dtype).eval().requires_grad_(False))

        def open_separated() -> Checkpoint:
            checkpoint = self.open()
            keys.untie(twin, checkpoint.verdict.untie)
            for name in lists:
                if checkpoint.tensors:
                    checkpoint.tensors |= experts.separated(name, checkpoint.tensors)
                leaves = (leaf for leaf, _ in twin.get_submodule(name).named_parameters(prefix=name))
                checkpoint.verdict.dtypes |= dict.fromkeys(leaves, checkpoint.verdict.dtypes[f"{name}.down_proj"])
            return checkpoint

        return replace(self, spec=ModelSpec.of(twin), open=open_separated)


class Source:
    """Reads a few tensors at a time, in the types that they are stored in."""

    def __init__(self, subject: Subject, unties: bool) -> None:
        """A head that is tied to an embedding that will be quantized gets a copy of its own."""
        model = subject.spec.model
        with internals.keeping_conversions(model):  # the result's keys do not depend on this checkpoint's
            self.checkpoint = subject.open()
        head, embedding = (f"{name}.weight" for name in (subject.spec.head_name, subject.spec.embedding_name))
        if unties and model.get_parameter(head) is model.get_parameter(embedding):
            keys.untie(model, [head])
            dtypes = self.checkpoint.verdict.dtypes
            dtypes |= dict.fromkeys((head, embedding), dtypes.get(embedding) or dtypes[head])
        self.dtypes = self.checkpoint.verdict.dtypes
        self.shapes = {name: x.shape for name, x in model.state_dict().items()}
        self.names = [names[0] for names in keys.ties(model, declared=False) if names[0] in self.dtypes]
        initial.fill_buffers(model, job.join().device)
        self.checkpoint.fill(CALL, loading.saved_buffers(model))

    def nbytes(self, names: Iterable[str]) -> int:
        return sum(self.shapes[name].numel() * self.dtypes[name].itemsize for name in names)

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """All ranks call it."""
        device = job.join().device
        found = {name: torch.empty(self.shapes[name], dtype=self.dtypes[name], device=device) for name in names}
        self.checkpoint.fill(CALL, [Piece.whole(*item) for item in found.items()])
        return found

    def fingerprint(self) -> str:
        """Tells one fine-tune from another, by a row of each tensor."""

        def digest() -> str:
            hashed = hashlib.sha256()
            for name in self.names:
                source = self.checkpoint.tensors[name]
                hashed.update(repr((name, list(source.shape))).encode())
                if source.shape.numel():
                    hashed.update(usage.as_bytes(files.read(source, next(files.slabs(source.shape, 1, size=1)))))
            return hashed.hexdigest()

        return control.from_first(CALL, digest)
