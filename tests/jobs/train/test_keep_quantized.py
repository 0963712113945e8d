"""`train --keep-quantized`: the forward rounds, the gradient passes straight through, and the save is that rounding."""

import json
import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import shardwright as sw
from shardwright.config.recipe import SCHEMES
from shardwright.config.train import ExportOptions, TrainOptions
from shardwright.formats.activations import Rounder
from shardwright.jobs.export import export
from shardwright.jobs.train.optimizer import code_rate
from shardwright.models.activations import SplitRounder
from shardwright.runtime.comm import collectives, job
from tests.jobs.quantize.test_quantize import assert_same, quantize, rows, tensors
from tests.support import online, oracle, quantized, tiny
from tests.support.equal import assert_close, ranks_of

EVEN = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
EVEN |= {"num_hidden_layers": 2}
DATA, IDS = rows(2, 12), tiny.ids(2, 12)
RUN = {"keep_quantized": True, "dtype": "float32", "batch_size": 2, "length": 12, "steps": 2, "learning_rate": 0.03}
RUN |= {"schedule": "constant", "warmup": 0, "max_grad_norm": 0}
MIXTURES = {
    "qwen3_moe": {"moe_intermediate_size": 32, "output_router_logits": False},
    "llama4_text": {"intermediate_size_mlp": 96, "num_local_experts": 3},
}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A tiny original in bfloat16, and its quantized copy."""
    made = {}

    def make(scheme="W4A16", family="llama", **sizes):
        if (key := repr((scheme, family, sizes))) not in made:
            root = tmp_path_factory.mktemp(family)
            tiny.model(family, **EVEN | sizes).bfloat16().save_pretrained(root / "original")
            quantize(root / "original", root / "quantized", scheme=scheme, method="rtn", held_out=0)
            made[key] = str(root / "original"), str(root / "quantized")
        return made[key]

    return make


def layout_of(folder):
    return {key: (x.shape, x.dtype) for key, x in tensors(folder).items()}


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def straight_through(original, folder, weights):
    """Plain transformers with these float weights, rounded to the folder's 4-bit scales, and the rest to bfloat16."""
    model, stored = oracle.load(original), tensors(folder)
    for name, parameter in model.named_parameters():
        weight = weights[name]
        if (scales := stored.get(f"{name}_scale")) is None:
            parameter.data = weight.bfloat16().float()
        else:
            scales = scales.float().repeat_interleave(weight.shape[1] // scales.shape[1], 1)
            parameter.data = (weight / scales).round().clamp(-8, 7) * scales
    return model


@pytest.mark.parametrize(
    ("layout", "more"),
    [
        *(
            (layout, {})
            for layout in ("fsdp=1", "ddp=2", "tp=2", "tpsp=2", "pp=2", "ring=2", "ulysses=2", "odysseus=2")
        ),
        ("fsdp=2", {"grad_checkpoint": True, "cpu_offload": True}),
        ("fsdp=2,tp=2", {}),
    ],
    ids=str,
)
@pytest.mark.sample(3)
def test_distillations_gradients_are_those_of_a_straight_through_reference(on_ranks, pair, tmp_path, layout, more):
    (original, folder), options = pair(), RUN | more | {"layout": layout, "objective": "distill", "out": tmp_path}
    seen = on_ranks(ranks_of(layout), online.watched, folder, DATA, teacher=original, eval_data=DATA, **options)[0]
    loss, found = seen.updates[1]
    model = straight_through(original, folder, {name: weight for name, (weight, _) in found.items()})
    p, q = (one(IDS).logits[:, :-1].log_softmax(-1) for one in (oracle.load(original), model))
    (expected := (p.detach().exp() * (p.detach() - q)).sum(-1).mean()).backward()
    assert_close(loss, expected, "loss", tolerance=1e-5)
    for name, parameter in model.named_parameters():
        assert_close(found[name][1], parameter.grad, name, floor=1e-7)
    saved = oracle.divergence(oracle.load(original), oracle.load_whole(tmp_path), IDS)
    assert seen.report.eval_figures[2]["loss"] == pytest.approx(saved, rel=1e-4)


@pytest.mark.parametrize(
    ("scheme", "spacing", "layout", "more"),
    [("W4A16", 1, "tp=2", {}), ("W4A16", 1, "fsdp=2", {"cpu_offload": True}), ("FP8_DYNAMIC", 4, "fsdp=2", {})],
    ids=str,
)
def test_by_default_each_group_moves_by_a_share_of_its_spacing(on_ranks, pair, scheme, spacing, layout, more):
    folder, options = pair(scheme)[1], RUN | more | {"layout": layout, "learning_rate": None}
    first, second = (found for _, found in on_ranks(2, online.watched, folder, DATA, **options)[0].updates)
    stored, others = tensors(folder), []
    for name, (before, gradient) in first.items():
        moved, direction = before - second[name][0], gradient / (gradient.abs() + 1e-8)  # Adam's first step
        if (scales := stored.get(f"{name}_scale")) is None:
            others.append(float(moved.abs().max()))
        else:
            scales = scales.float().repeat_interleave(before.shape[1] // scales.shape[1], 1)
            assert_close(moved / scales, 0.088 * spacing * direction, name, tolerance=1e-3)
    assert 0 < max(others) < 1e-4


def test_under_a_code_rate_a_weight_turns_as_soon_as_its_gradient_does(pair):
    def steps_along_the_gradient(**options):
        options |= {"learning_rate": None, "steps": 3, "batch_size": 1}
        updates = online.watched(pair()[1], DATA, **RUN | options).updates
        name = "model.layers.0.mlp.down_proj.weight"
        (before, gradient), (after, _) = (found[name] for _, found in updates[1:])
        return int(((after - before) * gradient > 0).sum())

    assert steps_along_the_gradient() == 0 < steps_along_the_gradient(adam_beta1=0.9)


def test_the_default_code_rate_keeps_adams_noise_to_an_eighth_of_a_spacing():
    def rate(steps, **options):
        return code_rate(TrainOptions(model="m", data=["d"], keep_quantized=True, **options), steps)

    assert rate(10_000, schedule="constant", warmup=0) == pytest.approx(0.00125, rel=0.05)
    assert rate(10_000) == 0.002 and rate(100) == 0.02
    assert rate(10, learning_rate=1e-5) is None and rate(10, learning_rate=1e-5, code_rate=0.1) == 0.1


def assert_kept(folder, out):
    """Only codes and unquantized tensors have changed."""
    before, after = tensors(folder), tensors(out)
    assert layout_of(folder) == layout_of(out)
    assert config_of(folder)["quantization_config"] == config_of(out)["quantization_config"]
    changed = {key for key in before if not torch.equal(*(x[key].flatten().view(torch.uint8) for x in (before, after)))}
    assert not [key for key in changed if re.search(r"scale|zero|_shape|g_idx", key)]
    assert [key for key in changed if not before[key].is_floating_point() or before[key].itemsize == 1]


def assert_saved_is_the_last_forward(on_ranks, folder, out, layout):
    def main():
        model = sw.load(out, dtype="float32", trainable=False)
        return -sw.token_logprobs(model, {"input_ids": IDS}).sum() / IDS[:, 1:].numel()

    report = on_ranks(ranks_of(layout), sw.train, folder, DATA, eval_data=DATA, out=out, layout=layout, **RUN)[0]
    assert_kept(folder, out)
    return report.eval_figures[2]["loss"], float(on_ranks(1, main)[0])


@pytest.mark.parametrize(
    ("scheme", "family", "layout", "sizes"),
    [
        ("W4A16_ASYM", "llama", "tp=2", {}),
        ("W8A16", "gpt2", "tp=2", {}),
        ("NVFP4A16", "llama", "fsdp=2", {}),
        ("W4A16", "qwen3_moe", "ep=2", MIXTURES["qwen3_moe"]),
        ("W4A16", "granitemoe", "fsdp=2", {"num_local_experts": 3, "num_experts_per_tok": 2}),
        ("MXFP4A16", "gpt_oss", "tp=2", {"output_router_logits": False, "layer_types": ["full_attention"] * 2}),
        ("W4A16", "llama4_text", "fsdp=2", MIXTURES["llama4_text"]),
    ],
    ids=str,
)
@pytest.mark.sample(2)
def test_our_own_formats_are_kept(on_ranks, pair, tmp_path, scheme, family, layout, sizes):
    reported, saved = assert_saved_is_the_last_forward(on_ranks, pair(scheme, family, **sizes)[1], tmp_path, layout)
    assert reported == pytest.approx(saved, rel=1e-5)


@pytest.mark.parametrize(
    "name", ["block fp8", "modelopt nvfp4", "MXFP6A16", "W3A16", "gptq act-order", "gptq 3 bits", "gptq v2", "awq"]
)
@pytest.mark.sample(2)
def test_other_tools_formats_are_kept(on_ranks, pair, tmp_path, name):
    folder, _ = quantized.store(pair()[0], tmp_path, *quantized.FORMATS[name])
    reported, saved = assert_saved_is_the_last_forward(on_ranks, folder, tmp_path / "out", "tp=2")
    assert reported == pytest.approx(saved, rel=1e-5)


@pytest.mark.parametrize(("scheme", "layout"), [("FP8", "tp=2"), ("FP8_DYNAMIC", "tpsp=2"), ("W8A8", "tp=2")])
@pytest.mark.sample
def test_activations_are_rounded_as_transformers_rounds_them(on_ranks, pair, tmp_path, scheme, layout):
    """A last digit can turn a rounding, so the limit is a share of what the rounding itself changes."""
    folder, ids = pair(scheme)[1], tiny.ids(1, 6)
    options = RUN | {"steps": 1, "batch_size": 1, "layout": layout}
    ((_, found),) = on_ranks(2, online.watched, folder, rows(1, 6), **options)[0].updates
    rounding, plain = oracle.load_whole(folder), oracle.load(pair(scheme)[0])
    plain.load_state_dict({name: weight for name, (weight, _) in found.items()}, strict=False)
    rounding(ids)  # it decompresses
    rounding.requires_grad_()
    for layer in (x for x in rounding.modules() if hasattr(x, "quantization_scheme")):
        layer.register_forward_pre_hook(lambda layer, args: (as_transformers_rounds(layer, args[0]),))
        layer.quantization_enabled = False
    for model in (rounding, plain):
        model(ids, labels=ids).loss.backward()
    for name, parameter in plain.named_parameters():
        expected = rounding.get_parameter(name).grad
        assert (found[name][1] - expected).norm() <= 0.2 * (parameter.grad - expected).norm() + 1e-6, name


def with_only_experts(original, out, scheme):
    """Static scales then differ from expert to expert, as other tools write them."""
    quantize(original, out, scheme=scheme, method="rtn", held_out=0, ignore=["re:.*(self_attn|shared_expert).*"])
    for file in out.glob("*.safetensors"):
        found = load_file(file)
        for key in found:
            if match := re.search(r"experts\.(\d+)\..*input_(global_)?scale", key):
                found[key] = found[key] * (1 + int(match[1]) % 3 / 4)
        save_file(found, file, {"format": "pt"})
    return out


@pytest.mark.parametrize(
    ("scheme", "layout"), [("FP8", "fsdp=1"), ("FP8_DYNAMIC", "ep=2"), ("FP8", "tp=2"), ("FP8_DYNAMIC", "pp=2")]
)
@pytest.mark.sample(2)
def test_the_inputs_of_stacked_experts_are_rounded_as_a_server_rounds_them(on_ranks, pair, tmp_path, scheme, layout):
    def rounded(x, layer):
        static = [float(scale) for key, scale in stored.items() if re.fullmatch(rf"{layer}\.input_scale", key)]
        scale = max(static) if static else x.detach().abs().amax(-1, True) / 448
        return x + ((x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale - x).detach()

    def run(name, experts, x, chosen, weights):
        x = rounded(x, rf"{name}\.\d+\.(gate|up)_proj")
        gate, up = torch.einsum("tc,tkoc->tko", x, experts.gate_up_proj[chosen]).chunk(2, -1)
        inner = rounded(experts.act_fn(gate) * up, rf"{name}\.\d+\.down_proj")
        return torch.einsum("tki,tkci,tk->tc", inner, experts.down_proj[chosen], weights)

    original = pair("FP8", "qwen3_moe", **MIXTURES["qwen3_moe"])[0]
    stored = tensors(folder := with_only_experts(original, tmp_path, scheme))
    options = RUN | {"steps": 1, "layout": layout}
    ((_, found),) = on_ranks(ranks_of(layout), online.watched, folder, rows(2, 4), **options)[0].updates
    model, ids = oracle.load(original), tiny.ids(2, 4)
    model.load_state_dict({name: weight for name, (weight, _) in found.items()})
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            module.forward = partial(run, name, module)
    model(ids, labels=ids).loss.backward()
    for name, parameter in model.named_parameters():
        assert_close(found[name][1], parameter.grad, name, floor=1e-7)


@pytest.mark.parametrize(("scheme", "layout"), [("FP8", "tp=2"), ("FP8_DYNAMIC", "fsdp=2"), ("W8A8", "pp=2")])
@pytest.mark.sample
def test_llama_4s_experts_round_their_inputs_as_in_transformers(on_ranks, pair, tmp_path, scheme, layout):
    def main():
        return sw.logits(sw.load(folder, layout, "float32", trainable=False), {"input_ids": ids})

    original, ids = pair("FP8", "llama4_text", **MIXTURES["llama4_text"])[0], tiny.ids(2, 4)
    folder = with_only_experts(original, tmp_path, scheme)
    assert_close(on_ranks(2, main)[-1], oracle.load_whole(folder)(ids, use_cache=False).logits, "logits")


def as_transformers_rounds(layer, x):
    from compressed_tensors.quantization.lifecycle.forward import forward_quantize

    return x + (forward_quantize(layer, x.detach(), "input", layer.quantization_scheme.input_activations) - x).detach()


@pytest.mark.parametrize("scheme", ["W8A8", "FP8_DYNAMIC", "MXFP4"])
def test_channels_that_ranks_have_split_within_a_group_are_rounded_as_one(on_ranks, scheme):
    def main():
        mine = x.split([41, 55], -1)[job.rank()]
        return SplitRounder(rounder, 96, collectives.everyone())(mine)

    x, rounder = torch.randn(2, 5, 96, generator=torch.Generator().manual_seed(0)), Rounder(SCHEMES[scheme][1], {})
    assert torch.equal(torch.cat(on_ranks(2, main), -1), rounder(x))


def test_a_resume_under_another_layout_and_an_export_give_the_same_bytes(on_ranks, pair, tmp_path):
    folder, options = pair()[1], RUN | {"save_every": 1, "code_rate": 0.4, "freeze": ["layers.0.mlp"]}
    on_ranks(2, sw.train, folder, DATA, out=tmp_path / "whole", layout="tp", **options)
    export(ExportOptions(checkpoint=str(tmp_path / "whole" / "checkpoint-2"), out=str(tmp_path / "exported")))
    sw.train(folder, DATA, resume_from=tmp_path / "whole" / "checkpoint-2", out=tmp_path / "resumed")
    for name in ("exported", "resumed"):
        assert_same(tmp_path / "whole", tmp_path / name)
        assert_kept(folder, tmp_path / name)
    with pytest.raises(sw.ShardwrightError, match="has other scales"):
        sw.train(pair("W8A16")[1], DATA, resume_from=tmp_path / "whole" / "checkpoint-1")


def test_what_cannot_be_kept_is_refused(pair, tmp_path):
    original, folder = pair()
    packed, _ = quantized.store(original, tmp_path, *quantized.FORMATS["bitsandbytes nf4"])
    for model, options, message in (
        (original, {}, "needs a quantized model"),
        (folder, {"lora": 4}, "leave out --lora"),
        (folder, {"set": ["num_hidden_layers=1"]}, "would lose layers"),
        (packed, {}, "we cannot write .* back as"),
    ):
        with pytest.raises(sw.ShardwrightError, match=message):
            sw.train(model, DATA, **RUN | options)


def test_a_run_in_the_models_own_folder_goes_on_and_its_best_keeps_the_formats_files(pair, tmp_path):
    folder = shutil.copytree(pair()[1], tmp_path / "model")
    (folder / "quantize_config.json").write_text("{}")
    sw.train(folder, DATA, out=tmp_path / "best", eval_data=DATA, keep_best=True, **RUN)
    assert (tmp_path / "best" / "quantize_config.json").exists()
    sw.train(folder, DATA, out=folder, overwrite=True, save_every=2, **RUN)
    assert sw.train(folder, DATA, out=folder, resume=True, steps=3).step == 3


def test_a_quantized_tower_is_exported_as_it_was(seeing_folder, tmp_path):
    folder, _ = quantized.store(seeing_folder("Llava"), tmp_path, *quantized.FORMATS["block fp8"])
    data = [{"input_ids": (ids % 100).tolist()} for ids in IDS]
    sw.train(folder, data, out=tmp_path / "out", save_every=2, **RUN)
    export(ExportOptions(checkpoint=str(tmp_path / "out" / "checkpoint-2"), out=str(tmp_path / "exported")))
    assert layout_of(tmp_path / "exported") == layout_of(folder)
