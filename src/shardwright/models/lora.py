"""Adds LoRA adapters to a model that is still on meta, and writes adapters as peft reads them."""

import copy
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from shardwright.errors import ShardwrightError, brief
from shardwright.families import peft
from shardwright.families.experts import Experts
from shardwright.families.internals import LINEAR, Conv1D
from shardwright.families.spec import ROUTER_NAMES, ModelSpec
from shardwright.models.checkpoint import Checkpoint
from shardwright.runtime import seeds
from shardwright.runtime.comm import control
from shardwright.weights import files

# Their kernels read that layer's weight and never call it, so peft refuses to adapt it.
FUSE_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def _peft() -> Any:
    try:
        import peft as library
    except ImportError:
        raise ShardwrightError("LoRA needs peft; run pip install peft") from None
    return library


def _is_plain_linear(module: Any) -> bool:
    """DeepSeek-V4 has a subclass that multiplies in groups."""
    return isinstance(module, LINEAR) and getattr(module, "n_groups", 1) == 1


def config(model: Any, rank: int, alpha: float | None, targets: list[str]) -> Any:
    """By default, for every linear layer of the blocks but routers. Fused experts' matrices are adapted on request."""
    spec = ModelSpec.of(model)
    layers = {
        name: module
        for prefix, block in spec.blocks.items()
        for name, module in block.named_modules(prefix=prefix)
        if _is_plain_linear(module)
    }
    others = [f".{name}" for name, module in model.named_modules() if not _is_plain_linear(module)]

    def short(name: str) -> str:
        """peft matches the ends of names, and would take a list's layer 0 for block 0."""
        parts = name.split(".")
        ends = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        return next(end for end in ends if not any(other.endswith(f".{end}") for other in others))

    left_out = (*ROUTER_NAMES, "out_proj") if model.config.model_type in FUSE_OUT_PROJ else ROUTER_NAMES
    known = sorted({short(name) for name in layers if name.rpartition(".")[2] not in left_out})
    matrices = (f"{one.name.rpartition('.')[2]}.{name}" for one in Experts.all_of(spec) for name in one.matrices)
    fused = sorted(set(matrices))
    wanted = [name for name in fused if name in targets or name.partition(".")[0] in targets]
    modules = [target for target in targets if not any(target in (name, name.partition(".")[0]) for name in fused)]
    for target in modules:
        if target != "lm_head" and not any(f".{name}".endswith(f".{target}") for name in layers):
            choices = ", ".join(known + fused)
            raise ShardwrightError(f"--lora-targets {target} matches no linear layer; choose from {choices}")
    return _peft().LoraConfig(
        r=rank,
        lora_alpha=2 * rank if alpha is None else alpha,
        target_modules=modules if targets else known,
        target_parameters=wanted or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
        task_type="CAUSAL_LM",
    )


def read_config(folder: Path) -> Any:
    return _peft().PeftConfig.from_pretrained(str(folder))


def inject(model: Any, lora: Any, checkpoint: Checkpoint, values: Mapping[str, files.Readable] | None) -> None:
    """`checkpoint` gains the adapters, with these `values` or else peft's first ones, and takes the new names."""
    try:
        with warnings.catch_warnings(action="ignore"):
            _peft().inject_adapter_in_model(lora, model)
    except ValueError as error:
        raise ShardwrightError(f"peft cannot adapt this model ({brief(error)}); choose other --lora-targets") from None
    if values is None:
        seed = control.gather("sw.load", seeds.draw())[0]
        with seeds.seeded(seed, torch.device("cpu")):
            for layer in filter(peft.factors, model.modules()):
                for part in (layer.lora_A, layer.lora_B):
                    part.to_empty(device="cpu").float()
                layer.reset_lora_parameters("default", True)
        values = {name: files.InMemory(x) for name, x in model.state_dict().items() if peft.adapter_of(name)}
    old = {name: peft.plain_name(name) for name in model.state_dict() if not peft.adapter_of(name)}
    tensors, dtypes = checkpoint.tensors, checkpoint.verdict.dtypes
    checkpoint.tensors = {name: tensors[key] for name, key in old.items() if key in tensors} | dict(values)
    checkpoint.verdict.dtypes = {name: dtypes[key] for name, key in old.items() if key in dtypes}
    checkpoint.verdict.dtypes |= {name: source.dtype for name, source in values.items()}


def vocabulary_weights(model: Any, stored: int) -> dict[str, Tensor]:
    """The embedding's and the head's own parameters, and any others that have a row for each token, if it has grown."""
    ends = (peft.plain(model.get_input_embeddings()), peft.plain(model.get_output_embeddings()))
    own, tokens = {p for module in ends for p in module.parameters()}, len(ends[0].weight)
    return {
        name: p
        for name, p in model.named_parameters()
        if p in own or (tokens > stored and p.shape[:1] == (tokens,) and not peft.adapter_of(name))
    }


def belongs(model: Any, name: str) -> bool:
    """Whether a tensor is saved with the adapters. peft can be told to train the model's own biases too."""
    trains_biases = any(config.bias != "none" for config in peft.configs(model).values())
    return peft.adapter_of(name) is not None or (trains_biases and name.endswith(".bias"))


def write_configs(model: Any, folder: Path) -> None:
    for name, original in peft.configs(model).items():
        config = copy.copy(original)
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or model.config.name_or_path or None
        config.save_pretrained(str(_home(folder, name)))


def write_weights(tensors: Mapping[str, Tensor], folder: Path) -> None:
    for adapter in {peft.adapter_of(name) for name in tensors} - {None}:
        own = {peft.stored_name(n): x for n, x in tensors.items() if peft.adapter_of(n) in (adapter, None)}
        (_home(folder, str(adapter)) / "adapter_model.safetensors").write_bytes(save(own, {"format": "pt"}))


def _home(folder: Path, adapter: str) -> Path:
    return folder if adapter == "default" else folder / adapter


def verify_mergeable(model: Any) -> None:
    if not peft.configs(model):
        return
    holders = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    for name, module in model.named_modules():
        tied = module is model.get_output_embeddings() and getattr(
            model.config.get_text_config(), "tie_word_embeddings", False
        )
        tied = tied or holders[getattr(peft.plain(module), "weight", None)] > 1  # type: ignore[index]
        odd = any(getattr(module, part, None) for part in ("lora_variant", "lora_embedding_A", "original_module"))
        if odd or any(tied or b.bias is not None for _, b in peft.factors(module)):
            raise ShardwrightError(
                f"we merge only plain LoRA on untied linear layers, which {name} is not; save the adapter, "
                f"and merge it with peft"
            )


def layers_on(model: Any, name: str) -> dict[str, Any]:
    """The LoRA layers that adapt a tensor, by their names. peft nests one for each matrix of fused experts."""
    *parents, leaf = name.split(".")
    paths = (".".join(parents[:depth]) for depth in range(len(parents)) if parents[depth] == "base_layer")
    layers = {path: model.get_submodule(path) for path in paths}
    return {path: layer for path, layer in layers.items() if getattr(layer, "parameter_name", "weight") == leaf}


def merge(layer: Any, adapter: str, weight: Tensor, a: Tensor, b: Tensor) -> None:
    """Adds to the whole `weight`, given the whole factors."""
    if not hasattr(layer, "parameter_name"):
        (weight.T if isinstance(peft.plain(layer), Conv1D) else weight).addmm_(b, a, alpha=layer.scaling[adapter])
        return
    whole = copy.copy(layer)  # peft knows how it lays the experts out in the factors
    factors = {"lora_A": {adapter: SimpleNamespace(weight=a)}, "lora_B": {adapter: SimpleNamespace(weight=b)}}
    vars(whole).update(factors, get_param=lambda: weight)
    weight += whole.get_delta_weight(adapter)
