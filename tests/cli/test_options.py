"""Every option has a stated range, and the advice in an error works when it is followed."""

import ast
import inspect
import json
import math
import os
import re
import shlex
from contextlib import chdir, nullcontext
from pathlib import Path
from typing import get_type_hints
from unittest.mock import Mock

import huggingface_hub
import pytest
from typer.main import get_command

import shardwright as sw
from shardwright.cli import main
from shardwright.cli.main import app
from shardwright.config import limits
from shardwright.runtime.comm import control
from shardwright.weights import hub
from tests.support import templates, tiny

COMMANDS = get_command(app).commands
NUMBERS = [
    (name, option)
    for name, command in COMMANDS.items()
    for option in command.params
    if get_type_hints(main.COMMANDS[name])[option.name] in (int, float, int | None, float | None)
]
VALUES = {"--data": "random", "--out": "out", "--prompt": "a", "--mesh": "2"}


def call(*words):
    get_command(app).main(list(map(str, words)), "shardwright", standalone_mode=False)


def required(name):
    return [
        name,
        "model",
        *(
            x
            for p in COMMANDS[name].params
            if p.required and p.opts[0] in VALUES
            for x in (p.opts[0], VALUES[p.opts[0]])
        ),
    ]


@pytest.mark.parametrize(("name", "option"), NUMBERS, ids=lambda x: getattr(x, "name", x))
def test_a_number_has_a_stated_range_and_is_refused_outside_it(name, option):
    allowed = limits.RANGES[option.name]
    assert str(allowed) in option.help
    assert option.default is None or option.default in allowed
    outside = (
        [allowed.least - 1, allowed.most * 2, 2**64] if allowed.whole else [-1, allowed.most * 2, math.inf, math.nan]
    )
    for value in outside:
        with pytest.raises(sw.ShardwrightError, match=f"^{option.opts[0]} is .*{re.escape(str(allowed))}$"):
            call(*required(name), f"{option.opts[0]}={value}")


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


def test_a_hub_that_cannot_be_reached_is_named(tmp_path, monkeypatch):
    def offline(*args, **kwargs):
        raise huggingface_hub.errors.LocalEntryNotFoundError("no connection")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(sw.ShardwrightError, match="the hub cannot be reached"):
        hub.Source("whales/orca", tmp_path, on_hub=True).weight_files()


@pytest.mark.parametrize(("lacking", "loads"), [("preprocessor_config.json", True), ("chat_template.jinja", False)])
def test_an_offline_cache_may_lack_only_what_text_does_not_need(tmp_path, monkeypatch, lacking, loads):
    def offline(*args, **kwargs):
        error = huggingface_hub.errors.LocalEntryNotFoundError("incomplete")
        error.snapshot_path = str(tmp_path)
        raise error

    for name in (names := ["config.json", "tokenizer.json"]):
        (tmp_path / name).touch()
    listed = [Mock(path=name) for name in (*names, lacking)]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    monkeypatch.setattr(huggingface_hub, "get_cached_repo_tree", lambda *args, **kwargs: listed, raising=False)
    with nullcontext() if loads else pytest.raises(sw.ShardwrightError, match="the hub cannot be reached"):
        assert hub.locate("whales/orca").folder == tmp_path


def test_a_mirror_that_lists_branches_alone_gives_the_files_of_one_commit(tmp_path, monkeypatch):
    asked, errors = [], huggingface_hub.errors

    def unlisted(*args, **kwargs):
        raise errors.LocalEntryNotFoundError("no list") from errors.HfHubHTTPError("404", response=Mock())

    def download(name, file, revision):
        asked.append((file, revision))
        return tmp_path / "abc123" / file

    files = ["additional_chat_templates/tools.jinja", "config.json", "model.safetensors", "modeling_orca.py"]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", unlisted)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *args, **kwargs: files)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert hub.locate("whales/orca", "main").folder == tmp_path / "abc123"
    assert asked == [(files[0], "main"), ("config.json", "abc123")]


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
    (f"train model --data random {SHORT} --activation-offload ssd", "use cpu or disk", "+ --activation-offload disk"),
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
    ("eval model --data a.txt --offload ssd", "use cpu, disk or auto", "+ --offload disk"),
    ("generate model --prompt a --max-new-tokens 2 --layout pp", "use tp", "+ --layout tp"),
    ("generate gpt2 --prompt a", "lower --max-new-tokens", "+ --max-new-tokens 9"),
    ("quantize model --out c", "use --method rtn", "+ --method rtn"),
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
def test_advice_works_when_it_is_followed(on_ranks, workplace, mistake, advice, mended):
    on_ranks(2, follow, workplace, mistake, advice, mended)
