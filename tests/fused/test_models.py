"""Whole steps on the accelerator with the fused kernels, against plain transformers."""

import pytest

import shardwright as sw
from shardwright.kernels import fused
from tests.accelerator.test_costs import counted_step, starting_with
from tests.generate.test_generate import tokens_under
from tests.support import adapters, objectives, oracle, published, tiny
from tests.support.equal import assert_equal

DENSE = {"RMSNorm", "gated activation", "rotary embedding", "cross-entropy"}
RING, CONVOLUTION = {"merge of ring attention"}, {"short convolution"}


def fused_in(work, *args, **kwargs):
    fused.used.clear()
    work(*args, **kwargs)
    return fused.used


@pytest.mark.parametrize(
    ("family", "layout", "options", "expected"),
    [
        ("llama", "ring", {"grad_checkpoint": True}, DENSE | RING),
        ("gemma2", "tp", {}, DENSE),
        ("gemma3_text", "ulysses", {"activation_offload": "cpu"}, DENSE),
        ("phi3", "tpsp", {}, DENSE),
        ("qwen2_moe", "fsdp", {}, DENSE),
        ("gpt_oss", "ep=2", {}, DENSE - {"rotary embedding"}),
        ("mamba", "ring", {}, {"RMSNorm", "cross-entropy"} | CONVOLUTION),
        ("gpt2", "pp", {}, {"cross-entropy"}),
    ],
)
def test_every_gradient_is_equal(on_accelerator, folder_of, family, layout, options, expected):
    used = on_accelerator(2, fused_in, assert_equal, folder_of(family), layout, [tiny.packed()], **options)
    assert set().union(*used) == expected


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_a_hybrid_is_equal_with_the_sequence_split(on_accelerator, family):
    for used in on_accelerator(2, fused_in, published.assert_equal, family, "ring"):
        assert used >= CONVOLUTION | {"RMSNorm"}


@pytest.mark.parametrize("layout", ["fsdp", "tp"])
def test_distillation_is_equal(on_accelerator, folder_of, layout):
    for used in on_accelerator(2, fused_in, objectives.assert_distilled, folder_of(), folder_of("gemma2"), layout):
        assert "KL divergence" in used


@pytest.mark.parametrize("family", ["gemma2", "qwen3_moe"])
def test_bfloat16_is_within_its_own_noise(on_accelerator, folder_of, family):
    report = on_accelerator(2, sw.check, folder_of(family), "ring", mode="correctness", length=24, dtype="bfloat16")[0]
    assert report.passed
    assert {f"{name}: fused" for name in DENSE | RING | {"sum of the head's gradient"}} <= set(report.kernels)


def test_qlora_is_peft_on_the_rounded_base(on_accelerator, folder_of, tmp_path):
    sw.save(sw.load(folder_of(), dtype="float32", packed="nf4"), tmp_path / "rounded")
    adapters.make(oracle.load(folder_of()), tmp_path / "start", target_modules=["q_proj", "up_proj"])
    arguments = folder_of(), tmp_path / "rounded", tmp_path / "start", "fsdp=2", "nf4", tmp_path
    for used in on_accelerator(2, fused_in, adapters.assert_packed_equal, *arguments):
        assert used == DENSE | {"dequantization"}


@pytest.mark.simulated
@pytest.mark.parametrize(("family", "layout"), [("llama", "ring"), ("qwen3_moe", "fsdp"), ("mamba", "ring")])
def test_after_their_trials_the_host_never_waits(on_accelerator, folder_of, family, layout):
    for counts in on_accelerator(2, counted_step, folder_of(family), layout):
        assert starting_with("kernel triton", counts)
        assert starting_with("wait", counts) == {}


@pytest.mark.parametrize(("family", "layout"), [("gemma2", "fsdp"), ("gpt_oss", "tp"), ("llama4_text", "ddp")])
def test_sampling_reads_the_cache_by_the_paged_kernel(on_accelerator, family, layout):
    for used in on_accelerator(2, fused_in, tokens_under, family, layout):
        assert "paged attention" in used
