"""What a GPU pays for, counted: waits, kernel launches, copies on the compute stream, and host messages."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

import shardwright as sw
from shardwright.config.layout import RANK_AXES
from shardwright.config.train import TrainOptions
from shardwright.data import corpus
from shardwright.jobs.quantize.experts import Routed
from shardwright.jobs.train.run import train
from shardwright.parallel.fsdp import bucket
from shardwright.parallel.state import state_of
from shardwright.runtime.comm import job
from shardwright.step import optimizers
from tests.support import oracle, published, tiny
from tests.support.equal import assert_step

pytestmark = pytest.mark.simulated


def counted_step(folder, layout, dtype="bfloat16", micro_batch_size=None, **options):
    """The counts of a whole step, after one that has tried the kernels."""
    model = sw.load(folder, layout, dtype, **options).train()
    for seed in (1, 2):
        model.zero_grad()
        before = torch.sim.counts()
        sw.forward_backward(model, tiny.packed(seed=seed), micro_batch_size)
        sw.clip_grad_norm(model, 1.0)
    return torch.sim.counts() - before


def starting_with(prefix, counts):
    return {name: count for name, count in counts.items() if name.startswith(prefix)}


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        *(("llama", axis, {}) for axis in RANK_AXES),
        ("llama", "ring", {"dtype": "float32"}),
        ("gemma2", "ring", {"grad_checkpoint": True}),
        ("mamba", "ulysses", {}),
        ("gpt2", "fsdp", {"micro_batch_size": 1}),
        ("mistral", "ulysses", {"activation_offload": "cpu", "keep_attention": True}),
    ],
)
@pytest.mark.sample(2)
def test_a_dense_step_never_waits_for_the_device(on_accelerator, folder_of, family, layout, options):
    for counts in on_accelerator(2, counted_step, folder_of(family), layout, **options):
        assert starting_with("wait", counts) == {}


def test_experts_run_as_grouped_products_with_one_wait_a_layer(on_accelerator, folder_of):
    few, many = (
        on_accelerator(2, counted_step, folder_of("qwen3_moe", num_experts=count), "ep")[0] for count in (4, 16)
    )
    assert starting_with("kernel", few) == starting_with("kernel", many)
    assert few["kernel aten::_grouped_mm"] == 3 * 2 * 2 * 3  # layers, waves, matrices, and products for each
    assert sum(starting_with("wait", few).values()) == 3


def test_experts_that_are_not_spread_never_wait(on_accelerator, folder_of):
    counts = on_accelerator(2, counted_step, folder_of("qwen3_moe"), "fsdp")[0]
    assert counts["kernel aten::_grouped_mm"] == 3 * 2 * 3
    assert starting_with("wait", counts) == {}


def test_the_rings_sends_hold_no_memory_beyond_its_buffers(on_accelerator, folder_of):
    def main(folder):
        model = sw.load(folder, "ring", "float32", zero=0)
        sw.forward_backward(model, tiny.plain(1, 64))
        model.zero_grad()
        torch.sim.synchronize()
        sw.forward_backward(model, tiny.plain(1, 64))
        return torch.accelerator.memory_reserved() - torch.accelerator.memory_allocated()

    keys = 32 * 3 * 8 * 4
    assert on_accelerator(2, main, folder_of()) == [2 * 4 * keys] * 2  # two buffers each, of k, v and their gradients


@pytest.mark.parametrize("family", ["qwen3_5_text", "nemotron_h"])
def test_mending_a_convolution_copies_no_whole_row(on_accelerator, family):
    def main():
        model, copies = sw.parallelize(published.model(family), "fsdp", "float32"), []
        for batch in (tiny.plain(2, 16), tiny.packed()):
            before = torch.sim.counts()
            sw.forward_backward(model, batch)
            copies.append(starting_with("kernel aten::index_copy", torch.sim.counts() - before))
        return copies

    whole, packed = on_accelerator(2, main)[0]
    assert not whole and set(packed) == {"kernel aten::index_copy_"}


def test_muon_orthogonalizes_many_experts_in_the_launches_of_a_few(on_accelerator, folder_of):
    def main(folder):
        model = sw.load(folder, "ep", "float32")
        optimizer = optimizers.make(state_of(model), "muon", 1e-3, 0.0)
        sw.forward_backward(model, tiny.plain())
        before = torch.sim.counts()
        optimizer.step()
        return starting_with("kernel", torch.sim.counts() - before)

    few, many = (on_accelerator(2, main, folder_of("qwen3_moe", num_experts=count))[0] for count in (4, 16))
    assert few == many and few["kernel aten::baddbmm"]


def test_quantizing_experts_waits_no_more_for_more_micro_batches(on_accelerator):
    def main(count):
        x, chosen, before = (
            torch.ones(9, 4, device="sim"),
            torch.arange(18, device="sim").view(9, 2) % 5,
            torch.sim.counts(),
        )
        routed = Routed(6, [((x, chosen), None, x[:, 0])] * count, SimpleNamespace(put=lambda kept: lambda: kept))
        rows = [[len(one.x) for one in routed.inputs(expert)] for expert in range(6)]
        return rows, sum(starting_with("wait", torch.sim.counts() - before).values())

    assert on_accelerator(2, main, 7)[0] == ([[28], [28], [28], [21], [21], []], 1)


def test_a_large_weight_is_gathered_straight_into_its_place(on_accelerator, folder_of):
    def main(folder, least):
        with patch.object(bucket, "ALONE_BYTES", least):
            before = torch.sim.counts()
            assert_step(sw.load(folder, "fsdp", "float32"), oracle.load(folder), tiny.packed())
        return torch.sim.counts() - before

    joined, alone = (
        on_accelerator(2, main, folder_of(intermediate_size=256), least)[0] for least in (1 << 30, 256 * 36 * 4)
    )
    assert (alone - joined)["collective all_gather"] == 3 * 3 * 2  # layers, the MLP's weights, and both passes


def for_each_block(on_accelerator, folder_of, ranks, *arguments, **options):
    """What one more block adds to a step."""
    few, more = (
        on_accelerator(ranks, counted_step, folder_of(num_hidden_layers=depth), *arguments, **options)[0]
        for depth in (3, 4)
    )
    return more - few


@pytest.mark.parametrize(
    ("layout", "options", "expected"),
    [
        # Under ZeRO-3 the weights are gathered twice. Each time, one kernel packs and casts, and one unpacks.
        ("fsdp", {}, {"_foreach_copy_": 2, "split_with_sizes_copy": 2, "_chunk_cat": 1}),
        ("fsdp", {"zero": 2}, {"_foreach_copy_": 1, "split_with_sizes_copy": 1, "_chunk_cat": 1}),
        ("ddp", {}, {"_foreach_copy_": 1, "_chunk_cat": 1}),
    ],
)
@pytest.mark.sample(1)
def test_a_blocks_weights_and_gradients_move_in_a_few_kernels(on_accelerator, folder_of, layout, options, expected):
    counts = for_each_block(on_accelerator, folder_of, 2, layout, **options)
    assert {name: counts[f"kernel aten::{name}"] for name in expected} == expected
    # Whatever else is copied belongs to the model: without biases it has 9 parameters for 16, and as many copies.
    bare = [folder_of(num_hidden_layers=depth, attention_bias=False, mlp_bias=False) for depth in (3, 4)]
    few, more = (on_accelerator(2, counted_step, folder, layout, **options)[0] for folder in bare)
    for name in ("copy_", "fill_", "zero_", "cat"):
        assert counts[f"kernel aten::{name}"] == (more - few)[f"kernel aten::{name}"]


def test_zeros_messages_are_aligned(on_accelerator, folder_of):
    for counts in on_accelerator(2, counted_step, folder_of(), "fsdp"):
        assert counts["collective all_gather"] > 0
        assert starting_with("misaligned", counts) == {"misaligned all_reduce": 2}  # the loss and the norm


@pytest.mark.parametrize("options", [{"activation_offload": "cpu"}, {"cpu_offload": True}])
def test_offloads_copy_pinned_memory_beside_the_compute(on_accelerator, folder_of, options):
    counts = for_each_block(on_accelerator, folder_of, 2, "fsdp", **options)
    assert set(starting_with("upload", counts)) == {"upload bytes on a side stream"}
    assert set(starting_with("download", counts)) == {"download bytes on a side stream"}
    # The host takes a block's gradients one block after they left.
    assert starting_with("wait", counts) == ({"wait event": 1} if "cpu_offload" in options else {})


def test_train_reads_each_batch_ahead_of_its_step_on_another_thread(on_accelerator, folder_of):
    def main(folder):
        import threading

        real, read, ahead = corpus.batch_of, [], []

        def batch_of(*args):
            read.append(threading.current_thread() is threading.main_thread())
            return real(*args)

        with patch.object(corpus, "batch_of", batch_of):
            train(TrainOptions(model=folder, data="random", length=16, steps=3), lambda *_: ahead.append(len(read)))
        return read[:3], ahead

    assert on_accelerator(2, main, folder_of())[0] == ([False] * 3, [0, 2, 3, 3])


def host_exchanges():
    return job.join().control._get_backend(torch.device("cpu"))._get_sequence_number_for_group()


def test_a_step_exchanges_host_objects_once(on_accelerator, folder_of, tmp_path):
    def main(folder):
        model, in_loop, in_train = sw.load(folder, "fsdp"), [], []
        for _ in range(3):
            sw.forward_backward(model, tiny.plain())
            sw.clip_grad_norm(model, 1.0)
            in_loop.append(host_exchanges())
        settings = TrainOptions(model=folder, data="random", out=tmp_path, length=16, steps=4)
        train(settings, lambda *_: in_train.append(host_exchanges()))
        return torch.tensor(in_loop).diff().tolist(), torch.tensor(in_train[1:]).diff().tolist()

    assert on_accelerator(2, main, folder_of()) == [([1, 1], [1, 1, 1])] * 2
