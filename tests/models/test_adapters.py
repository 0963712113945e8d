import json
import logging

import peft
import pytest
import torch

import shardwright as sw
from tests.jobs.train.test_runs import run
from tests.support import adapters, cli, oracle, published, quantized, tiny
from tests.support.equal import assert_close, assert_step
from tests.support.options import export

BATCH = tiny.plain()


def logits(model):
    return model(**BATCH).logits


def reopened(base, adapter):
    return peft.PeftModel.from_pretrained(oracle.load(base), adapter)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("tp=2", {"target_modules": ["lm_head", "o_proj"], "modules_to_save": ["norm"], "use_rslora": True}),
        ("pp=2", {"target_modules": ["embed_tokens", "up_proj"], "modules_to_save": ["lm_head"]}),
        ("ring=2", {"use_dora": True, "bias": "all"}),
    ],
)
def test_a_folder_or_a_config_of_pefts_is_loaded_by_slices(on_ranks, folder_of, tmp_path, layout, options):
    def main(folder, adapter):
        reference = peft.PeftModel.from_pretrained(oracle.load(folder), adapter, is_trainable=True).eval()
        assert_step(sw.load(adapter, layout, "float32"), reference, BATCH)
        config = peft.LoraConfig(**{"target_modules": "all-linear"} | options)
        new = sw.load(folder, layout, "float32", adapter=config)
        assert isinstance(new, peft.PeftModel)
        assert_close(sw.logits(new, BATCH), logits(oracle.load(folder)), "logits before any step")

    folder = folder_of(tie_word_embeddings=False)
    made = adapters.make(oracle.load(folder), tmp_path, **options)
    with torch.no_grad():
        for parameter in filter(lambda p: p.requires_grad, made.parameters()):
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
    made.save_pretrained(tmp_path)
    on_ranks(2, main, folder, tmp_path)


def test_every_job_takes_an_adapter(folder_of, tmp_path):
    made = adapters.make(oracle.load(folder_of()), adapter := tmp_path / "adapter")
    expected, count = logits(made), made.get_nb_trainable_parameters()[0]
    assert sw.check(adapter, mode="correctness", length=16, layers=2).passed
    assert sw.plan(adapter, hardware="h100", ranks=1, length=16, top=1).trained_parameters == count
    assert export(adapter, tmp_path / "copy").adapter
    assert torch.equal(logits(reopened(folder_of(), tmp_path / "copy")), expected)
    export(adapter, tmp_path / "merged", merge=True)
    assert_close(logits(oracle.load_whole(tmp_path / "merged")), expected, "merged logits")
    for source in (adapter, tmp_path / "merged"):
        sw.quantize(source, out=source / "small", method="rtn", dtype="float32")
    assert torch.equal(*(logits(oracle.load_whole(source / "small")) for source in (adapter, tmp_path / "merged")))

    further = run(adapter, tmp_path / "further", steps=1, learning_rate=1e-5)
    assert further.losses == pytest.approx(run(tmp_path / "merged", None, steps=1).losses, rel=1e-5)
    assert 0 < (logits(reopened(folder_of(), tmp_path / "further")) - expected).norm() < 0.01 * expected.norm()
    with pytest.raises(sw.ShardwrightError, match="adapter of rank 3"):
        run(adapter, None, lora=8)


def test_qlora_is_saved_resumed_and_exported_as_it_was_trained(folder_of, tmp_path):
    whole = run(folder_of(), tmp_path / "a", steps=2, lora=2, qlora=True, save_every=1)
    again = run(folder_of(), None, resume_from=str(tmp_path / "a/checkpoint-1"))
    assert again.losses == whole.losses[1:]
    expected = logits(
        peft.PeftModel.from_pretrained(quantized.rounded_to_nf4(oracle.load(folder_of())), tmp_path / "a")
    )
    assert_close(sw.logits(sw.load(tmp_path / "a", dtype="float32"), BATCH), expected, "the adapter's logits")
    for number, source in enumerate((tmp_path / "a", tmp_path / "a/checkpoint-2")):
        export(source, tmp_path / str(number), merge=True)
        assert_close(logits(oracle.load_whole(tmp_path / str(number))), expected, "merged logits")


def test_a_changed_config_needs_a_merge_unless_only_training_reads_it(folder_of, tmp_path):
    with pytest.raises(sw.ShardwrightError, match=r"cannot carry a change of rope_theta.*--merge"):
        run(folder_of(), tmp_path / "a", steps=1, lora=2, rope_theta=50.0)
    run(folder_of(), tmp_path / "b", steps=1, lora=2, set=["attention_dropout=0.1"])
    run(folder_of(), tmp_path / "a", steps=1, lora=2, rope_theta=50.0, merge=True, save_every=1)
    with pytest.raises(sw.ShardwrightError, match="--merge"):
        export(tmp_path / "a/checkpoint-1", tmp_path / "c")
    export(tmp_path / "a/checkpoint-1", tmp_path / "c", merge=True)
    assert oracle.load_whole(tmp_path / "c").config.rope_parameters["rope_theta"] == 50.0
    assert torch.equal(*(logits(oracle.load_whole(tmp_path / name)) for name in "ac"))


@pytest.mark.parametrize("layout", ["fsdp", "pp"])
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (tiny.VOCABULARY, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        (tiny.VOCABULARY, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (tiny.VOCABULARY - 9, {}),
    ],
)
def test_peft_and_we_restore_tied_copies_and_a_cut_vocabulary(on_ranks, folder_of, tmp_path, layout, rows, options):
    def base(folder):
        model = oracle.load(folder)
        model.resize_token_embeddings(rows)
        return model

    def main(folder):
        lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, **options)
        model = sw.parallelize(peft.get_peft_model(base(folder), lora), layout, "float32")
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)
        sw.forward_backward(model, batch := {"input_ids": BATCH["input_ids"] % rows})
        optimizer.step()
        sw.save(model, tmp_path)
        trained = sw.logits(model, batch)
        assert_close(peft.PeftModel.from_pretrained(base(folder), tmp_path)(**batch).logits, trained, "peft's")
        assert_close(sw.logits(sw.load(tmp_path, layout, "float32"), batch), trained, "ours")

    on_ranks(2, main, folder_of())


@pytest.mark.parametrize(
    "name", ["model.embed_tokens.weight", "lm_head.weight", "model.layers.1.input_layernorm.weight"]
)
def test_a_base_that_has_changed_outside_its_blocks_matrices_is_refused(tmp_path, name):
    (model := tiny.model("mistral")).save_pretrained(tmp_path / "base")
    run(tmp_path / "base", tmp_path / "adapter", steps=1, lora=2, save_every=1)
    model.get_parameter(name).data[-1] += 0.1
    model.save_pretrained(tmp_path / "base")
    with pytest.raises(sw.ShardwrightError, match="was trained on other weights"):
        sw.load(tmp_path / "adapter")
    with pytest.raises(sw.ShardwrightError, match="has other weights"):
        run(tmp_path / "base", tmp_path / "adapter", steps=2, resume=True)


def test_an_adapter_that_does_not_fit_is_refused(folder_of, tmp_path):
    tiny.model().save_pretrained(base := tmp_path / "base")
    run(base, adapter := tmp_path / "adapter", steps=1, lora=2)
    for other, message in [
        ({"num_hidden_layers": 4}, "lacks"),
        ({"num_hidden_layers": 2}, "it has"),
        ({"head_dim": 4}, "size"),
    ]:
        with pytest.raises(sw.ShardwrightError, match=f"does not fit this model.*{message}"):
            sw.load(folder_of(**other), adapter=adapter)
    with pytest.raises(sw.ShardwrightError, match="needs the whole base"):
        sw.load(base, adapter=peft.LoraConfig(init_lora_weights="pissa"))
    with pytest.raises(sw.ShardwrightError, match="modules_to_save instead"):
        sw.load(base, adapter=peft.LoraConfig(target_modules=["embed_tokens"], ensure_weight_tying=True))
    tiny.model(seed=1).save_pretrained(base)
    with pytest.raises(sw.ShardwrightError, match="was trained on other weights"):
        sw.load(adapter)
    base.rename(tmp_path / "moved")
    with pytest.raises(sw.ShardwrightError, match="correct base_model_name_or_path"):
        sw.load(adapter)


@pytest.mark.parametrize("family", ["qwen3_moe", "nemotron_h", pytest.param("gemma4_text", marks=pytest.mark.thorough)])
def test_the_log_says_what_is_adapted_and_its_advice_adds_the_experts(tmp_path, caplog, family):
    published.model(family).save_pretrained(tmp_path)
    logging.getLogger("shardwright").addHandler(caplog.handler)
    try:
        run(tmp_path, None, steps=1, lora=2)
        assert "q_proj (" in caplog.text and "experts are not adapted; --lora-targets all-linear,experts" in caplog.text
        caplog.clear()
        run(tmp_path, None, steps=1, lora=2, lora_targets="all-linear,experts")
        assert "q_proj (" in caplog.text and "experts.down_proj (" in caplog.text and "not adapted" not in caplog.text
    finally:
        logging.getLogger("shardwright").removeHandler(caplog.handler)


@pytest.mark.thorough
def test_the_commands_take_an_adapter_with_new_tokens(tmp_path):
    options = "--data random --length 16 --steps 1 --dtype float32 --qlora --lora 2 --add-tokens <plan> --out".split()
    cli.run("train", tiny.GPT2, *options, tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["r"] == 2
    assert cli.report("eval", tmp_path, *"--data random --length 16 --samples 1".split())["tokens"] == 15
    assert cli.report("generate", tmp_path, "--prompt", "<plan>", "--max-new-tokens", 2)["tokens"] == 2
