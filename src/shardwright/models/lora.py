"""Adds LoRA adapters to a model that is still on meta, and writes adapters as peft reads them."""

import copy
import json
import re
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor

from shardwright.config.shared import QLORA_RANK, LoraOptions
from shardwright.errors import ShardwrightError, brief, some
from shardwright.families import peft, towers
from shardwright.families.experts import Experts
from shardwright.families.internals import LINEAR, Conv1D
from shardwright.families.spec import ROUTER_NAMES, ModelSpec
from shardwright.models.adapter import header, library
from shardwright.models.blueprint import Blueprint

# Their kernels read that layer's weight and never call it, so peft refuses to adapt it.
FUSE_OUT_PROJ = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
DEFAULTS = "all-linear"  # among the targets
REPLACED = "_shardwright_replaced"  # on a model: its own tensors that came with an adapter


def _is_plain_linear(module: Any) -> bool:
    """DeepSeek-V4 has a subclass that multiplies in groups."""
    return isinstance(module, LINEAR) and getattr(module, "n_groups", 1) == 1


def config(model: Any, rank: int, targets: list[str], **settings: Any) -> Any:
    """Makes a LoraConfig. By default it targets every linear layer of the blocks but routers.

    The matrices of fused experts are adapted only on request.
    """
    spec = ModelSpec.of(model)
    held = {name: model.get_submodule(name) for name in ([] if spec.towers else towers.find(model))}
    layers = {
        name: module
        for prefix, block in (spec.blocks | held).items()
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
    modules = [name for target in modules for name in (known if target == DEFAULTS else _matching(target, layers))]
    for target in modules:
        if target != "lm_head" and not any(f".{name}".endswith(f".{target}") for name in layers):
            choices = ", ".join(known + fused)
            raise ShardwrightError(f"--lora-targets {target} matches no linear layer; choose from {choices}")
    return library().LoraConfig(
        r=rank,
        **{"lora_alpha": 2 * rank} | settings,
        target_modules=modules if targets else known,
        target_parameters=wanted or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in layers.values()),
        task_type="SEQ_CLS" if spec.head_kind.pools else "CAUSAL_LM",
    )


def _matching(target: str, layers: Collection[str]) -> list[str]:
    """After `re:` stands what a layer's whole name must match, as in peft."""
    try:
        found = [name for name in layers if re.fullmatch(target[3:], name)] if target.startswith("re:") else []
    except re.error as error:
        raise ShardwrightError(f"--lora-targets {target} is not a pattern ({error}); correct it") from None
    return found or [target]


def for_task(model: Any, lora: Any) -> Any:
    """Returns the config of new adapters, with the task that has peft train and save a classifier's head."""
    pools = ModelSpec.of(model).head_kind.pools
    if getattr(lora, "task_type", None) == "SEQ_CLS" and not pools:
        raise ShardwrightError("the adapter's task is SEQ_CLS, and the model is no classifier; pass num_labels")
    if pools and isinstance(lora, library().PeftConfig):
        (lora := copy.copy(lora)).task_type = "SEQ_CLS"
    return lora


def asked_for(
    options: LoraOptions, blueprint: Blueprint, settings: Mapping[str, Any] = {}, revision: str | None = None
) -> Callable[[Any], Any] | None:
    """Returns a function from the bare model to the config of new adapters, if these options ask for any.

    `settings` are further entries of that config.
    """
    if (own := blueprint.adapter) is not None:
        if (
            options.lora_targets
            or options.lora not in (None, own.config.r)
            or any(getattr(own.config, name) != value for name, value in settings.items())
        ):
            raise ShardwrightError(
                f"{blueprint.name} is an adapter of rank {own.config.r}, which goes on as it is; leave out --lora and "
                "its options, or export it with --merge and adapt the result"
            )
        return None
    if options.lora is None and not options.qlora:
        return None

    def make(model: Any) -> Any:
        names, is_pattern, pattern = (options.lora_targets or "").partition("re:")  # which may have commas
        targets = [name.strip() for name in [*names.split(","), is_pattern + pattern] if name.strip()]
        made = config(model, options.lora or QLORA_RANK, targets, **settings)
        made.revision = revision
        return made

    return make


def inject(model: Any, lora: Any) -> Any:
    """Gives the model adapters that have no values yet, and returns peft's wrapper of it."""
    if not isinstance(lora, library().PeftConfig):
        raise ShardwrightError(f"adapter is a {type(lora).__name__}; give a peft.LoraConfig or an adapter's folder")
    peft.verify_config(lora)
    if lora.init_lora_weights not in (True, False, "gaussian"):
        raise ShardwrightError(
            f"init_lora_weights={lora.init_lora_weights!r} needs the whole base; make the peft model yourself, and "
            "pass it to sw.parallelize"
        )
    lora, base = copy.deepcopy(lora), lora.base_model_name_or_path
    lora.inference_mode = False
    if aside := ModelSpec.of(model).towers:  # or peft would adapt their q_proj too, and then miss its weights
        given = lora.exclude_modules or ()
        patterns = [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(name)}" for name in given]
        patterns += [own for own in (rf"{re.escape(name)}(\..*)?" for name in aside) if own not in str(given)]
        lora.exclude_modules = "|".join(patterns)
    try:
        with warnings.catch_warnings(action="ignore"):
            wrapper = library().get_peft_model(model, lora)
    except ValueError as error:
        raise ShardwrightError(f"peft cannot adapt this model ({brief(error)}); choose other --lora-targets") from None
    wrapper.peft_config["default"].base_model_name_or_path = base
    return wrapper.eval()


def describe(model: Any) -> str:
    """Says what peft has adapted, which may differ from what was asked for."""
    layers = {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}
    names = Counter(
        ".".join(
            [name.replace(".base_layer", "").rpartition(".")[2], *filter(None, [getattr(m, "parameter_name", "")])]
        )
        for name, m in layers.items()
    )
    count = sum(p.numel() for name, p in model.named_parameters() if peft.adapter_of(name))
    text = f"LoRA adapts {some((f'{name} ({times})' for name, times in names.items()), 20)}: {count:,} parameters"
    if any(not one.adapters for one in Experts.all_of(ModelSpec.of(model))):
        text += f". The routed experts are not adapted; --lora-targets {DEFAULTS},experts would add them"
    return text


def vocabulary_weights(model: Any, stored: int) -> dict[str, Tensor]:
    """Returns the parameters of the embedding and the head, and after a resize, all others with a row a token."""
    ends = [peft.plain(x) for x in (model.get_input_embeddings(), model.get_output_embeddings()) if x is not None]
    own, tokens = {p for module in ends for p in module.parameters()}, len(ends[0].weight)
    return {
        name: p
        for name, p in model.named_parameters()
        if p in own or (tokens != stored and p.shape[:1] == (tokens,) and not peft.adapter_of(name))
    }


def resized_weights(model: Any, source: Path | None) -> dict[str, Tensor]:
    """Returns `vocabulary_weights`, if the vocabulary has another size than the config in `source` gives."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        config = json.loads((source / "config.json").read_bytes())  # type: ignore[operator]
        if (stored := (config.get("text_config") or config)["vocab_size"]) != model.config.get_text_config().vocab_size:
            return vocabulary_weights(model, stored)
    return {}


def belongs(model: Any, name: str) -> bool:
    """Whether a tensor is saved with the adapters. peft can be told to train the model's own biases too."""
    trains_biases = any(config.bias != "none" for config in peft.configs(model).values())
    is_own = peft.adapter_of(name) is not None or name in getattr(model, REPLACED, ())
    return is_own or (trains_biases and name.endswith(".bias"))


def write_configs(model: Any, folder: Path) -> None:
    """Writes each adapter's adapter_config.json."""
    for name, original in peft.configs(model).items():
        config = copy.copy(original)
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or model.config.name_or_path or None
        config.save_pretrained(str(_home(folder, name)))


def write_weights(tensors: Mapping[str, Tensor], ties: Mapping[str, str], folder: Path, base: dict[str, Any]) -> None:
    """Writes each adapter's file. peft looks for a tied tensor under each of its names."""
    tensors = {**tensors, **{name: tensors[first].clone() for name, first in ties.items() if first in tensors}}
    for adapter in {peft.adapter_of(name) for name in tensors} - {None}:
        own = {peft.stored_name(n): x for n, x in tensors.items() if peft.adapter_of(n) in (adapter, None)}
        (_home(folder, str(adapter)) / "adapter_model.safetensors").write_bytes(save(own, header(base)))


def _home(folder: Path, adapter: str) -> Path:
    return folder if adapter == "default" else folder / adapter
