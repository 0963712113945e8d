"""What a GPU pays for, counted: waits, kernel launches, copies on the compute stream, and host messages."""

import pytest
import torch

import shardwright as sw
from shardwright.config.layout import RANK_AXES
from shardwright.config.train import TrainOptions
from shardwright.jobs.train.run import train
from shardwright.runtime.comm import job
from tests.support import tiny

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
