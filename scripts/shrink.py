"""Tiny configs of every family, with each kind of layer that its published models have, and unequal sizes unequal."""

import json
import re

import transformers

from tests.support import tiny

LAYERS = 4
# Whichever of these a config has: (size, step). Of those that match one pattern, the smallest gets the size, and each
# larger one a step more. Windows and thresholds are short, so that they bite.
SIZES = {
    r"(num_attention|num|n|decoder_attention|encoder_attention|swa_num_attention)_heads?": (4, 4),
    r"num_key_value_heads|num_kv_heads|num_global_key_value_heads": (2, 2),
    r"hidden_size|d_model|n_embd|emb_dim|embedding_size|word_embed_proj_dim|attention_hidden_size|lru_width": (64, 64),
    r"(global_|swa_)?head_dim|v_head_dim|d_head|kv_channels": (16, 8),
    r"(kv|q)_lora_rank|hidden_size_per_layer_input|index_head_dim": (16, 8),
    r"qk_(rope|nope)_head_dim|rotary_dim": (8, 8),
    r"mamba_d_state|state_size|ssm_state_size|linear_(key_|value_)?head_dim": (8, 8),
    r".*intermediate_size(_mlp)?|.*ffn_dim|.*ffn_hidden_size|d_inner|n_inner|dff|dim_ff": (48, 8),
    r"num_(hidden_|decoder_)?layers|n_layers?|(de|en)coder_layers": (LAYERS, 0),
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": (4, 0),
    r"linear_num_(key_|value_)?heads": (4, 4),
    r"index_n_heads": (32, 0),  # with few, scores tie at zero, and the choice of tokens depends on the row's length
    r"num_experts_per_tok(en)?|moe_k|moe_topk|top_k_experts": (2, 0),
    r"n_group|num_expert_group|topk_group|n_shared_experts|first_k_dense_replace|n_groups": (1, 0),
    r"(decoder_)?vocab_size(_per_layer_input)?": (tiny.VOCABULARY, 0),
    r"sliding_window(_size)?|attention_window_size|window_size|attention_chunk_size|floor_scale|index_topk": (5, 0),
    r"indexer_budget": (8, 0),
    r"indexer_head_dim": (32, 0),
    r"(mamba_)?chunk_size": (8, 0),
    r"mamba_n_heads|mamba_num_heads": (8, 0),
    r"mamba_d_head|mamba_head_dim": (16, 0),
    r"mamba_d_ssm": (128, 0),
    r"num_kv_shared_layers": (0, 0),
}
# Defaults that are None, and that a model needs or that should be tried.
UNSET = r"num_key_value_heads|sliding_window|num_experts_per_tok|n_(routed|shared)_experts|n_group|topk_group"
TOWER_WIDTHS = "out_hidden_size embed_dim vision_output_dim projector_input_dim projector_output_dim".split()
_DENSE_FIRST = {"mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
_CONVOLUTIONS = {"layer_types": ["conv", "conv", "full_attention", "conv"]}
# Layers that published models have and the default config lacks, by the type of the text model.
PUBLISHED = {
    "bamba": {"attn_layer_indices": [2]},
    "cohere2_moe": _DENSE_FIRST,
    "gemma4_text": {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 24,
        "attention_k_eq_v": True,
        "num_kv_shared_layers": 2,
        "per_layer_config": {layer: {"head_dim": 32, "num_key_value_heads": 1} for layer in (1, 3)},
    },
    "gpt_oss": {"intermediate_size": 96},
    "granitemoehybrid": {"layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"]},
    "inkling_text": _DENSE_FIRST,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 0},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", *["minimax_m3_sparse"] * 3],
        "index_n_heads": 2,
        "index_block_size": 2,
        "index_topk_blocks": 3,
    },
    "qwen2_5_omni_thinker": {"vision_start_token_id": 2},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 2},
}


def shrunk(values, keep=(), unequal=True):
    small, layers = {}, values.get("num_hidden_layers")
    for name, value in values.items():
        pattern = next((pattern for pattern in SIZES if re.fullmatch(pattern, name)), None)
        if name in keep:
            small[name] = value
        elif isinstance(value, dict) and name.endswith("_config"):
            small[name] = shrunk(value, keep, unequal) | ({"depth": 1} if "depth" in value else {})
            if name != "text_config":  # a tower's output is as wide as the text model
                small[name] |= {key: 64 for key in TOWER_WIDTHS if type(value.get(key)) is int}
        elif pattern and type(value) is int:
            smaller = {v for k, v in values.items() if re.fullmatch(pattern, k) and type(v) is int and 0 < v < value}
            small[name] = SIZES[pattern][0] + (SIZES[pattern][1] * len(smaller) if unequal else 0)
        elif value is None and re.fullmatch(UNSET, name):
            small[name] = SIZES[pattern][0]
        elif isinstance(value, list) and len(value) == layers and "token" not in name:
            kinds = list(dict.fromkeys(map(json.dumps, value)))
            small[name] = [json.loads(kind) for kind in (kinds * LAYERS)[:LAYERS]]
        elif name.endswith("_token_id") and type(value) is int and value >= tiny.VOCABULARY:
            small[name] = 0 if "pad" in name else 2
        else:
            small[name] = True if name in ("is_decoder", "use_sliding_window") else value
    sizes = [values.get(name) for name in ("num_attention_heads", "head_dim", "hidden_size")]
    if "kv_lora_rank" in small and "head_dim" not in keep:
        rope, nope = small.get("qk_rope_head_dim", 8), small.get("qk_nope_head_dim", 8)
        small |= {"num_key_value_heads": 4, "head_dim": rope, "qk_head_dim": rope + nope}
    elif unequal and "head_dim" not in keep and all(type(x) is int for x in sizes) and sizes[0] * sizes[1] != sizes[2]:
        small["head_dim"] += 8 if small["num_attention_heads"] * small["head_dim"] == small["hidden_size"] else 0
    if "linear_num_value_heads" in small and "rms_norm_eps" in small:
        # With heads this narrow, a delta rule's output may be near zero. Its norm then turns a change in the last bit
        # of an input into one of 3e-4 in plain transformers' own gradient.
        small["rms_norm_eps"] = 1e-4
    return small | PUBLISHED.get(values.get("model_type"), {})


def configs(family, values=None):
    """(whether unequal sizes stayed so, config values), best first. A family takes the first that transformers runs."""
    values = values or transformers.CONFIG_MAPPING[family]().to_dict()
    heads = {"head_dim", "global_head_dim", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"}
    ways = [
        ((), {}),
        ((), {"head_dim": 16}),
        (heads, {}),
        ((), {"num_heads": 8}),
        ({"num_hidden_layers", "layer_types"}, {}),
    ]
    for unequal in (True, False):
        for keep, extra in ways:
            yield unequal, shrunk(values, keep, unequal) | extra
    for half in (8, 4, 12, 6) if (values.get("text_config") or {}).get("rope_parameters") else ():
        small = shrunk(values)  # rotary frequencies are divided among an image's three axes, to add up to half a head
        rope = small["text_config"]["rope_parameters"] | {"mrope_section": [half - half // 3 * 2, half // 3, half // 3]}
        yield True, small | {"text_config": small["text_config"] | {"rope_parameters": rope}}


def seeing(values, patch, side):
    """Makes a shrunk config's towers take images of `side` patches, and fit each other and the text model."""
    width = (values.get("text_config") or values)["hidden_size"]
    vision, merge = (
        values.get("vision_config") or {},
        (values.get("vision_config") or {}).get("spatial_merge_size") or 2,
    )
    inner = vision.get("hidden_size") or 64
    sizes = {"patch_size": patch, "image_size": patch * side, "output_channels": 16, "mlp_dim": 48}
    sizes |= {"num_position_embeddings": 36, "num_patches": 36, "position_embedding_size": 64}
    sizes |= {"pooling_kernel_size": 2, "mm_embed_dim": 48, "output_proj_dims": 48}
    sizes |= dict.fromkeys(("out_hidden_size", "text_hidden_size"), width)
    for part in (values, *(x for name, x in values.items() if name.endswith("vision_config") and x)):
        for name, size in sizes.items():
            if part.get(name):
                part[name] = [size] * len(part[name]) if isinstance(part[name], list | tuple) else size
    changes = {
        "depth": 2,
        "deepstack_visual_indexes": [0, 1],
        "fullatt_block_indexes": [1],
        "global_attn_indexes": [1],
        "window_size": 2 * merge * patch if "spatial_merge_size" in vision else 2,
    }
    vision |= {name: value for name, value in changes.items() if name in vision}
    outer = {"mm_tokens_per_image": 9, "image_grid_pinpoints": [[patch * side, 2 * patch * side]]}
    outer |= {
        "vision_feature_layers": [-1, -2],
        "projection_hidden_size": inner,
        "insert_layer_id": 1,
        "projector_patch_to_query_dict": {side**2: 7},
    }
    values |= {name: value for name, value in outer.items() if name in values}
    if "pixel_shuffle_ratio" in vision:  # its adapter's widths follow from each other
        vision["intermediate_size"] = 4 * inner
    if "use_bidirectional_attention" in (text := values.get("text_config") or {}) and "per_layer" in str(list(text)):
        text["use_bidirectional_attention"] = "vision"  # as Gemma 4's larger models have it
    return values
