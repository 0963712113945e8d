"""Classifiers on the accelerator."""

import pytest

import shardwright as sw
from tests.jobs.test_classifiers import PAIRS, SMALL
from tests.step.test_classifiers import ONE, REGRESSION, SEVERAL, equal_under
from tests.support import online


@pytest.mark.parametrize(
    ("layout", "problem", "options"),
    [("ring", ONE, {"cpu_offload": True}), ("pp", SEVERAL, {}), ("tpsp", REGRESSION, {"activation_offload": "cpu"})],
)
def test_every_gradient_is_that_of_transformers(on_accelerator, layout, problem, options):
    on_accelerator(2, equal_under, "llama", layout, problem, **options)


def test_a_reward_model_trains_as_on_the_cpu_and_then_judges(on_accelerator, tmp_path):
    def main(out):
        report = sw.train(folder, PAIRS, objective="reward", steps=2, eval_data=PAIRS, out=out, **SMALL)
        judged = sw.train(folder, online.rows(), objective="grpo", reward=str(out), **online.SMALL)
        return [*report.losses, report.eval_figures[2]["margin"], *judged.rewards]

    folder = online.model_in(tmp_path / "model")
    assert on_accelerator(2, main, tmp_path / "there")[0] == pytest.approx(main(tmp_path / "here"), rel=1e-3)
