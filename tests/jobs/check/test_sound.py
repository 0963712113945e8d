import pytest
import torch

import shardwright as sw
from shardwright.kernels import matmul
from shardwright.runtime.memory import usage
from tests.support import cli, rotary, tiny


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(("seed", "family"), list(enumerate(["llama", "gemma2", "opt", "mixtral"])))
@pytest.mark.parametrize("layouts", [("ddp", "tp"), ("fsdp", "pp"), ("ring", "odysseus"), ("ulysses", "tpsp")], ids=str)
@pytest.mark.sample(1)
def test_no_sound_run_is_blamed(on_ranks, folder_of, family, seed, dtype, layouts):
    mode, layouts = "all" if seed == 0 else "correctness", [*layouts, *["ep=2"] * (family == "mixtral")]
    report = on_ranks(
        2, sw.check, folder_of(family), layouts, mode=mode, length=40, dtype=dtype, seed=seed, bench_iters=1
    )[0]
    assert [r.passed for r in report.results if r.mode == "correctness"] == [True] * len(layouts)
    assert report.passed


@pytest.mark.parametrize(("model", "dtype"), [(tiny.SMOL, "bfloat16"), (tiny.GPT2, "float32")])
@pytest.mark.thorough
def test_the_real_models_pass_when_cut(on_ranks, model, dtype):
    assert on_ranks(2, sw.check, model, "tpsp", mode="correctness", length=24, dtype=dtype, layers=2)[0].passed


@pytest.mark.thorough
def test_the_outliers_of_a_whole_trained_model_are_not_blamed(on_ranks):
    assert on_ranks(2, sw.check, tiny.SMOL, "ring", mode="correctness", length=128)[0].passed


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this build of torch has no oneDNN")
def test_onednns_rounding_counts_as_noise_and_a_fault_in_our_products_does_not(folder_of, monkeypatch):
    def passes():
        return sw.check(folder_of(), "fsdp", mode="correctness", length=24).passed

    exact, ours = matmul.private.onednn_linear, matmul.product
    monkeypatch.setattr(matmul, "SMALLEST", 1)
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    monkeypatch.setattr(
        matmul.private, "onednn_linear", lambda *args: (exact(*args).view(torch.int32) + 256 & -512).view(torch.float32)
    )
    assert passes()
    monkeypatch.setattr(matmul, "product", lambda *args: ours(*args) * 1.01)
    assert not passes() or torch.accelerator.is_available()


@pytest.mark.thorough
def test_the_self_test_needs_no_download_and_reports_the_benchmark():
    report = cli.report("check", "--layout", "ddp=2", "--layout", "ring", "--bench-iters", 2)
    assert report["passed"]
    assert "Dropout is off" in report["notes"][0]
    timed = {
        result["layout"]: result["forward_backward"] for result in report["results"] if result["mode"] == "benchmark"
    }
    assert {layout: set(timing["bytes_sent"]) for layout, timing in timed.items()} == {
        "ddp=2": {"all_reduce"},
        "ring=2": {"all_gather", "reduce_scatter", "send", "all_reduce"},
        "one device": set(),
    }
    assert [len(timing["peak_memory_bytes"]) for timing in timed.values()] == [2, 2, 1]


def test_all_lists_what_a_model_refuses_and_checks_the_rest(on_ranks, folder_of):
    report = on_ranks(2, sw.check, folder_of("bloom"), "all", mode="correctness", length=20)[0]
    assert report.passed
    assert {r.layout for r in report.results if r.refused} == {"tpsp=2", "odysseus=2"}


@pytest.mark.parametrize("kind", rotary.SCHEMES)
@pytest.mark.sample
def test_rotary_schemes_that_depend_on_the_length_are_not_blamed(folder_of, kind):
    assert sw.check(rotary.folder(folder_of, kind), "fsdp", mode="correctness", length=40).passed


def test_the_users_data_is_what_is_compared(folder_of):
    report = sw.check(folder_of(), mode="correctness", data=[{"input_ids": [5, 6, 7]}, {"input_ids": [9, 8]}])
    assert report.passed
    assert {comparison.batch for comparison in report.results[0].comparisons} == {"data"}


def test_a_reference_too_large_is_foreseen_from_the_config(tmp_path, monkeypatch):
    tiny.config(hidden_size=4095, intermediate_size=14336, num_hidden_layers=32).save_pretrained(tmp_path)
    monkeypatch.setattr(usage, "free_bytes", lambda device: 24 * 10**9)
    with pytest.raises(sw.ShardwrightError, match=r"24.0 GB is free; use --layers 4\b"):  # of 5.8 GB each
        sw.check(tmp_path, length=512)


def test_the_memory_options_of_train_are_checked_in_every_mode(on_ranks, folder_of):
    options = {"length": 12, "bench_iters": 1, "cpu_offload": True, "keep_attention": True}
    report = on_ranks(2, sw.check, folder_of(), "fsdp", **options)[0]
    assert report.passed
    assert {result.mode for result in report.results} == {"correctness", "learning", "benchmark"}
    assert not on_ranks(2, sw.check, folder_of(), "fsdp", length=12, mode="correctness", reduce_dtype="bfloat16")[0]
