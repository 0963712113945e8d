"""A sequence classifier's loss, scores and gradients are those of plain transformers on each document alone."""

import copy

import peft
import pytest
import torch
import transformers

import shardwright as sw
from shardwright.runtime.comm import control
from tests.support import classifiers, equal, seeing, tiny
from tests.support.classifiers import PROBLEMS
from tests.support.equal import assert_close

REGRESSION, ONE, SEVERAL = PROBLEMS


def equal_under(family, layout, problem, padding=0, **options):
    plain = classifiers.model(family, PROBLEMS[problem], pad_token_id=padding)
    model = sw.parallelize(copy.deepcopy(plain), layout, **options)
    for size, batch in zip((2, None), classifiers.batches(padding), strict=True):
        expected = classifiers.run(plain, batch := classifiers.labelled(batch, problem, PROBLEMS[problem]))
        model.zero_grad()
        assert_close(sw.forward_backward(model, batch, size), expected.loss, "loss")
        assert_close(sw.logits(model, batch), expected.logits, "scores")
        equal.assert_gradients(model, expected)
    assert model.config.problem_type == problem


@pytest.mark.parametrize(
    ("family", "layout", "problem", "padding"),
    [
        ("llama", "fsdp", ONE, 2),
        ("gemma2", "ring", REGRESSION, 0),
        ("qwen2", "ulysses", SEVERAL, None),
        ("llama", "tp", SEVERAL, 0),
        ("gpt2", "tpsp", ONE, None),
        ("qwen3", "odysseus", REGRESSION, 2),
        ("opt", "pp", ONE, 0),
        ("mixtral", "ep", ONE, 0),
        ("bloom", "ddp", REGRESSION, 0),
    ],
)
def test_every_layout_equals_transformers(on_ranks, family, layout, problem, padding):
    on_ranks(2, equal_under, family, layout, problem, padding)


@pytest.mark.parametrize(("layout", "size"), [("ring", None), ("pp", 1), ("fsdp", 1), ("tp", None)])
def test_loss_fn_gets_each_documents_scores(on_ranks, layout, size):
    def main():
        def loss_fn(scores):
            return scores.logsumexp(0).square().sum()

        plain, batch = classifiers.model(), classifiers.batches(0)[1]
        model, expected = sw.parallelize(copy.deepcopy(plain), layout), classifiers.run(plain, batch, loss_fn)
        assert_close(sw.forward_backward(model, batch, size, loss_fn=loss_fn), expected.loss, "loss")
        equal.assert_gradients(model, expected)

    on_ranks(2, main)


def test_each_rank_may_bring_its_own_rows_and_a_label_may_be_ignored(on_ranks):
    def main():
        plain, batch = classifiers.model(), tiny.plain(4) | {"labels": torch.tensor([0, -100, 2, 1])}
        model, expected = sw.parallelize(copy.deepcopy(plain), "fsdp"), classifiers.run(plain, batch)
        mine = {name: x.chunk(2)[sw.data_rank(model)[0]] for name, x in batch.items()}
        assert_close(sw.forward_backward(model, mine, local=True), expected.loss, "loss")
        equal.assert_gradients(model, expected)

    on_ranks(2, main)


def test_a_new_head_is_the_same_under_any_layout_and_opens_in_transformers(on_ranks, folder_of, tmp_path):
    def main(folder, layout, out):
        torch.manual_seed(3)
        model = sw.load(folder, layout, "float32", num_labels=2)
        sw.save(model, out)
        return sw.logits(model, tiny.plain())

    found = [on_ranks(2, main, folder_of("mistral"), x, tmp_path / x)[0] for x in ("tp", "pp")]
    reopened, about = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "pp", output_loading_info=True
    )
    assert not any(about.values()) and found[0].shape == (3, 2)
    for scores in (*found, main(folder_of("mistral"), "fsdp", tmp_path / "one")):
        assert_close(scores, reopened(**tiny.plain()).logits, "scores")


@pytest.mark.parametrize("layout", ["tp", "pp"])
def test_lora_trains_the_head_and_peft_opens_it(on_ranks, folder_of, tmp_path, layout):
    def main(folder):
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        model = sw.load(folder, layout, "float32", num_labels=3, adapter=config)
        sw.forward_backward(model, batch)
        torch.optim.SGD(model.parameters(), 0.1).step()
        sw.save(model, tmp_path / "adapter")
        sw.save(model, tmp_path / "merged", merge=True)
        again = sw.load(tmp_path / "adapter", layout, "float32")
        sw.forward_backward(again, batch)
        grads = {name: equal.whole(p.grad) for name, p in again.named_parameters() if p.requires_grad}
        return sw.logits(model, batch), {k: x for theirs in control.gather("test", grads) for k, x in theirs.items()}

    batch = classifiers.labelled(tiny.packed(), ONE, 3)
    scores, grads = on_ranks(2, main, folder_of())[0]
    plain = peft.PeftModel.from_pretrained(
        classifiers.load(folder_of(), num_labels=3), tmp_path / "adapter", is_trainable=True
    )
    expected = classifiers.run(plain, batch)
    assert_close(scores, expected.logits, "the adapter")
    assert_close(scores, classifiers.run(classifiers.load(tmp_path / "merged"), batch).logits, "the merge")
    assert set(grads) == {name for name, grad in expected.grads.items() if grad is not None}
    for name, grad in grads.items():
        assert_close(grad, expected.grads[name], name)


@pytest.mark.parametrize("kind", ["Gemma3", "Qwen3_5"])
def test_a_vision_language_model_scores_images(on_ranks, seeing_folder, tmp_path, kind):
    def main(folder):
        made, model = seeing.named(kind), sw.load(folder, "ring", "float32", num_labels=2)
        sw.save(model, tmp_path)
        prompt = made.prompt(seeing.prompts(made)[2])
        assert_close(sw.logits(model, prompt), classifiers.load(tmp_path)(**prompt).logits, "scores")

    on_ranks(2, main, seeing_folder(kind))


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (None, "needs labels"),
        (tiny.ids(3, 17), r"has shape \[3, 17\], and single_label_classification takes \[3\]"),
        ([0, 1, 3], "holds 3; the model has the classes 0 to 2"),
        ([0.0, 1.0, 2.0], r"multi_label_classification takes \[3, 3\]"),
        (["a", "b", "c"], "not a table of numbers"),
    ],
)
def test_labels_that_do_not_fit_are_refused(labels, cause):
    with pytest.raises(sw.ShardwrightError, match=cause):
        sw.forward_backward(sw.parallelize(classifiers.model()), tiny.plain() | {"labels": labels})


def test_what_needs_tokens_is_refused():
    model, other = sw.parallelize(classifiers.model()), sw.parallelize(tiny.model())
    for call in (
        lambda: sw.token_logprobs(model, tiny.plain()),
        lambda: sw.generate(model, [[3]], max_new_tokens=1),
        lambda: sw.forward_backward(other, tiny.plain(), teacher=model),
    ):
        with pytest.raises(sw.ShardwrightError, match="needs a language model, and this is a LlamaForSequence"):
            call()


def test_the_trainer_trains_and_predicts_as_transformers_does(on_ranks, tmp_path):
    def trained(kind, model, rows_at_once):
        options = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True, "optim": "sgd"}
        arguments = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=rows_at_once, num_train_epochs=1, learning_rate=0.05, **options
        )
        rows = [{"input_ids": ids, "label": index % 3} for index, ids in enumerate(tiny.ids(8, 9).tolist())]
        (trainer := kind(model, arguments, train_dataset=rows)).train()
        return trainer.predict(rows), trainer.predict([{"input_ids": row["input_ids"]} for row in rows]).predictions

    def main():
        class Own(sw.Trainer):
            def compute_loss(self, *args, **kwargs):
                return super().compute_loss(*args, **kwargs)

        return [trained(kind, sw.parallelize(classifiers.model(), "fsdp"), 2) for kind in (sw.Trainer, Own)]

    theirs, scores = trained(transformers.Trainer, classifiers.model(), 4)
    for ours, unlabelled in on_ranks(2, main)[0]:
        assert_close(ours.predictions, theirs.predictions, "scores")
        assert_close(unlabelled, scores, "scores with no labels")
        assert_close(ours.metrics["test_loss"], theirs.metrics["test_loss"], "loss")
