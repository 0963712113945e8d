import json
import shutil
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwright as sw
from shardwright.config.data import InMemory
from shardwright.config.quantize import QuantizeOptions
from shardwright.config.recipe import Recipe
from shardwright.families.spec import ModelSpec
from shardwright.jobs.quantize import budget, moments, run, stages
from shardwright.jobs.quantize.stack import Stack
from shardwright.jobs.quantize.targets import choose
from shardwright.runtime import devices
from tests.support import cli, oracle, tiny
from tests.support.equal import assert_close
from tests.support.memory import tensor_peak

STORED = Path(__file__).parents[2] / "stored"
EVEN = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 6, "num_key_value_heads": 2}
SIZES = {
    "gpt2": {"hidden_size": 48, "n_inner": 80, "num_attention_heads": 6},
    "opt": {"hidden_size": 48, "ffn_dim": 80, "num_attention_heads": 6},
    "bloom": {"hidden_size": 48, "num_attention_heads": 6},
    "falcon": {"hidden_size": 48, "num_attention_heads": 6},
}


@pytest.fixture
def model_of(folder_of):
    return lambda family="llama", **more: folder_of(family, **SIZES.get(family, EVEN) | more)


def rows(count=9, length=32):
    return [{"input_ids": row.tolist()} for row in tiny.ids(count, length)]


def quantize(folder, out, data=None, **options):
    return sw.quantize(folder, data or rows(), out=out, **{"dtype": "float32", "shuffle": False} | options)


def tensors(folder):
    return {key: x for file in Path(folder).glob("*.safetensors") for key, x in load_file(file).items()}


def assert_same(a, b):
    a, b = tensors(a), tensors(b)
    assert a.keys() == b.keys()
    assert [key for key in a if not torch.equal(a[key], b[key])] == []


FAMILIES = [
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3_text",
    "phi3",
    "gpt2",
    "gpt_neox",
    "opt",
    "bloom",
    "mixtral",
    "qwen3_moe",
]


@pytest.mark.parametrize(
    ("family", "options"),
    [(family, {}) for family in [*FAMILIES, "falcon"]]
    + [
        ("llama", {"scheme": scheme, "group_size": size})
        for scheme in ("W4A16_ASYM", "W8A16")
        for size in (8, "channel")
    ]
    + [(family, {"method": "gptaq"}) for family in ("gemma2", "gpt2", "mixtral")]
    + [("gpt2", {"scheme": "W4A16_ASYM"}), ("llama", {"ignore": ["re:.*down_proj", "layers.1"]})],
)
@pytest.mark.sample(5)
def test_plain_transformers_loads_the_result_and_finds_our_logits(on_ranks, model_of, tmp_path, family, options):
    folder, ids = model_of(family), tiny.ids(9, 32)
    report = on_ranks(2, quantize, folder, tmp_path, samples=8, held_out=1, **options)[0]
    original, loaded = oracle.load(folder), oracle.load_whole(tmp_path)
    assert_close(report.kl, oracle.divergence(original, loaded, ids[8:]), "KL", floor=1e-7, tolerance=1e-3)
    ours = sw.logits(sw.load(tmp_path, dtype="float32", trainable=False), {"input_ids": ids})
    assert_close(ours, loaded(ids).logits, "logits")
    assert report.bytes_after < report.bytes_before


def test_calibration_beats_rounding_and_gptaq_beats_gptq(model_of, tmp_path):
    original, ids = oracle.load(model_of()), tiny.ids(40, 32)
    found = []
    for method in ("rtn", "gptq", "gptaq"):
        quantize(model_of(), tmp_path / method, rows(32), method=method)
        found.append(oracle.divergence(original, oracle.load(tmp_path / method), ids[32:]))
    assert found == sorted(set(found), reverse=True)


def test_keys_are_rounded_for_the_queries_that_meet_them(tmp_path, monkeypatch):
    """Like Pythia's, these queries have a large bias, along which the keys do not vary. 8 rows of a head rotate."""
    model, ids = tiny.model("gpt_neox", hidden_size=64, intermediate_size=64, num_attention_heads=2), tiny.ids(40, 32)
    for layer in (block.attention.query_key_value for block in model.gpt_neox.layers):
        layer.bias.data.view(2, 3, 32)[:, 0, 8:] = 30
        keys = layer.weight.data.view(2, 3, 32, 64)[:, 1, 8:]
        keys -= keys.mean(1, True)
    quantize(model, tmp_path / "staged", rows(32), ignore="re:.*dense.*")
    monkeypatch.setattr(stages, "suit", lambda _: False)
    quantize(model, tmp_path / "plain", rows(32), ignore="re:.*dense.*")
    found = [oracle.divergence(model, oracle.load(tmp_path / name), ids[32:]) for name in ("staged", "plain")]
    assert found[0] < 0.6 * found[1]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_massive_activation_does_not_bend_later_layers(tmp_path, monkeypatch, dtype):
    """As in SmolLM2, one neuron fires on the first token alone, and gives its stream a norm of tens of thousands."""
    model, ids = tiny.model(**EVEN, num_hidden_layers=4), tiny.ids(40, 32).clamp(min=4)
    ids[:, 0] = 3
    table, first = model.model.embed_tokens.weight.data, model.model.layers[0]
    table[:, 0], table[3, 0], first.self_attn.o_proj.weight.data[0] = 0, table[3].norm(), 0
    for layer in (first.mlp.gate_proj, first.mlp.up_proj):
        layer.weight.data[0], layer.weight.data[0, 0] = 0, 1000
    data = [{"input_ids": row} for row in ids[:32].tolist()]
    quantize(model.bfloat16(), tmp_path / "spared", data, dtype=dtype)
    monkeypatch.setattr(moments, "MASSIVE", float("inf"))
    quantize(model, tmp_path / "all", data, dtype=dtype)
    found = [oracle.divergence(model.float(), oracle.load(tmp_path / name), ids[32:]) for name in ("spared", "all")]
    assert found[0] < 0.2 * found[1]


def test_a_token_is_massive_beside_those_of_its_own_sample():
    original = torch.tensor([900.0, 1, 2, 40, 50, 60]).view(1, 6, 1)
    assert moments.missing_from(original - 0.5, original, [3, 3]).flatten().tolist() == [0, *[0.5] * 5]


@pytest.mark.parametrize(
    ("stored", "computed"), [("bfloat16", "bfloat16"), ("float16", "float32"), ("float32", "float32")]
)
def test_by_default_a_model_is_calibrated_with_all_its_digits(tmp_path, monkeypatch, stored, computed):
    monkeypatch.setattr(devices, "fast_dtype", lambda _: torch.bfloat16)
    model = tiny.model(**EVEN).to(getattr(torch, stored))
    quantize(model, tmp_path / "live", dtype=None)
    model.save_pretrained(tmp_path / "source")
    quantize(tmp_path / "source", tmp_path / "default", dtype=None)
    quantize(tmp_path / "source", tmp_path / "asked", dtype=computed)
    assert_same(tmp_path / "default", tmp_path / "asked")
    assert_same(tmp_path / "live", tmp_path / "asked")


@pytest.mark.parametrize(("ranks", "samples"), [(2, 5), (3, 5), (4, 2)])
def test_any_rank_count_picks_the_same_samples_and_is_as_good(on_ranks, model_of, tmp_path, ranks, samples):
    options = {"samples": samples, "held_out": 2, "shuffle": True, "seed": 3}
    alone = quantize(model_of(), tmp_path / "one", **options)
    report = on_ranks(ranks, quantize, model_of(), tmp_path / "many", **options)[0]
    assert [layer.error for layer in report.layers[:4]] == pytest.approx([x.error for x in alone.layers[:4]], rel=1e-3)
    assert report.kl == pytest.approx(alone.kl, rel=0.1)


def test_samples_of_4_and_31_tokens_count_35_and_each_layer_sees_the_quantized_ones_before_it(model_of, tmp_path):
    data = [{"input_ids": row} for row in (tiny.ids(1, 4)[0].tolist(), tiny.ids(1, 31, 1)[0].tolist())]
    for family in ("gemma2", "bloom"):
        report = quantize(model_of(family), tmp_path / family, data)
        assert {layer.tokens for layer in report.layers} == {35}
        original, loaded, inputs = oracle.load(model_of(family)), oracle.load(tmp_path / family), []
        name = report.layers[-1].name
        loaded.get_submodule(name).register_forward_pre_hook(lambda _, args, kept=inputs: kept.append(args[0][0]))
        for row in data:
            loaded(torch.tensor([row["input_ids"]]))
        x = torch.cat(inputs)
        change = loaded.get_submodule(name)(x) - original.get_submodule(name)(x)
        assert report.layers[-1].error == pytest.approx(change.square().mean().sqrt().item(), rel=1e-2)


def test_an_expert_with_no_token_or_with_tokens_on_one_rank_is_finite_and_reported(on_ranks, model_of, tmp_path):
    data = [{"input_ids": [5, 5]}, {"input_ids": [7, 7]}]
    report = on_ranks(2, quantize, model_of("mixtral"), tmp_path, data)[0]
    counts = {layer.tokens: layer for layer in report.layers if "experts" in layer.name}
    assert (counts[0].method, counts[0].note, counts[2].method) == ("rtn", "it saw no token", "gptq")
    assert oracle.load_whole(tmp_path)(tiny.ids(4, 30)).logits.isfinite().all()


def test_the_files_are_what_vllms_loader_reads(tmp_path):
    """The shapes are those of CompressedTensorsWNA16.create_weights, and the keys those that its config reads."""
    source = tiny.model(**EVEN).bfloat16()
    source.model.norm.float()
    source.save_pretrained(tmp_path / "source")
    quantize(tmp_path / "source", tmp_path / "out", scheme="W4A16_ASYM")
    before, after, layer = tensors(tmp_path / "source"), tensors(tmp_path / "out"), "model.layers.1.mlp.up_proj.weight"
    assert {key.removeprefix(layer): (list(x.shape), x.dtype) for key, x in after.items() if layer in key} == {
        "_packed": ([80, 6], torch.int32),
        "_scale": ([80, 3], torch.bfloat16),
        "_zero_point": ([10, 3], torch.int32),
        "_shape": ([2], torch.int64),
    }
    untouched = [key for key in before if not key.endswith("proj.weight")]
    assert all(after[key].dtype == before[key].dtype and torch.equal(after[key], before[key]) for key in untouched)
    config = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    assert (config["quant_method"], config["format"], config["ignore"]) == (
        "compressed-tensors",
        "pack-quantized",
        ["lm_head"],
    )
    (group,) = config["config_groups"].values()
    assert group["targets"] == ["Linear"]
    assert (
        group["weights"].items() >= {"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 16}.items()
    )


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        (
            "llama",
            {"group_size": 32},
            "32 does not divide the 48 columns of model.layers.0.self_attn.q_proj; use 16 or 8",
        ),
        ("llama", {"ignore": "re:.*"}, "no layer of llama is left"),
        ("llama", {"ignore": "dwon_proj"}, "matches no layer"),
        ("llama", {"ignore": "re:("}, "not a regular expression"),
        ("llama", {"scheme": "FP7"}, "we lack the scheme FP7"),
        ("llama", {"scheme": "FP8_BLOCK"}, "use --group-size 16 or the scheme FP8_DYNAMIC"),
        ("llama", {"scheme": "NVFP4", "group_size": 8}, "NVFP4 has no group size 8"),
        ("llama", {"kv_cache": "int8"}, "use fp8"),
        ("mixtral", {"scheme": "NVFP4"}, "experts have a global scale"),
        ("mixtral", {"scheme": "W4A16_ASYM"}, "experts have zero points"),
        ("gpt_oss", {}, "use --scheme MXFP4A16"),
        ("granitemoe", {"scheme": "NVFP4"}, "experts have a global scale"),
    ],
)
def test_a_mistake_is_refused_from_the_config_alone(tmp_path, family, options, message):
    tiny.config(family, **EVEN).save_pretrained(tmp_path / "model")
    with pytest.raises(sw.ShardwrightError, match=message):
        quantize(tmp_path / "model", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def stopped(folder, out, method, scheme=None, kv_cache=None):
    def stop(done, total, status):
        if done == 2:
            raise KeyboardInterrupt

    how = {"method": method, "scheme": scheme, "kv_cache": kv_cache}
    settings = QuantizeOptions(model=folder, data=InMemory(rows()), out=out, shuffle=False, dtype="float32", **how)
    with pytest.raises(KeyboardInterrupt):
        run.quantize(settings, stop)


@pytest.mark.parametrize(
    ("family", "how"),
    [
        ("llama", {"method": "gptaq"}),
        ("mixtral", {"method": "gptq"}),
        ("gpt2", {"method": "gptq"}),
        ("llama", {"method": "awq", "scheme": "NVFP4", "kv_cache": "fp8"}),
    ],
)
def test_a_stopped_run_resumes_to_the_same_model(model_of, tmp_path, family, how):
    quantize(model_of(family), tmp_path / "whole", **how)
    stopped(model_of(family), tmp_path / "out", **how)
    for options, message in [({}, "pass --resume"), ({"resume": True, "samples": 3}, "has other samples")]:
        with pytest.raises(sw.ShardwrightError, match=message):
            quantize(model_of(family), tmp_path / "out", **how, **options)
    quantize(model_of(family), tmp_path / "out", **how, resume=True)
    assert_same(tmp_path / "whole", tmp_path / "out")


@pytest.mark.parametrize("version", [1, 2, 3])
def test_progress_of_each_format_resumes(tmp_path, version):
    shutil.copytree(stored := STORED / f"quantizing-{version}", tmp_path / ".quantizing")
    assert len(quantize(STORED / "model", tmp_path, rows(4), resume=True).layers) == 14
    finished, result = tensors(stored), tensors(tmp_path)
    assert finished and all(torch.equal(x, result[key]) for key, x in finished.items())
    oracle.load_whole(tmp_path)


def test_progress_in_format_1_resumes_on_three_ranks_and_damage_is_named(on_ranks, tmp_path):
    for name in ("out", "damaged", "chats"):
        shutil.copytree(STORED / "quantizing-1", tmp_path / name / ".quantizing")
    report = on_ranks(3, quantize, STORED / "model", tmp_path / "out", rows(4), resume=True)[0]
    assert len(report.layers) == 14
    finished, result = tensors(STORED / "quantizing-1"), tensors(tmp_path / "out")
    assert all(torch.equal(x, result[key]) for key, x in finished.items())
    oracle.load_whole(tmp_path / "out")
    chats = [{"messages": [{"role": "user", "content": "tide" * n}]} for n in range(1, 5)]
    with pytest.raises(sw.ShardwrightError, match="has other samples"):
        quantize(STORED / "model", tmp_path / "chats", rows(5), resume=True)
    tokenizer = AutoTokenizer.from_pretrained(STORED / "runs-1" / "tokenizer")  # chats may now be rendered otherwise
    assert len(quantize(STORED / "model", tmp_path / "chats", chats, resume=True, tokenizer=tokenizer).layers) == 14
    (file,) = (tmp_path / "damaged" / ".quantizing").glob("*.safetensors")
    file.write_bytes(file.read_bytes()[:-1] + b"!")
    with pytest.raises(sw.ShardwrightError, match=f"{file.name} is damaged"):
        quantize(STORED / "model", tmp_path / "damaged", rows(4), resume=True)


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_an_offloaded_model_a_dataset_and_spilled_activations_give_the_same_files(on_ranks, model_of, tmp_path, place):
    def main(folder):
        quantize(folder, tmp_path / "plain")
        with sw.offloaded():
            model = AutoModelForCausalLM.from_pretrained(folder, device_map=place)
        quantize(model, tmp_path / "out", datasets.Dataset.from_list(rows()), offload=place)
        assert_close(model(tiny.ids(1, 9)).logits, oracle.load(folder)(tiny.ids(1, 9)).logits, "the model's logits")

    on_ranks(2, main, model_of())
    assert_same(tmp_path / "plain", tmp_path / "out")


@pytest.mark.thorough
def test_memory_is_flat_in_depth_at_most_linear_in_tokens_and_within_a_budget(model_of, tmp_path):
    def peak(layers, samples, **options):
        folder, out = model_of(num_hidden_layers=layers), tmp_path / f"{layers}-{samples}-{len(options)}"
        sw.quantize(folder, method="rtn", out=out)  # the probes are not counted
        return tensor_peak(lambda: quantize(folder, out, rows(samples, 256), overwrite=True, **options))

    small, many = peak(2, 8), peak(2, 64)
    assert peak(8, 8) <= 1.02 * small
    assert many <= 8 * small
    assert peak(2, 64, max_memory="6MB") <= 6e6 < many
    assert_same(tmp_path / "2-64-0", tmp_path / "2-64-1")


def test_an_8b_model_is_planned_within_4_gb():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
    with torch.device("meta"):
        config = tiny.config(**sizes, head_dim=128, num_hidden_layers=32, vocab_size=128256)
        spec = ModelSpec.of(AutoModelForCausalLM.from_config(config))
    settings = QuantizeOptions(model="8B", out="out", offload="disk", max_memory="4GB")
    tokens = budget.Tokens(256 * 2048, 128 * 2048, 8 * 2048, 4096)
    plan = budget.make(Stack(spec), choose(spec, Recipe(), ()), settings, (2, 2), tokens, torch.device("cuda"), 1)
    assert plan.peak <= 4e9


@pytest.mark.thorough
def test_the_command_quantizes_the_real_model_on_chat_for_a_process_without_our_code(tmp_path):
    AutoModelForCausalLM.from_pretrained(tiny.SMOL, num_hidden_layers=2).save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    turns = [{"role": "user", "content": "Name a whale."}, {"role": "assistant", "content": "The narwhal."}]
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": turns}))
    done = cli.run(
        "quantize",
        tmp_path / "model",
        "--data",
        tmp_path / "chat.jsonl",
        "--own-samples",
        0,
        "--ranks",
        2,
        "--out",
        tmp_path / "out",
        "--json",
    )
    report = json.loads(done.stdout)
    assert "so we use 64" in done.stderr
    assert "will take about" in done.stderr
    assert report["tokens"] == len(tiny.tokenizer().apply_chat_template(turns)["input_ids"])
    assert len(report["layers"]) == 14
    script = """import sys, torch, transformers as t
model, keys = t.AutoModelForCausalLM.from_pretrained("out", dtype="float32", output_loading_info=True)
assert not any(keys.values())
assert t.AutoTokenizer.from_pretrained("out").chat_template and "shardwright" not in sys.modules
torch.save(model(torch.arange(9)[None]).logits.detach(), "logits")"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    ours = sw.logits(sw.load(tmp_path / "out", dtype="float32", trainable=False), {"input_ids": torch.arange(9)[None]})
    assert_close(ours, torch.load(tmp_path / "logits"), "logits")
