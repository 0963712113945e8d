import json

import pytest
import torch
from transformers import AutoTokenizer

import shardwright as sw
from tests.support import cli, oracle, preferences, tiny
from tests.support.options import evaluate, generate


@pytest.mark.parametrize(("layout", "offload"), [("fsdp", None), ("ring", "cpu"), ("tpsp", "disk"), ("pp", None)])
def test_perplexity_kl_and_agreement_are_plain_transformers(on_ranks, folder_of, tmp_path, layout, offload):
    rows = [tiny.ids(1, length, length) for length in (9, 20, 3)]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"input_ids": row[0].tolist()}) for row in rows))
    folders = folder_of("gemma2"), folder_of("llama")
    ours, theirs = (
        torch.cat([oracle.load(f)(row).logits[0, :-1] for row in rows]).detach().log_softmax(-1) for f in folders
    )
    perplexity = torch.nn.functional.nll_loss(ours, torch.cat([row[0, 1:] for row in rows])).exp().item()
    for against in (None, folders[1]):
        options = {"layout": layout, "offload": offload, "length": 32, "against": against}
        report = on_ranks(2, evaluate, folders[0], tmp_path / "rows.jsonl", **options)[0]
        assert (report.perplexity, report.tokens) == (pytest.approx(perplexity, rel=1e-5), 29)
    assert report.kl == pytest.approx((theirs.exp() * (theirs - ours)).sum(1).mean().item(), rel=1e-4)
    assert report.top_token_agreement == pytest.approx((ours.argmax(1) == theirs.argmax(1)).float().mean().item())


@pytest.mark.thorough
def test_the_eval_command_reports_json(folder_of):
    report = cli.report(
        "eval",
        folder_of(),
        "--data",
        "random",
        "--samples",
        3,
        "--length",
        10,
        "--against",
        folder_of(),
        "--offload",
        "auto",
    )
    assert (report["tokens"], report["kl"], report["top_token_agreement"]) == (27, 0, 1)


@pytest.mark.thorough
def test_greedy_text_under_tp_is_transformers_with_the_chat_template():
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOL)
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Name a whale."}], add_generation_prompt=True, return_tensors="pt"
    )
    output = oracle.load(tiny.SMOL).generate(**inputs, max_new_tokens=8, do_sample=False)[
        0, inputs["input_ids"].shape[1] :
    ]
    done = cli.run("generate", tiny.SMOL, "--prompt", "Name a whale.", "--max-new-tokens", 8, "--layout", "tp=2")
    assert done.stdout == tokenizer.decode(output, skip_special_tokens=True) + "\n"


@pytest.mark.parametrize(
    ("template", "prompt", "cause"),
    [
        (None, "caf\udce9", "not UTF-8"),  # how Python reads a Latin-1 argument
        ("{{ messages[0].content }}", "caf\udce9", "not UTF-8"),
        ("{{ raise_exception('no system turn') }}", "Why?", "no system turn"),
    ],
)
def test_a_prompt_that_cannot_be_encoded_is_refused(tmp_path, template, prompt, cause):
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOL)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(tmp_path)
    tiny.model(vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    with pytest.raises(sw.ShardwrightError, match=f"--prompt: .*{cause}"):
        generate(tmp_path, prompt=prompt, max_new_tokens=2)


@pytest.mark.parametrize("layout", ["fsdp", "ddp", "tp"])
@pytest.mark.sample(1)
def test_a_file_of_prompts_gets_the_answers_of_each_alone(on_ranks, tmp_path, layout):
    folder, tokenizer = preferences.model(tmp_path / "model"), tiny.tokenizer()
    questions = [question for question, _, _ in preferences.ANSWERS] + ["Why?"]
    chats = [[preferences.user(question)] for question in questions]
    rows = [{"prompt": questions[0]}, *({"messages": [*chat, preferences.assistant("No.")]} for chat in chats[1:])]
    (tmp_path / "lines.txt").write_text("\n\n".join(questions))
    model, expected = oracle.load(folder), []
    for chat in chats:
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        expected.append(tokenizer.decode(model.generate(**inputs, max_new_tokens=3)[0, -3:], skip_special_tokens=True))
    for file in (preferences.written(tmp_path / "rows.jsonl", rows), tmp_path / "lines.txt"):
        options = {"layout": layout, "prompts": file, "max_new_tokens": 3, "batch_size": 2}
        assert [report.texts for report in on_ranks(2, generate, folder, **options)] == [expected] * 2
    assert len(set(expected)) > 1


def test_copies_of_a_prompt_get_samples_of_their_own(on_ranks, tmp_path):
    (tmp_path / "lines.txt").write_text("Why?\n" * 4)
    options = {"prompts": tmp_path / "lines.txt", "max_new_tokens": 3, "temperature": 1, "batch_size": 2}
    assert len(set(on_ranks(2, generate, preferences.model(tmp_path / "model"), **options)[0].texts)) == 4


def test_data_ranks_generate_from_their_own_prompts_and_stop_when_they_like(on_ranks, folder_of):
    def main(folder):
        model, reference = sw.load(folder, "fsdp", "float32"), oracle.load(folder)
        index = sw.data_rank(model)[0]
        ids = tiny.ids(1, 4 + 3 * index, index)
        options = {"max_new_tokens": 6} | (
            {"eos_token_id": int(reference(ids).logits[0, -1].argmax())} if index else {}
        )
        assert torch.equal(model.generate(ids, **options), reference.generate(ids, **options))

    on_ranks(2, main, folder_of())
