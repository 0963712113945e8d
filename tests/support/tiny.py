"""Tiny models in which nothing divides evenly, and batches for them."""

from functools import cache

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

VOCABULARY = 131
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"

_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 40, "num_hidden_layers": 3, "num_attention_heads": 5}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LLAMA = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 8, "hidden_size": 36, "intermediate_size": 53}
_EXPERTS = {
    "num_experts_per_tok": 2,
    "output_router_logits": True,
    "router_aux_loss_coef": 0.3,
    "hidden_size": 40,
    "intermediate_size": 24,
}
_MIXED = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
FAMILIES = {
    "llama": _LLAMA | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": _LLAMA | {"sliding_window": 4},
    "qwen2": _LLAMA | _MIXED | {"use_sliding_window": True},
    "qwen3": _LLAMA | {"tie_word_embeddings": True},
    "gemma2": _LLAMA
    | _MIXED
    | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gemma3_text": _LLAMA | _MIXED | {"query_pre_attn_scalar": 8},
    "phi3": {"num_attention_heads": 6, "num_key_value_heads": 2, "hidden_size": 48, "intermediate_size": 53},
    "gpt2": {"n_inner": 53, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gpt_neox": {"intermediate_size": 53},
    "opt": {"ffn_dim": 53, "word_embed_proj_dim": 24, "dropout": 0.0},
    "mixtral": _LLAMA | _EXPERTS | {"num_local_experts": 5},
    "qwen3_moe": _LLAMA | _EXPERTS | {"num_experts": 5, "moe_intermediate_size": 24},
    "qwen2_moe": _LLAMA
    | _EXPERTS
    | {"num_experts": 5, "moe_intermediate_size": 24, "shared_expert_intermediate_size": 29},
    "gpt_oss": _LLAMA | _EXPERTS | _MIXED | {"num_local_experts": 5},
    "bloom": {},
    "granite": _LLAMA | {"logits_scaling": 3.0},
    "olmo2": {"num_key_value_heads": 5, "intermediate_size": 53},
    "mamba": {"state_size": 4},
    "hrm_text": {"head_dim": 8, "intermediate_size": 53},
}


def config(family="llama", **overrides):
    return AutoConfig.for_model(family, **(_SIZES | _TOKENS | FAMILIES.get(family, {}) | overrides))


def randomize(made, seed=0):
    """Default initialisation leaves biases at 0, norms at 1 and attention flat, all of which hide faults."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in made.named_parameters():
            noise = torch.randn(parameter.shape, generator=generator)
            if parameter.ndim > 1:
                parameter.copy_(noise * min(0.2, parameter.shape[-1] ** -0.5))
            else:
                parameter.copy_(noise * 0.2 + float(name.endswith("weight")))
    return made


def model(family="llama", seed=0, **overrides):
    return randomize(AutoModelForCausalLM.from_config(config(family, **overrides)), seed).eval()


def ids(rows, length, seed=0):
    return torch.randint(3, VOCABULARY, (rows, length), generator=torch.Generator().manual_seed(seed))


def plain(rows=3, length=17, seed=0):
    return {"input_ids": ids(rows, length, seed)}


def padded(seed=1):
    """Padding on the right, on the left and on both sides, a row of one token, and some labels ignored."""
    tokens, mask = ids(5, 19, seed), torch.zeros(5, 19, dtype=torch.long)
    for row, (start, stop) in enumerate([(0, 19), (0, 7), (11, 19), (3, 12), (4, 5)]):
        mask[row, start:stop] = 1
    return {"input_ids": tokens * mask, "attention_mask": mask, "labels": tokens.masked_fill(tokens % 4 == 0, -100)}


def packed(rows=((5, 8, 3), (1, 13, 2)), seed=2):
    positions = torch.stack([torch.cat([torch.arange(length) for length in row]) for row in rows])
    return {"input_ids": ids(*positions.shape, seed), "position_ids": positions}


def batches():
    return [plain(), padded(), packed()]


@cache
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)
