"""Every private name of transformers that we rely on. tests/families/test_internals.py keeps others from using any."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import date, datetime
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping as conversion_rules
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)
from transformers.image_utils import load_image
from transformers.initialization import guard_torch_init_functions
from transformers.integrations import hub_kernels
from transformers.modeling_outputs import CausalLMOutput
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION
from transformers.utils import chat_template_utils

from shardwright.runtime.patching import replace_attributes

LINEAR = nn.Linear | Conv1D


def attention_name(config: Any) -> str:
    """Returns the attention implementation that a config names."""
    return config._attn_implementation


def set_attention(config: Any, name: str, towers: bool = False) -> None:
    """Sets a config's attention implementation, and with `towers` that of its sub-configs too."""
    config._attn_implementation = name if towers else {"": name}


def from_config(kind: Any, config: Any, **options: Any) -> Any:
    """Builds a model of this class from a config, with no checkpoint."""
    return kind._from_config(config, **options)


def init_weights(model: Any, module: nn.Module) -> None:
    """Initializes one module as its model's class does."""
    model._init_weights(module)


def init_buffers(model: Any) -> None:
    """Initializes buffers as `from_pretrained` does. It skips parameters, whose initializers are slow even on meta."""
    for parameter in model.parameters():
        parameter._is_hf_initialized = True
    model.initialize_weights()


def needs_float32(model: Any, name: str) -> bool:
    """Returns whether the family computes this parameter in float32, whatever the model's type."""
    return any(part in name for part in getattr(model, "_keep_in_fp32_modules_strict", None) or ())


def loads_in_float32(model: Any, name: str, dtype: torch.dtype) -> bool:
    """Returns whether `from_pretrained` keeps this parameter in float32 when it is asked for `dtype`."""
    return any(part in name for part in model._get_dtype_plan(dtype))


def ignored_keys(model: Any, kind: str) -> list[str]:
    """Returns the patterns of the "missing" or "unexpected" keys that do not matter."""
    return list(getattr(model, f"_keys_to_ignore_on_load_{kind}", None) or ())


def set_conversions(model: Any, rules: list[Any] | None) -> None:
    """Sets the rules that the model's checkpoint was read by, which saving reverts. None means the usual ones."""
    model._weight_conversions = rules


def keeping_conversions(model: Any) -> AbstractContextManager[Any]:
    """Returns a context that restores the model's conversion rules when it is left."""
    return replace_attributes(model, _weight_conversions=getattr(model, "_weight_conversions", None))


def usual_conversions(model: Any) -> list[Any]:
    """Returns the rules that saving reverts for a model that was not read from a checkpoint."""
    return [rule for rule in conversion_rules(model, add_legacy=False) if not isinstance(rule, PrefixChange)]


def conversions(model: Any) -> list[Any]:
    """Returns the rules that saving reverts."""
    used = getattr(model, "_weight_conversions", None)
    return usual_conversions(model) if used is None else used


def converts_keys(model: Any) -> bool:
    """Returns whether the model's tensors have other names or shapes in its checkpoint."""
    used = getattr(model, "_weight_conversions", None)
    return bool(conversion_rules(model, add_legacy=False) if used is None else used)


def router_recorders(model: Any) -> list[Any]:
    """Returns the classes, or recorders of classes, whose outputs hold the routers' logits."""
    found = (getattr(model.get_decoder(), "_can_record_outputs", None) or {}).get("router_logits", [])
    return found if isinstance(found, list) else [found]


def expert_activation(experts: Any) -> Callable[[Tensor], Tensor]:
    """Returns the function between an expert's two matrices, with its gate if it has one."""
    return experts._apply_gate if experts.has_gate else experts.act_fn


def has_default_experts(experts: Any) -> bool:
    """Returns whether the config names none of the experts' implementations that a user installs and asks for."""
    return experts.config._experts_implementation in (None, "auto", "grouped_mm", "eager")


def has_experts_interface(module: nn.Module) -> bool:
    """Returns whether a module's forward is that of transformers' experts interface.

    `use_experts_implementation` wraps the class's forward, which a subclass may have replaced.
    """
    return (
        hasattr(module, "is_transposed")
        and hasattr(module, "has_gate")
        and hasattr(type(module).forward, "__wrapped__")
    )


def post_expert_norm(experts: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Returns the norm that follows each expert, if there is one."""
    return experts._apply_post_expert_norm if getattr(experts, "has_post_expert_norm", False) else None


def without_gpu_kernels() -> AbstractContextManager[Any]:
    """Returns a context in which models run their PyTorch code, and no GPU package's kernels.

    Below 5.25, `fla`, `causal_conv1d` and `mamba_ssm` are called even on the CPU, except during an export.
    """
    return replace_attributes(hub_kernels, is_torchdynamo_exporting=lambda: True)


def templates_dated(day: date) -> AbstractContextManager[Any]:
    """Returns a context in which a chat template's `strftime_now` gives this day, so tokens stay past midnight."""
    clock = SimpleNamespace(now=lambda: datetime(day.year, day.month, day.day))
    return replace_attributes(chat_template_utils, datetime=clock)


def set_stop_tokens(generation: Any, ids: list[int]) -> None:
    """Sets the tokens at which generation stops, and marks the generation config as the user's.

    A generation config that came from a model's config is otherwise made again from it.
    """
    generation.eos_token_id, generation._from_model_config = ids, False


def render_with_nulls(messages: list[dict[str, Any]], options: dict[str, Any]) -> str:
    """Renders a chat with its template, keeping contents that are null.

    `apply_chat_template` leaves out a null content, which is how DeepSeek-R1's templates know a tool call.
    """
    return chat_template_utils.render_jinja_template([messages], **options)[0][0]


def encodes_by_its_backend(tokenizer: Any) -> bool:
    """Whether calling the tokenizer does no more to a text than its Rust backend does."""
    plain = transformers.PreTrainedTokenizerFast
    return all(getattr(type(tokenizer), name, None) is getattr(plain, name) for name in ("__call__", "_encode_plus"))


def separate_experts(model: nn.Module) -> dict[str, Any]:
    """Returns the experts that transformers loads from compressed-tensors as lists of MLPs, with each list's class."""
    found = {
        name: MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__) for name, module in model.named_modules()
    }
    return {
        name: patch["module_name"]
        for name, patch in found.items()
        if patch and "compressed-tensors" in patch["quantization_methods"]  # type: ignore[operator]
    }


def tool_schema(function: Callable[..., Any]) -> dict[str, Any]:
    """Describes a function to a model, from its type hints and its docstring."""
    return chat_template_utils.get_json_schema(function)


def processor_without_video(folder: Path, trust_remote_code: bool) -> Any:
    """Loads a model's processor, but for its part for video, which would need torchvision."""
    from transformers import processing_utils

    loaders, nothing = processing_utils.MODALITY_TO_AUTOPROCESSOR_MAPPING, SimpleNamespace(from_pretrained=_none)
    others = {name: nothing if name == "video_processor" else loaders[name] for name in loaders.keys()}  # noqa: SIM118
    with (
        replace_attributes(processing_utils, MODALITY_TO_AUTOPROCESSOR_MAPPING=others),
        replace_attributes(processing_utils.ProcessorMixin, check_argument_for_proper_class=_none),
    ):
        return transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=trust_remote_code)


def _none(*args: Any, **kwargs: Any) -> None:
    return None
