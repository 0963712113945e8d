"""A resumed run inherits everything that no option changes."""

import json
import shutil

import pytest
import torch
import yaml
from typer.main import get_command

import shardwright as sw
from shardwright.cli import running
from shardwright.cli.main import app
from tests.support import oracle, preferences, saved, tiny


@pytest.fixture
def train(capsys, monkeypatch):
    """The command, in this process."""
    monkeypatch.setattr(running, "run", lambda work, *_: work(lambda *_: None))
    monkeypatch.setattr("shardwright.runtime.devices.fast_dtype", lambda _: torch.float32)

    def run(*words):
        capsys.readouterr()
        get_command(app).main(["train", *map(str, words), "--json"], "shardwright", standalone_mode=False)
        return json.loads(capsys.readouterr().out)

    return run


def rates(out):
    return [row["learning_rate"] for row in map(json.loads, (out / "metrics.jsonl").read_text().splitlines())]


def pairs(path):
    rows = [{"prompt_ids": x[:10], "chosen_ids": x[10:13], "rejected_ids": x[13:]} for x in tiny.ids(4, 18).tolist()]
    return preferences.written(path, rows)


@pytest.mark.parametrize("dtype", [["--dtype", "bfloat16"], ["--dtype", "float32"], []], ids=str)
def test_every_option_and_the_type_are_inherited(train, tmp_path, monkeypatch, dtype):
    given = saved.source(tmp_path / "model"), "--data", pairs(tmp_path / "pairs.jsonl")
    options = "--objective dpo --layout ddp --keep-attention --micro-batch-size 1 --zero 2 --reduce-dtype bfloat16"
    whole = train(*given, *options.split(), *dtype, "--save-every", 2, "--out", tmp_path / "a")
    monkeypatch.setattr("shardwright.runtime.devices.fast_dtype", lambda _: torch.bfloat16)  # as on another machine
    again = train(*given, "--resume-from", tmp_path / "a/checkpoint-2", "--out", tmp_path / "b")
    assert (again["dtype"], again["losses"]) == (whole["dtype"], whole["losses"][2:])
    first, second = (yaml.safe_load((tmp_path / name / "options.yaml").read_text()) for name in "ab")
    assert first | {"out": None} == second | {"out": None}
    assert len({(tmp_path / name / "model.safetensors").read_bytes() for name in "ab"}) == 1


def test_an_option_turns_an_inherited_one_off_and_another_type_scores_the_reference_again(train, tmp_path):
    given = saved.source(tmp_path / "model"), "--data", pairs(tmp_path / "pairs.jsonl")
    options = "--objective dpo --learning-rate 0 --activation-offload disk --dtype bfloat16 --save-every 2"
    train(*given, *options.split(), "--out", tmp_path / "a")
    changes = "--activation-offload none --no-grad-checkpoint --dtype float32".split()
    again = train(*given, *changes, "--resume-from", tmp_path / "a/checkpoint-2", "--out", tmp_path / "b")
    assert again["losses"] == pytest.approx([0.693147] * 2, abs=1e-5)
    assert not yaml.safe_load((tmp_path / "b/options.yaml").read_text())["grad_checkpoint"]


def test_a_longer_run_goes_on_from_its_rate_unless_another_is_given(train, folder_of, tmp_path):
    given = folder_of(), "--data", "random", "--out", tmp_path
    train(*given, "--length", 8, "--steps", 6, "--warmup", 0.4, "--learning-rate", 1e-3, "--save-every", 3)
    train(*given, "--resume", "--steps", 12, "--learning-rate", 1e-3)
    longer = rates(tmp_path)
    assert longer[1:] == sorted(longer[1:], reverse=True)
    assert longer[6] > 0.7 * longer[5]
    train(*given, "--resume-from", tmp_path / "checkpoint-9")
    assert rates(tmp_path) == longer
    train(*given, "--resume", "--steps", 13, "--learning-rate", 2e-3, "--schedule", "constant")
    assert rates(tmp_path)[-1] == 2e-3


def test_a_checkpoint_has_the_best_model_wherever_it_is_resumed(train, folder_of, tmp_path):
    files = [preferences.written(tmp_path / f"{n}.jsonl", [{"input_ids": [n, n + 1] * 4}] * 4) for n in (5, 9)]
    given = folder_of(), "--data", files[0]
    options = "--length 8 --keep-best --eval-every 1 --save-every 2 --steps 2 --learning-rate 1e-3".split()
    first = train(*given, "--eval-data", files[0], "--eval-data", files[1], *options, "--out", tmp_path / "a")
    shutil.move(tmp_path / "a/checkpoint-2", tmp_path / "moved")
    train(*given, "--resume-from", tmp_path / "moved", "--steps", 4, "--learning-rate", 30, "--out", tmp_path / "b")
    best = min(first["eval_figures"].values(), key=lambda figures: figures["loss"])
    losses = [float(oracle.load(tmp_path / "b")(x := torch.tensor([[n, n + 1] * 4]), labels=x).loss) for n in (5, 9)]
    assert [*losses, sum(losses) / 2] == pytest.approx([best["5/loss"], best["9/loss"], best["loss"]], rel=1e-5)


def test_a_flag_that_takes_one_value_is_not_given_two(train, folder_of):
    with pytest.raises(sw.ShardwrightError, match="--lora-targets takes one value"):
        train(folder_of(), "--data", "random", "--lora", 2, "--lora-targets", "q_proj", "--lora-targets=v_proj")
