"""Families whose blocks share tensors, or whose checkpoints are laid out in their own way."""

import json

import pytest
import torch

import shardwright as sw
from tests.jobs.quantize.test_quantize import EVEN, assert_same, quantize, stopped, tensors
from tests.support import oracle, tiny
from tests.support.equal import assert_close

GEMMA_4 = EVEN | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 4,
    "head_dim": 8,
    "global_head_dim": 16,
    "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": tiny.VOCABULARY,
}
GPT_OSS = {"hidden_size": 64, "intermediate_size": 96}
CASES = {
    "shared layers": ("gemma4_text", GEMMA_4, {}),
    "shared layers, corrected": ("gemma4_text", GEMMA_4, {"method": "gptaq", "scheme": "FP8", "offload": "disk"}),
    "gpt-oss": ("gpt_oss", GPT_OSS, {"scheme": "MXFP4A16", "method": "gptaq"}),
    "gpt-oss but its experts": ("gpt_oss", GPT_OSS, {"ignore": "experts"}),
    "Granite but its experts": ("granitemoe", EVEN, {"ignore": "experts"}),
    "joined convolutions": ("olmo_hybrid", EVEN, {}),
    "joined convolutions in FP8": ("olmo_hybrid", EVEN, {"scheme": "FP8_DYNAMIC"}),
}


@pytest.mark.parametrize("case", CASES)
def test_plain_transformers_loads_the_result_and_finds_our_logits(on_ranks, folder_of, tmp_path, case):
    family, sizes, options = CASES[case]
    folder, ids = folder_of(family, **sizes), tiny.ids(9, 32)
    report = on_ranks(2, quantize, folder, tmp_path, samples=8, held_out=1, **options)[0]
    loaded, rounds = oracle.load_whole(tmp_path), "FP8" in options.get("scheme", "")
    kl = oracle.divergence(oracle.load(folder), loaded, ids[8:])
    assert_close(report.kl, kl, "KL", floor=1e-7, tolerance=1e-3)
    if not rounds:
        assert_close(sw.logits(sw.load(tmp_path, dtype="float32"), {"input_ids": ids}), loaded(ids).logits, "logits")


@pytest.mark.parametrize(
    ("family", "sizes", "scheme"), [("gemma4_text", GEMMA_4, None), ("gpt_oss", GPT_OSS, "MXFP4A16")]
)
def test_a_stopped_run_resumes_to_the_same_model(folder_of, tmp_path, family, sizes, scheme):
    folder, how = folder_of(family, **sizes), {"method": "gptq", "scheme": scheme}
    quantize(folder, tmp_path / "whole", **how)
    stopped(folder, tmp_path / "out", **how)
    quantize(folder, tmp_path / "out", **how, resume=True)
    assert_same(tmp_path / "whole", tmp_path / "out")


def test_gpt_oss_is_stored_as_it_is_published_and_solving_beats_rounding(folder_of, tmp_path):
    folder = folder_of("gpt_oss", **GPT_OSS)
    errors = [
        quantize(folder, tmp_path / method, "random", scheme="MXFP4A16", method=method, length=64, held_out=16).kl
        for method in ("rtn", "gptq")
    ]
    assert errors[1] < errors[0]
    stored, prefix = tensors(tmp_path / "gptq"), "model.layers.0.mlp.experts.down_proj"
    assert {key.removeprefix(prefix): (list(x.shape), x.dtype) for key, x in stored.items() if prefix in key} == {
        "_blocks": ([5, 64, 3, 16], torch.uint8),
        "_scales": ([5, 64, 3], torch.uint8),
        "_bias": ([5, 64], torch.float32),
    }
    assert json.loads((tmp_path / "gptq" / "config.json").read_text())["quantization_config"]["quant_method"] == "mxfp4"


@pytest.mark.parametrize(("scheme", "keeps"), [("FP8_DYNAMIC", True), ("W8A16", False)])
def test_joined_tensors_keep_their_keys_or_vllms_refusal_is_warned_of(folder_of, tmp_path, caplog, scheme, keeps):
    folder = folder_of("olmo_hybrid", **EVEN)
    sw.quantize(folder, None, out=tmp_path, scheme=scheme, method="rtn")
    before, after = ({key for key in tensors(one) if "conv1d" in key} for one in (folder, tmp_path))
    assert (before == after, "is not cut or joined" not in caplog.text) == (keeps, keeps)


def test_layers_that_share_tensors_are_not_smoothed(folder_of, tmp_path):
    with pytest.raises(sw.ShardwrightError, match="its layers share tensors; use --method gptq"):
        quantize(folder_of("gemma4_text", **GEMMA_4), tmp_path, method="awq")


STACKED = {
    "granitemoe": EVEN | {"num_local_experts": 3},
    "gemma4_text": GEMMA_4
    | {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "moe_intermediate_size": 32},
    "qwen3_vl_moe": None,
}


@pytest.mark.parametrize("family", STACKED)
@pytest.mark.sample(1)
def test_experts_that_are_published_stacked_are_stored_one_by_one(on_ranks, folder_of, seeing_folder, tmp_path, family):
    """The oracle is the original, with each weight that compressed-tensors unpacks from the result."""
    from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

    def main():
        sw.save(sw.load(out), tmp_path / "plain", dtype="float32")
        return sw.logits(sw.load(out, dtype="float32", trainable=False, packed=True), {"input_ids": ids})

    def unpacked(key):
        codes, scales = unpack_from_int32(stored[f"{key}_packed"], 4, stored[f"{key}_shape"]), stored[f"{key}_scale"]
        return codes * scales.float().repeat_interleave(codes.shape[1] // scales.shape[1], 1)

    folder, out = (
        folder_of(family, **STACKED[family]) if STACKED[family] else seeing_folder("Qwen3VLMoe"),
        tmp_path / "out",
    )
    ids = tiny.ids(9, 32) % 100
    report = on_ranks(2, quantize, folder, out, [{"input_ids": x} for x in ids.tolist()], samples=8, held_out=1)[0]
    model, stored = oracle.load(folder), tensors(out)
    for name, weight in model.named_parameters():
        if weight.ndim == 3 and "experts" in name:
            stack, parts = name.rpartition(".")[0], ["gate", "up"] if "gate_up" in name else ["down"]
            for expert, matrix in enumerate(weight.data):
                matrix.copy_(torch.cat([unpacked(f"{stack}.{expert}.{part}_proj.weight") for part in parts]))
        elif f"{name}_packed" in stored:
            weight.data = unpacked(name)
    assert_close(report.kl, oracle.divergence(oracle.load(folder), model, ids[8:]), "KL", tolerance=1e-3)
    expected = model(ids, use_cache=False).logits
    assert_close(on_ranks(2, main)[0], expected, "logits")
    assert tensors(tmp_path / "plain").keys() == tensors(folder).keys()
    assert_close(oracle.load_whole(tmp_path / "plain")(ids, use_cache=False).logits, expected, "its dequantized save")
