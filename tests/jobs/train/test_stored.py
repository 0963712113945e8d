"""What a release stored, of the formats of an adapter's note, the manifest and `sw.Trainer`'s checkpoints."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import transformers

import shardwright as sw
from tests.support import oracle, tiny
from tests.support.equal import assert_close

MODEL, RUNS = (Path(__file__).parents[2] / "stored" / name for name in ("model", "runs-2"))
LOSSES = json.loads((RUNS / "losses.json").read_text())


@pytest.mark.parametrize("out", ["run", "elsewhere"])
def test_a_run_that_keeps_its_best_adapter_resumes_and_ends_with_it(tmp_path, monkeypatch, out):
    monkeypatch.chdir(shutil.copytree(RUNS, tmp_path / "copy"))
    resumed = sw.train(MODEL, "5.jsonl", out=out, resume_from="run/checkpoint-2")
    assert resumed.losses == pytest.approx(LOSSES["run"][2:], rel=1e-5)
    weights = "adapter_model.safetensors"
    assert Path(out, weights).read_bytes() == (RUNS / "run" / weights).read_bytes()


def test_an_adapter_knows_its_base(tmp_path):
    shutil.copytree(RUNS / "run", folder := tmp_path / "adapter")
    config, base = json.loads((folder / "adapter_config.json").read_text()), shutil.copytree(MODEL, tmp_path / "base")
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": str(base)}))
    batch = {"input_ids": tiny.ids(1, 8) % 20}
    expected = peft.PeftModel.from_pretrained(oracle.load(MODEL), folder)(**batch).logits
    assert_close(sw.logits(sw.load(folder, dtype="float32"), batch), expected, "logits")
    tiny.randomize(oracle.load(MODEL), seed=1).save_pretrained(base)
    with pytest.raises(sw.ShardwrightError, match="was trained on other weights"):
        sw.load(folder)


@pytest.mark.parametrize("accumulation", [2, 1], ids=["the script as it was", "upgraded"])
def test_a_trainers_checkpoint_keeps_its_rows_a_step(on_ranks, tmp_path, accumulation):
    def main(model, checkpoint):
        model = sw.load(model, "fsdp", "float32")
        ids = [[(3 * n + i) % model.config.vocab_size for i in range(8)] for n in range(16)]
        options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": accumulation, "report_to": []}
        options |= {"num_train_epochs": 1, "learning_rate": 1e-2, "logging_steps": 1, "save_steps": 2}
        arguments = transformers.TrainingArguments(str(tmp_path), disable_tqdm=True, **options)
        trainer = sw.Trainer(model, arguments, train_dataset=[{"input_ids": x, "labels": x} for x in ids])
        trainer.train(resume_from_checkpoint=checkpoint)
        return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]

    assert on_ranks(2, main, MODEL, str(RUNS / "trainer"))[0] == pytest.approx(LOSSES["trainer"], rel=1e-5)
