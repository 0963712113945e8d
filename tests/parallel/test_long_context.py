import os
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import pytest
import torch

import shardwright as sw
from shardwright.kernels import matmul
from shardwright.kernels.attention.cpu import Cpu
from shardwright.parallel.activation import tiling
from tests.support import adapters, objectives, oracle, quantized, tiny
from tests.support.equal import assert_close, assert_equal, ranks_of
from tests.support.memory import tensor_peak


def small_tiles(tokens=4):
    return patch.dict(tiling.TILE_LIMITS, cpu=(1, tokens))


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [(family, "ring=2", {"grad_checkpoint": True}) for family in ("llama", "gemma2", "gpt2", "gpt_neox", "gpt_oss")]
    + [("qwen2", f"{axis}=2", {"keep_attention": True}) for axis in ("ulysses", "tp", "odysseus")]
    + [(family, "tpsp=2", {"grad_checkpoint": True}) for family in ("gpt2", "phi3")]
    + [("llama", f"{axis}=2", {"activation_offload": "disk"}) for axis in ("fsdp", "tpsp", "pp")]
    + [
        ("gpt_oss", "ring=2,pp=2", {"keep_attention": True, "activation_offload": "disk"}),
        ("bloom", "fsdp=2", {"activation_offload": "disk"}),
    ],
)
@pytest.mark.sample(4)
def test_tiles_kept_attention_and_offloaded_activations_are_equal(on_ranks, folder_of, family, layout, options):
    def main(folder):
        with small_tiles():
            assert_equal(folder, layout, [tiny.packed()], 1, **options)

    on_ranks(ranks_of(layout), main, folder_of(family))


@pytest.mark.parametrize(
    ("family", "layout"),
    [("llama", "ring=3"), ("gpt_neox", "ring=2"), ("olmo2", "ulysses=2"), ("gemma2", "odysseus=2"), ("gpt2", "fsdp=2")],
)
@pytest.mark.sample(1)
def test_long_blocks_that_reread_their_input_and_attend_by_heads_are_equal(on_ranks, folder_of, family, layout):
    def main(folder):
        with small_tiles():
            assert_equal(folder, layout, [tiny.packed()], 1, activation_offload="disk")

    on_ranks(ranks_of(layout), main, folder_of(family))


@pytest.mark.parametrize(("layout", "options"), [("ring=2", {}), ("fsdp=2", {"cpu_offload": True})])
def test_long_blocks_are_equal_with_shared_prefixes(on_ranks, folder_of, layout, options):
    def main(folder):
        with small_tiles():
            assert_equal(folder, layout, [objectives.forked()], 7, activation_offload="disk", **options)

    on_ranks(2, main, folder_of())


@pytest.mark.parametrize(
    ("options", "is_long", "reads"),
    [({}, False, 3), ({"keep_attention": True}, False, 6), ({}, True, 6), ({"keep_attention": True}, True, 9)],
)
def test_offloaded_tensors_are_read_once_and_a_long_blocks_input_twice(folder_of, options, is_long, reads):
    model = sw.load(folder_of(), dtype="float32", activation_offload="disk", **options)
    with small_tiles() if is_long else nullcontext(), patch.object(os, "preadv", side_effect=os.preadv) as read:
        sw.forward_backward(model, tiny.plain(1, 16))
    assert read.call_count == reads


def test_a_long_block_holds_nine_hidden_vectors_a_token(on_ranks, folder_of):
    def main(folder):
        model = sw.load(folder, "ring=2", "float32", activation_offload="disk")

        def vectors():
            with small_tiles(64), patch.object(matmul, "prefers_onednn", lambda: False):  # as on any processor
                low, high = (tensor_peak(partial(sw.forward_backward, model, tiny.plain(1, n))) for n in (1024, 2048))
            return (high - low) / (512 * 128 * 4)

        vectors()  # the first step makes the gradients
        with patch.object(tiling, "is_long", return_value=False):
            otherwise = vectors()
        return vectors(), otherwise

    sizes = {"hidden_size": 128, "head_dim": 16, "num_attention_heads": 8, "num_key_value_heads": 4}
    for long, otherwise in on_ranks(2, main, folder_of(**sizes, num_hidden_layers=2)):
        assert long < 9 and otherwise > 12


def test_the_final_norm_keeps_only_its_input(folder_of):
    def saved_bytes(module, x):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes) or t, lambda t: t):
            module.forward(x)
        found.append(sum(sizes) / x.nbytes)

    model, found = sw.load(folder_of(), dtype="float32", grad_checkpoint=True), []
    model.model.norm.register_forward_pre_hook(lambda module, args: saved_bytes(module, *args))
    with small_tiles(32):
        sw.forward_backward(model, tiny.plain(1, 128))
    assert found == [1]


def test_tpsp_holds_one_tile_of_its_mlp(on_ranks, folder_of):
    def main(folder):
        model = sw.load(folder, "tpsp=2", "float32", grad_checkpoint=True)
        with small_tiles(32):
            _, low, high = (tensor_peak(partial(sw.forward_backward, model, tiny.plain(1, n))) for n in (8, 256, 512))
        return (high - low) / 256 / 4

    assert max(on_ranks(2, main, folder_of(intermediate_size=2000))) < 1000  # a rank's columns of one of its tensors


@pytest.mark.parametrize("options", [{"keep_attention": True}, {"activation_offload": "disk"}])
def test_tiles_repeat_their_dropout_in_the_backward(folder_of, options):
    folder = folder_of("gpt2", resid_pdrop=0.3, attn_pdrop=0.2)
    model = sw.load(folder, dtype="float64", **options).train()
    weight = model.transformer.h[0].mlp.c_fc.weight

    def loss():
        torch.manual_seed(0)
        return sw.forward_backward(model, tiny.plain())

    with small_tiles():
        before, slope = loss(), weight.grad.clone()
        weight.data.add_(slope, alpha=1e-5)
        assert_close((loss() - before) / 1e-5, slope.square().sum(), "the slope", tolerance=1e-3)


@pytest.mark.parametrize(("options", "attention"), [({"grad_checkpoint": True}, 2), ({"keep_attention": True}, 1)])
def test_tiles_run_the_mlp_twice_and_kept_attention_runs_once(folder_of, options, attention):
    model, tokens = sw.load(folder_of(), dtype="float32", **options), []
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda _, args, out: tokens.append(out.shape[1]))
    with small_tiles(), patch.object(Cpu, "forward", autospec=True, side_effect=Cpu.forward) as kernel:
        sw.forward_backward(model, tiny.plain(1, 16))
    assert tokens == [4] * 8
    assert kernel.call_count == 3 * attention


@pytest.mark.thorough
def test_a_token_costs_its_blocks_inputs_and_with_offload_nothing_for_each_block(folder_of):
    def slope(layers, **options):
        model = sw.load(folder_of(num_hidden_layers=layers, intermediate_size=900), dtype="float32", **options)
        model.model.layers.requires_grad_(False)  # or their gradients would be the peak
        peaks = []
        for length in (512, 1024):
            with small_tiles(128):
                peaks.append(tensor_peak(lambda length=length: sw.forward_backward(model, tiny.plain(1, length))))
        return (peaks[1] - peaks[0]) / 512 / 4

    kept, shallow = slope(8, grad_checkpoint=True), slope(2, grad_checkpoint=True)
    assert shallow < 900
    assert kept - shallow == pytest.approx(6 * 36, rel=0.25)
    assert slope(8, activation_offload="disk") < shallow + 3 * 36


def test_onednns_products_are_equal(folder_of, monkeypatch):
    if not torch.backends.mkldnn.is_available():
        pytest.skip("this build of torch has no oneDNN")
    monkeypatch.setattr(matmul, "SMALLEST", 1)
    monkeypatch.setattr(matmul, "prefers_onednn", lambda: True)
    with patch.object(matmul.private, "onednn_linear", side_effect=matmul.private.onednn_linear) as product:
        assert_equal(folder_of(intermediate_size=200), "fsdp")
    assert product.called or torch.accelerator.is_available()


@pytest.mark.parametrize("layout", ["ring=2", "tpsp=2"])
def test_long_blocks_take_adapters_on_a_packed_base(on_ranks, folder_of, tmp_path, layout):
    def main(*folders):
        with small_tiles():
            adapters.assert_packed_equal(*folders, layout, "nf4", activation_offload="disk")

    quantized.rounded_to_nf4(oracle.load(folder := folder_of())).save_pretrained(tmp_path / "rounded")
    adapters.make(oracle.load(folder), tmp_path / "start")
    on_ranks(2, main, folder, tmp_path / "rounded", tmp_path / "start")
