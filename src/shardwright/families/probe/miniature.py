"""The user's own config, at full depth but narrow and with short windows, and random weights."""

import copy
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from shardwright.families import internals
from shardwright.families.classifier import score_layer
from shardwright.families.spec import TOP_K, ModelSpec

VOCABULARY = 64
HEADS = 4
# A length at which the model starts to act differently. Cut short, it shows in a dozen tokens.
THRESHOLDS = re.compile(r"window$|window_size$|attention_chunk_size|floor_scale|index_topk|indexer_budget")
WIDTHS = re.compile(r"intermediate_size(_mlp)?$|ffn_dim$|ffn_hidden_size$|^n_inner$")
INNER_WIDTHS = re.compile(
    r"(kv|q)_lora_rank|linear_(key|value)_head_dim|ssm_state_size|mamba_d_state|(mamba_)?chunk_size"
)
EXPERTS = re.compile(r"num_(local_)?experts|n_routed_experts")
LARGEST_UNCUT = 1 << 28  # values in one parameter
LARGEST_OUTSIDE = 1 << 20  # of the text model. A tower's larger matrices repeat one row


def _cut(config: Any, level: int) -> None:
    """Level 3 cuts all it can. The lower ones are for configs whose sizes depend on each other in other ways."""
    text = config.get_text_config()
    if level == 3:
        _cut_counts(config, text)
    for name, value in list(vars(text).items()):
        if type(value) is int and THRESHOLDS.search(name) and value > 4:
            setattr(text, name, 4)
        elif type(value) is int and WIDTHS.search(name) and value > 48 and level:
            setattr(text, name, 48)
    if getattr(text, "indexer_compress_ratio", 0) > 2:  # so that the budget is still a multiple of it
        text.indexer_compress_ratio = 2
    if level and text.vocab_size > VOCABULARY:
        for part in (config, text):
            for name, value in list(vars(part).items()):
                if "vocab_size" in name and type(value) is int:
                    setattr(part, name, min(value, VOCABULARY))
                elif name == "pad_token_id" and type(value) is int and value >= VOCABULARY:
                    setattr(part, name, 0)
    heads = getattr(text, "num_attention_heads", 0)
    if level >= 2 and type(heads) is int and heads > HEADS:
        # Where it differs by layer, the config refuses to give the one that most layers have.
        kv_heads = vars(text).get("num_key_value_heads") or getattr(text, "num_key_value_heads", None)
        text.hidden_size = text.hidden_size // heads * HEADS
        text.num_attention_heads = HEADS
        if kv_heads:
            text.num_key_value_heads = HEADS if kv_heads == heads else min(kv_heads, 2)


def _cut_counts(config: Any, text: Any) -> None:
    """Of experts, recurrent heads and a tower's layers, which cost a published model's probes most of their time."""
    values = vars(text)
    for name, value in list(values.items()):
        if type(value) is int and value > 32 and INNER_WIDTHS.fullmatch(name):
            setattr(text, name, 16)
        elif type(value) is int and value > 16 and EXPERTS.fullmatch(name):
            setattr(text, name, max(8, 2 * (values.get("n_group") or 1)))
            values.update({key: min(2, values[key]) for key in TOP_K if type(values.get(key)) is int})
    if (keys := values.get("linear_num_key_heads") or 0) > 8:
        text.linear_num_key_heads, text.linear_num_value_heads = 2, 2 * text.linear_num_value_heads // keys
    for tower in (getattr(config, name) for name in config.sub_configs if re.search("vision|audio", name)):
        for name in ("depth", "num_hidden_layers") if tower is not None else ():
            if type(vars(tower).get(name)) is int and vars(tower)[name] > 4:
                setattr(tower, name, 1)


def candidates(model: Any) -> Iterator[tuple[type, Any]]:
    """Yields the model's class with copies of its config, from the one that is cut most to the one cut least."""
    tried = set()
    for level in (3, 2, 1, 0):
        config = copy.deepcopy(model.config)
        try:
            _cut(config, level)
        except Exception:  # a size that this config derives, and will not have set
            continue
        if score_layer(model) is not None:  # without one, it takes no batch
            config.get_text_config().pad_token_id = 0
        if (text := config.to_json_string(use_diff=False)) not in tried:
            tried.add(text)
            yield type(model), config


def build(kind: type, config: Any, seed: int) -> ModelSpec:
    """Builds a model with random weights on the CPU.

    All the parameters are views of one random buffer, so the deepest model costs what its largest matrix does.
    """
    internals.set_attention(config, "eager", towers=True)
    with torch.device("meta"):
        model = kind(config).eval()
    spec = ModelSpec.of(model)
    own = {p for part in (model.get_decoder(), spec.head) for p in part.parameters()}
    largest = max(p.numel() if p in own or p.numel() < LARGEST_OUTSIDE else p.shape[-1] for p in model.parameters())
    if largest > LARGEST_UNCUT:
        raise MemoryError("it cannot be cut small enough")
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randn(largest + 4096, generator=generator, dtype=torch.float32)
    scaled: dict[int, torch.Tensor] = {}

    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    internals.init_buffers(model)
    made: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter not in made:
                start = 16 * (len(made) % 256)
                if parameter.numel() > largest:
                    value = (noise[: parameter.shape[-1]] / 32).expand(parameter.shape)
                elif parameter.ndim < 2:
                    value = noise[start : start + parameter.numel()] / 4 + float(name == "weight")
                else:
                    # Powers of four keep the scaled copies of the buffer few.
                    fan = 0 if isinstance(module, nn.Embedding) else max(parameter.shape[-2:]).bit_length() // 2
                    if fan not in scaled:
                        scaled[fan] = noise / 2**fan
                    value = scaled[fan][start : start + parameter.numel()]
                real = parameter.is_floating_point()
                value = value.view(parameter.shape).data if real else torch.zeros_like(parameter, device="cpu")
                made[parameter] = nn.Parameter(value, requires_grad=real)
            setattr(module, name, made[parameter])
    return spec
