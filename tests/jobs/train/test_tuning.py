"""The options that other tools' configs expect: LoRA's variants, schedules, and the size of a step."""

import json
from unittest.mock import MagicMock

import peft
import pytest
import torch
import transformers

import shardwright as sw
from tests.jobs.train.test_runs import run
from tests.support import online, oracle, preferences, tiny
from tests.support.equal import assert_close
from tests.support.options import export

ROWS = [{"input_ids": tiny.ids(1, 5 + seed, seed)[0].tolist()} for seed in range(8)]


@pytest.mark.parametrize(("variant", "layout"), [("rslora", "tp"), ("dora", "fsdp"), ("dora", "ring")])
@pytest.mark.sample(1)
def test_a_variant_of_lora_has_pefts_gradients_and_merges_as_peft_does(on_ranks, folder_of, tmp_path, variant, layout):
    options = {"lora": 4, variant: True, "steps": 2, "batch_size": 8, "learning_rate": 0.01, "dtype": "float32"}
    seen = on_ranks(2, online.watched, folder_of(), ROWS, layout=layout, out=tmp_path / "out", **options)[0]
    model = peft.PeftModel.from_pretrained(oracle.load(folder_of()), tmp_path / "out", is_trainable=True).eval()
    assert getattr(model.peft_config["default"], f"use_{variant}")
    export(tmp_path / "out", tmp_path / "merged", merge=True)
    assert_close(oracle.load(tmp_path / "merged")(tiny.ids(2, 9)).logits, model(tiny.ids(2, 9)).logits, "merged")

    loss, tensors = seen.updates[1]
    model.base_model.model.load_state_dict({name: weight for name, (weight, _) in tensors.items()}, strict=False)
    rows = [torch.tensor([row["input_ids"]]) for row in ROWS]
    total = sum(model(x, labels=x).loss * (x.shape[1] - 1) for x in rows) / sum(x.shape[1] - 1 for x in rows)
    total.backward()
    assert loss == pytest.approx(total.item(), rel=1e-5)
    for name, (_, grad) in tensors.items():
        assert_close(grad, model.base_model.model.get_parameter(name).grad, name)


def test_a_run_with_dora_saves_the_merged_model_that_it_reported(on_ranks, folder_of, tmp_path):
    report = on_ranks(2, run, folder_of(), tmp_path, ROWS[:1], lora=4, dora=True, merge=True, steps=2, batch_size=1)[0]
    ids = torch.tensor([ROWS[0]["input_ids"]])
    assert oracle.load(tmp_path)(ids, labels=ids).loss.item() == pytest.approx(report.first_batch_loss[1], rel=1e-5)


def test_dropout_acts_in_training_alone_and_a_resume_repeats_it(folder_of, tmp_path):
    options = {"lora": 4, "steps": 4, "save_every": 2, "eval_data": ROWS}
    plain = run(folder_of(), None, ROWS, lora=4, steps=4, eval_data=ROWS)
    dropped = run(folder_of(), tmp_path / "a", ROWS, lora_dropout=0.5, **options)
    assert dropped.losses[0] == plain.losses[0] and dropped.losses[1] != pytest.approx(plain.losses[1], rel=1e-5)
    assert json.loads((tmp_path / "a" / "adapter_config.json").read_text())["lora_dropout"] == 0.5
    resumed = run(folder_of(), tmp_path / "b", ROWS, resume_from=tmp_path / "a" / "checkpoint-2", eval_data=ROWS)
    assert resumed.losses == dropped.losses[2:]


def test_targets_may_be_a_pattern_and_the_embeddings_may_be_trained_beside_them(folder_of, tmp_path):
    run(
        folder_of(),
        tmp_path,
        ROWS,
        lora=2,
        lora_targets=r"up_proj,re:.*\.0\..*[q,v]_proj",
        train_embeddings=True,
        steps=1,
    )
    saved = {name.partition(".lora_")[0].removeprefix("base_model.model.") for name in peft.load_peft_weights(tmp_path)}
    assert {name for name in saved if "self_attn" in name} == {f"model.layers.0.self_attn.{x}_proj" for x in "qv"}
    assert {"model.layers.1.mlp.up_proj", "model.embed_tokens.weight"} <= saved


@pytest.mark.parametrize(
    ("ours", "name", "theirs"),
    [
        ({"schedule": "wsd", "decay": 0.5}, "warmup_stable_decay", {"num_decay_steps": 4, "min_lr_ratio": 0.2}),
        ({"schedule": "cosine"}, "cosine_with_min_lr", {"min_lr": 0.002}),
    ],
)
def test_after_the_warm_up_the_rates_are_those_of_transformers(folder_of, tmp_path, ours, name, theirs):
    run(folder_of(), tmp_path, steps=8, warmup=2, min_learning_rate=0.002, **ours)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.01)
    (factor,) = transformers.get_scheduler(name, optimizer, 2, 8, theirs).lr_lambdas
    rates = [row["learning_rate"] for row in online.lines(tmp_path / "metrics.jsonl")]
    assert rates == pytest.approx([0.005, 0.01, *(0.01 * factor(step) for step in range(2, 8))])


def test_adams_constants_are_those_that_were_given(folder_of):
    constants = {"adam_beta1": 0.5, "adam_beta2": 0.8, "adam_epsilon": 1e-3}
    ours = run(folder_of(), None, ROWS[:1], steps=4, batch_size=1, schedule="constant", max_grad_norm=0, **constants)
    model, ids, losses = oracle.load(folder_of()), torch.tensor([ROWS[0]["input_ids"]]), []
    optimizer = torch.optim.Adam(model.parameters(), 0.01, (0.5, 0.8), 1e-3)
    for _ in range(4):
        losses.append(
            optimizer.step(lambda: (optimizer.zero_grad(), (x := model(ids, labels=ids).loss).backward(), x)[2]).item()
        )
    assert ours.losses == pytest.approx(losses, rel=1e-4)


def test_accumulation_counts_for_each_data_rank_and_a_resume_keeps_the_batch(on_ranks, folder_of, tmp_path):
    options = {
        "batch_size": None,
        "packing": False,
        "micro_batch_size": 1,
        "accumulation_steps": 2,
        "saves_per_epoch": 2,
    }
    whole = on_ranks(2, run, folder_of(), tmp_path / "a", ROWS, **options)[0]
    assert whole.losses == pytest.approx(run(folder_of(), None, ROWS, batch_size=4, packing=False).losses, rel=1e-5)
    alone = run(folder_of(), tmp_path / "b", ROWS, resume_from=tmp_path / "a" / "checkpoint-1", **options)
    assert whole.step == 2 and alone.losses == pytest.approx(whole.losses[1:], rel=1e-5)


def test_a_reward_models_scores_are_centred_as_in_trl(tmp_path):
    options = {"objective": "reward", "steps": 1, "batch_size": 4, "learning_rate": 0, "dtype": "float32"}
    found = sw.train(
        online.model_in(tmp_path / "m"), preferences.rows(), center_rewards=0.3, out=tmp_path / "out", **options
    )
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")
    encode = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template
    chats = [row["prompt"] + row[side] for row in preferences.rows() for side in ("chosen", "rejected")]
    good, bad = torch.cat([model(**encode(chat, return_tensors="pt")).logits for chat in chats]).view(-1, 2).T
    expected = -torch.nn.functional.logsigmoid(good - bad).mean() + 0.3 * (good + bad).square().mean()
    assert found.losses[0] == pytest.approx(expected.item(), rel=1e-4)


def test_the_tracker_gets_the_names_of_its_project_and_run(folder_of, tmp_path, monkeypatch):
    started = MagicMock()
    monkeypatch.setattr("wandb.init", started)
    run(folder_of(), tmp_path, steps=1, wandb=True, tensorboard=True, project="whalers/pequod", run_name="first")
    assert [started.call_args.kwargs[key] for key in ("entity", "project", "name")] == ["whalers", "pequod", "first"]
    assert list(tmp_path.glob("tensorboard/first/events*"))
