import copy
from unittest.mock import patch

import peft
import pytest
import torch

import shardwright as sw
from shardwright.config.layout import RANK_AXES
from shardwright.kernels import lora
from tests.support import oracle, tiny
from tests.support.equal import assert_close, assert_step, ranks_of


def adapted(folder, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(
        **{"r": 3, "lora_alpha": 5, "target_modules": "all-linear", "init_lora_weights": False} | options
    )
    return peft.get_peft_model(oracle.load(folder), config).eval()


def is_equal_and_saves(folder, layout, out, merges=True, **options):
    reference, batch = adapted(folder, **options), tiny.packed()
    model = sw.parallelize(copy.deepcopy(reference), layout, grad_checkpoint=True)
    expected = assert_step(model, reference, batch).logits
    sw.save(model, out / "adapter")
    assert_close(
        oracle.run(
            peft.PeftModel.from_pretrained(oracle.load(folder), out / "adapter", is_trainable=True), batch
        ).logits,
        expected,
        "logits",
    )
    if merges:
        sw.save(model, out / "merged", merge=True)
        assert_close(oracle.run(oracle.load_whole(out / "merged"), batch).logits, expected, "merged logits")
    with pytest.raises(sw.ShardwrightError, match="merge=True"):
        model.merge_and_unload()


@pytest.mark.parametrize(
    ("family", "layout"),
    [("llama", f"{axis}=2") for axis in RANK_AXES]
    + [("gpt2", "tp=3"), ("phi3", "tpsp=2,pp=2"), ("qwen3", "fsdp=2,odysseus=2"), ("opt", "tp=2")],
)
@pytest.mark.sample(3)
def test_lora_is_peft_in_one_process_and_both_forms_load(on_ranks, folder_of, tmp_path, family, layout):
    on_ranks(ranks_of(layout), is_equal_and_saves, folder_of(family), layout, tmp_path)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("tp=2", {"target_modules": ["lm_head", "o_proj", "v_proj"], "lora_bias": True, "modules_to_save": ["norm"]}),
        ("pp=2", {"target_modules": ["embed_tokens", "up_proj"], "modules_to_save": ["lm_head"]}),
        ("ring=2", {"use_dora": True, "bias": "all"}),
    ],
)
def test_pefts_other_options_are_equal(on_ranks, folder_of, tmp_path, layout, options):
    on_ranks(2, is_equal_and_saves, folder_of(tie_word_embeddings=False), layout, tmp_path, False, **options)


def test_the_update_is_fused_except_in_a_layer_that_the_user_hooks(on_ranks, folder_of):
    def main(folder):
        reference, fused = adapted(folder, target_modules=["up_proj"]), []
        model = sw.parallelize(copy.deepcopy(reference), "fsdp")
        for _ in range(2):
            with patch.object(lora, "adapted", wraps=lora.adapted) as spy:
                assert_step(model, reference, tiny.packed())
            fused.append(spy.call_count)
            for one in (model, reference):
                one.zero_grad()
                one.base_model.model.model.layers[0].mlp.up_proj.base_layer.register_forward_hook(lambda *x: 2 * x[2])
        return fused, model.config.num_hidden_layers

    (((before, after), layers),) = on_ranks(1, main, folder_of(attention_bias=True, mlp_bias=True))
    assert before * (layers - 1) == after * layers > 0


def test_what_a_layout_cannot_do_with_peft_is_refused(on_ranks, folder_of):
    def main(folder):
        with pytest.raises(sw.ShardwrightError, match="only plain LoRA"):
            sw.parallelize(adapted(folder, use_dora=True), "tp")
        prompted = peft.get_peft_model(
            oracle.load(folder), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        )
        with pytest.raises(sw.ShardwrightError, match="PROMPT_TUNING"):
            sw.parallelize(prompted, "fsdp")

    on_ranks(2, main, folder_of())
