"""Training on the model's own samples, on the accelerator: the CPU's samples, losses and gradients."""

import pytest

from tests.support.equal import assert_close
from tests.support.online import model_in, seen, tokens_of


@pytest.mark.parametrize(
    ("family", "layout", "options"),
    [
        (
            "qwen3",
            "fsdp",
            {"beta": 0.2, "iterations": 2, "importance_sampling_level": "sequence", "learning_rate": 1e-4},
        ),
        ("qwen3_moe", "ddp", {"grad_checkpoint": True}),
        ("qwen3_5_text", "ring", {}),
        ("qwen3", "tp", {"objective": "distill", "on_policy": True}),
    ],
)
@pytest.mark.sample(1)
def test_a_step_is_the_cpus(on_accelerator, tmp_path, family, layout, options):
    folder = model_in(tmp_path / "model", family)
    options = options | (
        {"teacher": model_in(tmp_path / "teacher", seed=1, padding=5)} if "on_policy" in options else {}
    )
    expected, found = seen(folder, **options), on_accelerator(2, seen, folder, layout=layout, **options)[0]
    assert tokens_of(found) == tokens_of(expected)
    assert_close(found.report.losses, expected.report.losses, "losses", floor=1e-6)
    size = sum(grad.square().sum() for _, grad in expected.updates[0][1].values()).sqrt()
    for name, (_, grad) in expected.updates[0][1].items():
        assert_close(found.updates[0][1][name][1], grad, name, floor=1e-6 * size)
