"""Images on the accelerator: plain transformers' gradients and samples."""

import pytest
import torch

import shardwright as sw
from tests.step.test_images import equal_under, sampled_under
from tests.support import seeing
from tests.support.equal import assert_close


@pytest.mark.parametrize(
    ("kind", "layout", "train_towers", "options"),
    [
        ("Qwen3VL", "tpsp", True, {"activation_offload": "cpu"}),
        ("Qwen3VL", "pp", False, {}),
        ("Gemma3", "ring", True, {"cpu_offload": True}),
        ("Idefics3", "fsdp", False, {"cpu_offload": True}),
    ],
)
@pytest.mark.sample(1)
def test_every_gradient_is_that_of_a_row_at_a_time(on_accelerator, seeing_folder, kind, layout, train_towers, options):
    on_accelerator(2, equal_under, seeing_folder(kind), kind, layout, train_towers, **options)


@pytest.mark.parametrize("kind", ["Qwen3VL", "Gemma3"])
@pytest.mark.sample(1)
def test_a_seed_gives_the_samples_that_it_gives_on_the_cpu(on_accelerator, seeing_folder, kind):
    assert (
        on_accelerator(2, sampled_under, seeing_folder(kind), kind, "fsdp")
        == [sampled_under(seeing_folder(kind), kind, "fsdp")] * 2
    )


@pytest.mark.parametrize(("kind", "train_towers"), [("Gemma3", True), ("Idefics3", True), ("Qwen3VL", False)])
def test_bfloat16_is_as_close_as_plain_transformers_in_bfloat16(on_accelerator, seeing_folder, kind, train_towers):
    def main(folder):
        made, model = seeing.named(kind), sw.load(folder, "ring", "bfloat16", train_towers=train_towers)
        batch, media = made.mixed()
        exact = made.expected(batch, media).logits
        halved = [{name: x.bfloat16() if x.is_floating_point() else x for name, x in own.items()} for own in media]
        rough = seeing.oracle.run(seeing.oracle.load(folder, torch.bfloat16), batch, media=halved).logits
        assert sw.forward_backward(model, batch).isfinite()
        assert_close(sw.logits(model, batch), exact, "logits", floor=2 * float((rough - exact).norm()))

    on_accelerator(2, main, seeing_folder(kind))
