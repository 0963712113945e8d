"""Each prompt gets the answer that plain transformers gives it alone, from the model's own distribution."""

import json
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import peft
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, MinPLogitsWarper, TopKLogitsWarper, TypicalLogitsWarper

import shardwright as sw
from shardwright.generate import own
from shardwright.jobs.generate.output import Output
from tests.support import adapters, cli, oracle, preferences, templates, tiny
from tests.support.options import evaluate, generate

TOKENIZER = templates.tokenizer_for(None, "<call></call>")
PROMPTS = ["Hi", "Why is that so?", "A whale is a", "Name a fish that lives in the deep sea."]


def model_in(folder, family="llama", generation=(), **config):
    tiny.model(family, vocab_size=len(TOKENIZER), **config).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 2} | dict(generation)))
    return folder


def alone(folder, prompt, **options):
    model, ids = (
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        torch.tensor([TOKENIZER(prompt).input_ids]),
    )
    model.config.output_router_logits = False
    options = {"do_sample": False, "num_return_sequences": 1, "return_dict_in_generate": False} | options
    written = model.generate(ids, max_new_tokens=8, tokenizer=TOKENIZER, **options)[0, ids.shape[1] :].tolist()
    return TOKENIZER.decode(written[:-1] if written[-1] == 2 else written)


def answers(folder, temperature=0.0):
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    return generate(folder, prompts=folder / "prompts.txt", max_new_tokens=8, temperature=temperature).texts


ROTARY = {"rope_theta": 1e4, "rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
MODELS = {
    "several sequences": {"generation": {"do_sample": True, "top_k": 1, "num_return_sequences": 2}},
    "a dictionary": {"generation": {"return_dict_in_generate": True, "output_scores": True}},
    "penalties": {"generation": {"repetition_penalty": 3.0}},
    "n-grams": {"generation": {"no_repeat_ngram_size": 2}},
    "a least length": {"generation": {"min_new_tokens": 5, "sequence_bias": [[[2], 9.0]]}},
    "routers": {"family": "mixtral"},
    "longrope": {"family": "phi3", "rope_parameters": ROTARY, "original_max_position_embeddings": 24},
    "dynamic": {
        "rope_parameters": {"rope_theta": 1e4, "rope_type": "dynamic", "factor": 8.0},
        "max_position_embeddings": 12,
    },
}


@pytest.mark.parametrize("name", MODELS)
def test_each_prompt_gets_its_own_answer(tmp_path, name):
    folder = model_in(tmp_path, **MODELS[name])
    assert answers(folder, 0.7 * (name == "several sequences")) == [alone(folder, prompt) for prompt in PROMPTS]


def test_stop_strings_end_each_answer_where_transformers_does(tmp_path):
    whole = [alone(model_in(tmp_path), prompt) for prompt in PROMPTS]
    stop = next(letter for text in whole for letter in text[:-2] if letter.isascii() and letter.isprintable())
    folder = model_in(tmp_path, generation={"stop_strings": [stop]})
    assert answers(folder) == [alone(folder, prompt) for prompt in PROMPTS] != whole


def test_quantized_activations_and_a_quantized_cache_give_transformers_answers(tmp_path):
    source = model_in(tmp_path / "source", "mistral", hidden_size=64, head_dim=16, intermediate_size=64)
    options = {"scheme": "FP8_DYNAMIC", "method": "rtn", "kv_cache": "fp8", "samples": 2, "length": 16}
    sw.quantize(source, "random", out=(folder := tmp_path / "fp8"), **options)
    assert answers(folder) == [alone(folder, prompt) for prompt in PROMPTS]
    ids = tiny.ids(1, 9)
    with torch.no_grad():
        expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits
        torch.testing.assert_close(sw.load(folder, dtype="float32", trainable=False)(ids).logits, expected)


@pytest.mark.parametrize(
    ("generation", "options", "warper"),
    [
        ({}, {}, None),
        ({"do_sample": True, "top_k": 5}, {}, TopKLogitsWarper(5)),
        ({"do_sample": True, "top_k": 5}, {"top_k": 0, "min_p": 0.4}, MinPLogitsWarper(0.4)),
        ({"do_sample": True, "typical_p": 0.2}, {}, TypicalLogitsWarper(0.2)),
    ],
)
@pytest.mark.sample(1)
def test_samples_are_cut_only_as_the_options_or_the_generation_config_say(tmp_path, generation, options, warper):
    folder, ids = model_in(tmp_path, generation=generation), TOKENIZER("Hi").input_ids
    logits = oracle.load(folder)(torch.tensor([ids])).logits[:, -1].detach()
    expected = Counter()
    for token, chance in enumerate((warper(None, logits) if warper else logits).softmax(1)[0].tolist()):
        expected[TOKENIZER.decode([token]) if token != 2 else ""] += chance
    drawn = Counter(generate(folder, prompt="Hi", samples=3000, max_new_tokens=1, temperature=1, **options).texts)
    assert set(drawn) <= set(+expected)
    assert max(abs(drawn[text] / 3000 - chance) / (chance + 0.01) ** 0.5 for text, chance in expected.items()) < 0.07


def test_a_repetition_penalty_needs_no_slower_way(tmp_path):
    with patch.object(own, "run", side_effect=AssertionError):
        assert answers(model_in(tmp_path, generation={"repetition_penalty": 3.0})) != answers(model_in(tmp_path))


def test_a_stop_string_is_cut_from_the_answer_and_never_streamed(tmp_path):
    whole, streamed = generate(model_in(tmp_path), prompt="Why is that so?", max_new_tokens=60).texts[0], []
    stop = next(
        whole[i : i + 2] for i in range(3, 50) if whole[i : i + 2].isascii() and whole[i : i + 2] not in whole[:i]
    )
    report = generate(tmp_path, streamed.append, prompt="Why is that so?", max_new_tokens=60, stop=["never", stop])
    assert report.texts == ["".join(streamed)] == [whole.partition(stop)[0]]
    assert report.finish_reasons == ["stop"] and report.tokens < 55


SAMPLING = {"samples": 3, "temperature": 1, "max_new_tokens": 6, "batch_size": 4}


@pytest.fixture
def asked(tmp_path):
    """A model and a file of prompts with other columns, of which two prompts are the same."""
    rows = [{"id": index, "prompt": prompt, "answer": ["é", None]} for index, prompt in enumerate([*PROMPTS, "Hi"])]
    given = {"model": model_in(tmp_path / "model"), "prompts": preferences.written(tmp_path / "rows.jsonl", rows)}
    return given | SAMPLING | {"out": tmp_path / "out.jsonl"}


def lines(file):
    return [json.loads(line) for line in file.read_text().split("\n") if line]


def test_out_has_each_rows_columns_and_samples_in_order_under_any_layout(on_ranks, asked, tmp_path):
    report = generate(**asked)
    rows = lines(asked["out"])
    assert [{key: row[key] for key in ("id", "prompt", "answer")} for row in rows] == lines(asked["prompts"])
    assert [text for row in rows for text in row["samples"]] == report.texts and len(set(report.texts)) == 15
    assert [reason for row in rows for reason in row["finish_reasons"]] == report.finish_reasons
    for layout in ("fsdp", "tp", "pp", "auto"):
        assert on_ranks(2, generate, **asked | {"out": tmp_path / layout, "layout": layout}) == [report] * 2
        assert (tmp_path / layout).read_bytes() == asked["out"].read_bytes()


@pytest.mark.parametrize("cut", [0, 9, 150])
def test_a_run_that_was_killed_draws_only_what_is_missing(asked, tmp_path, cut):
    report, add = generate(**asked | {"out": tmp_path / "whole"}), Output.add

    def dies_at_the_fourth(self, *row):
        if len(lines(asked["out"])) == 3:
            raise KeyboardInterrupt
        add(self, *row)

    with patch.object(Output, "add", dies_at_the_fourth), pytest.raises(KeyboardInterrupt):
        generate(**asked)
    *first, last = asked["out"].read_bytes().splitlines(keepends=True)
    asked["out"].write_bytes(b"".join(first) + last[: cut or None])
    with patch.object(Output, "add", autospec=True, side_effect=add) as added:
        assert generate(**asked) == report
    assert added.call_count == (3 if cut else 2)
    assert asked["out"].read_bytes() == (tmp_path / "whole").read_bytes()


@pytest.mark.thorough
def test_the_command_resumes_after_sigkill(asked, tmp_path):
    asked["prompts"].write_text("".join(json.dumps({"prompt": f"Count to {n}."}) + "\n" for n in range(150)))
    flags = "--samples 2 --temperature 1 --max-new-tokens 20 --batch-size 2 --ranks 2 --prompts".split()
    command = "generate", str(asked["model"]), *flags, str(asked["prompts"]), "--out"
    process = subprocess.Popen([sys.executable, "-m", "shardwright", *command, asked["out"]], start_new_session=True)
    while not (asked["out"].exists() and asked["out"].read_bytes().count(b"\n") > 10):
        assert process.poll() is None
        time.sleep(0.01)
    for one in (*psutil.Process(process.pid).children(recursive=True), process):
        one.kill()
    process.wait()
    assert asked["out"].read_bytes().count(b"\n") < 150
    assert "prompts already" in cli.run(*command, asked["out"], "--layout", "pp").stderr
    assert "has 300 answers" in cli.run(*command, tmp_path / "whole").stdout
    assert asked["out"].read_bytes() == (tmp_path / "whole").read_bytes()


@pytest.mark.parametrize(
    "change", ["seed", "model", "prompts", "columns", "stop tokens", "the prompts themselves", "notes"]
)
def test_a_file_that_this_run_would_not_have_written_is_refused_and_kept(asked, change):
    generate(**asked)
    if change == "model":
        tiny.model(seed=1, vocab_size=len(TOKENIZER)).save_pretrained(asked["model"])
    elif change == "prompts":
        asked["prompts"].write_text(asked["prompts"].read_text().replace("whale", "shark"))
    elif change == "columns":
        asked["prompts"].write_text(asked["prompts"].read_text().replace("null", "1"))
    elif change == "stop tokens":
        (asked["model"] / "generation_config.json").write_text('{"eos_token_id": [2, 3]}')
    elif change == "notes":
        asked["out"].write_text("one line with no end")
    asked |= {"seed": {"seed": 1}, "the prompts themselves": {"out": asked["prompts"]}}.get(change, {})
    before = asked["out"].read_bytes()
    with pytest.raises(sw.ShardwrightError, match="was not written for this model"):
        generate(**asked)
    assert asked["out"].read_bytes() == before


def test_a_column_that_out_would_write_over_is_refused(asked):
    asked["prompts"].write_text('{"prompt": "Hi", "samples": 3}')
    with pytest.raises(sw.ShardwrightError, match="line 1 has a column samples"):
        generate(**asked)


def test_a_stored_output_is_resumed(tmp_path):
    stored, out = Path(__file__).parents[1] / "stored", tmp_path / "out.jsonl"
    shutil.copytree(stored / "model", tmp_path / "model")
    TOKENIZER.save_pretrained(tmp_path / "model")
    shutil.copy(stored / "samples-1.jsonl", out)
    (tmp_path / "prompts.txt").write_text("12\n34\n56")
    generate(tmp_path / "model", prompts=tmp_path / "prompts.txt", out=out, **SAMPLING)
    assert [row["prompt"] for row in lines(out)] == ["12", "34", "56"]
    assert lines(out)[::2] == lines(stored / "samples-1.jsonl")[::-1]


def test_special_tokens_stay_in_the_answer_and_only_the_stop_goes(tmp_path):
    tokens = TOKENIZER("?<call>a</call></s>").input_ids
    model = tiny.model("mistral", vocab_size=len(TOKENIZER), num_hidden_layers=1, eos_token_id=tokens[-1])
    for layer in (model.model.layers[0].self_attn.o_proj, model.model.layers[0].mlp.down_proj):
        layer.weight.data.zero_()
    model.lm_head.weight.data[tokens[1:]] = 50 * model.model.embed_tokens.weight.data[tokens[:-1]]
    for part in (model, TOKENIZER):
        part.save_pretrained(tmp_path)
    streamed = []
    report = generate(tmp_path, streamed.append, prompt="?", max_new_tokens=9)
    assert (*report.texts, "".join(streamed), report.tokens) == ("<call>a</call>", "<call>a</call>", 4)


@pytest.mark.parametrize("layout", ["fsdp", "tp"])
def test_transformers_continuous_batching_is_refused(on_ranks, folder_of, layout):
    def main(folder):
        with pytest.raises(sw.ShardwrightError, match="continuous batching"):
            sw.load(folder, layout).generate_batch([[5, 6, 7]])

    on_ranks(2, main, folder_of())


@pytest.mark.parametrize("layout", ["fsdp", "tp"])
def test_the_divergence_of_an_adapter_on_the_head_is_pefts(on_ranks, folder_of, tmp_path, layout):
    base, ids = folder_of("mistral"), tiny.ids(1, 12)
    adapters.make(oracle.load(base), tmp_path / "adapter", target_modules=["lm_head"])
    file = preferences.written(tmp_path / "rows.jsonl", [{"input_ids": ids[0].tolist()}])
    models = oracle.load(base), peft.PeftModel.from_pretrained(oracle.load(base), tmp_path / "adapter")
    p, q = (model(ids).logits[0, :-1].detach().log_softmax(-1) for model in models)
    found = on_ranks(2, evaluate, tmp_path / "adapter", file, layout=layout, length=16, against=base)[0].kl
    assert found == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=1e-4)
    assert found > 1e-3
