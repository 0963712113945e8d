import json

import pytest
import torch
from transformers import AutoTokenizer

from shardwright.infer.evaluate import evaluate
from shardwright.infer.model import Placing
from shardwright.models.request import Request
from shardwright.runtime.progress import silent
from tests.support import cli, oracle, tiny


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
        arguments = (
            Request(folders[0]),
            Placing(layout, None, offload, None),
            str(tmp_path / "rows.jsonl"),
            None,
            32,
            against,
        )
        report = on_ranks(2, evaluate, *arguments, None, False, silent)[0]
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
