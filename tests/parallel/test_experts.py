import copy
import json

import peft
import pytest
import torch

import shardwright as sw
from shardwright.parallel.expert.load import ExpertLoad
from shardwright.parallel.state import state_of
from shardwright.runtime.comm import collectives
from tests.support import oracle, tiny
from tests.support.equal import assert_close, assert_equal, assert_step, ranks_of

FAMILIES = ["qwen3_moe", "gpt_oss", "qwen2_moe"]  # router losses; biases; a shared expert
ON_FOUR = ["ep=4", "fsdp=4,ep=2", "ddp=4,ep=2", "ddp=2,fsdp=2,ep=4", "fsdp=2,ring=2,ep=2", "ring=2,ulysses=2,ep=4"]
ON_FOUR += [f"fsdp=2,{axis}=2,ep=4" for axis in ("tp", "tpsp", "odysseus")] + ["fsdp=2,tp=2", "fsdp=2,pp=2,ep=2"]


@pytest.mark.parametrize("family", FAMILIES)
def test_five_experts_on_two_ranks_are_equal(on_ranks, folder_of, family):
    on_ranks(2, assert_equal, folder_of(family), "ep=2")


@pytest.mark.parametrize("layout", ON_FOUR)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("options", [{}, {"grad_checkpoint": True, "zero": 2}, {"cpu_offload": True}, {"zero": 0}])
@pytest.mark.sample(6)
def test_experts_are_equal_beside_every_other_axis(on_ranks, folder_of, family, layout, options):
    """Five experts over four ranks leave one rank none."""
    on_ranks(4, assert_equal, folder_of(family), layout, [tiny.packed()], 1 if options else None, **options)


@pytest.mark.thorough
@pytest.mark.parametrize("layout", ["fsdp=4,odysseus=2,ep=4", "ddp=2,fsdp=2,tp=2,ep=4", "fsdp=6,ep=3"])
def test_three_axes_that_cut_one_dim_are_equal(on_ranks, folder_of, layout):
    on_ranks(ranks_of(layout), assert_equal, folder_of("qwen2_moe"), layout, [tiny.packed()])


def test_a_rank_that_gets_no_token_and_one_that_has_none_are_equal(on_ranks):
    def main():
        reference = tiny.model("gpt_oss")
        for layer in reference.model.layers:
            layer.mlp.router.bias.data[3:] = -30.0
        model = sw.parallelize(copy.deepcopy(reference), "ep=2", grad_checkpoint=True)
        load = ExpertLoad(state_of(model))
        expected = assert_step(model, reference, tiny.plain(rows=1))
        assert not expected.grads["model.layers.0.mlp.experts.down_proj"][3:].any()
        figures = load.take()
        assert figures["expert_rank_imbalance"] == 2 and figures["idle_experts"] >= 0.4
        assert 5 / 3 <= figures["expert_imbalance"] <= 5 / 2 and load.take() == {}

    on_ranks(2, main)


@pytest.mark.parametrize("layout", ["ep=2", "tp=2", "tpsp=2"])
def test_each_rank_stores_only_its_experts(on_ranks, folder_of, layout):
    def main(folder):
        return len(sw.load(folder, layout).model.layers[0].mlp.experts.down_proj.to_local())

    assert on_ranks(2, main, folder_of("gpt_oss")) == [3, 2]


def test_a_token_goes_to_a_rank_once(on_ranks, folder_of):
    def main(folder):
        model, reference, batch = sw.load(folder, "ep=2", "float32"), oracle.load(folder), tiny.plain(rows=2)
        rank, chosen = torch.distributed.get_rank(), []
        for layer in reference.model.layers:
            layer.mlp.experts.register_forward_pre_hook(lambda _, args: chosen.append(args[1]))
        reference(batch["input_ids"])
        away = (torch.stack(chosen).view(3, 2, -1, 3) >= 3) != torch.tensor([False, True])[:, None, None]
        assert away.sum(-1).max() > 1
        leaving, coming = (int(away[:, source].any(-1).sum()) for source in (rank, 1 - rank))
        before = collectives.bytes_sent["all_to_all"]
        sw.forward_backward(model, batch)
        # Each way: a token with its choices and weights, and the gradient of the row that it is answered with.
        assert collectives.bytes_sent["all_to_all"] - before == (leaving + coming) * (2 * 40 + 2 * 3) * 4

    on_ranks(2, main, folder_of("qwen3_moe", num_experts_per_tok=3))


@pytest.mark.parametrize("layout", ["ep=2", "fsdp=2", "tp=2", "tpsp=2"])
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.sample
def test_lora_on_fused_experts_is_pefts_and_both_forms_load(on_ranks, folder_of, tmp_path, family, layout):
    def main(folder):
        torch.manual_seed(0)
        fused = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(r=3, target_modules=["q_proj"], target_parameters=fused, init_lora_weights=False)
        reference, batch = peft.get_peft_model(oracle.load(folder), config).eval(), tiny.packed()
        model = sw.parallelize(copy.deepcopy(reference), layout, grad_checkpoint=True)
        expected = assert_step(model, reference, batch).logits
        sw.save(model, tmp_path / "adapter")
        sw.save(model, tmp_path / "merged", merge=True)
        adapted = peft.PeftModel.from_pretrained(oracle.load(folder), tmp_path / "adapter", is_trainable=True)
        for opened in (adapted, oracle.load_whole(tmp_path / "merged")):
            assert_close(oracle.run(opened, batch).logits, expected, "logits")

    on_ranks(2, main, folder_of(family, output_router_logits=False))


@pytest.mark.parametrize("layout", ["ep=2", "tpsp=2"])
def test_spread_experts_generate_and_save_as_one_device(on_ranks, folder_of, tmp_path, layout):
    def main(folder):
        model, prompt = sw.load(folder, layout, "float32"), tiny.ids(2, 7)
        ours, theirs = (one.generate(prompt, max_new_tokens=4, do_sample=False) for one in (model, oracle.load(folder)))
        assert torch.equal(ours, theirs)
        sw.save(model, tmp_path / "saved")

    on_ranks(2, main, folder := folder_of("qwen3_moe", output_router_logits=False))
    saved = oracle.load_whole(tmp_path / "saved").state_dict()
    assert all(torch.equal(saved[name], x) for name, x in oracle.load(folder).state_dict().items())


@pytest.mark.thorough
def test_a_run_resumes_under_another_spread_of_the_experts(on_ranks, folder_of, tmp_path):
    def main(folder):
        def start(layout):
            model = sw.load(folder, layout, "float32")
            return model, torch.optim.AdamW(model.parameters(), 1e-2, fused=True)

        def step(model, optimizer):
            optimizer.zero_grad()
            loss = sw.forward_backward(model, tiny.plain())
            sw.clip_grad_norm(model, 0.1)
            optimizer.step()
            return loss

        step(*(first := start("fsdp=4,ep=2")))
        sw.save_state(tmp_path / "state", *first)
        sw.load_state(tmp_path / "state", *(second := start("ring=2,tp=2,ep=4")))
        for _ in range(2):
            assert_close(step(*second), step(*first), "loss", tolerance=1e-5)

    on_ranks(4, main, folder_of("gpt_oss"))


def test_train_adapts_the_experts_and_reports_their_load(on_ranks, folder_of, tmp_path):
    def main(folder):
        sizes = {"length": 16, "steps": 2, "lora": 2, "lora_targets": "experts"}
        sw.train(folder, "random", out=tmp_path, layout="ep=2", dtype="float32", **sizes)

    on_ranks(2, main, folder := folder_of("gpt_oss"))
    for row in map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines()):
        assert 1 <= row["expert_rank_imbalance"] <= 2 and 1 <= row["expert_imbalance"] <= 5 / 2
    adapted = peft.PeftModel.from_pretrained(oracle.load(folder), tmp_path)
    learned = [x.any() for name, x in adapted.named_parameters() if "lora_B" in name]
    assert len(learned) == 3 * 2 and all(learned)


@pytest.mark.parametrize(("family", "reason"), [("llama", "has no experts"), ("jetmoe", "experts interface")])
def test_ep_is_refused_where_there_is_nothing_to_spread(on_ranks, family, reason):
    def main():
        with pytest.raises(sw.ShardwrightError, match=f"{reason}; leave ep out"):
            sw.parallelize(tiny.model(family, intermediate_size=24), "ep=2")

    on_ranks(2, main)
