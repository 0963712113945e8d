"""Reward models and classifiers through every command, judged by TRL, peft and plain transformers."""

import json
import shutil
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers

import shardwright as sw
from shardwright.config.inference import EvalOptions, GenerateOptions
from shardwright.data.fields import Notes
from shardwright.data.rows import Reading
from shardwright.data.scored import ScoredEncoder
from shardwright.jobs.evaluate import evaluate
from shardwright.jobs.generate.run import generate
from shardwright.step import prefixes
from tests.support import classifiers, cli, online, templates
from tests.support.equal import assert_close
from tests.support.options import export
from tests.support.templates import say

STORED = Path(__file__).parents[1] / "stored"
SMALL = {"dtype": "float32", "batch_size": 3, "learning_rate": 3e-3, "warmup": 0, "schedule": "constant"}
ANSWERS = ("The blue whale.", "A cod."), ("Rivers bring salt.", "It is not."), ("The anglerfish.", "No.")
TEXTS = [
    {"prompt": question, "chosen": f" {good}", "rejected": f" {bad}"}
    for question, (good, bad) in zip(online.QUESTIONS, ANSWERS, strict=True)
]
PAIRS = [
    {"prompt": [say("user", row["prompt"])]} | {side: [say("assistant", row[side])] for side in ("chosen", "rejected")}
    for row in TEXTS
]
FORMS = {
    "chats": PAIRS,
    "margins": [row | {"margin": index / 2} for index, row in enumerate(TEXTS)],
    "implied": [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in PAIRS],
}
SENTENCES = ["A whale sings.", "x", "The ship sails at dawn.", "Fog.", "A whale dives.", "Two ships meet."]
LABELS = {
    "single_label_classification": ["whale", "other", "ship", "other", "whale", "ship"],
    "multi_label_classification": [["sea", "song"], [], ["sea"], ["sky"], ["sea"], ["sea", "sky"]],
    "regression": [0.5, -1, 2, 0, 0.25, 1],
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokenizer has no padding token, so the stop token becomes that."""
    return online.model_in(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def reward_model(folder, tmp_path_factory):
    sw.train(folder, PAIRS, objective="reward", out=(out := tmp_path_factory.mktemp("judge")), **SMALL)
    return out


def written(file, rows):
    file.write_text("\n".join(map(json.dumps, rows)))
    return file


def labelled(problem):
    return [{"text": text, "label": label} for text, label in zip(SENTENCES, LABELS[problem], strict=True)]


def score(model, source, messages):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    return model(**tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)).logits[0].detach()


@pytest.mark.parametrize(
    ("form", "layout", "lora"), [("chats", "ring", None), ("margins", "pp", None), ("implied", "tp", 2)]
)
def test_a_reward_models_loss_and_gradients_are_trls(on_ranks, folder, tmp_path, form, layout, lora):
    import trl

    options = {
        "objective": "reward",
        "lora": lora,
        "layout": layout,
        "steps": 2,
        "out": tmp_path / "out",
        "max_grad_norm": 0,
    }
    found = on_ranks(2, online.watched, folder, FORMS[form], **SMALL | options)[0]
    config = trl.RewardConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[], gradient_checkpointing=False)
    adapter = lora and peft.LoraConfig(task_type="SEQ_CLS", r=lora, lora_alpha=2 * lora, target_modules="all-linear")
    model = classifiers.load(folder, num_labels=1)
    trainer = trl.RewardTrainer(
        model, config, train_dataset=datasets.Dataset.from_list(FORMS[form]), peft_config=adapter
    )
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    for loss, tensors in found.updates:
        assert set(tensors) == set(trained)
        for name, (weight, _) in tensors.items():
            trained[name].data.copy_(weight)
        model.zero_grad()
        (theirs := trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))).backward()
        assert_close(loss, theirs, "loss")
        for name, (_, grad) in tensors.items():
            assert_close(grad, trained[name].grad, name, floor=1e-6)


def test_a_pairs_prompt_is_computed_once_and_a_pair_that_is_too_long_is_left_out(folder, monkeypatch, caplog):
    trees, tree = [], prefixes.tree
    monkeypatch.setattr(prefixes, "tree", lambda *given: trees.append(tree(*given)) or trees[-1])
    report = sw.train(
        folder, [TEXTS[0], TEXTS[1] | {"rejected": " no" * 40}], objective="reward", length=60, batch_size=1
    )
    assert report.step == 1 and "1 pair of more than 60 tokens" in caplog.text
    assert trees[0].lengths[0] >= len(TEXTS[0]["prompt"]) and trees[0].parents == [-1, 0, 0]


@pytest.mark.parametrize("options", [{}, {"lora": 2}, {"qlora": True, "merge": True}], ids=str)
@pytest.mark.sample(1)
def test_a_reward_model_saves_what_it_reports_and_resumes(on_ranks, folder, tmp_path, options):
    data, out = written(tmp_path / "pairs.jsonl", PAIRS), tmp_path / "out"
    given = SMALL | options | {"objective": "reward", "eval_data": data, "steps": 3, "save_every": 1}
    report = on_ranks(2, sw.train, folder, data, layout="ulysses", out=out, **given)[0]
    export(out / "checkpoint-3", tmp_path / "exported", merge=bool(options))
    models = [classifiers.load(tmp_path / "exported")]
    if "lora" in options:
        export(out, tmp_path / "merged", merge=True)
        base = classifiers.load(folder, num_labels=1, pad_token_id=models[0].config.pad_token_id)
        models += [peft.PeftModel.from_pretrained(base, out), classifiers.load(tmp_path / "merged")]
    else:
        models.append(classifiers.load(out))
    scored = evaluate(EvalOptions.of({"model": out, "data": data, "out": tmp_path / "scores.jsonl"}))
    ours = torch.tensor([[x["chosen"], x["rejected"]] for x in online.lines(tmp_path / "scores.jsonl")])
    for model in models:
        theirs = [score(model, out, row["prompt"] + row[side]) for row in PAIRS for side in ("chosen", "rejected")]
        assert_close(ours, torch.cat(theirs).view(3, 2), "scores")
    leads = ours[:, 0] - ours[:, 1]
    assert scored.figures == pytest.approx(report.eval_figures[3], rel=1e-4)
    assert (scored.figures["margin"], scored.figures["accuracy"]) == pytest.approx(
        (float(leads.mean()), float((leads > 0).float().mean()))
    )
    resumed = sw.train(folder, data, out=tmp_path / "again", resume_from=out / "checkpoint-1", layout="fsdp")
    assert resumed.losses == pytest.approx(report.losses[1:], rel=1e-3)


def by_definition(problem, scores, names):
    """The loss and the other figures, one label at a time."""
    if problem == "regression":
        errors = scores[:, 0] - torch.tensor(LABELS[problem])
        return {"loss": errors.square().mean(), "mean_absolute_error": errors.abs().mean()}
    meant = [set(label) if isinstance(label, list) else {label} for label in LABELS[problem]]
    table = torch.tensor([[float(name in own) for name in names] for own in meant])
    if problem == "single_label_classification":
        said, loss = [{names[own.argmax()]} for own in scores], torch.nn.CrossEntropyLoss()
    else:
        said = [{name for name, x in zip(names, own, strict=True) if x > 0} for own in scores]
        loss = torch.nn.BCEWithLogitsLoss()
    f1, both = [], list(zip(said, meant, strict=True))
    for name in names:
        hits = sum(name in a and name in b for a, b in both)
        precision, recall = hits / max(1, sum(name in a for a in said)), hits / sum(name in b for b in meant)
        f1.append(hits and 2 * precision * recall / (precision + recall))
    return {"loss": loss(scores, table), "accuracy": sum(a == b for a, b in both) / 6, "macro_f1": sum(f1) / len(f1)}


@pytest.mark.parametrize(("problem", "layout"), list(zip(LABELS, ("fsdp", "tpsp", "pp"), strict=True)))
def test_a_classifier_gives_its_figures_in_transformers_pipeline(on_ranks, folder, tmp_path, problem, layout):
    data, out = written(tmp_path / "rows.jsonl", labelled(problem)), tmp_path / "out"
    given = SMALL | {"objective": "classify", "eval_data": data, "out": out, "layout": layout, "epochs": 2}
    figures = on_ranks(2, sw.train, folder, data, **given)[0].eval_figures
    pipeline = transformers.pipeline("text-classification", out, function_to_apply="none", top_k=None, batch_size=4)
    names = list(pipeline.model.config.id2label.values())
    by_name = [{one["label"]: one["score"] for one in row} for row in pipeline(SENTENCES)]
    expected = by_definition(problem, torch.tensor([[row[name] for name in names] for row in by_name]), names)
    assert pipeline.model.config.problem_type == problem and figures[4]["loss"] < figures[0]["loss"]
    for found in (figures[4], evaluate(EvalOptions.of({"model": out, "data": data})).figures):
        assert found == pytest.approx({name: float(x) for name, x in expected.items()}, rel=1e-4)


@pytest.mark.thorough
def test_a_table_trains_as_its_rows_do_and_the_command_scores_rows_with_no_label(folder, tmp_path):
    rows = labelled("single_label_classification")
    lines = ["Sea sentences", "", "Sentence;Topic", *(f"{row['text']};{row['label']}" for row in rows), ";"]
    (tmp_path / "rows.csv").write_text("\n".join(lines))
    columns = {"column": "sentence", "label_column": "topic", "out": tmp_path / "out"}
    table = sw.train(folder, tmp_path / "rows.csv", objective="classify", **SMALL | columns)
    assert table.losses == sw.train(folder, rows, objective="classify", **SMALL).losses
    data = written(tmp_path / "new.jsonl", [{"text": text} for text in SENTENCES])
    report = cli.report("eval", tmp_path / "out", "--data", data, "--out", tmp_path / "scores.jsonl")
    theirs = transformers.pipeline("text-classification", tmp_path / "out")(SENTENCES)
    assert [x["prediction"] for x in online.lines(tmp_path / "scores.jsonl")] == [x["label"] for x in theirs]
    assert (report["rows"], report["figures"]) == (6, {})
    with pytest.raises(sw.ShardwrightError, match="exists; name another --out"):
        evaluate(EvalOptions.of({"model": tmp_path / "out", "data": data, "out": tmp_path / "scores.jsonl"}))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (
            {"text": "A gull.", "label": "bird"},
            "the label 'bird' is not among those of the training, other, ship, whale",
        ),
        ({"text": "A gull.", "label": 1}, "the label 1 is not among"),
        ({"text": "A gull."}, "the row has no label"),
        ({"text": "A gull.", "label": ["ship", "whale"]}, "the model takes one class a row"),
    ],
)
def test_a_held_out_label_that_does_not_fit_is_an_error_with_its_line(folder, tmp_path, row, cause):
    rows = labelled("single_label_classification")
    with pytest.raises(sw.ShardwrightError, match=f"line 2: .*{cause}"):
        sw.train(folder, rows, objective="classify", eval_data=written(tmp_path / "x.jsonl", [rows[0], row]))


def test_grpo_takes_a_reward_model_beside_a_function(on_ranks, folder, reward_model):
    found = on_ranks(2, online.seen, folder, reward=[str(reward_model), online.evenness], layout="ring")[0]
    model = classifiers.load(reward_model)
    for index, group in found.episodes[0].items():
        theirs = [score(model, reward_model, online.rows()[index]["prompt"] + x.completion) for x in group]
        assert_close([x.rewards[reward_model.name] for x in group], torch.cat(theirs), "rewards")
    assert all("evenness" in x.rewards for x in group) and any(grad.any() for _, grad in found.updates[0][1].values())


def test_quantize_keeps_the_class_and_reports_the_change_in_the_scores(on_ranks, reward_model, tmp_path):
    options = {"samples": 2, "held_out": 1, "shuffle": False, "dtype": "float32", "group_size": "channel"}
    report = on_ranks(2, sw.quantize, reward_model, PAIRS, out=tmp_path / "small", **options)[0]
    models = classifiers.load(reward_model), classifiers.load(tmp_path / "small")
    chats = [PAIRS[2]["prompt"] + PAIRS[2][side] for side in ("chosen", "rejected")]
    before, after = (torch.cat([score(model, reward_model, chat) for chat in chats]) for model in models)
    assert_close(report.kl, (before - after).square().mean() / 2, "KL", tolerance=1e-2)
    given = {
        "model": tmp_path / "small",
        "data": written(tmp_path / "x.jsonl", PAIRS[2:]),
        "against": str(reward_model),
    }
    assert_close(evaluate(EvalOptions.of(given)).kl, report.kl, "eval's KL", tolerance=1e-2)


@pytest.mark.thorough
def test_check_passes_a_classifier_and_finds_a_fault_in_one(on_ranks, reward_model, tmp_path):
    def doubled(model):
        model.model.layers[1].mlp.register_forward_hook(lambda _, __, x: 1.01 * x)

    def main():
        sound = sw.check(reward_model, ["ring", "tp"], length=40, bench_iters=1)
        plain = classifiers.model(pad_token_id=None)
        return (
            sound,
            sw.check(plain, "pp", length=40, mode="correctness"),
            sw.check(plain, "fsdp", length=40, mode="correctness", transform=doubled),
        )

    *sound, faulty = on_ranks(2, main)[0]
    assert all(report.passed for report in sound) and "layers.1.mlp" in str(faulty.results[0].departure)


def test_a_plan_has_no_logits_and_names_the_objective(folder, reward_model):
    options = {"ranks": 2, "hardware": "h100", "length": 512, "layout": "fsdp=2", "dtype": "float32"}
    ours, theirs = (sw.plan(model, **options).candidates[0] for model in (reward_model, folder))
    assert ours.peak_memory_bytes < theirs.peak_memory_bytes and "--objective reward" in ours.command


def test_a_job_that_needs_another_head_is_refused(folder, reward_model, tmp_path):
    for job, cause in (
        (lambda: sw.train(reward_model, "random"), "--objective sft needs a language model"),
        (lambda: sw.train(folder, "random", objective="distill", teacher=str(reward_model)), "--teacher needs a"),
        (lambda: generate(GenerateOptions.of({"model": reward_model, "prompt": "Hi"})), "generate needs a"),
        (lambda: sw.load(reward_model, num_labels=2), "with 1 outputs, and 2 are needed"),
        (lambda: sw.train(folder, online.rows(), objective="grpo", reward=folder), "is not a classifier with one"),
        (lambda: sw.train(folder, labelled("regression"), objective="reward"), "use --objective classify"),
    ):
        with pytest.raises(sw.ShardwrightError, match=cause):
            job()


@pytest.mark.parametrize("kind", ["BertModel", "BertForSequenceClassification", "BertForMaskedLM", "sentences"])
def test_an_encoder_or_an_embedding_model_is_refused_as_what_it_is(folder, tmp_path, kind):
    if kind == "sentences":
        (shutil.copytree(folder, tmp_path, dirs_exist_ok=True) / "modules.json").write_text('[{"type": "Pooling"}]')
    else:
        config = transformers.BertConfig(hidden_size=8, num_attention_heads=2, num_hidden_layers=1, vocab_size=9)
        getattr(transformers, kind)(config).save_pretrained(tmp_path)
    for options in ({}, {"num_labels": 2}):
        with pytest.raises(
            sw.ShardwrightError, match="is an embedding model" if kind == "sentences" else "is an encoder"
        ):
            sw.load(tmp_path, **options)


def test_an_adapter_that_trl_saved_has_trls_scores(folder, tmp_path):
    import trl

    config = trl.RewardConfig(str(tmp_path), use_cpu=True, bf16=False, report_to=[], max_steps=1, learning_rate=0.01)
    rows, lora = datasets.Dataset.from_list(PAIRS), peft.LoraConfig(task_type="SEQ_CLS", r=2)
    (trainer := trl.RewardTrainer(folder, config, train_dataset=rows, peft_config=lora)).train()
    trainer.save_model(tmp_path / "adapter")
    found = evaluate(EvalOptions.of({"model": tmp_path / "adapter", "data": written(tmp_path / "x.jsonl", PAIRS)}))
    assert_close(found.figures["loss"], trainer.evaluate(trainer.train_dataset)["eval_loss"], "loss")


def test_the_names_of_a_data_sets_classes_are_saved(folder, tmp_path):
    rows = datasets.Dataset.from_dict({"text": SENTENCES, "label": [0, 1, 2, 1, 0, 2]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["whale", "other", "ship"]))
    rows.to_parquet(tmp_path / "rows.parquet")
    rows.save_to_disk(tmp_path / "saved")
    for data in (rows, tmp_path / "rows.parquet", tmp_path / "saved"):
        sw.train(folder, data, objective="classify", out=tmp_path / "out", overwrite=True, steps=1, **SMALL)
        assert classifiers.load(tmp_path / "out").config.id2label == {0: "whale", 1: "other", 2: "ship"}


def test_eval_reads_plain_text_as_a_pairs_side_and_several_files_in_order(reward_model, tmp_path):
    def scored(*files):
        given = {"model": reward_model, "data": list(files), "out": tmp_path / "out.jsonl", "overwrite": True}
        evaluate(EvalOptions.of(given))
        return online.lines(tmp_path / "out.jsonl")

    sides = [
        written(tmp_path / f"{side}.jsonl", [{"prompt": row["prompt"], "completion": row[side]} for row in TEXTS])
        for side in ("chosen", "rejected")
    ]
    pairs = scored(written(tmp_path / "pairs.jsonl", TEXTS))
    assert_close(
        [x["prediction"] for x in scored(*sides)], [x[side] for side in ("chosen", "rejected") for x in pairs], ""
    )


@pytest.mark.parametrize("name", ["gemma4", "gptoss", "qwen3"])
def test_a_chat_with_reasoning_in_its_text_has_the_templates_own_tokens(name):
    tokenizer = templates.tokenizer_for(templates.source(name))
    messages = [say("user", "Hi"), say("assistant", "<think>Good.</think>Yo")]
    encoder = ScoredEncoder(lambda: tokenizer, Reading(len(tokenizer), objective="classify"))
    (document,) = encoder.row({"messages": messages, "label": "a"}, Notes())
    assert document.tokens.tolist() == tokenizer.apply_chat_template(messages, return_dict=False)


def test_a_stored_adapter_opens_with_its_labels():
    model = sw.load(STORED / "model", dtype="float32", adapter=STORED / "classifier-adapter-1")
    assert (model.config.id2label, model.config.pad_token_id) == ({0: "no", 1: "yes"}, 5)
    base = classifiers.load(STORED / "model", num_labels=2, pad_token_id=5)
    plain, ids = peft.PeftModel.from_pretrained(base, STORED / "classifier-adapter-1"), torch.tensor([[3, 4, 5]])
    assert_close(sw.logits(model, {"input_ids": ids}), plain(ids).logits, "scores")
