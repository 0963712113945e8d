import ast
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import tiny

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("script", "is_right"),
    [
        ("training_loop", lambda losses: losses == sorted(losses, reverse=True)),
        ("dpo", lambda losses: losses == sorted(losses, reverse=True) and 0.693 < losses[0] < 0.694),
        ("own_fsdp2_model", lambda loss: 5 < loss < 20),
        ("sharding_map", lambda passed: passed is True),
        ("offloaded_quantization", lambda kl: 0 < kl < 0.1),
    ],
)
@pytest.mark.thorough
def test_an_example_runs(tmp_path, script, is_right):
    tiny.model(vocab_size=49152, num_hidden_layers=1, hidden_size=72, intermediate_size=32).save_pretrained(
        tmp_path / "model"
    )
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    done = subprocess.run(
        [sys.executable, EXAMPLES / f"{script}.py", tmp_path / "model"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert is_right(ast.literal_eval(done.stdout.splitlines()[-1]))


@pytest.mark.thorough
@pytest.mark.timeout(900)
def test_the_reward_of_grpo_rises_on_a_real_model():
    rewards = ast.literal_eval(
        subprocess.check_output([sys.executable, EXAMPLES / "grpo.py"], text=True).splitlines()[-1]
    )
    assert sum(rewards[-3:]) > sum(rewards[:3]) + 0.5
