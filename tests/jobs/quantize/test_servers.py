"""What vLLM asks of a quantized model. tests/servers puts the same questions to a real one."""

import json
import re
import shutil

import pytest
import torch
import transformers

import shardwright as sw
from scripts import shrink
from shardwright.families.spec import ModelSpec
from shardwright.jobs.quantize import compressed
from shardwright.jobs.quantize.targets import choose
from tests.jobs.quantize.test_formats import RECIPES, SIZES, written
from tests.jobs.quantize.test_quantize import EVEN, STORED, quantize, rows, tensors
from tests.support import oracle, tiny
from tests.support.equal import assert_close
from tests.support.options import recipe_of

ONE = {"num_hidden_layers": 1}
WIDE = ONE | {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, "head_dim": 64}
WIDE |= {"num_key_value_heads": 2}
GATED = {"layer_types": ["linear_attention"], "linear_num_key_heads": 1, "linear_num_value_heads": 2}
GATED |= ONE | {"linear_key_head_dim": 16, "linear_value_head_dim": 32}


def chosen(config, scheme=None, file=None):
    """From the config alone."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    return choose(ModelSpec.of(model), recipe_of(recipe=file, scheme=scheme), ())


def left_out(targets):
    return {name.rpartition(".")[2] for name in compressed.config(targets)["ignore"]} - {"lm_head"}


@pytest.mark.parametrize("scheme", ["W4A16", "W8A8", "FP8_DYNAMIC", "FP8_BLOCK", "NVFP4"])
@pytest.mark.parametrize("heads", [16, 48, 64])
@pytest.mark.sample
def test_qwen3_5s_gates_are_left_out_in_every_scheme(scheme, heads):
    config = transformers.AutoConfig.for_model("qwen3_5_text", num_hidden_layers=4, linear_num_value_heads=heads)
    assert left_out(chosen(config, scheme)) == {"in_proj_a", "in_proj_b"}


@pytest.mark.parametrize(
    ("family", "sizes", "scheme", "expected"),
    [
        ("llama", WIDE | {"num_key_value_heads": 1}, "W4A16", ""),  # fused with q, a narrow k is wide enough
        ("llama", WIDE | {"num_key_value_heads": 1}, "FP8_BLOCK", "q_proj k_proj v_proj"),
        ("llama", WIDE | {"num_key_value_heads": 1, "head_dim": 24}, "W8A8", "q_proj k_proj v_proj"),
        ("llama", WIDE | {"intermediate_size": 1040}, "W4A16", "down_proj"),
        ("llama", WIDE | {"intermediate_size": 1040}, "FP8_DYNAMIC", ""),
        ("llama", ONE, "W4A16", ""),
        ("jamba", WIDE | {"num_experts": 1, "mamba_dt_rank": 48}, "W4A16", "x_proj dt_proj"),
        ("qwen3_next", WIDE | {"num_experts": 4}, "W4A16", "in_proj_ba gate shared_expert_gate"),
        ("kimi_linear", ONE, "W4A16", ""),  # its narrow b_proj is fused with q, k and v
        ("kimi_linear", ONE, "FP8_BLOCK", "q_proj k_proj v_proj b_proj f_a_proj"),
    ],
)
def test_layers_whose_shapes_fit_no_kernel_are_left_out_with_those_fused_to_them(family, sizes, scheme, expected):
    config = (
        transformers.AutoConfig.for_model(family, **sizes) if family == "kimi_linear" else tiny.config(family, **sizes)
    )
    targets = chosen(config, scheme)
    assert left_out(targets) == set(expected.split())
    assert config.hidden_size < 256 or targets.recipe.groups[0].group_size in (128, "channel")


def test_left_out_layers_are_stored_as_they_were_and_count_in_the_kl(folder_of, tmp_path):
    folder = folder_of("qwen3_5_text", **SIZES | GATED)
    report = quantize(folder, tmp_path, samples=8, held_out=1, method="rtn", shuffle=False)
    before, after = tensors(folder), tensors(tmp_path)
    kept = {key.split(".")[-2] for key, x in before.items() if "proj" in key and key in after and x.equal(after[key])}
    assert kept == {"in_proj_a", "in_proj_b"}
    kl = oracle.divergence(oracle.load(folder), oracle.load_whole(tmp_path), tiny.ids(9, 32)[:1])
    assert_close(report.kl, kl, "KL", floor=1e-7, tolerance=1e-3)


@pytest.mark.parametrize("family", ["mixtral", "llama4_text"])
def test_w4a8_on_experts_is_refused_from_the_config_alone(tmp_path, family):
    tiny.config(family, **EVEN | ONE).save_pretrained(tmp_path / "model")
    with pytest.raises(sw.ShardwrightError, match=r"no kernel for experts in W4A8 .* use W4A16"):
        quantize(tmp_path / "model", tmp_path / "out", scheme="W4A8")
    assert not (tmp_path / "out").exists()


def integers(target, **arguments):
    return {"targets": [target], "weights": {"num_bits": 4, "strategy": "group", "group_size": 8} | arguments}


@pytest.mark.parametrize(
    ("family", "groups", "is_served"),
    [
        ("gpt2", {"a": integers("Linear"), "b": integers("Embedding")}, True),  # it has a table of positions too
        ("llama", {"a": integers("Linear"), "b": integers("model.embed_tokens")}, True),
        ("llama", {"a": integers("Linear"), "b": integers("Embedding", num_bits=8)}, False),
        ("llama", {"b": integers("Embedding", symmetric=False)}, False),
    ],
)
def test_an_embedding_is_named_by_its_class_and_packed(folder_of, tmp_path, caplog, family, groups, is_served):
    folder = folder_of(family, **ONE | (EVEN if family == "llama" else {"n_inner": 48}))
    file, out = written(tmp_path, {"QuantizationModifier": {"config_groups": groups}}), tmp_path / "out"
    report = quantize(folder, out, recipe=file, held_out=1)
    config = json.loads((out / "config.json").read_text())["quantization_config"]
    assert sum("Embedding" in group["targets"] for group in config["config_groups"].values()) == 1
    assert ("transformer.wpe" in config["ignore"]) == (family == "gpt2")
    assert ("will refuse this embedding" in caplog.text) != is_served
    assert not is_served or any(key.endswith(("wte.weight_packed", "tokens.weight_packed")) for key in tensors(out))
    loaded, ids = oracle.load_whole(out), tiny.ids(9, 32)[:1]
    assert_close(report.kl, oracle.divergence(oracle.load(folder), loaded, ids), "KL", floor=1e-7, tolerance=1e-3)
    assert_close(sw.logits(sw.load(out, dtype="float32"), {"input_ids": ids}), loaded(ids).logits, "logits")


def test_qwen3_5_moe_with_its_tower_stays_packed_and_takes_a_mixed_recipe(tmp_path):
    values = next(shrink.configs("qwen3_5_moe"))[1]
    values["text_config"] |= GATED | {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    config = transformers.Qwen3_5MoeConfig.from_dict(values)
    tiny.randomize(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(tmp_path / "model")
    mixed = RECIPES["mixed"] | {"QuantizationModifier": {"scheme": "FP8_DYNAMIC", "targets": ["re:.*linear_attn"]}}
    out, file = tmp_path / "out", written(tmp_path, mixed)
    report = quantize(tmp_path / "model", out, recipe=file, method="rtn", held_out=8)
    stored = json.loads((out / "config.json").read_text())["quantization_config"]
    assert (stored["format"], "dequantize" in stored) == ("mixed-precision", False)
    patterns = [one[3:] for group in stored["config_groups"].values() for one in group["targets"] if one[:3] == "re:"]
    assert any(re.match(one, "language_model.model.layers.0.mlp.experts.0.up_proj") for one in patterns)  # vLLM's name
    kl = oracle.divergence(oracle.load(tmp_path / "model"), oracle.load_whole(out), tiny.ids(9, 32)[:8])
    assert report.kl == pytest.approx(kl, rel=0.02)


def test_progress_in_format_2_goes_on_with_the_layers_that_it_began_with(tmp_path, caplog):
    """The release that wrote it stopped after the first of two blocks, and had quantized the narrow gates."""
    model, progress = STORED / "hybrid-model", STORED / "quantizing-2-hybrid"
    shutil.copytree(progress, tmp_path / ".quantizing")
    report = quantize(model, tmp_path, rows(4), samples=3, held_out=1, resume=True)
    assert "do not fit in_proj_a, in_proj_b); to avoid that, start again with --overwrite" in caplog.text
    finished, result = tensors(progress), tensors(tmp_path)
    assert all(torch.equal(x, result[key]) for key, x in finished.items())
    kl = oracle.divergence(oracle.load(model), oracle.load_whole(tmp_path), tiny.ids(4, 32)[3:])
    assert_close(report.kl, kl, "KL", floor=1e-7, tolerance=1e-3)
