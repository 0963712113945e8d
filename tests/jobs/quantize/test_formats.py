"""Each format, smoothing and recipes of several modifiers, as plain transformers loads them."""

import json

import pytest
import torch
import yaml
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

import shardwright as sw
from shardwright.config.rounding import Rounding
from shardwright.formats.matrices import Quantized
from shardwright.formats.numbers import FORMATS, Scaling
from tests.jobs.quantize.test_quantize import quantize, rows, tensors
from tests.support import oracle, preferences, tiny
from tests.support.equal import assert_close
from tests.support.options import evaluate

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
MORE = {"qwen2_moe": {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 96}, "phi3": {"head_dim": 16}}
ATTENTION, MLP = "re:.*self_attn.*proj$", "re:.*mlp.*proj$"
INT8 = {"num_bits": 8, "symmetric": False}
RECIPES = {
    "mixed": {
        "QuantizationModifier": {"scheme": "FP8_DYNAMIC", "targets": [ATTENTION]},
        "GPTQModifier": {"scheme": "W4A16", "targets": [MLP]},
    },
    "static": {
        "SmoothQuantModifier": {"smoothing_strength": 0.8},
        "GPTQModifier": {
            "config_groups": {"a": {"weights": INT8 | {"strategy": "channel"}, "input_activations": INT8}}
        },
    },
    "embedding": {
        "QuantizationModifier": {"config_groups": {"a": {"weights": INT8, "targets": ["Linear", "Embedding"]}}},
        "GPTQModifier": {},
    },
    "another embedding": {"GPTQModifier": {"scheme": {"W8A8": ["Linear"], "W8A16": ["Embedding"]}}},
    "cache": {"QuantizationModifier": {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}},
}


@pytest.fixture
def model_of(folder_of):
    return lambda family="llama": folder_of(family, **SIZES | MORE.get(family, {}))


def written(tmp_path, modifiers):
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump({"stage": {"modifiers": modifiers}}, sort_keys=False))
    return tmp_path / "recipe.yaml"


def scored(folder, against, file, layout):
    return evaluate(folder, file, layout=layout, dtype="float32", length=32, against=against).kl


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        ("llama", "fsdp", {"scheme": "FP8", "kv_cache": "fp8"}),
        ("llama", "ring", {"scheme": "FP8_DYNAMIC"}),
        ("llama", "pp", {"scheme": "FP8_BLOCK", "group_size": 32}),
        ("gemma2", "ulysses", {"scheme": "W8A8", "method": "gptaq"}),
        ("phi3", "ddp", {"scheme": "W4A8"}),
        ("llama", "fsdp", {"scheme": "NVFP4"}),
        ("llama", "tp", {"scheme": "NVFP4A16", "method": "awq"}),
        ("llama", "fsdp", {"scheme": "MXFP4"}),
        ("qwen2_moe", "ep=2", {"scheme": "FP8_DYNAMIC"}),
        ("qwen2_moe", "fsdp", {"scheme": "MXFP4A16", "method": "gptaq"}),
        ("qwen2_moe", "fsdp", {"recipe": "mixed"}),
        *(("llama", "fsdp", {"recipe": name}) for name in RECIPES),
    ],
)
@pytest.mark.sample(4)
def test_transformers_the_report_and_eval_find_one_divergence(on_ranks, model_of, tmp_path, family, layout, options):
    folder, out = model_of(family), tmp_path / "out"
    if "recipe" in options:
        options = {"recipe": written(tmp_path, RECIPES[options["recipe"]])}
    report = on_ranks(2, quantize, folder, out, rows(72), samples=8, held_out=64, **options)[0]
    expected = oracle.divergence(oracle.load(folder), oracle.load_decoded(out), tiny.ids(72, 32)[8:])
    file = preferences.written(tmp_path / "rows.jsonl", rows(72)[8:])
    assert 0 < expected < 0.1
    # A last digit decides how a few activations are rounded, which moves the result by more than that digit.
    assert_close(report.kl, expected, "the report's KL", tolerance=0.02, floor=0)
    assert_close(on_ranks(2, scored, out, folder, file, layout)[0], expected, "eval's KL", tolerance=0.02, floor=0)


def test_eval_rounds_activations_whose_channels_tp_has_split(on_ranks, model_of, tmp_path):
    sw.quantize(model_of(), out=tmp_path, scheme="FP8_DYNAMIC", method="rtn")
    split, whole = (on_ranks(2, scored, tmp_path, model_of(), "random", layout)[0] for layout in ("tp", "fsdp"))
    assert split == pytest.approx(whole, rel=0.02)


@pytest.mark.parametrize(("scheme", "scale"), [("NVFP4", "global_scale"), ("FP8", "scale")])
def test_layers_that_a_server_fuses_share_their_scales(model_of, tmp_path, scheme, scale):
    with pytest.raises(sw.ShardwrightError, match="cannot write its own samples"):
        sw.quantize(model_of(), out=tmp_path, scheme=scheme, method="rtn")
    quantize(model_of(), tmp_path, scheme=scheme, method="rtn")
    stored = tensors(tmp_path)
    for kind in ("weight", "input"):
        q, k, v, o = (stored[f"model.layers.1.self_attn.{part}_proj.{kind}_{scale}"].item() for part in "qkvo")
        assert q == k == v != o


@pytest.mark.parametrize(
    ("family", "producers"),
    [
        ("llama", "input_layernorm v_proj post_attention_layernorm up_proj"),
        ("gemma2", "input_layernorm v_proj pre_feedforward_layernorm up_proj"),
        ("phi3", "input_layernorm qkv_proj post_attention_layernorm gate_up_proj"),
        ("qwen2_moe", "input_layernorm v_proj post_attention_layernorm up_proj"),
        ("olmo2", "v_proj up_proj"),
    ],
)
def test_smoothing_finds_what_feeds_each_layer_and_keeps_the_function(model_of, tmp_path, caplog, family, producers):
    modifiers = {"SmoothQuantModifier": {}, "QuantizationModifier": {"scheme": "W8A16"}}
    report = quantize(model_of(family), tmp_path / "out", recipe=written(tmp_path, modifiers), held_out=1, group_size=8)
    (said,) = (message for message in caplog.messages if message.startswith("scales were moved"))
    assert set(said.partition(": ")[2].split(", ")) == set(producers.split())
    before, after = (oracle.load(one)(tiny.ids(4, 32)).logits for one in (model_of(family), tmp_path / "out"))
    assert ((after - before).norm(dim=2) / before.norm(dim=2)).median() < 0.02  # which is the rounding to 8 bits
    assert report.method == "smoothquant+rtn"


@pytest.mark.parametrize(("modifier", "scheme"), [("AWQModifier", "W4A16"), ("SmoothQuantModifier", "W8A8")])
def test_smoothing_lowers_the_error_where_channels_stand_out(tmp_path, modifier, scheme):
    model, found = tiny.model(**SIZES), []
    for name, weight in model.named_parameters():
        if "layernorm" in name:
            weight.data[::16] *= 12
        elif name.endswith(tuple(f"{part}_proj.weight" for part in ("q", "k", "v", "gate", "up"))):
            weight.data[:, ::16] /= 12
    model.save_pretrained(tmp_path / "model")
    for steps in ({}, {modifier: {}}):
        file = written(tmp_path, steps | {"QuantizationModifier": {"scheme": scheme}})
        quantize(tmp_path / "model", tmp_path / "out", recipe=file, overwrite=True)
        found.append(oracle.divergence(model, oracle.load(tmp_path / "out"), tiny.ids(8, 32, 5)))
    assert found[1] < 0.5 * found[0]


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"ignore": "k_proj"}, "fuses q_proj, k_proj, v_proj of model.layers.0.self_attn"),
        ({"group_size": 16}, "lack integers in groups of 16"),
        ({"scheme": "FP8_BLOCK", "group_size": 32}, "lack blocks other than 128"),
        ({"ignore": "down_proj"}, None),
    ],
)
def test_what_vllm_would_refuse_is_warned_of(model_of, tmp_path, caplog, options, warning):
    sw.quantize(model_of(), out=tmp_path, method="rtn", **options)
    assert [warning in message for message in caplog.messages if "vLLM" in message] == [True] * bool(warning)


def test_a_mixed_config_names_each_groups_layers_and_format(model_of, tmp_path):
    quantize(model_of(), tmp_path / "out", recipe=written(tmp_path, RECIPES["mixed"]))
    config = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    found = {group["format"]: len(group["targets"]) for group in config["config_groups"].values()}
    assert (config["format"], found) == ("mixed-precision", {"float-quantized": 12, "pack-quantized": 9})
    assert tensors(tmp_path / "out")["model.layers.0.self_attn.q_proj.weight"].dtype == torch.float8_e4m3fn


@pytest.mark.parametrize("scheme", ["W4A16", "FP8_DYNAMIC"])
def test_llama_4s_experts_are_stored_one_by_one_and_read_back_by_slices(on_ranks, folder_of, tmp_path, scheme):
    def main():
        return sw.logits(sw.load(tmp_path, "fsdp", "float32", trainable=False), tiny.plain())

    folder = folder_of("llama4_text", **SIZES, intermediate_size_mlp=96, num_local_experts=3, attention_chunk_size=8)
    report = on_ranks(2, quantize, folder, tmp_path, rows(72), samples=8, held_out=64, scheme=scheme)[0]
    loaded = oracle.load_whole(tmp_path)
    assert "model.layers.0.feed_forward.experts.2.up_proj.weight_scale" in tensors(tmp_path)
    assert 0 < report.kl < 0.2
    assert report.kl == pytest.approx(oracle.divergence(oracle.load(folder), loaded, tiny.ids(72, 32)[8:]), rel=0.02)
    if scheme == "W4A16":
        assert_close(on_ranks(2, main)[0], loaded(**tiny.plain(), use_cache=False).logits, "logits")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("shape", [(16, 64), (5, 21), (1, 3)])
def test_integers_are_packed_as_compressed_tensors_packs_them(bits, shape):
    generator, half = torch.Generator().manual_seed(0), 2 ** (bits - 1)
    codes, zeros = (
        torch.randint(-half, half, (shape[0], n), generator=generator).to(torch.int8) for n in (shape[1], 3)
    )
    scaling = Scaling(Rounding(bits, symmetric=False), torch.float32)
    matrix = Quantized(FORMATS[f"int{bits}_asym"].encode(codes), torch.ones(zeros.shape), zeros, scaling)
    found = matrix.tensors("w", "pack-quantized")
    assert torch.equal(found["w_packed"], pack_to_int32(codes, bits))
    assert torch.equal(found["w_zero_point"], pack_to_int32(zeros, bits, packed_dim=0))
