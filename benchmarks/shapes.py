"""The shapes of published models, at any depth."""

from transformers import LlamaConfig, Qwen3_5MoeTextConfig

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
QWEN3_5_35B_A3B = {
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
    "vocab_size": 248320,
}


def llama(layers: int, sizes: dict[str, int] = LLAMA_3_8B) -> LlamaConfig:
    return LlamaConfig(**sizes, num_hidden_layers=layers, max_position_embeddings=1 << 20)


def qwen(layers: int, sizes: dict[str, int] = QWEN3_5_35B_A3B) -> Qwen3_5MoeTextConfig:
    """Every fourth layer has attention, and the others the gated delta rule."""
    return Qwen3_5MoeTextConfig(**sizes, num_hidden_layers=layers, max_position_embeddings=1 << 20)
