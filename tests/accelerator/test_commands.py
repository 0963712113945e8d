"""Every command on the accelerator, against plain transformers on the CPU."""

import io
import json
import math
from contextlib import redirect_stdout

import peft
import pytest
import tokenizers
import torch
import transformers

import shardwright as sw
from shardwright.cli.main import app
from shardwright.data import corpus
from tests.jobs.quantize import test_formats as formats
from tests.support import cli, oracle, templates, tiny
from tests.support.equal import assert_close
from tests.support.machine import run_machine

ROWS = tiny.ids(8, 16)


@pytest.fixture
def command(on_accelerator):
    """Runs one inside a job that is up already, as under torchrun, and gives its JSON."""

    def main(arguments):
        with redirect_stdout(io.StringIO()) as output:
            assert not app([*map(str, arguments), "--json"], standalone_mode=False)
        return output.getvalue()

    return lambda *arguments: json.loads(on_accelerator(2, main, arguments)[0])


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps([{"input_ids": row} for row in ROWS.tolist()]))
    return tmp_path / "rows.json"


def trained(folder, steps):
    """The losses and the model that `train` must come to on random tokens."""
    model, losses = oracle.load(folder), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0)
    for step in range(steps):
        batch = corpus.batch_of(corpus.RandomTokens(tiny.VOCABULARY, 16, 0), [2 * step, 2 * step + 1])
        losses.append(float(oracle.run(model, batch).loss))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return losses, model


TRAINING = (
    "--data random --length 16 --batch-size 2 --dtype float32 --schedule constant --warmup 0 --learning-rate 1e-3"
)


@pytest.mark.thorough
def test_train_offloads_saves_in_the_background_and_resumes_and_export_opens(command, environment, folder_of, tmp_path):
    folder, out = folder_of(), tmp_path / "out"
    losses, expected = trained(folder, 5)
    options = [folder, *TRAINING.split(), "--save-every", 2, "--out", out]
    first = command("train", *options, "--layout", "ring=2", "--activation-offload", "cpu", "--steps", 3)
    rest = command("train", *options, "--layout", "tp=2", "--cpu-offload", "--steps", 5, "--resume")
    assert first["losses"] + rest["losses"] == pytest.approx(losses, rel=1e-5)
    cli.run("export", out / "checkpoint-5", "--out", tmp_path / "exported", env=environment)
    for saved in (out, tmp_path / "exported"):
        assert_close(oracle.load_whole(saved)(ROWS).logits, expected(ROWS).logits, "logits")


def test_train_saves_an_adapter_that_peft_opens(command, folder_of, tmp_path):
    report = command("train", folder_of(), *TRAINING.split(), "--lora", 4, "--steps", 3, "--out", tmp_path)
    model = peft.PeftModel.from_pretrained(oracle.load(folder_of()), tmp_path)
    ids = corpus.batch_of(corpus.RandomTokens(tiny.VOCABULARY, 16, 0), [0, 1])["input_ids"]
    before, after = report["first_batch_loss"]
    assert after != pytest.approx(before, rel=1e-4)
    assert float(model(ids, labels=ids).loss) == pytest.approx(after, rel=1e-5)


@pytest.mark.parametrize("options", [("--layout", "tp"), ("--offload", "cpu"), ("--offload", "disk")])
def test_eval_and_generate(command, folder_of, rows, tmp_path, options):
    plain, other = oracle.load(folder_of()).requires_grad_(False), folder_of("mistral")
    report = command("eval", folder_of(), "--data", rows, "--against", other, "--dtype", "float32", *options)
    assert report["perplexity"] == pytest.approx(math.exp(plain(ROWS, labels=ROWS).loss), rel=1e-4)
    assert report["kl"] == pytest.approx(oracle.divergence(oracle.load(other), plain, ROWS), rel=1e-4)

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(tiny.VOCABULARY)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    for part in (plain, transformers.PreTrainedTokenizerFast(tokenizer_object=words)):
        part.save_pretrained(tmp_path)
    report = command(
        "generate", tmp_path, "--prompt", "w5 w6 w7", "--max-new-tokens", 5, "--dtype", "float32", *options
    )
    expected = plain.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=5, do_sample=False)[0, 3:]
    assert report["texts"][0].split() == [f"w{i}" for i in expected.tolist()]


@pytest.mark.parametrize(
    ("family", "options"), [("llama", ("--method", "gptaq", "--offload", "disk")), ("qwen3_moe", ("--offload", "cpu"))]
)
def test_quantize(command, on_ranks, folder_of, rows, tmp_path, family, options):
    folder = folder_of(family, hidden_size=72, intermediate_size=136, output_router_logits=False)
    options = *options, "--samples", 6, "--held-out", 2, "--no-shuffle", "--group-size", 8, "--dtype", "float32"
    report = command("quantize", folder, "--data", rows, *options, "--out", tmp_path / "out")
    kl = oracle.divergence(oracle.load(folder), oracle.load(tmp_path / "out"), ROWS[6:])
    assert report["kl"] == pytest.approx(kl, rel=1e-3)
    arguments = [*map(str, ("quantize", folder, "--data", rows, *options, "--out", tmp_path / "cpu"))]
    on_ranks(2, lambda: app(arguments, standalone_mode=False))
    assert kl == pytest.approx(oracle.divergence(oracle.load(folder), oracle.load(tmp_path / "cpu"), ROWS[6:]), rel=0.2)


@pytest.mark.parametrize(
    "options", [("--scheme", "FP8", "--kv-cache", "fp8"), ("--scheme", "NVFP4", "--method", "awq+gptaq")]
)
@pytest.mark.thorough
def test_quantize_and_eval_with_quantized_activations(command, folder_of, rows, tmp_path, options):
    folder, given = folder_of(**formats.SIZES), ("--dtype", "float32", "--data")
    command("quantize", folder, *given, rows, *options, "--out", tmp_path / "out")
    others = tiny.ids(64, 32, 1)
    rows.write_text(json.dumps([{"input_ids": row} for row in others.tolist()]))
    kl = oracle.divergence(oracle.load(folder), oracle.load_decoded(tmp_path / "out"), others)
    assert command("eval", tmp_path / "out", *given, rows, "--against", folder)["kl"] == pytest.approx(kl, rel=0.02)


def test_plan_and_autoshard_give_what_then_runs_and_is_equal(command, folder_of, tmp_path):
    folder, hardware = folder_of(), ("--hardware", "h100")
    layout = command("plan", folder, "--ranks", 2, "--length", 16, *hardware)["candidates"][0]["layout"]
    command("autoshard", folder, "--mesh", 2, "--length", 16, *hardware, "--out", tmp_path / "map.json")
    options = "--layout", layout, "--sharding-map", tmp_path / "map.json", "--length", 16, "--mode", "correctness"
    assert [result["passed"] for result in command("check", folder, *options)["results"]] == [True, True]


@pytest.mark.thorough
def test_a_base_model_learns_new_tokens_as_on_the_cpu_and_keeps_its_best(command, tmp_path):
    tokenizer = templates.tokenizer_for(None)
    tiny.model(vocab_size=len(tokenizer)).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    (template := tmp_path / "a.jinja").write_text("{% for m in messages %}{{ m.role }}{{ m.content }}<end>{% endfor %}")
    chat = [templates.say("user", "Tide?"), templates.say("assistant", "<plan>High.")]
    (data := tmp_path / "a.jsonl").write_text(json.dumps({"messages": chat}))
    options = {"chat_template": str(template), "length": 40, "batch_size": 2, "steps": 3, "eval_data": str(data)}
    expected = sw.train(tmp_path, data, dtype="float32", add_tokens=["<plan>"], **options)
    flags = [word for key, value in options.items() for word in (f"--{key.replace('_', '-')}", value)]
    flags += ["--add-tokens", "<plan>", "--keep-best", "--layout", "tp=2", "--dtype", "float32"]
    report = command("train", tmp_path, "--data", data, *flags, "--out", tmp_path / "out")
    assert report["losses"] == pytest.approx(expected.losses, rel=1e-5)
    assert oracle.load_whole(tmp_path / "out").generation_config.eos_token_id[0] == len(tokenizer) + 1


@pytest.mark.parametrize(
    ("layout", "options"),
    [pytest.param("fsdp", {}, marks=pytest.mark.thorough), ("ring", {"activation_offload": "cpu"})],
)
@pytest.mark.thorough
def test_any_order_of_ordinary_calls_equals_plain_transformers(on_accelerator, folder_of, tmp_path, layout, options):
    on_accelerator(2, run_machine, folder_of(), tmp_path, layout, 0, **options)
