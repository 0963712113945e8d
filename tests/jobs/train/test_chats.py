"""From chats to a saved model that answers and stops. What is saved is opened by plain transformers and peft."""

import json
import os
import shutil
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import shardwright as sw
from shardwright.errors import ShardwrightError
from shardwright.models import loading, vocabulary
from shardwright.models.blueprint import Blueprint
from tests.support import cli, oracle, templates, tiny
from tests.support.equal import assert_close, assert_step
from tests.support.options import export
from tests.support.templates import say

STORED = Path(__file__).parents[2] / "stored"
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' if add_generation_prompt }}"
)
CHAT = [say("user", "Tide?"), say("assistant", "<plan>High.")]
TOKENS = len(templates.tokenizer_for(None))


def write(file, *rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(file)


def base_model(folder, spare=0, **overrides):
    """It has no template, and none of a template's tokens."""
    tiny.model(vocab_size=TOKENS + spare, eos_token_id=TOKENS - 1, **overrides).save_pretrained(folder)
    templates.tokenizer_for(None).save_pretrained(folder)
    return str(folder)


def run(folder, data, out, **options):
    options = {"length": 64, "batch_size": 2, "learning_rate": 0.02, "schedule": "constant"} | options
    return sw.train(folder, data, out=out, dtype="float32", **options)


def answer_of(model, folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    new = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode(new), tokenizer.decode(new, skip_special_tokens=True), len(new)


@pytest.mark.parametrize(("lora", "template"), [(None, "file"), (4, "model")])
def test_a_base_model_learns_to_chat_and_the_saved_one_stops(tmp_path, lora, template):
    (tmp_path / "file").write_text(CHATML)
    templates.tokenizer_for(CHATML).save_pretrained(tmp_path / "model")
    base, data, out = base_model(tmp_path / "base"), write(tmp_path / "a.jsonl", {"messages": CHAT}), tmp_path / "out"
    options = {"chat_template": str(tmp_path / template), "add_tokens": ["<plan>"], "lora": lora}
    whole = run(base, data, out, steps=30, save_every=28, **options)
    expected = "<plan>High.<|im_end|>", "<plan>High.", 7
    assert len(AutoTokenizer.from_pretrained(out)) == TOKENS + (2 if template == "file" else 3)
    export(out / "checkpoint-30", tmp_path / "exported", merge=bool(lora))
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    assert answer_of(exported, tmp_path / "exported") == expected
    saved = (peft.AutoPeftModelForCausalLM if lora else AutoModelForCausalLM).from_pretrained(out)
    ids = torch.arange(TOKENS - 3, TOKENS + 2)[None]
    assert_close(saved(ids).logits, exported(ids).logits, "logits")
    if not lora:
        assert answer_of(saved, out) == expected
    assert run(base, data, None, resume_from=str(out / "checkpoint-28")).losses == pytest.approx(whole.losses[28:])


def grown_is_equal(folder, layout):
    blueprint = vocabulary.extended(Blueprint.read(folder), None, ["ab", "xyz"], complete=True)
    model = loading.load(blueprint, loading.options(layout, "float32"))
    reference, tokenizer = oracle.load(folder), AutoTokenizer.from_pretrained(folder)
    reference.resize_token_embeddings(max(TOKENS + 2, reference.config.vocab_size), mean_resizing=False)
    with torch.no_grad():
        for weight in (reference.get_input_embeddings().weight, reference.get_output_embeddings().weight):
            for token, text in enumerate(["ab", "xyz"], TOKENS):
                weight[token] = weight[tokenizer(text).input_ids].mean(0)
    assert_step(
        model, reference, {"input_ids": torch.tensor([[5, TOKENS, 9, TOKENS + 1, 7], [TOKENS + 1, 8, 3, TOKENS, 4]])}
    )


@pytest.mark.parametrize("layout", ["fsdp", "tp", "odysseus", "pp"])
@pytest.mark.parametrize(("tied", "spare"), [(True, 0), (False, 1), (False, 9)])
@pytest.mark.sample
def test_new_tokens_start_as_the_mean_of_their_pieces_in_any_layout(on_ranks, tmp_path, layout, tied, spare):
    on_ranks(2, grown_is_equal, base_model(tmp_path, spare, tie_word_embeddings=tied), layout)


def test_save_writes_the_tokenizer_that_it_is_given(tmp_path):
    sw.save(sw.load(base_model(tmp_path / "base")), tmp_path / "out", tokenizer=templates.tokenizer_for(CHATML))
    assert AutoTokenizer.from_pretrained(tmp_path / "out").chat_template == CHATML


def test_a_mixture_resumes_with_its_weights_and_refuses_others(folder_of, tmp_path):
    rows = [{"input_ids": tiny.ids(1, 64, seed)[0].tolist()} for seed in range(9)]
    data = [write(tmp_path / "a.jsonl", *rows[:6]), write(tmp_path / "b.jsonl", *rows[6:])]
    whole = run(folder_of(), data, tmp_path / "out", data_weights="1,2", steps=6, save_every=3)
    third = str(tmp_path / "out" / "checkpoint-3")
    assert run(folder_of(), data, None, resume_from=third).losses == whole.losses[3:]
    with pytest.raises(ShardwrightError, match="had --data-weights 1,2, not 2,1"):
        run(folder_of(), data, None, resume_from=third, data_weights="2,1")


@pytest.mark.parametrize("name", ["chats", "ids"])
def test_a_run_of_the_first_release_resumes_and_says_if_its_labels_are_corrected(tmp_path, caplog, name):
    stored = STORED / "runs-1"
    model = shutil.copytree(STORED / "model", tmp_path / "model")
    shutil.copytree(stored / "tokenizer", model, dirs_exist_ok=True)
    options = {"resume_from": str(stored / name), "length": None, "batch_size": None, "learning_rate": None}
    losses = run(model, str(stored / f"{name}.jsonl"), None, **options).losses
    assert ("corrects the labels" in caplog.text) == (name == "chats")
    assert len(losses) == 2
    if name == "ids":
        assert losses == pytest.approx(json.loads((stored / "losses.json").read_text())[2:], rel=1e-5)
    with pytest.raises(ShardwrightError, match="is not the data of the checkpoint's run"):
        run(model, write(tmp_path / "other.jsonl", {"input_ids": [4, 5, 6]}), None, **options)


@pytest.mark.thorough
def test_the_data_command_shows_rows_and_totals_from_a_config_and_a_tokenizer(tmp_path):
    tiny.config(vocab_size=400).save_pretrained(tmp_path)
    (tokenizer := templates.tokenizer_for(CHATML)).save_pretrained(tmp_path)
    long = {"messages": [CHAT[0], say("assistant", "\x1b[2J" + "x" * 40)], "id": 7}
    first = write(tmp_path / "a.jsonl", {"messages": CHAT}, long, {"messages": CHAT, "label": False})
    arguments = (
        "data",
        tmp_path,
        "--data",
        first,
        "--data",
        write(tmp_path / "b.jsonl", {"text": "abc"}),
        "--length",
        48,
    )
    report = cli.report(*arguments, "--show", 5)
    ids = tokenizer.apply_chat_template(CHAT)["input_ids"]
    assert report["samples"][0]["input_ids"] == ids
    assert report["samples"][0]["labels"] == [-100] * 24 + ids[24:-1] + [-100]
    assert [len(sample["input_ids"]) for sample in report["samples"]] == [37, 48, 4]
    figures = "rows", "tokens", "labelled_tokens", "cut_rows", "cut_labelled_tokens", "left_out_rows"
    assert [report[key] for key in figures] == [4, 89, 12 + 24 + 3, 1, 21, 1]
    assert len(report["warnings"]) == 2
    assert report["sources"][0]["unread_fields"] == ["id"]
    shown = cli.run(*arguments, env=os.environ | {"FORCE_COLOR": "1", "NO_COLOR": ""}).stdout
    assert "\x1b[1;32m<plan>High.<|im_end|>\x1b[0m" in shown
    assert "\x1b[2J" not in shown
    assert "--out is empty" in cli.refusal("train", tmp_path, "--data", first, "--out", "")
