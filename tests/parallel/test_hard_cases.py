import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import shardwright as sw
from shardwright.config import layout as layouts
from shardwright.families.spec import ModelSpec
from shardwright.parallel import pipeline
from tests.support import oracle, rotary, tiny
from tests.support.equal import assert_close, assert_equal, assert_gradients, assert_step, ranks_of, whole

ROPES = {
    "linear": {"factor": 2.0},
    "yarn": {"factor": 2.0, "original_max_position_embeddings": 8},
    "llama3": {"factor": 8.0, "original_max_position_embeddings": 8, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
}


@pytest.mark.parametrize("axis", ["ulysses", "tp", "tpsp", "odysseus"])
@pytest.mark.parametrize(("heads", "kv_heads"), [(8, 1), (2, 2)])
@pytest.mark.sample(1)
def test_one_kv_head_or_fewer_heads_than_ranks_is_equal(on_ranks, folder_of, axis, heads, kv_heads):
    on_ranks(4, assert_equal, folder_of("qwen3", num_attention_heads=heads, num_key_value_heads=kv_heads), axis)


@pytest.mark.parametrize("axis", ["ulysses", "ring", "tpsp"])
def test_gpt2_at_its_last_position_on_three_ranks_is_equal(on_ranks, folder_of, axis):
    on_ranks(3, assert_equal, folder_of("gpt2"), axis, [tiny.plain(1, 1024)])


@pytest.mark.parametrize("layout", ["ring=4", "ring=2,ulysses=2"])
def test_a_window_of_four_at_length_32_is_equal(on_ranks, folder_of, layout):
    on_ranks(4, assert_equal, folder_of("mistral"), layout, [tiny.plain(1, 32)])


@pytest.mark.thorough
def test_eight_ranks_on_three_axes_are_equal(folder_of):
    sw.launch(
        assert_equal, folder_of("qwen3"), "ring=2,tpsp=2,pp=2", [tiny.padded(), tiny.packed()], ranks=8, device="cpu"
    )


@pytest.mark.parametrize("layout", ["pp=3", "fsdp=2,pp=2"])
def test_a_pipeline_takes_any_batch_and_lengths_that_change(on_ranks, folder_of, layout):
    batches = [tiny.plain(5, 9), tiny.plain(1, 30), tiny.plain(5, 4)]
    on_ranks(ranks_of(layout), assert_equal, folder_of(), layout, batches, micro_batch_size=2)


@pytest.mark.parametrize("layout", ["ddp=2", "fsdp=2,ring=2", "tpsp=2,pp=2"])
def test_experts_that_a_rank_never_uses_and_the_router_loss_over_micro_batches_are_equal(on_ranks, folder_of, layout):
    batch = {"input_ids": torch.tensor([[7, 7], [90, 90], [33, 4]])}
    folder = folder_of("mixtral", num_local_experts=16, num_experts_per_tok=2)
    on_ranks(ranks_of(layout), assert_equal, folder, layout, [batch, tiny.padded()], micro_batch_size=1)


@pytest.mark.parametrize("layout", ["ulysses", "ring", "fsdp"])
@pytest.mark.parametrize("kind", ROPES)
def test_scaled_rotary_types_are_equal(on_ranks, folder_of, kind, layout):
    def main(folder):
        model, reference, ids = sw.load(folder, layout, "float32"), oracle.load(folder), tiny.ids(2, 20)
        mask = torch.ones_like(ids)
        mask[1, 6:] = 0
        batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
        loss = reference(**batch).loss
        loss.backward()
        grads = {name: p.grad for name, p in reference.named_parameters(remove_duplicate=False)}
        assert_close(sw.forward_backward(model, batch), loss, "loss", tolerance=1e-5)
        assert_gradients(model, oracle.Expected(loss, None, None, grads, 1.0))

    rope = {"rope_type": kind, "rope_theta": 100.0, **ROPES[kind]}
    on_ranks(2, main, folder_of(max_position_embeddings=16, rope_parameters=rope))


@pytest.mark.parametrize("scale", [1, 30])
def test_ring_in_bfloat16_stays_within_twice_one_processs_error(on_ranks, tmp_path, scale):
    made = tiny.model("mistral", sliding_window=None, num_hidden_layers=1)
    for projection in (made.model.layers[0].self_attn.q_proj, made.model.layers[0].self_attn.k_proj):
        projection.weight.data.mul_(scale)
    made.bfloat16().save_pretrained(tmp_path)

    def main():
        model, batch = sw.load(tmp_path, "ring", "bfloat16"), tiny.plain(2, 128)
        sw.forward_backward(model, batch)
        exact, rough = (oracle.run(oracle.load(tmp_path, dtype), batch) for dtype in (torch.float32, torch.bfloat16))
        for name, parameter in model.named_parameters():
            assert (whole(parameter.grad) - exact.grads[name]).norm() <= 2 * (
                rough.grads[name] - exact.grads[name]
            ).norm(), name

    on_ranks(4, main)


@pytest.mark.parametrize("layout", ["ddp=2,tp=2", "ring=2,pp=2"])
def test_with_dropout_replicas_agree_data_ranks_differ_and_a_seed_repeats(on_ranks, folder_of, layout):
    def main(folder):
        batch, runs = {"input_ids": tiny.ids(1, 12).expand(2, -1)}, []
        for seed, checkpoint in ((1, False), (1, True), (2, False)):
            model, seen = sw.load(folder, layout, "float32", grad_checkpoint=checkpoint).train(), []
            model.transformer.drop.register_forward_hook(lambda _, args, output, seen=seen: seen.append(output == 0))
            torch.manual_seed(seed + 10 * dist.get_rank())
            loss = sw.forward_backward(model, batch)
            runs.append((loss, seen[0], whole(model.transformer.wte.weight.grad), model.transformer.ln_f.weight.grad))
        (loss, mask, grad, norm_grad), again, other = runs
        assert loss == again[0] != other[0]
        assert_close(again[2], grad, "the gradient with checkpointing", tolerance=1e-6)
        return mask, norm_grad.to_local() if "tp" in layout else None

    masks, grads = zip(
        *on_ranks(4, main, folder_of("gpt2", resid_pdrop=0.2, embd_pdrop=0.2, attn_pdrop=0.2)), strict=True
    )
    if "tp" in layout:
        assert torch.equal(masks[0], masks[1])
        assert not torch.equal(masks[0], masks[2])
        assert all(torch.equal(grad, grads[0]) for grad in grads)


@pytest.mark.parametrize(("vocabulary", "expected"), [(10, [3, 3, 2]), (1000, [4, 3, 1])])
def test_stages_count_the_heads_cost(vocabulary, expected):
    shares = pipeline.balance(ModelSpec.of(tiny.model(num_hidden_layers=8, vocab_size=vocabulary)), 3)
    assert sorted(map(len, shares), reverse=True) == expected
    assert len(shares[-1]) == expected[-1]


@st.composite
def cases(draw):
    kv_heads = draw(st.integers(1, 3))
    sizes = {
        "num_key_value_heads": kv_heads,
        "num_attention_heads": kv_heads * draw(st.integers(1, 3)),
        "intermediate_size": draw(st.integers(16, 40)),
        "vocab_size": draw(st.integers(131, 140)),
        "num_hidden_layers": draw(st.integers(4, 5)),
        "sliding_window": draw(st.none() | st.integers(1, 9)),
        "tie_word_embeddings": draw(st.booleans()),
    }
    options = {"zero": draw(st.sampled_from([0, 2, 3])), "grad_checkpoint": draw(st.booleans())}
    layout = draw(st.sampled_from([layout for ranks in (2, 3, 4) for layout in layouts.every(ranks)]))
    shape = draw(st.integers(1, 5)), draw(st.integers(4, 24))
    return sizes, options, str(layout), shape, draw(st.integers(0, 1000)), draw(st.none() | st.integers(1, 2))


@settings(max_examples=30, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(cases())
@pytest.mark.thorough
def test_any_shape_mask_and_layout_is_equal(on_ranks, case):
    def main(sizes, options, layout, shape, seed, micro_batch_size):
        generator = torch.Generator().manual_seed(seed)
        holes, restarts, ignored = torch.rand(3, *shape, generator=generator) < 0.2
        holes[0, :2] = restarts[0, :2] = ignored[0, :2] = False
        counts = (~holes).cumsum(1)
        positions = (counts - (counts * (restarts & ~holes)).cummax(1).values.clamp(min=1)).clamp(min=0)
        ids = tiny.ids(*shape, seed)
        batch = {
            "input_ids": ids,
            "attention_mask": ~holes,
            "position_ids": positions,
            "labels": ids.masked_fill(ignored, -100),
        }
        model = sw.parallelize(tiny.model("mistral", **sizes), layout, **options)
        assert_step(model, tiny.model("mistral", **sizes), batch, micro_batch_size=micro_batch_size)

    on_ranks(ranks_of(case[2]), main, *case)


def test_a_model_that_repeats_its_blocks_and_runs_some_without_gradients_is_equal(on_ranks, folder_of):
    on_ranks(2, assert_equal, folder_of("hrm_text"), "fsdp=2", [tiny.plain()])


@pytest.mark.parametrize("layout", ["fsdp", "ring", "ulysses", "tpsp", "pp"])
@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
@pytest.mark.sample
def test_each_document_has_the_rotary_frequencies_of_its_own_length(on_ranks, folder_of, kind, layout):
    on_ranks(2, rotary.assert_each_alone, rotary.folder(folder_of, kind), layout)
