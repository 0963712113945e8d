"""Judging, streaming and DPO's other losses on the accelerator."""

import pytest

from tests.data.test_stream import saved, train
from tests.jobs.test_judging import sums
from tests.support import online, preferences


@pytest.mark.parametrize("layout", ["tp", "fsdp"])
@pytest.mark.sample(1)
def test_a_streamed_and_judged_run_is_that_of_the_cpu(on_accelerator, tmp_path, layout):
    def main(layout):
        judged = {
            "eval_data": sums([1, 2]),
            "metric": "final_number",
            "max_new_tokens": 4,
            "layout": layout,
            "steps": 3,
        }
        tuned = train(folder, data, lora=2, dora=dora, **judged)
        aligned = train(
            folder, preferences.rows(), objective="dpo", loss_type="orpo,ipo", length=128, layout=layout, steps=2
        )
        return [*tuned.losses, *tuned.eval_figures[3].values(), *aligned.losses]

    folder, data, dora = online.model_in(tmp_path / "model"), saved(tmp_path / "data", "jsonl"), layout == "fsdp"
    assert on_accelerator(2, main, layout)[0] == pytest.approx(main("fsdp"), rel=1e-3)
