import re
import subprocess
import sys
from pydoc_data.topics import topics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from shardwright.cli.train import Flags
from shardwright.config.train import OptimizerOptions
from shardwright.data import corpus
from shardwright.jobs.train.optimizer import rate_factor, warmup_steps
from tests.support import cli, oracle, tiny
from tests.support.equal import assert_close


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "shardwright", "train", "--help"], capture_output=True, text=True
    )
    assert "--layout" in done.stdout
    assert not {line.split("|")[-1].strip() for line in done.stderr.splitlines()} & {"torch", "transformers", "numpy"}


def test_help_has_each_option_once_in_a_section_and_the_common_ones_first():
    sections = re.split(r"^(\w[\w ]+):\n", cli.run("train", "--help").stdout, flags=re.M)[1:]
    flags = {title: re.findall(r"^  (--[\w-]+)", text, re.M) for title, text in zip(*[iter(sections)] * 2, strict=True)}
    assert list(flags)[:2] == ["Arguments", "Common options"]
    assert flags["Common options"][:2] == ["--data", "--out"]
    assert "--lora-alpha" in flags["LoRA"] and "--save-every" in flags["Checkpoints"]
    assert max(map(len, flags.values())) <= 16
    declared = (one.flag for one in Flags.declared().values() if one.command_line == "flag")
    assert sorted(flag for some in flags.values() for flag in some) == sorted(declared)


def test_a_run_on_two_ranks_is_the_plain_loop(folder_of, tmp_path):
    options = "--data random --length 13 --batch-size 3 --micro-batch-size 1 --steps 4 --warmup 2 --schedule linear"
    options += " --learning-rate 0.01 --max-grad-norm 0.5 --seed 7 --rope-theta 500 --grad-checkpoint --dtype float32"
    report = cli.report("train", folder_of("mistral"), *options.split(), "--layout", "ulysses=2", "--out", tmp_path)

    reference = oracle.load(folder_of("mistral"), rope_parameters={"rope_type": "default", "rope_theta": 500.0})
    optimizer, data = (
        torch.optim.AdamW(reference.parameters(), weight_decay=0),
        corpus.RandomTokens(tiny.VOCABULARY, 13, 7),
    )
    for step, rate in enumerate([0.005, 0.01, 0.01, 0.005]):
        ids = corpus.batch_of(data, range(3 * step, 3 * step + 3))["input_ids"]
        loss = reference(ids, labels=ids).loss
        assert report["losses"][step] == pytest.approx(loss.item(), rel=1e-5)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    assert_close(oracle.load(tmp_path)(ids).logits, reference(ids).logits, "the saved model's logits")
    assert report["tokens_per_second"] > 0
    assert report["peak_memory_bytes"] > 0


@pytest.mark.thorough
def test_the_real_model_learns_a_text_and_opens_in_plain_transformers(tmp_path):
    (tmp_path / "text.txt").write_text(topics["assert"][:200])
    report = cli.report(
        "train",
        tiny.SMOL,
        "--data",
        tmp_path / "text.txt",
        "--layout",
        "ulysses=2",
        "--steps",
        3,
        "--out",
        tmp_path / "out",
    )
    assert report["losses"] == sorted(report["losses"], reverse=True)
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    ids = AutoTokenizer.from_pretrained(tmp_path / "out")(topics["assert"][:200], return_tensors="pt").input_ids
    assert model.dtype == torch.bfloat16
    assert model(ids, labels=ids).loss < report["losses"][1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{tmp}/absent --data random", "does not exist"),
        ("{llama} --data random --layout ulises=2", "did you mean ulysses"),
        ("{llama} --data random --layout ring=2 --ranks 3", "needs 2 ranks"),
        ("{llama} --data random --steps 0", "steps is 0"),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)  # like the first, these come from the ranks
            for case in [
                ("{llama} --data {tmp}/absent.txt", "absent.txt does not exist"),
                ("{llama} --data random --out {llama}/config.json/out", "is not a folder"),
                ("{llama} --data random --out {llama}", "pass --overwrite"),
                ("{bloom} --data random --layout tpsp=2", "bloom cannot have its layers split"),
            ]
        ),
    ],
)
@pytest.mark.sample(1)
def test_a_mistake_gives_one_message_and_status_two(folder_of, tmp_path, arguments, message):
    assert message in cli.refusal(
        "train", *arguments.format(tmp=tmp_path, llama=folder_of(), bloom=folder_of("bloom")).split()
    )


def test_control_characters_in_a_message_stay_text():
    assert "\x1b" not in cli.refusal("train", "./\x1b[2Jmodel", "--data", "random")


def test_the_rate_warms_up_and_decays():
    settings = OptimizerOptions(warmup=0.4)
    assert [rate_factor(settings, step, 5, warmup_steps(settings, 5)) for step in range(5)] == pytest.approx(
        [0.5, 1, 1, 0.75, 0.25]
    )
