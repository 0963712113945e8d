"""`loss_fn=` and `teacher=`, against plain transformers."""

import pytest
import torch

import shardwright as sw
from shardwright.config.layout import RANK_AXES
from tests.support import objectives, oracle, tiny
from tests.support.allocations import peak_above_start
from tests.support.equal import assert_close, assert_gradients, ranks_of, whole

PAIRS = [pytest.param(layout, marks=pytest.mark.thorough) for layout in ("fsdp=2,ring=2", "pp=2,tpsp=2", "pp=2,ring=2")]


@pytest.mark.parametrize("layout", [*(f"{axis}=2" for axis in RANK_AXES), *PAIRS])
@pytest.mark.sample(2)
def test_a_loss_that_couples_rows_is_exact_with_and_without_micro_batches(on_ranks, folder_of, layout):
    on_ranks(ranks_of(layout), objectives.assert_loss_fn, folder_of(), layout)


def test_such_a_loss_is_exact_with_the_experts_split(on_ranks, folder_of):
    on_ranks(2, objectives.assert_loss_fn, folder_of("qwen3_moe", output_router_logits=False), "ep=2")


def test_local_losses_are_summed_over_the_data_ranks(on_ranks, folder_of):
    def main(folder):
        model, batch = sw.load(folder, "fsdp", "float32"), tiny.plain(4)
        own = {"input_ids": batch["input_ids"].chunk(2)[sw.data_rank(model)[0]]}
        expected = oracle.run(oracle.load(folder), batch, lambda x: sum(map(objectives.coupled, x.chunk(2))))
        loss = sw.forward_backward(model, own, 1, local=True, loss_fn=objectives.coupled)
        assert_close(loss, sum(map(objectives.coupled, expected.logprobs.chunk(2))), "loss")
        assert_gradients(model, expected)

    on_ranks(2, main, folder_of())


@pytest.mark.parametrize("layout", ["ring", "pp"])
def test_both_passes_drop_the_same_activations(on_ranks, folder_of, layout):
    """The gradient of a square is twice the value, so it is right only if that value has the second pass's masks."""

    def main(folder):
        model, batch, found = sw.load(folder, layout, "float32").train(), tiny.plain(4), []
        for loss_fn in (None, lambda table: (table.sum() / 64) ** 2):
            torch.manual_seed(0)
            model.zero_grad()
            loss = sw.forward_backward(model, batch, 1, loss_fn=loss_fn)
            found.append((loss, [whole(p.grad).clone() for p in model.parameters()]))
        (mean, grads), (square, theirs) = found
        assert not torch.isclose(mean, sw.forward_backward(model, batch, 1), rtol=1e-4)
        assert_close(square, mean**2, "loss", tolerance=1e-5)
        assert_close(
            torch.cat([x.flatten() for x in theirs]), torch.cat([x.flatten() for x in grads]) * 2 * mean, "all"
        )

    on_ranks(2, main, folder_of("gpt2", resid_pdrop=0.3))


@pytest.mark.thorough
def test_neither_takes_more_memory_than_a_step_and_a_chunk_of_logits(folder_of):
    folder, batch = folder_of(vocab_size=65536), tiny.plain(8, 256)
    model, teacher = sw.load(folder, dtype="float32"), sw.load(folder, dtype="float32", trainable=False)
    sw.forward_backward(model, batch, 4)
    plain, coupled, taught = (
        peak_above_start(lambda options=options: sw.forward_backward(model, batch, 4, **options))
        for options in ({}, {"loss_fn": objectives.coupled}, {"teacher": teacher})
    )
    assert coupled < 1.02 * plain
    assert taught < 1.1 * plain < 4 * 256 * 65536 * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_fn": lambda table: table.sum(1)}, r"shape \[3\]; return a tensor of one number"),
        ({"loss_fn": lambda table: table.detach().sum()}, "does not depend on its argument"),
        ({"loss_fn": 3}, "give a function"),
        ({"teacher": torch.nn.Linear(1, 1)}, "has no layout"),
    ],
)
def test_a_wrong_objective_is_refused_and_the_model_stays_usable(folder_of, options, message):
    model = sw.load(folder_of(), dtype="float32")
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.forward_backward(model, tiny.plain(), **options)
    sw.forward_backward(model, tiny.plain())
    assert_gradients(model, oracle.run(oracle.load(folder_of()), tiny.plain()))


def test_what_ranks_could_not_agree_on_is_refused(on_ranks, folder_of):
    def main(folder, other):
        model, rank = sw.load(folder, "ring", "float32"), torch.distributed.get_rank()
        for options, message in [
            ({"loss_fn": lambda table: table.sum() * (1 + rank)}, "give them the same rewards"),
            ({"teacher": sw.load(folder, "fsdp", "float32")}, "load the teacher with the layout ring=2"),
            ({"teacher": sw.load(other, "ring", "float32")}, "the teacher has 140 tokens"),
        ]:
            with pytest.raises(sw.ShardwrightError, match=message):
                sw.forward_backward(model, tiny.plain(), **options)
        with pytest.raises(sw.ShardwrightError, match="loss_fn"):
            sw.token_logprobs(sw.load(folder, "pp", "float32"), tiny.plain())

    on_ranks(2, main, folder_of(), folder_of(vocab_size=140))


@pytest.mark.parametrize("layout", [*(f"{axis}=2" for axis in RANK_AXES), *PAIRS])
@pytest.mark.sample(2)
def test_the_divergence_from_a_wider_teacher_of_another_family_is_exact(on_ranks, folder_of, layout):
    teacher = folder_of("gemma2", hidden_size=54, num_hidden_layers=4, layer_types=None)
    on_ranks(ranks_of(layout), objectives.assert_distilled, folder_of(), teacher, layout)


@pytest.mark.parametrize("options", [{"offload": "disk"}, {"cpu_offload": True}])
def test_a_teacher_may_be_offloaded_and_the_experts_split(on_ranks, folder_of, options):
    student = folder_of("qwen3_moe", output_router_logits=False)
    on_ranks(2, objectives.assert_distilled, student, folder_of(), "ep=2", "fsdp=2", **options)


def test_a_teacher_may_be_packed(on_ranks, folder_of, tmp_path):
    packed, plain = objectives.packed_teacher(folder_of(**objectives.EVEN), tmp_path)
    on_ranks(2, objectives.assert_distilled, folder_of(), plain, "fsdp=2", source=packed, packed=True)
