import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwright as sw
from shardwright.weights import files
from shardwright.weights.quantized import matching
from shardwright.weights.quantized.readables import QuantizedWeight
from shardwright.weights.quantized.scheme import Scheme
from tests.support import oracle, quantized, tiny
from tests.support.equal import assert_close, assert_step

EVEN = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
# compressed-tensors rounds these to bfloat16, and we keep the exact product until it is cast.
IN_BFLOAT16 = ("NVFP4", "modelopt nvfp4")


def stored_as(name, folder_of, out, family="llama", **sizes):
    family = "gpt_oss" if name == "mxfp4" else family
    return quantized.store(folder_of(family, **EVEN | sizes), out, *quantized.FORMATS[name])


@pytest.mark.parametrize("name", quantized.FORMATS)
def test_any_slice_is_what_the_formats_own_library_dequantizes(folder_of, tmp_path, name):
    folder, plain = stored_as(name, folder_of, tmp_path)
    expected = load_file(plain / "model.safetensors")
    found = matching.decoded(files.open_tensors([folder / "model.safetensors"]), Scheme.in_folder(folder))
    weights = {key: source for key, source in found.items() if isinstance(source, QuantizedWeight)}
    assert len(weights) == (6 if name == "mxfp4" else 21)
    for key, source in weights.items():
        for box in (files.whole(source.shape), tuple(slice(size // 3 + 1, size - 1) for size in source.shape)):
            ours = files.read(source, box)
            if name in IN_BFLOAT16:
                assert (ours - expected[key][box]).abs().le(ours.abs() * 2**-8).all(), key
            else:  # to the last bit but one, since products of three factors depend on their order
                torch.testing.assert_close(ours, expected[key][box], rtol=2**-22, atol=0)
    loaded = sw.load(folder, dtype="bfloat16", trainable=False).state_dict()
    assert all(torch.equal(loaded[key], files.read(source).bfloat16()) for key, source in weights.items())


@pytest.mark.parametrize(
    ("name", "family", "layout"),
    [("block fp8", "qwen3_moe", "ep=2"), ("mxfp4", "gpt_oss", "tp=2"), ("bitsandbytes nf4", "gpt2", "fsdp=2")],
)
def test_a_quantized_model_trains_and_saves_as_its_dequantized_twin(
    on_ranks, folder_of, tmp_path, name, family, layout
):
    def main(folder, plain, out):
        model = sw.load(folder, layout, "float32")
        assert_step(model, oracle.load(plain), tiny.packed())
        sw.save(model, out)

    folder, plain = stored_as(name, folder_of, tmp_path, family)
    on_ranks(2, main, folder, plain, tmp_path / "out")
    saved, expected = load_file(tmp_path / "out/model.safetensors"), load_file(plain / "model.safetensors")
    assert saved.keys() == expected.keys()
    for key, tensor in saved.items():
        assert_close(tensor, expected[key], key, tolerance=1e-6)
    assert not hasattr(oracle.load_whole(tmp_path / "out").config, "quantization_config")


def test_check_and_quantize_take_a_quantized_model(folder_of, tmp_path):
    folder, plain = stored_as("block fp8", folder_of, tmp_path)
    assert sw.check(folder, mode="correctness", length=16).passed
    for source in (folder, plain):
        sw.quantize(source, out=source / "again", method="rtn", dtype="float32")
    ours, theirs = (oracle.load_whole(source / "again")(tiny.ids(1, 9)).logits for source in (folder, plain))
    assert torch.equal(ours, theirs)


def _without(ending):
    return lambda tensors, config: [tensors.pop(key) for key in list(tensors) if key.endswith(ending)]


def _with(key, tensor):
    return lambda tensors, config: tensors.update({f"model.layers.0.mlp.up_proj.{key}": tensor})


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("block fp8", _without("scale_inv"), "float8_e4m3fn, with no scales"),
        ("modelopt fp8", _without("up_proj.weight_scale"), "up_proj.weight, and it is torch.float8"),
        ("modelopt fp8", _with("pre_quant_scale", torch.ones(64)), "pre_quant_scale"),
        ("block fp8", _with("weight_scale_inv", torch.ones(5, 3)), "scales do not cover"),
        ("W4A16_ASYM", _without("zero_point"), "zero points"),
        ("NVFP4", _without("global_scale"), "lack .*weight_global_scale"),
        ("W8A8", lambda tensors, config: config.pop("quantization_config"), "weight_scale"),
        ("awq", lambda tensors, config: config.pop("quantization_config"), "qweight"),
        ("awq", lambda tensors, config: config["quantization_config"].update(version="gemv"), "only gemm"),
        ("awq", lambda tensors, config: config["quantization_config"].update(quant_method="aqlm"), "by aqlm"),
        ("FP8", lambda tensors, config: config["quantization_config"].update(transform_config={"r": 1}), "rotated"),
    ],
)
def test_what_we_cannot_decode_is_refused_by_its_config_or_its_tensors(folder_of, tmp_path, name, damage, message):
    folder, _ = stored_as(name, folder_of, tmp_path)
    tensors = {key: x.clone() for key, x in load_file(folder / "model.safetensors").items()}
    damage(tensors, config := json.loads((folder / "config.json").read_text()))
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.load(folder)
