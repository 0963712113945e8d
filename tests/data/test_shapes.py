"""Every command reads a row the same way, and no field's text is lost without a refusal."""

import itertools
import json
import re
from collections import Counter

import datasets
import numpy as np
import pytest

from shardwright.data import corpus
from shardwright.data.preferences import PreferenceEncoder
from shardwright.data.prompts import Prompter
from shardwright.data.rows import Encoder, Reading
from shardwright.errors import ShardwrightError
from shardwright.jobs.held_out import Overlap
from tests.support import preferences, templates
from tests.support.options import selected
from tests.support.templates import say

TEMPLATE = (
    "{{ tools | tojson if tools }}{{ documents | tojson if documents }}{% for m in messages %}<{{ m.role }}>"
    "{{ m.content }}<end>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
)
CHAT, BARE = templates.tokenizer_for(TEMPLATE, "<system><user><assistant><end>"), templates.tokenizer_for(None)
# Each value has markers of its own, so that any two fields of a row can be told apart in its tokens.
ASKED, ANSWER, OTHER = say("user", "MARKasked"), say("assistant", "MARKanswer"), say("assistant", "BADanswer")
SHAPES = {
    "messages": {"messages": [ASKED, ANSWER]},
    "ShareGPT": {"conversations": [{"from": "human", "value": "MARKasked"}, {"from": "gpt", "value": "MARKanswer"}]},
    "text": {"text": "MARKtext"},
    "prompt": {"prompt": "MARKasked"},
    "completion": {"prompt": "MARKasked", "completion": " MARKanswer"},
    "chat completion": {"prompt": [ASKED], "completion": [ANSWER]},
    "Alpaca": {"instruction": "MARKasked", "output": "MARKanswer"},
    "question": {"question": "MARKasked", "answer": "MARKanswer"},
    "pair": {"prompt": "MARKasked", "chosen": " MARKanswer", "rejected": " BADanswer"},
    "implied pair": {"chosen": "MARKasked MARKanswer", "rejected": "MARKasked BADanswer"},
    "chat pair": {"prompt": [ASKED], "chosen": [ANSWER], "rejected": [OTHER]},
    "implied chat pair": {"chosen": [ASKED, ANSWER], "rejected": [ASKED, OTHER]},
    "LlamaFactory pair": {"conversations": [ASKED], "chosen": ANSWER, "rejected": OTHER},
    "Orca pair": {"question": "MARKasked", "chosen": "MARKanswer", "rejected": "BADanswer"},
}
STRINGS = "system system_prompt prompt instruction question query problem input context reasoning thinking text"
FIELDS = [
    *({name: f"MARK{name.replace('_', '')}"} for name in STRINGS.split()),
    *({name: [say("system", f"MARK{name}")]} for name in ("prompt", "messages", "conversation")),
    {"history": [["MARKbefore", "MARKsaid"]]},
    {"history": [say("user", "MARKbefore"), say("assistant", "MARKsaid")]},
    {"tools": [templates.tool("MARKtool")]},
    {"functions": [{"name": "MARKfunction"}]},
    {"documents": [{"title": "", "text": "MARKdocument"}]},
    {"images": ["MARKimage"]},
    {"audio": "MARKaudio"},
]
ANSWERS = [{name: f"MARKanswer{name}"} for name in ("completion", "output", "response")]


def documents(tokenizer, row, objective="sft"):
    kind = Encoder if objective == "sft" else PreferenceEncoder
    found = kind(lambda: tokenizer, Reading(len(tokenizer), objective=objective)).row(row, Counter())
    return [document.tokens for document in found if len(document.tokens)]


def texts(tokenizer, row, purpose):
    if purpose == "prompt":
        return [tokenizer.decode(Prompter(tokenizer, False).ids(row))]
    row = row | {"label": True} if purpose == "kto" and "rejected" not in row else row
    return [tokenizer.decode(np.maximum(x, ~x)) for x in documents(tokenizer, row, purpose)]


@pytest.mark.parametrize("purpose", ["sft", "dpo", "kto", "prompt"])
@pytest.mark.parametrize("tokenizer", [CHAT, BARE], ids=["chat", "bare"])
def test_each_field_is_in_the_tokens_or_the_row_is_refused(tokenizer, purpose, monkeypatch):
    labeller, read = Encoder(lambda: tokenizer, Reading(len(tokenizer))).labeller, 0
    monkeypatch.setattr(Encoder, "labeller", labeller)  # it is slow to make
    extras = [{}, *FIELDS, *ANSWERS, *(a | b for a, b in itertools.combinations(FIELDS[:9], 2))]
    for shape, extra in itertools.product(SHAPES.values(), extras):
        try:
            found = texts(tokenizer, row := extra | shape, purpose)
        except ShardwrightError:
            continue
        read += 1
        for marker in re.findall(r"MARK\w+", json.dumps(row)):
            if marker == "MARKasked" and shape is SHAPES["implied pair"] and extra and purpose == "prompt":
                continue  # beside a question, it is a part of the answers
            if not marker.startswith("MARKanswer"):  # both documents of a pair have the whole prompt
                assert all(re.search(rf"{marker}(?![a-z])", text) for text in found), (marker, row, found)
            else:
                assert (marker in found[0]) == (purpose != "prompt"), (marker, row, found)
    assert read > 100


@pytest.mark.parametrize("tokenizer", [CHAT, BARE], ids=["chat", "bare"])
@pytest.mark.parametrize(
    "shape", ["messages", "completion", "Alpaca", "pair", "implied pair", "chat pair", "Orca pair"]
)
def test_a_prompt_is_what_training_puts_before_the_answer(tokenizer, shape):
    objective, compared = "dpo" if "pair" in shape else "sft", 0
    for extra in ({}, {"system": "S"}, {"context": "C", "history": [["P", "B"]]}):
        try:
            tokens = documents(tokenizer, row := SHAPES[shape] | extra, objective)[0]
        except ShardwrightError:
            with pytest.raises(ShardwrightError):
                Prompter(tokenizer, False).ids(row)
            continue
        start, compared = np.flatnonzero(tokens < 0)[-1] + 1, compared + 1
        assert Prompter(tokenizer, False).ids(row).tolist() == np.maximum(tokens, ~tokens)[:start].tolist()
    assert compared or tokenizer is BARE


@pytest.mark.parametrize(
    "extra",
    [
        {"text": "Below is a task.\n### Instruction:\nQ\n### Input:\nI\n### Response:\nA"},
        {"prompt": "Below is a task.\nQ\nI\n### Response:"},
        {"messages": "", "id": "a b", "label": 3, "response": "A"},
    ],
)
def test_a_field_that_only_repeats_the_row_changes_nothing(extra):
    row = {"instruction": "Q", "input": "I", "output": "A"}
    assert texts(CHAT, row | extra, "sft") == ["<user>Q\n\nI<end><assistant>A<end>"]


def read(rows, objective="sft", length=64, **options):
    return corpus.read(selected(rows), lambda: CHAT, Reading(len(CHAT), objective=objective), length, **options)


GOOD = {"prompt": "Is it? ", "completion": "It is."}
PAIR = {"prompt": "Is it? ", "chosen": "It is so.", "rejected": "It is not."}


@pytest.mark.parametrize(
    ("objective", "first", "second", "message"),
    [
        ("kto", GOOD | {"label": True}, {"prompt": None, "label": False}, "no prompt"),
        ("kto", GOOD | {"label": True}, {"prompt": ""}, "no prompt"),
        ("dpo", PAIR, {"prompt": None}, "no prompt, while row 1 has one"),
        ("dpo", PAIR, {"prompt": None, "task": "Is it so?"}, "unless task is one"),
        ("dpo", PAIR, {"system": "Be brief."}, "while row 1 is plain text"),
        ("sft", GOOD, {"prompt": ""}, "no prompt, while row 1 has one"),
        ("sft", GOOD | {"label": 1}, {"label": 0}, "may mark a bad answer"),
        ("sft", {"messages": [ASKED, ANSWER]}, {"context": "MARKanswer"}, "context has no place"),
        ("sft", GOOD, {"weight": 0.5}, "weight is 0.5"),
        ("sft", GOOD, {"image": "a.png"}, "has an image, and this model takes none"),
        ("sft", {"messages": [ASKED, ANSWER]}, {"messages": [ASKED | {"images": ["a"]}, ANSWER]}, "has images"),
        ("sft", {"messages": [ASKED, ANSWER]}, {"messages": [ASKED | {"value": "x"}, ANSWER]}, "content and value"),
        ("sft", {"messages": [say("system", "A"), ASKED, ANSWER]}, {"system": "B"}, "system has no place"),
    ],
)
def test_a_row_that_would_be_misread_is_an_error_with_its_place(objective, first, second, message):
    read([first], objective)
    with pytest.raises(ShardwrightError, match=f"^row 2: .*{message}"):
        read([first, first | second], objective)


def test_a_list_of_tools_that_the_template_drops_is_refused():
    tokenizer = templates.tokenizer_for(TEMPLATE.partition("documents }}")[2], "<user><assistant><end>")
    for purpose in ("sft", "prompt"):
        with pytest.raises(ShardwrightError, match=r"list of tools.*--chat-template"):
            texts(tokenizer, SHAPES["messages"] | {"tools": [templates.tool("tide")]}, purpose)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm5", "gemma4"])
def test_both_answers_follow_the_same_tokens_where_only_one_reasons(name):
    row = {"prompt": [ASKED], "chosen": [ANSWER | {"reasoning_content": "Why"}], "rejected": [OTHER]}
    tokenizer = templates.tokenizer_for(templates.source(name))
    chosen, rejected = (tokenizer.decode(~x[x < 0]) for x in documents(tokenizer, row, "dpo"))
    assert chosen == rejected
    assert "MARKasked" in chosen


def test_pairs_that_teach_nothing_are_left_out_with_a_true_warning():
    ids = [{"prompt_ids": [20, 21], "chosen_ids": [22, 23, 24], "rejected_ids": x} for x in ([25], [], [22, 23, 26])]
    assert (len(data := read(ids, "dpo", 4)), len(read(ids, "dpo", 5))) == (1, 2)
    assert [re.sub("the data in memory has ", "", warning)[:30] for warning in data.warnings()[:2]] == [
        "1 pairs with an empty answer; ",
        "1 pairs whose answers are the ",
    ]
    assert len(read(ids[:2], "dpo").warnings()) == 1


def test_ktos_advice_goes_once_it_is_followed():
    parts = [read([GOOD | {"label": label}] * count, "kto") for label, count in ((True, 5), (False, 1))]
    assert "--data-weights 1,1" in corpus.warnings(parts, CHAT)[0]
    assert corpus.warnings(parts, CHAT, (1, 1)) == []


def test_the_default_length_grows_to_the_longest_chat_and_never_cuts_one():
    rows = [{"messages": [ASKED, say("assistant", "a" * count)]} for count in (5, 100)] + [{"text": "b" * 500}]
    corpus.verify_whole(data := read(rows, longest=400))
    assert (data.length, data.labels()[1]) == (len(documents(CHAT, rows[1])[0]), 0)
    with pytest.raises(ShardwrightError, match="pass --length 80"):
        corpus.verify_whole(read(rows, longest=80))


def test_held_out_data_is_a_sets_validation_split_and_training_never_takes_that(tmp_path, monkeypatch):
    rows = {name: [{"text": name}] for name in ("test", "train", "validation")}
    splits = datasets.DatasetDict({name: datasets.Dataset.from_list(found) for name, found in rows.items()})
    splits.save_to_disk(tmp_path / "saved")
    (tmp_path / "files").mkdir()
    for name, found in rows.items():
        preferences.written(tmp_path / "files" / f"{name}-00000-of-00001.jsonl", found)
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, split: splits)
    for name in (str(tmp_path / "saved"), str(tmp_path / "files"), "whales/logs"):
        found = [CHAT.decode(np.concatenate(read(name, held_out=x).documents(0))) for x in (False, True)]
        assert found == ["train</s>", "validation</s>"]
    (overlap := Overlap("both", read(rows["train"] + rows["test"]))).add(read(str(tmp_path / "files")))
    assert overlap.count == 1


@pytest.mark.parametrize(
    ("text", "count"),
    [
        ("Summarize this, text\nHello, world\n", 2),
        ("Translate, prompt\nHello, world\n", 2),
        ("id, text\n1, Hello\n", 1),
    ],
)
def test_a_line_of_prose_is_no_header(tmp_path, text, count):
    (tmp_path / "prompts.txt").write_text(text)
    assert len(list(Prompter(CHAT, False).read(str(tmp_path / "prompts.txt")))) == count


def test_the_cache_is_private_and_an_open_one_is_closed(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_CACHE", str(tmp_path))
    (tmp_path / "tokens" / ("a" * 32)).mkdir(0o755, parents=True)
    read([GOOD])
    assert [path.stat().st_mode & 0o077 for path in (tmp_path / "tokens").rglob("*")] == [0] * 8
