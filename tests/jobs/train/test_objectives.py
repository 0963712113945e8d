"""`train --objective`, against TRL's trainers on the same rows."""

import json
import math
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import patch

import datasets
import peft
import pytest
import torch
import trl

import shardwright as sw
from shardwright.config.losses import DPO_LOSSES
from shardwright.config.train import TrainOptions
from shardwright.data import corpus
from shardwright.data.rows import Reading
from shardwright.jobs.preferring import Reference
from shardwright.jobs.train.feed import Fed
from shardwright.jobs.train.objectives import Task
from shardwright.parallel.state import state_of
from shardwright.step import training as step
from tests.jobs.train.test_runs import run
from tests.support import cli, objectives, oracle, preferences, tiny
from tests.support.equal import assert_close, assert_gradients
from tests.support.options import selected


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """A reference, and a model that has moved away from it."""
    return [preferences.model(tmp_path_factory.mktemp("chat"), seed) for seed in (0, 1)]


def config(kind, out, **options):
    fixed = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": [], "save_strategy": "no"}
    return kind(out, **fixed | {"disable_tqdm": True, "logging_steps": 1} | options)


@pytest.mark.thorough
def test_a_mixtures_first_step_has_trls_load_balancing_loss(tmp_path):
    folder = preferences.model(tmp_path / "model", family="mixtral", output_router_logits=False)
    file = preferences.written(tmp_path / "rows.jsonl", preferences.rows())
    expected = by_trl("dpo", [folder, folder], preferences.rows(), tmp_path)
    found = []
    with (
        patch.object(step, "clip_grad_norm", lambda state, _: found.append(state.spec.model) or 1 / 0),
        suppress(ZeroDivisionError),
    ):
        run(folder, None, file, objective="dpo", beta=0.3, batch_size=4, length=96)
    assert_gradients(found[0], expected)
    for objective, alone in (("dpo", math.log(2)), ("kto", 0.5)):
        options = {"objective": objective, "batch_size": 8, "length": 96, "steps": 1}
        assert run(folder, None, file, **options).losses[0] - alone == pytest.approx(
            float(expected.loss) - math.log(2), rel=1e-4
        )


def by_trl(objective, folders, rows, out, mismatched=None, **options):
    kind, settings = {"dpo": (trl.DPOTrainer, trl.DPOConfig), "kto": (trl.KTOTrainer, trl.KTOConfig)}[objective]
    reference, model = map(oracle.load, folders)
    given = {"train_dataset": datasets.Dataset.from_list(rows), "processing_class": tiny.tokenizer()}
    trainer = kind(model, reference, config(settings, out, beta=0.3, per_device_train_batch_size=8, **options), **given)
    examples = list(trainer.train_dataset)
    for example in examples if mismatched else ():  # which other answer a prompt gets is a matter of chance
        example["KL_completion_ids"] = mismatched[(*example["prompt_ids"], *example["completion_ids"])]
    (loss := trainer.compute_loss(model, trainer.data_collator(examples))).backward()
    grads = {name: p.grad for name, p in model.named_parameters(remove_duplicate=False)}
    norm = float(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]))
    return oracle.Expected(loss.detach(), None, None, grads, norm)


def read(rows, objective):
    return corpus.read(selected(rows), tiny.tokenizer, Reading(49152, objective=objective), 256)


@pytest.mark.parametrize(
    ("objective", "shape", "layout"),
    [
        ("dpo", "text", "fsdp"),
        ("dpo", "implied text", "tpsp"),
        ("dpo", "chat", "ring"),
        ("dpo", "implied chat", "pp"),
        ("kto", "chat", "ulysses"),
        ("kto", "text", "pp"),
    ],
)
@pytest.mark.sample(2)
def test_loss_and_gradients_equal_trls(on_ranks, folders, tmp_path, objective, shape, layout):
    def main(rows, expected):
        data = read(rows, objective)
        settings = TrainOptions(model="model", data="rows", objective=objective, beta=0.3, micro_batch_size=3)
        indices, stored = range(len(data)), {}
        for model in (sw.load(folder, layout, "float32") for folder in folders):
            made = Reference(state_of(model), settings)
            stored = made.refer([(data, indices)], stored)
        task = Task(made.state, settings, made.objective_for)
        ((loss, _),) = task.updates(data, Fed(indices, corpus.batch_of(data, indices)))
        assert_close(loss, expected.loss, "loss")
        assert_gradients(model, expected)

    rows, mismatched = preferences.rows(shape), None
    if objective == "kto":
        data = read(rows, objective)
        pairs = [(data.documents(index)[0], data.mismatched(index)) for index in range(len(data))]
        mismatched = {tuple(max(x, ~x) for x in own.tolist()): other[other >= 0].tolist() for own, other in pairs}
    on_ranks(2, main, rows, by_trl(objective, folders, rows, tmp_path, mismatched))


def first_step(folders, layout, rows, expected, **options):
    data = read(rows, options["objective"])
    settings = TrainOptions(model="model", data="rows", micro_batch_size=3, **options)
    reference, model = (sw.load(folder, layout, "float32") for folder in folders)
    (made := Reference(state_of(model), settings, state_of(reference))).refer([(data, indices := range(len(data)))], {})
    ((loss, _),) = Task(made.state, settings, made.objective_for).updates(
        data, Fed(indices, corpus.batch_of(data, indices))
    )
    assert_close(loss, expected.loss, "loss")
    assert_gradients(model, expected)


@pytest.mark.parametrize("losses", [*(name for name in DPO_LOSSES if name not in ("simpo", "orpo")), "ipo,sft,hinge"])
@pytest.mark.sample(2)
def test_each_of_dpos_losses_has_the_gradients_of_trls(on_ranks, folders, tmp_path, losses):
    names = losses.split(",")
    options = {"label_smoothing": 0.2 * (losses in ("robust", "exo_pair")), "loss_weights": [0.7, 0.2, 2][: len(names)]}
    expected = by_trl("dpo", folders, preferences.rows(), tmp_path, loss_type=names, **options)
    options |= {"objective": "dpo", "beta": 0.3, "loss_type": losses}
    if len(names) > 1:
        on_ranks(2, first_step, folders, "ring", preferences.rows(), expected, **options)
    else:
        first_step(folders, "fsdp", preferences.rows(), expected, **options)


@pytest.mark.parametrize("loss", ["simpo", "orpo"])
def test_losses_with_no_reference_are_trls_functions_of_mean_logprobs(on_ranks, folders, loss):
    from trl.experimental import cpo, orpo

    model, data = oracle.load(folders[1]), read(preferences.rows(), "dpo")
    batches = [corpus.as_batch([[document]]) for index in range(len(data)) for document in data.documents(index)]
    chosen, rejected = torch.stack([-model(x["input_ids"], labels=x["labels"]).loss for x in batches]).view(-1, 2).T
    trainer = SimpleNamespace(beta=0.3, simpo_gamma=0.8, label_smoothing=0, alpha=0, loss_type=loss)
    trainer.accelerator = SimpleNamespace(device="cpu")
    if loss == "simpo":
        total = cpo.CPOTrainer.cpo_loss(trainer, chosen, rejected)[0].mean()
    else:  # as in the paper, the likelihood is the answer's
        total = (-chosen - orpo.ORPOTrainer.odds_ratio_loss(trainer, chosen, rejected)[0]).mean()
    total.backward()
    grads = {name: p.grad for name, p in model.named_parameters(remove_duplicate=False)}
    norm = float(torch.nn.utils.get_total_norm([p.grad for p in model.parameters()]))
    options = {"objective": "dpo", "beta": 0.3, "loss_type": loss} | ({"simpo_gamma": 0.8} if loss == "simpo" else {})
    on_ranks(
        2,
        first_step,
        folders,
        "fsdp",
        preferences.rows(),
        oracle.Expected(total.detach(), None, None, grads, norm),
        **options,
    )


def test_ktos_weights_are_trls(folders, tmp_path):
    data, weights = read(preferences.rows(), "kto"), {"desirable_weight": 0.2, "undesirable_weight": 1.5}
    pairs = [(data.documents(index)[0], data.mismatched(index)) for index in range(len(data))]
    mismatched = {tuple(max(x, ~x) for x in own.tolist()): other[other >= 0].tolist() for own, other in pairs}
    expected = by_trl("kto", folders, preferences.rows(), tmp_path, mismatched, **weights)
    first_step(folders, "fsdp", preferences.rows(), expected, objective="kto", beta=0.3, **weights)


@pytest.mark.thorough
def test_a_whole_run_has_the_losses_of_trls(folders, tmp_path):
    options = {"learning_rate": 1e-3, "max_steps": 3, "lr_scheduler_type": "constant", "per_device_train_batch_size": 4}
    data = datasets.Dataset.from_list(preferences.rows())
    trainer = trl.DPOTrainer(folders[0], args=config(trl.DPOConfig, tmp_path / "trl", **options), train_dataset=data)
    trainer.train()
    file = preferences.written(tmp_path / "rows.jsonl", preferences.rows())
    options = {"learning_rate": 1e-3, "steps": 3, "schedule": "constant", "batch_size": 4, "length": 256}
    ours = run(folders[0], tmp_path / "out", file, objective="dpo", **options)
    assert ours.losses == pytest.approx([entry["loss"] for entry in trainer.state.log_history[:3]], rel=1e-3)
    last = json.loads((tmp_path / "out" / "metrics.jsonl").read_text().splitlines()[-1])
    theirs = trainer.state.log_history[2]
    assert (last["accuracy"], last["margin"]) == pytest.approx((1, theirs["rewards/margins"]), rel=1e-3)


@pytest.mark.parametrize(
    ("objective", "options"),
    [("dpo", {"optimizer": "muon"}), ("kto", {"lora": 2}), ("dpo", {"qlora": True}), ("distill", {"lora": 2})],
)
@pytest.mark.sample(1)
def test_a_run_learns_and_resumes_on_another_layout(on_ranks, folders, tmp_path, objective, options):
    file = str(preferences.written(tmp_path / "rows.jsonl", preferences.rows()))
    folder = preferences.model(tmp_path / "wide", **objectives.EVEN) if "qlora" in options else folders[0]
    options = options | {"length": 96, "batch_size": 2, "eval_data": file, "steps": 4, "save_every": 2}
    teacher = {"teacher": folders[1]} if objective == "distill" else {}
    whole = run(folder, tmp_path / "a", file, objective=objective, **options | teacher)
    before, after = whole.eval_figures[0], whole.eval_figures[4]
    assert after["loss"] < before["loss"]
    if teacher:
        assert before["cross_entropy"] > before["loss"]
    else:
        assert (before["loss"], before["accuracy"]) == (pytest.approx({"dpo": math.log(2), "kto": 0.5}[objective]), 0.5)
        assert after["accuracy"] > 0.5 < 0.5 + after["margin"]
    resumed = {"resume_from": str(tmp_path / "a" / "checkpoint-2")}
    again = on_ranks(2, run, folder, None, file, layout="ring", length=None, batch_size=None, **resumed)[0]
    assert again.losses == pytest.approx(whole.losses[2:], rel=2e-3)
    assert again.eval_figures[4] == pytest.approx(after, rel=2e-2)
    if "lora" in options:
        peft.PeftModel.from_pretrained(oracle.load(folder), tmp_path / "a")


def test_a_longer_run_needs_the_model_that_it_began_with(folders, tmp_path):
    file = preferences.written(tmp_path / "rows.jsonl", preferences.rows())
    options = {"objective": "dpo", "length": 96, "batch_size": 1, "schedule": "constant"}
    whole = run(folders[0], None, file, steps=3, **options)
    run(folders[0], tmp_path / "a", file, steps=1, save_every=1, **options)
    with pytest.raises(sw.ShardwrightError, match="name the model that the run began with"):
        run(folders[1], tmp_path / "a", file, steps=3, resume=True, **options)
    assert run(folders[0], tmp_path / "a", file, steps=3, resume=True, **options).losses == whole.losses[1:]


@pytest.mark.parametrize(
    "options", [{}, {"teacher_offload": "disk"}, {"teacher_offload": "cpu", "teacher_packed": True}]
)
def test_the_first_loss_of_a_distillation_is_the_divergence(folder_of, tmp_path, options):
    packed, plain = objectives.packed_teacher(folder_of(**objectives.EVEN), tmp_path)
    file = preferences.written(tmp_path / "rows.jsonl", [{"input_ids": row} for row in tiny.ids(3, 16).tolist()])
    report = run(folder_of(), None, file, objective="distill", teacher=str(packed), **options)
    expected = objectives.divergence(oracle.load(folder_of()), oracle.load(plain), tiny.plain(3, 16))
    assert report.losses == pytest.approx([expected.item()], rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": "ppo"}, "use one of sft, dpo, kto, distill"),
        ({"objective": "distill"}, "needs --teacher"),
        ({"teacher": "other"}, "needs --objective distill"),
        ({"beta": 0.1}, "needs --objective dpo, kto or grpo"),
        ({"objective": "dpo"}, "leave out --data random"),
        ({"optimizer": "sgd"}, "use one of adamw, muon, adamw8bit"),
    ],
)
def test_options_that_do_not_fit_are_refused(options, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.train("model", "random", **options)


@pytest.mark.thorough
def test_the_commands_take_preferences(folders, tmp_path):
    file = preferences.written(tmp_path / "rows.jsonl", preferences.rows())
    given = folders[0], "--data", file, "--objective", "dpo", "--length", 96
    shown = ["".join(text for text, on in one["parts"] if on) for one in cli.report("data", *given)["samples"]]
    assert shown == [f"{answer}<|im_end|>\n" for answer in preferences.ANSWERS[0][1:]]
    report = cli.report("train", *given, "--layout", "auto", "--ranks", 2, "--eval-data", file, "--out", tmp_path / "a")
    assert report["eval_figures"]["0"]["accuracy"] == 0.5
