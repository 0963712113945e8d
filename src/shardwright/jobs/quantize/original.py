"""The original model of a quantization: its structure on the meta device, and a reader of its weights."""

import copy
import hashlib
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright.errors import ShardwrightError
from shardwright.families import internals
from shardwright.families.spec import ModelSpec
from shardwright.jobs.quantize import CALL
from shardwright.models import loading
from shardwright.models.blueprint import Blueprint
from shardwright.models.checkpoint import Checkpoint
from shardwright.models.origin import Origin
from shardwright.parallel.state import ATTRIBUTE
from shardwright.runtime import devices
from shardwright.runtime.comm import control, job
from shardwright.runtime.logs import log
from shardwright.runtime.memory import usage
from shardwright.weights import experts, files, hub, initial, keys
from shardwright.weights.pieces import Piece

NO_FOLDER = Path(__file__).with_name("none")  # of a model that was made in memory


def live_blueprint(model: Any) -> Blueprint:
    """Describes the user's own model, which will be read and never changed."""
    ModelSpec.of(model)
    state, layout = model.state_dict(), getattr(model, ATTRIBUTE, None)
    split = any(isinstance(x, DTensor) for x in state.values()) or (layout and layout.mesh.pipeline.size > 1)
    if split or any(x.is_meta for x in state.values()):
        raise ShardwrightError("this rank lacks some of the model's weights; give its folder, or use sw.offloaded()")
    if getattr(model, "is_quantized", False):
        raise ShardwrightError("the model is already quantized; start from the original model")
    source = hub.ModelFiles(model.config.name_or_path or type(model).__name__, Origin.of(model).folder or NO_FOLDER)
    return Blueprint(
        source,
        model.config,
        getattr(model, "generation_config", None),
        False,
        False,
        model_class=type(model),
        live=model,
    )


def default_dtype(blueprint: Blueprint, device: torch.device) -> torch.dtype:
    """Returns bfloat16 only for a model that comes in it. One with more digits may need them, as Pythia does."""
    undeclared = torch.bfloat16 if blueprint.scheme else torch.float32
    stored = (blueprint.config if blueprint.live is None else blueprint.live).dtype or undeclared
    return devices.fast_dtype(device) if stored == torch.bfloat16 else torch.float32


class Original:
    """The model to quantize, built on meta. Making one reads and downloads no weights, so refusals can come first.

    `spec` has the modules that transformers will load the result into. For Llama 4 that is a layer for each expert.
    """

    def __init__(self, blueprint: Blueprint, dtype: torch.dtype) -> None:
        if blueprint.scheme.format == "pack-quantized" and not blueprint.adapter:
            raise ShardwrightError(f"{blueprint.name} is already quantized; start from the original model")
        if blueprint.scheme:
            log.warning(f"{blueprint.source.name} is quantized by {blueprint.scheme}, whose error will add to ours")
        whole = blueprint.live is not None and not ModelSpec.of(blueprint.live).towers
        self.blueprint, self.dtype = blueprint, dtype
        self._stock = blueprint.build(dtype, whole).requires_grad_(False)
        self._lists = internals.separate_experts(self._stock)
        model, config = copy.deepcopy(self._stock) if self._lists else self._stock, ModelSpec.of(self._stock).config
        for name, kind in self._lists.items():
            with torch.device("meta"):
                model.set_submodule(name, kind(config).to(dtype).eval().requires_grad_(False))
        self.spec = ModelSpec.of(model)

    def open(self) -> Checkpoint:
        """Opens the weights, under the names that `spec` has for them. All ranks call it."""
        with internals.keeping_conversions(self._stock):  # the result's keys do not depend on this checkpoint's
            checkpoint = loading.open_merged(self.blueprint, self._stock)
        if self._lists:
            keys.untie(self.spec.model, checkpoint.verdict.untie)
        for name in self._lists:
            if checkpoint.tensors:
                checkpoint.tensors |= experts.separated(name, checkpoint.tensors)
            leaves = (leaf for leaf, _ in self.spec.model.get_submodule(name).named_parameters(prefix=name))
            checkpoint.verdict.dtypes |= dict.fromkeys(leaves, checkpoint.verdict.dtypes[f"{name}.down_proj"])
        return checkpoint


class WeightReader:
    """Reads the original's weights a few tensors at a time, in the types that they are stored in."""

    def __init__(self, original: Original, unties: bool) -> None:
        """With `unties`, a head that is tied to the embedding gets a copy of its own, as the embedding is quantized."""
        spec, model, self.checkpoint = original.spec, original.spec.model, original.open()
        head, embedding = (f"{name}.weight" for name in (spec.head_name, spec.embedding_name))
        if unties and model.get_parameter(head) is model.get_parameter(embedding):
            keys.untie(model, [head])
            dtypes = self.checkpoint.verdict.dtypes
            dtypes |= dict.fromkeys((head, embedding), dtypes.get(embedding) or dtypes[head])
        self.dtypes = self.checkpoint.verdict.dtypes
        self.shapes = {name: x.shape for name, x in model.state_dict().items()}
        self.names = [names[0] for names in keys.ties(model, declared=False) if names[0] in self.dtypes]
        initial.fill_buffers(model, job.join().device)
        self.checkpoint.fill(CALL, loading.saved_buffers(model))

    def bytes_by_type(self) -> Counter[torch.dtype]:
        """Returns the stored size of the tensors of each type."""
        sizes = Counter(dict.fromkeys(self.dtypes.values(), 0))
        for name in self.names:
            sizes[self.dtypes[name]] += self.shapes[name].numel() * self.dtypes[name].itemsize
        return sizes

    def read(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Reads these tensors whole, onto this rank's device. All ranks call it."""
        device = job.join().device
        found = {name: torch.empty(self.shapes[name], dtype=self.dtypes[name], device=device) for name in names}
        self.checkpoint.fill(CALL, [Piece.whole(*item) for item in found.items()])
        return found

    def fingerprint(self) -> str:
        """Hashes a row of each tensor, which is enough to tell one fine-tune from another."""

        def digest() -> str:
            hashed = hashlib.sha256()
            for name in self.names:
                source = self.checkpoint.tensors[name]
                hashed.update(repr((name, list(source.shape))).encode())
                if source.shape.numel():
                    hashed.update(usage.as_bytes(files.read(source, next(files.slabs(source.shape, 1, size=1)))))
            return hashed.hexdigest()

        return control.from_first(CALL, digest)
