"""Held-out sets, their figures, sampled answers and metrics, in `train` and in `eval`."""

import json
from fractions import Fraction
from unittest.mock import patch

import pytest
import torch
import transformers

import shardwright as sw
from shardwright.data import holding, shapes
from shardwright.data.source import Source
from shardwright.errors import JobError
from shardwright.generate import sampler
from shardwright.generate.requests import Completion
from shardwright.jobs.answering.metrics import final_number
from shardwright.jobs.report import page
from tests.support import online, oracle, preferences, templates, tiny
from tests.support.options import evaluate
from tests.support.preferences import assistant, user, written

SMALL = {"dtype": "float32", "learning_rate": 0.01, "batch_size": 2, "length": 96, "max_new_tokens": 6}


def sums(numbers):
    return [{"messages": [user(f"{n} and 1?"), assistant(f"{n + 1}.")], "number": n} for n in numbers]


def vowels(completions, number, reference, **_):
    assert reference == [f"{n + 1}." for n in number]
    return [None if n == 3 else n + len(answer[0]["content"]) for answer, n in zip(completions, number, strict=True)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return online.model_in(tmp_path_factory.mktemp("model"))


def by_transformers(folder, rows):
    """The loss, the token accuracy, and each row's greedy answer."""
    model, tokenizer, losses, hits, answers = (
        oracle.load(folder),
        transformers.AutoTokenizer.from_pretrained(folder),
        [],
        [],
        [],
    )
    for chat in (row["messages"] for row in rows):
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt").input_ids
        ids, start = tokenizer.apply_chat_template(chat, return_tensors="pt").input_ids, prompt.shape[1]
        logits, labels = model(ids).logits[0, start - 1 : -1].detach(), ids[0, start:]
        losses += torch.nn.functional.cross_entropy(logits, labels, reduction="none").tolist()
        hits += (logits.argmax(1) == labels).tolist()
        answers.append(
            tokenizer.decode(
                model.generate(prompt, do_sample=False, max_new_tokens=6)[0, start:], skip_special_tokens=True
            )
        )
    return sum(losses) / len(losses), sum(hits) / len(hits), answers


@pytest.mark.parametrize("layout", ["fsdp", "tp", "pp", "ring"])
@pytest.mark.sample(1)
def test_each_sets_figures_are_those_of_transformers_on_the_saved_model(on_ranks, folder, tmp_path, layout):
    sets = {"low": sums([1, 2, 3]), "high": sums([70, 81])}
    files = [str(written(tmp_path / f"{name}.jsonl", rows)) for name, rows in sets.items()]
    options = {
        "eval_data": files,
        "metric": [vowels, "exact_match"],
        "steps": 12,
        "out": tmp_path / "out",
        "layout": layout,
    }
    figures = on_ranks(2, sw.train, folder, sums([1, 2, 5, 6]), **SMALL | options)[0].eval_figures[12]
    for name, rows in sets.items():
        loss, accuracy, answers = by_transformers(tmp_path / "out", rows)
        scores = [row["number"] + len(answer) for row, answer in zip(rows, answers, strict=True) if row["number"] != 3]
        right = [answer == row["messages"][1]["content"] for row, answer in zip(rows, answers, strict=True)]
        expected = {
            "loss": loss,
            "token_accuracy": accuracy,
            "vowels": sum(scores) / len(scores),
            "exact_match": sum(right) / len(right),
        }
        assert {key: figures[f"{name}/{key}"] for key in expected} == pytest.approx(expected, rel=1e-4)
    assert 0 < figures["token_accuracy"] < 1
    kept = online.lines(tmp_path / "out" / "eval_samples.jsonl")
    assert [(row["step"], row["set"]) for row in kept] == [
        (step, name) for step in (0, 12) for name, rows in sets.items() for _ in rows
    ]

    given = {"metric": ["exact_match"], "max_new_tokens": 6, "dtype": "float32", "against": folder}
    scored = evaluate(str(tmp_path / "out"), files, **given)
    assert scored.figures == pytest.approx({key: x for key, x in figures.items() if "vowels" not in key}, rel=1e-4)
    assert scored.against_figures["low/loss"] == pytest.approx(by_transformers(folder, sets["low"])[0], rel=1e-4)
    assert [x.answer for x in scored.against_samples + scored.samples] == [row["answer"] for row in kept]


def test_judging_leaves_the_training_as_it_was(tmp_path):
    folder = online.model_in(tmp_path, attention_dropout=0.3)
    judged = sw.train(
        folder, sums(range(9)), steps=3, eval_data=sums([20]), eval_every=1, metric="final_number", **SMALL
    )
    assert judged.losses == sw.train(folder, sums(range(9)), steps=3, **SMALL | {"max_new_tokens": None}).losses


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("It costs $1,234.50.", "1234.5"),
        ("From 3 we get 7-2", "2"),
        ("So x = -4, not more.", "-4"),
        ("2 + 2\n#### 4\nCheck: 5", "4"),
        (r"\boxed{\frac{1}{2}} in 3 steps", "0.5"),
        ("1,2,3", "3"),
        ("<think>9</think> none", None),
        ("1/0", None),
    ],
)
def test_the_final_number_is_read_as_people_write_it(text, number):
    assert final_number({"content": text}) == (number and Fraction(number))


def test_the_call_is_scored_at_every_turn_that_has_one(tmp_path):
    tokenizer = templates.tokenizer_for(templates.source("qwen2_5"))
    for part in (tiny.model("qwen3", vocab_size=len(tokenizer), max_position_embeddings=2048), tokenizer):
        part.save_pretrained(tmp_path / "model")
    turns = [user("Tides?")]
    for port in ("Hull", "Brest", "Cork"):
        turns += [
            templates.say("assistant", "", tool_calls=[templates.call("tide", port=port, days=2)]),
            templates.result("tide", "low"),
        ]
    rows = [{"messages": [*turns, assistant("All low.")], "tools": [templates.tool("tide")]}]
    calls = [{"days": 2.0, "port": "Hull"}, {"port": "Hull", "days": 2}, {"port": "Cork", "days": 2}]
    said = [f"<tool_call>\n{json.dumps({'name': 'tide', 'arguments': x})}\n</tool_call>" for x in calls] + [
        " All  low."
    ]

    def scripted(state, asked, settings):
        assert [tokenizer.decode(x.prompt).count("<tool_response>") for x in asked] == [0, 1, 2, 3]
        every = [tokenizer(f"{text}<|im_end|>").input_ids for text in said]
        return {(at, 0): Completion(ids, [0.0] * len(ids), "stop") for at, ids in enumerate(every)}

    with patch.object(sampler, "collected", scripted):
        found = evaluate(
            str(tmp_path / "model"), str(written(tmp_path / "rows.jsonl", rows)), metric=["tool_call", "exact_match"]
        )
    assert (found.figures["tool_call"], found.figures["exact_match"]) == pytest.approx((2 / 3, 1))


@pytest.mark.parametrize(("best_by", "step", "last"), [("told", 2, 4), ("min:told", 0, 2)])
def test_the_best_model_and_the_patience_go_by_any_figure(folder, tmp_path, best_by, step, last):
    values = iter([1, 2, 5, 4, 5, 9])

    def told(completions, **_):
        return [next(values)]

    options = {"eval_data": sums([9]), "eval_every": 1, "metric": told, "best_by": best_by, "patience": 2, "steps": 9}
    report = sw.train(folder, sums(range(8)), keep_best=True, save_every=1, out=tmp_path, **SMALL | options)
    assert (report.step, report.finished) == (last, True)
    assert by_transformers(tmp_path, sums([9]))[0] == pytest.approx(report.eval_figures[step]["loss"], rel=1e-4)
    again = sw.train(folder, sums(range(8)), resume=True, out=tmp_path, eval_data=sums([9]), metric=told)
    assert (again.step, again.losses) == (last, [])


@pytest.mark.parametrize("shape", ["messages", "pairs", "alpaca"])
def test_a_fraction_is_held_out_with_all_the_rows_of_its_openings(tmp_path, shape):
    make = {
        "messages": lambda q, a: {"messages": [user(q), assistant(a), user("And?"), assistant(a)]},
        "pairs": lambda q, a: {"prompt": q, "chosen": a, "rejected": "no"},
        "alpaca": lambda q, a: {"instruction": q, "output": a},
    }[shape]
    rows = [
        make(f"Q{n}" if n else "Hi", f"A{k}") | {"id": n} for n in range(60) for k in range(40 if n == 0 else 1 + n % 3)
    ]

    def parts(file):
        (trained,), (held,) = holding.split([str(file)], 0.2, None, [None])
        return [[entry.content["id"] for entry in Source.open(x).entries(shapes.COLUMNS)] for x in (trained, held)]

    trained, held = parts(written(tmp_path / "a.jsonl", rows))
    assert (
        len(held) == round(0.2 * len(rows)) and len(trained) == len(rows) - len(held) and not set(trained) & set(held)
    )
    assert parts(written(tmp_path / "b.jsonl", rows[::-1]))[1] == held[::-1]


def test_eval_holds_out_the_rows_that_train_did_and_text_gives_its_end(folder, tmp_path, caplog):
    (text := tmp_path / "tale.txt").write_text("".join(f"Line {n} of the tale.\n" for n in range(40)))
    files = [str(written(tmp_path / "sums.jsonl", sums(range(20)))), str(text)]
    report = sw.train(folder, files, eval_fraction=0.1, steps=2, out=tmp_path / "out", **SMALL)
    scored = evaluate(str(tmp_path / "out"), files, eval_fraction=0.1, length=96, dtype="float32", max_new_tokens=6)
    assert scored.figures == pytest.approx(report.eval_figures[2], rel=1e-4) and "tale/loss" in scored.figures
    assert scored.samples[-1].prompt.startswith("Line 36") and "also in the training data" not in caplog.text


def test_held_out_rows_that_are_trained_on_are_counted_under_grpo_too(folder, caplog):
    sw.train(
        folder,
        online.rows(),
        objective="grpo",
        reward=online.evenness,
        eval_data=online.rows([online.QUESTIONS[1], "New?"]),
        **online.SMALL,
    )
    assert "1 of the 2 documents" in caplog.text


@pytest.mark.parametrize("objective", ["dpo", "kto", "distill", "grpo"])
@pytest.mark.sample(1)
def test_eval_gives_the_figures_that_a_run_of_any_objective_ended_with(folder, tmp_path, objective):
    rows = [row | {"answer": 4} for row in online.rows()] if objective == "grpo" else preferences.rows()
    file, shared = (
        str(written(tmp_path / "rows.jsonl", rows)),
        {"objective": objective, "dtype": "float32", "max_new_tokens": 6},
    )
    shared |= {"batch_size": 2, "metric": ["final_number"]} | (
        {"reward": [f"{online.__file__}:evenness"]} if objective == "grpo" else {}
    )
    other = online.model_in(tmp_path / "teacher", seed=1) if objective == "distill" else folder
    own = {"teacher": other} if objective == "distill" else {}
    report = sw.train(folder, file, eval_data=file, steps=2, learning_rate=0.003, out=tmp_path / "out", **shared | own)
    scored = evaluate(str(tmp_path / "out"), file, against=other, **shared)
    assert scored.figures == pytest.approx(report.eval_figures[2], rel=1e-3, abs=1e-5) and len(scored.samples) >= 1
    if objective == "grpo":
        assert scored.against_figures == pytest.approx(report.eval_figures[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "tool_call", "eval_data": sums([1])}, "has nothing to score"),
        ({"metric": "exact"}, "use one of exact_match"),
        ({"metric": "exact_match"}, "needs --eval-data or --eval-fraction"),
        (
            {"eval_data": sums([1]), "eval_every": 1, "patience": 1, "best_by": "token_acuracy"},
            "did you mean token_accuracy",
        ),
        ({"eval_data": sums([1]), "metric": lambda **_: 1 / 0}, "the metric <lambda> raised ZeroDivisionError"),
        ({"eval_fraction": 0.5}, "all the rows have the same"),
        ({"eval_fraction": 5}, "the data has 2 rows"),
    ],
)
def test_what_cannot_be_judged_is_refused_before_the_first_step(folder, options, message):
    with pytest.raises(sw.ShardwrightError, match=message):
        sw.train(folder, sums([2, 2]), **options)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("#### Step 2: double\nThe answer is 10.", 10),
        ("#### 2. Double it\nThe answer is 10.", 10),
        (r"\boxed{2 \pi}", r"2\pi"),
        (r"\boxed{2^{10}} of 3", "2^{10}"),
        (r"\boxed{\frac{-1}{2}}", Fraction(-1, 2)),
        (r"\boxed{x = 10\,000 \text{ cm}}", 10000),
        ("about 1e5", 100000),
    ],
)
def test_the_final_number_is_not_a_part_of_something_else(text, expected):
    assert final_number({"content": text}) == expected


def test_an_evaluation_that_failed_is_repeated_by_the_resume(folder, tmp_path):
    calls = []

    def flaky(completions, **_):
        calls.append(None)
        return [1 / (len(calls) != 2) for _ in completions]

    options = SMALL | {"steps": 6, "eval_data": sums([1]), "keep_best": True, "metric": [flaky], "out": tmp_path}
    with pytest.raises(JobError, match="Step 6 is saved"):
        sw.train(folder, sums([1, 2]), **options)
    resumed = sw.train(folder, sums([1, 2]), resume=True, **options)
    assert resumed.eval_figures[6]["loss"] == pytest.approx(by_transformers(tmp_path, sums([1]))[0], abs=1e-4)


def test_figures_of_sets_that_were_replaced_are_not_the_new_ones_start(folder, tmp_path):
    files = [str(written(tmp_path / f"{name}.jsonl", sums([n]))) for n, name in enumerate(["secret", "b", "c"])]
    options = SMALL | {"out": tmp_path / "out", "save_every": 1}
    sw.train(folder, sums([7, 8]), steps=1, eval_data=files[:2], **options)
    last = sw.train(folder, sums([7, 8]), steps=2, eval_data=files[2], resume=True, **options).eval_figures[2]
    card = (tmp_path / "out" / "README.md").read_text()
    assert "secret" not in card and ", before" not in card
    assert page.Run.read(tmp_path / "out", "").held_out()["loss"] == ((2, last["loss"]),) * 2


def test_a_run_that_runs_out_of_patience_warns_if_it_got_worse(folder, caplog):
    options = SMALL | {"learning_rate": 1.0, "steps": 20, "eval_every": 1, "patience": 1}
    assert sw.train(folder, sums([1, 2]), eval_data=[{"text": "Quite else, by far"}], **options).step < 20
    assert "the held-out loss ended at" in caplog.text


def test_two_views_of_a_file_each_have_their_held_out_rows(tmp_path):
    file = written(tmp_path / "rows.jsonl", [{"a": f"a{n}", "b": f"b{n}"} for n in range(8)])
    _, held = holding.split([f"{file}#text=a", f"{file}#text=b"], 0.25, None, [False, False])
    assert [len(one.rows) for one in held] == [2, 2] and len(set(map(str, held))) == 2


def test_data_with_a_view_is_not_overwritten_by_the_runs_records(folder, tmp_path):
    file = written(tmp_path / "eval_samples.jsonl", sums([1]))
    with pytest.raises(sw.ShardwrightError, match="is the run's data"):
        sw.train(folder, sums([2]), eval_data=f"{file}#rows=5", out=tmp_path, overwrite=True, **SMALL)
