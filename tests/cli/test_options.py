"""Every option has a stated range, and the advice in an error works when it is followed."""

import ast
import inspect
import json
import math
import os
import re
import shlex
from contextlib import chdir
from dataclasses import MISSING
from pathlib import Path
from typing import get_type_hints

import pytest
import torch
from typer.main import get_command

import shardwright as sw
from shardwright.cli import main
from shardwright.cli.main import app
from shardwright.runtime.comm import control
from tests.support import templates, tiny

COMMANDS = get_command(app).commands
GROUPS = {name: get_type_hints(function)["options"] for name, function in main.COMMANDS.items()}
NUMBERS = [
    (name, one) for name, group in GROUPS.items() for one in group.declared().values() if one.type in (int, float)
]
VALUES = {"--data": "rows", "--out": "out", "--prompt": "a", "--mesh": "2"}


def call(*words):
    get_command(app).main(list(map(str, words)), "shardwright", standalone_mode=False)


def required(name):
    flags = [one.flag for one in GROUPS[name].declared().values() if one.default is MISSING or one.name == "prompt"]
    return [name, "model", *(word for flag in flags if flag in VALUES for word in (flag, VALUES[flag]))]


@pytest.mark.parametrize(("name", "option"), NUMBERS, ids=lambda x: getattr(x, "name", x))
def test_a_number_has_a_stated_range_and_is_refused_outside_it(name, option):
    allowed = option.range
    assert str(allowed) in next(one.help for one in COMMANDS[name].params if one.name == option.name)
    assert option.checked(option.default) == option.default
    outside = [allowed.least - 1, 2**64, 2.5] if option.type is int else [-1, math.inf, math.nan]
    for value in (*outside, allowed.most * 2, "many"):
        with pytest.raises(sw.ShardwrightError, match=f"^{option.flag} is .*{re.escape(str(allowed))}$"):
            call(*required(name), f"{option.flag}={value}")


def test_a_config_files_mistakes_are_reported_all_at_once(tmp_path):
    lines = "learning-rat: 1e-4; steps: 0; schedule: cos; layout: fspd; lora: yes; lora_alpha: 8; save_every: 5"
    (tmp_path / "run.yaml").write_text(f"{lines}; Seed: 1; seed: 2".replace("; ", "\n"))
    with pytest.raises(sw.ShardwrightError) as raised:
        call("train", "model", "--data", "random", "--config", tmp_path / "run.yaml")
    causes = (
        "seed twice",
        "mean learning_rate",
        "--steps is 0",
        "one of cosine",
        "mean fsdp",
        "--lora is",
        "needs --out",
    )
    lines = str(raised.value).splitlines()
    assert len(lines) == len(causes)  # --lora-alpha is not blamed for the wrong --lora
    assert all(cause in line for cause, line in zip(causes, lines, strict=True))


def test_a_flag_a_file_and_a_keyword_give_the_same_options(tmp_path, monkeypatch):
    found = []
    monkeypatch.setattr("shardwright.jobs.train.run.train", lambda options, *_: found.append(options.record()))
    monkeypatch.setattr("shardwright.cli.running.run", lambda work, *_: work(None))
    lines = "model: m; data: [a, b]; data-weights: [3, 1]; learning_rate: 1e-4; out: 2026; dtype: bf16; compile: true"
    (tmp_path / "run.yaml").write_text(lines.replace("; ", "\n"))
    call(*"train m --data a --data b --data-weights 3,1 --learning-rate 1e-4 --out 2026 --dtype bfloat16".split())
    call("train", "--config", tmp_path / "run.yaml", "--no-compile")
    sw.train("m", [Path("a"), "b"], data_weights=(3, 1), learning_rate=1e-4, out="2026", dtype=torch.bfloat16)
    assert found[0] == found[1] == found[2]
    assert (found[0]["learning_rate"], found[0]["data"], found[0]["compile"]) == (1e-4, ["a", "b"], False)


@pytest.mark.parametrize("path", ["~nouser/x", "", "x" * 300])
def test_a_path_that_cannot_be_one_is_refused(folder_of, path):
    model = sw.load(folder_of())
    for use in (
        sw.load,
        sw.ShardingMap.load,
        lambda path: sw.save(model, path),
        lambda path: sw.load_state(path, model, None),
    ):
        with pytest.raises(sw.ShardwrightError):
            use(path)


def test_too_many_ranks_for_one_host_are_refused_at_once():
    with pytest.raises(sw.ShardwrightError, match="on one host"):
        sw.launch(print, ranks=1000)


def test_the_flags_calls_and_arguments_that_messages_name_exist():
    flags = {flag for command in COMMANDS.values() for x in command.params for flag in (*x.opts, *x.secondary_opts)}
    calls = [getattr(sw, name) for name in sw.__all__ if name != "ShardwrightError"]
    arguments = {name for one in calls for name in inspect.signature(one).parameters}
    named = set()
    for file in Path(sw.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Call) and re.search(
                r"Error$|refusal|warn|needed_for|Rejected", ast.unparse(node.func)
            ):
                texts = (part.value for part in ast.walk(node) if isinstance(part, ast.Constant))
                found = r"(?<![\w-])--[a-z][a-z-]+|\bsw\.[a-z_]+|\b[a-z_]+(?==True|=False|= )|shardwright\["
                named |= {word for text in texts if isinstance(text, str) for word in re.findall(found, text)}
    others = {"--help", "tie_word_embeddings"}  # the second is transformers' own
    assert len(named) > 40
    assert named <= flags | {f"sw.{name}" for name in sw.__all__} | arguments | others


SHORT = "--length 32 --steps 1"
# A mistake, what its error advises, and the command with that advice followed.
ADVICE = [
    (f"train model --data random {SHORT} --out model", "pass --overwrite", "+ --overwrite"),
    (f"train model --data random {SHORT} --save-every 1", "--save-every needs --out", "+ --out a"),
    (f"train model --data random {SHORT} --merge", "--merge needs --lora", "+ --lora 2"),
    (f"train model --data random {SHORT} --keep-best --out b", "needs --eval-data", "+ --eval-data random"),
    (f"train model --data random {SHORT} --schedule cos", "use one of cosine", "+ --schedule cosine"),
    (f"train model --data random {SHORT} --layout fspd", "did you mean fsdp", "+ --layout fsdp"),
    (f"train model --data random {SHORT} --dtype float16", "use bfloat16 or float32", "+ --dtype float32"),
    (f"train model --data random {SHORT} --device npu", "use cpu", "+ --device cpu"),
    (f"train model --data random {SHORT} --activation-offload ssd", "one of cpu, disk", "+ --activation-offload disk"),
    (
        f"train model --data random {SHORT} --lora 2 --lora-targets q",
        "choose from down_proj",
        "+ --lora-targets down_proj",
    ),
    (f"train config --data random {SHORT}", "--random-init", "+ --random-init"),
    (f"train model --data chat.jsonl {SHORT}", "name one with --chat-template", "+ --chat-template a.jinja"),
    (f"train model --data body.jsonl {SHORT}", "name its text with --column", "+ --column body"),
    (f"train model --data body.jsonl {SHORT} --column id", "give --column one with text", "+ --column body"),
    (f"train model --data a.txt --data a.txt {SHORT} --data-weights 1", "such as 3,1", "+ --data-weights 3,1"),
    ("train model --data random --length 32 --epochs 1", "use --steps", f"train model --data random {SHORT}"),
    ("train gpt2 --data random --length 99 --steps 1", "use --length 40", "+ --length 40"),
    ("eval model --data a.txt --max-memory 1GB", "of --offload auto; pass that too", "+ --offload auto"),
    ("eval model --data a.txt --offload ssd", "one of cpu, disk, auto", "+ --offload disk"),
    ("generate gpt2 --prompt a", "lower --max-new-tokens", "+ --max-new-tokens 9"),
    ("quantize model --out c --data a.txt --length 4 --max-memory 1kB", "raise --max-memory", "+ --max-memory 1GB"),
    ("quantize model --out d --method rtn --scheme W3", "use one of W4A16", "+ --scheme W4A16"),
    ("quantize model --out e --method rtn --group-size big", "or channel", "+ --group-size channel"),
    ("check model --length 9 --layout ddp --mode right", "correctness", "+ --mode correctness"),
    ("plan model --hardware h101 --top 1", "h100", "+ --hardware h100"),
    ("plan model --hardware h100 --top 1 --length long", "give a number of tokens", "+ --length 64"),
]


def follow(folder, mistake, advice, mended):
    with chdir(folder):
        with pytest.raises(sw.ShardwrightError, match=re.escape(advice)):
            call(*shlex.split(mistake))
        control.gather("advice", None)
        words = shlex.split(mended.replace("+", mistake, 1))
        added = shlex.split(mended.partition("+")[2])
        for flag in (word for word in added if word.startswith("--") and words.count(word) > 1 and word != "--data"):
            del words[words.index(flag) : words.index(flag) + 2]
        call(*words)


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("advice"), templates.tokenizer_for(None)
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4}
    for name, model in (
        ("model", tiny.model(**sizes, num_key_value_heads=2)),
        ("gpt2", tiny.model("gpt2", **sizes, n_positions=40)),
    ):
        model.save_pretrained(folder / name)
        tokenizer.save_pretrained(folder / name)
    tiny.config().save_pretrained(folder / "config")
    (folder / "a.txt").write_text("Call me Ishmael.")
    (folder / "a.jinja").write_text("{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    (folder / "body.jsonl").write_text(json.dumps({"id": 1, "body": "Ahoy"}))
    (folder / "chat.jsonl").write_text(
        json.dumps({"messages": [templates.say(role, "Hi") for role in ("user", "assistant")]})
    )
    return os.fspath(folder)


@pytest.mark.parametrize(("mistake", "advice", "mended"), ADVICE, ids=[advice for _, advice, _ in ADVICE])
@pytest.mark.sample(4)
def test_advice_works_when_it_is_followed(on_ranks, workplace, mistake, advice, mended):
    on_ranks(2, follow, workplace, mistake, advice, mended)
