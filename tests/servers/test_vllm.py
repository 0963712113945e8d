"""Our outputs in a real vLLM, against plain transformers on the same folder."""

import re
from collections import defaultdict

import peft
import pytest
import torch
from transformers import AutoTokenizer

from tests.jobs.quantize.test_quantize import tensors
from tests.servers import plain, vllm
from tests.servers.outputs import NEW_TOKENS, TEXT, documents
from tests.support import online, oracle, tiny

# Limits on the mean gap in a token's log-probability. Both programs in float32 differ by the order of their sums. Most
# of vLLM's kernels take only 16-bit types. An activation that is rounded again turns a last digit into a whole step.
FLOAT32, HALF = 1e-3, 0.05
ADD_TOKENS = "--add-tokens", ",".join(NEW_TOKENS)
EXPERTS = "--lora", 4, "--lora-targets", "all-linear,experts"
# vLLM's CPU build has no kernel for these, or only for processors with AMX.
NEED_A_GPU = [
    *(("llama", scheme) for scheme in ("W8A16", "W8A16_ASYM", "FP8", "FP8_BLOCK", "embedding")),
    *(("llama", scheme) for scheme in ("NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16")),
    ("qwen3_5", "FP8_BLOCK"),
    *(("qwen3_moe", scheme) for scheme in ("W4A16", "FP8", "FP8_DYNAMIC", "MXFP4")),
    ("mixtral", "W8A16"),
    *((name, "W4A16") for name in ("granitemoe", "granitemoehybrid", "gemma4_text", "qwen3_vl_moe")),
    ("qwen3_5_moe", "W4A16"),
    ("qwen3_5_moe", "mixed"),
]


def served(place, folder, ids, **options):
    try:
        return torch.tensor([x for row in vllm.logprobs(place, folder, ids, **options) for x in row])
    except vllm.Refused as refused:
        if "'_C' object has no attribute 'cpu_gemm_wna16'" in str(refused):
            pytest.skip("vLLM's CPU build has its W4A16 kernel only for processors with AVX-512")
        raise


@pytest.mark.parametrize(
    ("name", "scheme", "dtype"),
    [
        ("smol", "W4A16", "float16"),
        ("llama", "W4A16", "bfloat16"),
        ("llama", "W4A16_ASYM", "float16"),
        ("llama", "W4A8", "float16"),
        ("coarse", "W8A8", "float32"),
        ("llama", "FP8_DYNAMIC", "float32"),
        ("llama", "mixed", "float16"),
        ("qwen3_5", "W4A16", "bfloat16"),
    ],
)
def test_a_quantized_model(place, outputs, assert_served, name, scheme, dtype):
    if scheme in ("W8A8", "mixed") and not vllm.multiplies_int8_exactly(place):
        pytest.skip("vLLM's int8 product saturates on this processor, whatever the checkpoint")
    folder, ids = outputs.quantized(name, scheme), documents()
    found = served(place, folder, ids, dtype=dtype)
    assert_served(found, plain.logprobs(folder, ids), plain.logprobs(outputs.base(name), ids), HALF)


def test_a_model_that_was_trained_and_kept_quantized(place, outputs, assert_served):
    folder, ids = outputs.distilled("llama", "W4A16"), documents()
    found, before = served(place, folder, ids, dtype="bfloat16"), outputs.quantized("llama", "W4A16")
    assert_served(found, plain.logprobs(folder, ids), plain.logprobs(before, ids), HALF)


def values_by_part(named):
    """Each block's values and the rest's, sorted, so that fusing and stacking change nothing."""
    parts = defaultdict(list)
    for name, x in named.items():
        if re.search(r"experts\.\d+\.up_proj\.input_scale", name):  # it has one with gate_proj
            continue
        # A fused layer has one shape for its parts. vLLM gives every attention scales, which default to 1.
        # It holds Gemma 4's layer_scalar as a buffer.
        if not re.search(r"_shape$|layer_scalar|\.attn\.[qkv]_(scale|zero_point)$|visual\.", name):
            block = re.search(r"layers\.\d+", name)
            parts[block[0] if block else "the rest"].append(x.double().flatten())
    return {part: torch.cat(values).sort().values for part, values in parts.items()}


@pytest.mark.parametrize(("name", "scheme"), NEED_A_GPU)
def test_the_loader_takes_every_value_and_lacks_none(place, outputs, name, scheme):
    """It stops before a kernel is needed, so it says nothing of what a kernel computes."""
    folder = outputs.quantized(name, scheme)
    loaded, stored = values_by_part(vllm.parameters(place, folder)), values_by_part(tensors(folder))
    assert loaded.keys() == stored.keys()
    assert [part for part in stored if not torch.equal(loaded[part], stored[part])] == []


def test_the_loader_takes_the_scales_of_the_cache(place, outputs):
    """The CPU build truncates to FP8 where transformers rounds, so their log-probabilities cannot be compared."""
    folder = outputs.quantized("llama", "cache")
    loaded, scales = vllm.parameters(place, folder), {key: x for key, x in tensors(folder).items() if "_scale" in key}
    assert len(scales) == 4
    assert all(loaded[key.replace("self_attn", "self_attn.attn")] == x != 1 for key, x in scales.items())


@pytest.mark.parametrize(
    ("name", "options", "dtype", "tolerance"),
    [
        ("smol", (), "float32", FLOAT32),
        ("smol", ("--lora", 8, "--merge", *ADD_TOKENS), "float32", FLOAT32),
        ("qwen3_moe", (), "float32", FLOAT32),
        ("qwen3_5", (), "bfloat16", HALF),
        ("qwen3_5_moe", (), "bfloat16", HALF),
    ],
)
def test_a_fine_tune(place, outputs, assert_served, name, options, dtype, tolerance):
    (folder, _), ids = outputs.trained(name, *options), documents()
    found = served(place, folder, ids, dtype=dtype)
    assert_served(found, plain.logprobs(folder, ids), plain.logprobs(outputs.base(name), ids), tolerance)


def test_a_fine_tune_with_added_tokens(place, outputs, assert_served):
    folder, _ = outputs.trained("smol", *ADD_TOKENS)
    ids = [*documents(), AutoTokenizer.from_pretrained(folder)(TEXT[:80].join(NEW_TOKENS))["input_ids"]]
    assert (ids[2][0], ids[2][-1]) == (49152, 49153)
    found, expected = (
        served(place, folder, ids, dtype="float32", skip_tokenizer_init=False),
        plain.logprobs(folder, ids),
    )
    original = plain.logprobs(outputs.base("smol"), ids[:2])
    assert_served(found[: len(original)], expected[: len(original)], original, FLOAT32)
    assert (found - expected)[len(original) :].abs().mean() < FLOAT32


@pytest.mark.parametrize(
    ("name", "options", "needs", "note"),
    [
        ("smol", ("--lora", 8), {}, None),
        ("llama", ("--lora", 20), {"max_lora_rank": 32}, "need --max-lora-rank 32"),
        ("llama", ("--lora", 16, "--lora-targets", "all-linear,lm_head"), {}, "in some families only"),
        ("qwen3_5", ("--lora", 4), {}, None),
    ],
)
def test_an_adapter_with_what_its_run_said_it_needs(place, outputs, assert_served, name, options, needs, note):
    base, (adapter, log), ids = outputs.base(name), outputs.trained(name, *options), documents()
    assert note in log if note else "vLLM" not in log
    found = served(place, base, ids, adapter=adapter, dtype="bfloat16", **needs)
    assert_served(found, plain.logprobs(base, ids, adapter), plain.logprobs(base, ids), HALF)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe"])
def test_the_loader_takes_an_adapter_on_experts_with_what_its_run_said_it_needs(place, outputs, name):
    """The CPU build runs no adapter on a mixture of experts."""
    adapter, log = outputs.trained(name, *EXPERTS)
    assert "--enable-mixed-moe-lora-format" in log and "is_3d_lora_weight" in log
    vllm.logprobs(place, outputs.base(name), [], adapter, is_3d_lora_weight=True, enable_mixed_moe_lora_format=True)


@pytest.mark.parametrize(
    ("name", "options", "note", "error"),
    [
        ("llama", ("--lora", 4, *ADD_TOKENS), "vLLM will refuse this adapter", "unsupported LoRA weight"),
        ("qwen2", ("--lora", 4, "--lora-targets", "lm_head"), "in some families only", r"but received \['lm_head'"),
        ("llama", ("--lora", 20), "need --max-lora-rank 32", "greater than max_lora_rank"),
        ("qwen3_moe", EXPERTS, "need --enable-mixed-moe-lora-format", "contains fused 3D MoE weights"),
    ],
)
def test_what_a_run_warned_of_is_true(place, outputs, name, options, note, error):
    adapter, log = outputs.trained(name, *options)
    assert note in log
    with pytest.raises(vllm.Refused, match=error):
        vllm.logprobs(place, outputs.base(name), documents(), adapter)


# vLLM's CPU build keeps a packed copy of a tied head, which a reload does not renew.
@pytest.mark.parametrize(
    "options", [{"freeze": ["embed_tokens"]}, {"lora": 8, "learning_rate": 2e-3}], ids=["weights", "adapter"]
)
def test_grpo_samples_on_the_server_with_the_weights_that_it_hands_over(place, tmp_path, options):
    flags = "--dtype float32 --max-model-len 256 --logprobs-mode processed_logprobs".split()
    flags += ["--enable-lora"] * ("lora" in options)
    options = {
        "learning_rate": 1e-4,
        "steps": 3,
        "temperature": 0.8,
        "batch_size": 2,
        "out": tmp_path / "out",
    } | options
    with vllm.serving(place, tiny.SMOL, *flags) as url:
        found = online.seen(tiny.SMOL, sampler=url, reward=online.evenness, **options)
    documents = [episode.documents[0] for group in found.episodes[2].values() for episode in group]

    def gap(weights):
        model = oracle.load(tiny.SMOL)
        if "lora" in options:
            model = peft.PeftModel.from_pretrained(model, tmp_path / "out").base_model.model
        for name, (weight, _) in weights.items():
            model.get_parameter(name).data.copy_(weight)
        gaps = []
        for document in documents:
            ids = torch.tensor(document.ids).long()
            table = (model(ids[None]).logits[0, :-1].detach() / 0.8).log_softmax(-1).gather(1, ids[1:, None])[:, 0]
            gaps.append((table - torch.tensor(document.logprobs[1:]))[document.tokens[1:] >= 0])
        return float(torch.cat(gaps).abs().mean())

    # The third batch was sampled during the second update.
    assert gap(found.updates[1][1]) < FLOAT32 < 10 * FLOAT32 < gap(found.updates[0][1])
