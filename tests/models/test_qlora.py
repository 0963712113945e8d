import gc

import peft
import pytest
import torch

import shardwright as sw
from shardwright.config.layout import RANK_AXES
from shardwright.formats import encoding
from shardwright.parallel.state import state_of
from shardwright.runtime.comm import collectives
from tests.support import adapters, oracle, quantized, tiny
from tests.support.allocations import peak_above_start
from tests.support.equal import ranks_of
from tests.weights.test_quantized import stored_as

EXPERTS = {"target_modules": ["q_proj", "o_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        pytest.param("llama", f"{axis}=2", {"grad_checkpoint": axis in ("ring", "tpsp")}, marks=marks)
        for axis in RANK_AXES
        for marks in [() if axis in ("ring", "tpsp", "pp") else pytest.mark.thorough]
    ]
    + [("gpt2", "odysseus=2", {}), ("qwen3_moe", "ep=2", {}), ("gpt_oss", "fsdp=2", {"zero": 2, "broadcast": True})]
    + [
        pytest.param(*case, marks=pytest.mark.thorough)
        for case in [
            ("llama", "fsdp=1", {"keep_attention": True}),
            ("gpt2", "tp=3", {"broadcast": True}),
            ("llama", "fsdp=2,odysseus=2", {"grad_checkpoint": True}),
            ("llama", "ring=2,pp=2", {"zero": 0}),
            ("mixtral", "fsdp=2,tpsp=2,ep=2", {}),
        ]
    ],
)
@pytest.mark.sample(2)
def test_qlora_is_peft_on_the_base_that_bitsandbytes_rounds(on_ranks, folder_of, tmp_path, family, layout, options):
    folder = folder_of(family)
    quantized.rounded_to_nf4(oracle.load(folder)).save_pretrained(tmp_path / "rounded")
    adapters.make(oracle.load(folder), tmp_path / "start", **EXPERTS if family not in ("llama", "gpt2") else {})
    arguments = folder, tmp_path / "rounded", tmp_path / "start", layout, "nf4", tmp_path
    on_ranks(ranks_of(layout), adapters.assert_packed_equal, *arguments, **options)


@pytest.mark.parametrize(
    ("name", "family", "layout"),
    [
        ("block fp8", "qwen3_moe", "ep=2"),
        ("mxfp4", "gpt_oss", "fsdp=2"),
        ("gptq act-order", "llama", "tp=2"),
        *(
            pytest.param(name, "llama", "tp=3", marks=pytest.mark.thorough)
            for name in ("awq", "W4A16_ASYM", "MXFP4", "FP8", "bitsandbytes nf4", "bitsandbytes int8")
        ),
    ],
)
@pytest.mark.sample(1)
def test_a_checkpoints_own_format_is_kept(on_ranks, folder_of, tmp_path, name, family, layout):
    folder, plain = stored_as(name, folder_of, tmp_path, family)
    adapters.make(oracle.load(plain), tmp_path / "start", **EXPERTS if family != "llama" else {})
    on_ranks(ranks_of(layout), adapters.assert_packed_equal, folder, plain, tmp_path / "start", layout, True, tmp_path)


@pytest.mark.thorough
def test_nf4_is_small_when_loading_at_rest_in_a_step_and_on_the_wire(on_ranks, tmp_path):
    def main(folder):
        found, before = [], encoding.RUNS["cpu"]
        encoding.RUNS["cpu"] = 1 << 13  # as small beside this model as the usual one is beside a real one
        config = peft.LoraConfig(r=1, target_modules=["q_proj"])
        sw.load(folder, "fsdp", "bfloat16", adapter=config, packed="nf4")  # the probes' verdicts are then known
        gc.collect()
        loading = peak_above_start(
            lambda: found.append(sw.load(folder, "fsdp", "bfloat16", adapter=config, packed="nf4"))
        )
        encoding.RUNS["cpu"], sent = before, collectives.bytes_sent.total()
        step = peak_above_start(lambda: sw.forward_backward(found[0], tiny.plain(2, 4)))
        held = sum(param.local.nbytes for param in state_of(found[0]).params)
        return loading, held, step, collectives.bytes_sent.total() - sent

    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 4}
    (model := tiny.model("qwen3", **sizes, head_dim=64, num_hidden_layers=16).bfloat16()).save_pretrained(tmp_path)
    share = 2 * model.num_parameters() / 2
    for loading, held, step, sent in on_ranks(2, main, tmp_path):
        assert 0.26 * share < held <= loading <= 0.3 * share
        assert step < 5 * 2 * share / 16  # two decoded blocks, and what decoding needs
        assert sent < 2 * 0.3 * share


def test_what_packed_cannot_mean_is_refused(folder_of):
    for options, message in [
        ({"packed": True}, "pass packed='nf4'"),
        ({"packed": "int3"}, "use 'nf4'"),
        ({"packed": "nf4", "offload": "cpu"}, "cpu_offload=True"),
    ]:
        with pytest.raises(sw.ShardwrightError, match=message):
            sw.load(folder_of(), **options)
    model = sw.load(folder_of(), dtype="float32", packed="nf4")
    expected = quantized.rounded_to_nf4(oracle.load(folder_of()))
    assert torch.equal(*(one.generate(tiny.ids(1, 4), max_new_tokens=4, do_sample=False) for one in (model, expected)))
    with pytest.raises(sw.ShardwrightError, match="packed weight cannot be written"):
        model.model.layers[0].mlp.up_proj.weight.zero_()
