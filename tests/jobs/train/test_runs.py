import json
import shutil
from pathlib import Path

import datasets
import peft
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import shardwright as sw
from shardwright.errors import JobError
from tests.support import cli, oracle, tiny
from tests.support.equal import assert_close
from tests.support.options import export

STORED = Path(__file__).parents[2] / "stored"


def run(folder, out, data="random", **options):
    options = {"length": 16, "batch_size": 3, "learning_rate": 0.01} | options
    return sw.train(folder, data, out=out, dtype="float32", **options)


def names(out):
    return sorted(path.name for path in out.glob("*checkpoint*"))


@pytest.fixture
def rows(tmp_path):
    lines = [json.dumps({"input_ids": tiny.ids(1, 3 + seed % 9, seed)[0].tolist()}) for seed in range(17)]
    (tmp_path / "rows.jsonl").write_text("\n".join(lines))
    return tmp_path / "rows.jsonl"


@pytest.mark.parametrize("lora", [None, 2])
@pytest.mark.sample(1)
def test_a_resumed_run_has_the_losses_of_a_whole_one_on_any_layout(on_ranks, folder_of, tmp_path, rows, lora):
    whole = run(folder_of(), tmp_path / "a", rows, epochs=2, warmup=2, save_every=1, keep=5, lora=lora)
    assert names(tmp_path / "a") == [f"checkpoint-{step}" for step in range(whole.step - 4, whole.step + 1)]
    unsaid = dict.fromkeys(["length", "batch_size", "learning_rate"]) | {"warmup": 2, "save_every": 2}
    third = str(tmp_path / "a" / f"checkpoint-{whole.step - 4}")
    second = on_ranks(2, run, folder_of(), tmp_path / "b", rows, layout="tpsp=2", resume_from=third, **unsaid)[0]
    assert second.losses == pytest.approx(whole.losses[-4:], rel=1e-4)
    shutil.rmtree(tmp_path / "b" / f"checkpoint-{whole.step}")
    last = on_ranks(3, run, folder_of(), tmp_path / "b", rows, layout="pp=3", resume=True, **unsaid)[0]
    assert last.losses == pytest.approx(whole.losses[-len(last.losses) :], rel=1e-4)
    logged = [json.loads(line)["step"] for line in (tmp_path / "b" / "metrics.jsonl").read_text().splitlines()]
    assert logged == list(range(whole.step - 3, whole.step + 1))


def test_dropout_goes_on_where_it_stopped(folder_of, tmp_path):
    folder = folder_of("gpt2", resid_pdrop=0.3)
    whole = run(folder, tmp_path, steps=4, save_every=2)
    assert run(folder, None, resume_from=str(tmp_path / "checkpoint-2")).losses == whole.losses[2:]


def test_a_checkpoint_in_format_1_resumes_and_exports(tmp_path):
    whole = run(STORED / "model", None, steps=3)
    resumed = run(STORED / "model", None, resume_from=str(STORED / "checkpoint-1"))
    assert resumed.losses == pytest.approx(whole.losses[1:], rel=1e-4)
    cli.run("export", STORED / "checkpoint-1", "--out", tmp_path)
    run(STORED / "model", tmp_path / "one", steps=1)
    ids = tiny.ids(2, 9)
    assert_close(
        oracle.load_whole(tmp_path)(ids).logits, oracle.load(tmp_path / "one")(ids).logits, "logits", tolerance=1e-3
    )


def test_lora_is_one_adapter_whatever_the_layout_and_form(on_ranks, folder_of, tmp_path):
    folder, ids, options = folder_of("gpt2"), tiny.ids(2, 9), {"lora": 2, "lora_targets": "c_attn,c_fc", "steps": 3}
    alone = run(folder, tmp_path / "adapter", save_every=3, **options)
    split = on_ranks(2, run, folder, tmp_path / "merged", layout="tp=2", merge=True, **options)[0]
    assert split.losses == pytest.approx(alone.losses, rel=1e-5)
    for name, merge in (("exported", False), ("both", True)):
        export(tmp_path / "adapter" / "checkpoint-3", tmp_path / name, merge=merge)
    models = [peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / name) for name in ("adapter", "exported")]
    expected = models[0](ids).logits
    assert (expected - oracle.load(folder)(ids).logits).norm() > 0.01 * expected.norm()
    for model in (models[1], oracle.load_whole(tmp_path / "merged"), oracle.load_whole(tmp_path / "both")):
        assert_close(model(ids).logits, expected, "logits")


def test_another_run_is_not_overwritten_or_continued_unasked(folder_of, tmp_path, rows):
    run(folder_of(), tmp_path / "out", steps=4, save_every=2)
    for options, message in [
        ({}, "already holds another run"),
        ({"resume": True, "seed": 1}, "had --seed 0, not 1"),
        ({"resume": True, "data": rows}, "is not the data of"),
        ({"resume": True, "steps": 3}, "past this run's end"),
        ({"overwrite": True, "lora": 2, "lora_targets": "wq"}, "wq matches no linear layer"),
    ]:
        with pytest.raises(sw.ShardwrightError, match=message):
            run(folder_of(), tmp_path / "out", **options)
    assert names(tmp_path / "out") == ["checkpoint-2", "checkpoint-4"]
    assert run(folder_of(), tmp_path / "out", resume=True).losses == []
    run(folder_of(), tmp_path / "out", steps=1, save_every=1, overwrite=True)
    assert names(tmp_path / "out") == ["checkpoint-1"]


def test_a_loss_that_is_not_finite_never_reaches_the_weights(on_ranks, folder_of, tmp_path):
    def main(folder):
        with pytest.raises(JobError, match=r"step 2 .* was not applied"):
            run(folder, tmp_path, steps=4, save_every=1, learning_rate=1e18, weight_decay=1e18)

    on_ranks(2, main, folder_of())
    assert names(tmp_path) == ["checkpoint-1"]
    export(tmp_path / "checkpoint-1", tmp_path / "model")
    assert all(p.isfinite().all() for p in oracle.load(tmp_path / "model").parameters())


@pytest.mark.thorough
def test_options_come_from_a_file_and_every_kind_of_record_is_left(folder_of, tmp_path, rows, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    out = tmp_path / "out"
    text = f'model = "{folder_of()}"\ndata = "{rows}"\n'
    text += "steps = 99\neval-every = 4\nBatch_Size = 2\nprofile = true\nlength = 16"
    (tmp_path / "run.toml").write_text(text)
    flags = ["--steps", "6", "--dtype", "float32", "--tensorboard", "--wandb"]
    report = cli.report("train", "--config", tmp_path / "run.toml", "--eval-data", rows, "--out", out, *flags)

    documents = [torch.tensor([json.loads(line)["input_ids"]]) for line in rows.read_text().splitlines()]
    model = oracle.load(out)
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
    assert list(report["eval_figures"]) == ["0", "4", "6"]
    assert report["eval_figures"]["6"]["loss"] == pytest.approx(
        total / sum(ids.numel() - 1 for ids in documents), rel=1e-5
    )
    logged = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    assert [row["loss"] for row in logged[1:]] == report["losses"]
    board = EventAccumulator(str(out / "tensorboard")).Reload()
    assert [event.value for event in board.Scalars("loss")] == pytest.approx(report["losses"])
    assert b"grad_norm" in next(out.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    events = json.loads(next(out.glob("profile/rank-0*.pt.trace.json")).read_text())["traceEvents"]
    assert sum(event["name"].startswith("ProfilerStep#") for event in events) == 4
    assert yaml.safe_load((out / "options.yaml").read_text())["batch_size"] == 2
    assert (
        cli.report("train", "--config", out / "options.yaml", "--out", tmp_path / "again")["losses"] == report["losses"]
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [("stpes: 3", "did you mean steps?"), ("- 1", "must hold options"), ("save_every: 2", "--save-every needs --out")],
)
def test_a_bad_file_of_options_is_refused(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    assert message in cli.refusal("train", "model", "--data", "random", "--config", tmp_path / "run.yaml")


def test_rows_in_memory_train_as_their_file_does_and_resume(folder_of, tmp_path):
    rows = [{"input_ids": ids} for ids in tiny.ids(6, 16).tolist()]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = {"length": 16, "steps": 4, "dtype": "float32"}
    expected = sw.train(folder_of(), tmp_path / "rows.jsonl", eval_data=tmp_path / "rows.jsonl", **options)
    data = datasets.Dataset.from_list(rows)
    found = sw.train(folder_of(), data, eval_data=rows, out=tmp_path / "out", save_every=2, **options)
    assert (found.losses, found.eval_figures) == (expected.losses, expected.eval_figures)
    with pytest.raises(sw.ShardwrightError, match="pass eval_data= again"):
        sw.train(folder_of(), rows, resume_from=tmp_path / "out" / "checkpoint-2")
    again = sw.train(folder_of(), rows, eval_data=rows, resume_from=tmp_path / "out" / "checkpoint-2")
    assert again.losses == pytest.approx(expected.losses[2:], rel=1e-6)
