"""Other objectives, optimizers and `sw.Trainer` on the accelerator, against plain transformers on the CPU."""

from functools import cache

import pytest
import torch
import transformers

import shardwright as sw
from tests import simulated
from tests.jobs.train.test_runs import run
from tests.support import objectives, optimizers, oracle, preferences, tiny
from tests.support.trainer import script


@pytest.mark.parametrize(("family", "layout"), [("gemma2", "ring"), ("llama", "pp")])
def test_a_loss_on_rows_that_share_prefixes_is_equal(on_accelerator, folder_of, family, layout):
    on_accelerator(2, objectives.assert_loss_fn, folder_of(family), layout, [objectives.forked()])


@pytest.mark.parametrize(("layout", "options"), [("tpsp", {}), ("fsdp", {"offload": "cpu"})])
def test_distillation_is_equal(on_accelerator, folder_of, layout, options):
    on_accelerator(2, objectives.assert_distilled, folder_of(), folder_of("gemma2"), layout, **options)


@cache
def lend_the_cpus_kernel():
    """bitsandbytes has its 8-bit update for CUDA, but not for the simulated device."""
    import bitsandbytes  # noqa: F401

    def update(*args, **kwargs):
        copies = [x.cpu() if isinstance(x, torch.Tensor) else x for x in args]
        torch.ops.bitsandbytes.optimizer_update_8bit_blockwise(*copies, **kwargs)
        for x, copy in zip(args, copies, strict=True):
            if isinstance(x, torch.Tensor):
                x.copy_(copy)

    if torch.accelerator.current_accelerator().type == simulated.NAME:
        torch.library.register_kernel("bitsandbytes::optimizer_update_8bit_blockwise", simulated.NAME, update)


@pytest.mark.parametrize("cpu_offload", [False, True])
@pytest.mark.parametrize(("name", "tolerance"), [("muon", 0.03), ("adamw8bit", 0.05)])
@pytest.mark.sample(1)
def test_optimizers_are_equal(on_accelerator, folder_of, tmp_path, name, tolerance, cpu_offload):
    on_accelerator(2, lend_the_cpus_kernel)
    given = folder_of(**optimizers.SIZES), name, "fsdp", "tp", tmp_path, tolerance
    on_accelerator(2, optimizers.assert_equal, *given, cpu_offload=cpu_offload)


@pytest.mark.parametrize("objective", ["dpo", "kto"])
def test_preferences_have_the_losses_that_they_have_on_the_cpu(on_accelerator, folder_of, tmp_path, objective):
    rows = [{"prompt_ids": x[:10], "chosen_ids": x[10:13], "rejected_ids": x[13:]} for x in tiny.ids(6, 18).tolist()]
    file = str(preferences.written(tmp_path / "rows.jsonl", rows))
    options = {"objective": objective, "steps": 3, "eval_data": file, "learning_rate": 1e-3}
    expected, found = (
        run(folder_of(), None, file, **options),
        on_accelerator(2, run, folder_of(), None, file, **options),
    )
    assert found[0].losses == pytest.approx(expected.losses, rel=1e-4)
    assert found[0].eval_figures[3] == pytest.approx(expected.eval_figures[3], rel=1e-3)


def test_the_trainer_is_equal_and_resumes(on_accelerator, folder_of, tmp_path):
    def main(folder, resume):
        model = sw.load(folder, "fsdp", "float32")  # its two data ranks take the place of accumulation
        return script(sw.Trainer, model, tmp_path / "ours", resume, gradient_accumulation_steps=1)[0]

    expected = script(transformers.Trainer, oracle.load(folder_of()), tmp_path / "stock", use_cpu=True)[0]
    for resume in (None, str(tmp_path / "ours/checkpoint-4")):
        assert on_accelerator(2, main, folder_of(), resume)[0] == pytest.approx(expected, rel=2e-4, abs=1e-5)
