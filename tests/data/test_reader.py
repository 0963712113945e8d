import csv
import gzip
import io
import json
from pydoc_data.topics import topics

import datasets
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from shardwright.data import corpus, decoding, tables
from shardwright.errors import ShardwrightError
from tests.support import tiny

TEXTS = ["Call me Ishmael.", 'He said, "no; thanks"\nand left.', "Café 鯨"]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
TURNS = [("user", "Hi"), ("assistant", "Hello"), ("user", "Hello"), ("assistant", "Hi again")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]


def read(data, tokenizer=None, length=512, **options):
    found = corpus.read(data, lambda: tokenizer or tiny.tokenizer(), 50000, length, **{"pack": False} | options)
    return [corpus.batch_of(found, [index]) for index in range(len(found))]


def shown(data, tokenizer=None, **options):
    """Each row's text, and its labelled text."""
    decode = (tokenizer or tiny.tokenizer()).decode
    return [
        (decode(b["input_ids"][0]), decode(b["labels"][b["labels"] != -100])) for b in read(data, tokenizer, **options)
    ]


def table(separator, header="text"):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("id", header), *enumerate(TEXTS)])
    return text.getvalue()


def parquet():
    pyarrow.parquet.write_table(pyarrow.table({"text": TEXTS}), stream := io.BytesIO())
    return stream.getvalue()


FILES = {
    "clean.jsonl": JSONL.encode(),
    "marked.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "wide.jsonl": JSONL.encode("utf-16"),
    "unmarked.jsonl": JSONL.encode("utf-16-be"),
    "lines.json": JSONL.replace('"text"', '"Text"').encode(),
    "array.jsonl": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "wrapped.json": json.dumps({"data": [{"text": text} for text in TEXTS]}).encode(),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "nameless": JSONL.encode(),
    "clean.csv": table(",").encode(),
    "titled.CSV": ("Whales, 2024\r\n\r\n" + table(";", "TEXT") + ";\r\n").encode("utf-8-sig"),
    "tabs.tsv": table("\t").encode("utf-16"),
    "rows.parquet": parquet(),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_same_tokens_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    assert shown(tmp_path / name) == [(f"{text}<|im_end|>",) * 2 for text in TEXTS]


def test_folders_patterns_and_hub_slices_are_read_in_order(tmp_path, monkeypatch):
    for index, text in enumerate(TEXTS):
        (tmp_path / f"{index}.txt").write_text(text)
    assert [text for text, _ in shown(tmp_path)] == TEXTS
    assert [text for text, _ in shown(tmp_path / "[12].txt")] == TEXTS[1:]
    asked = []
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda *args, split: asked.append((*args, split)) or datasets.Dataset.from_dict({"body": TEXTS}),
    )
    assert len(shown("whales/logs@en:test[:3]", column="Body")) == 3
    assert asked == [("whales/logs", "en", "test[:3]")]


def test_a_long_text_has_the_tokens_of_the_whole_in_consecutive_windows(tmp_path, monkeypatch):
    monkeypatch.setattr(decoding, "CHUNK", 5000)
    (tmp_path / "text.txt").write_text(text := topics["specialnames"][:40000] + " " * 9000 + "end")
    windows = [batch["input_ids"][0].tolist() for batch in read(tmp_path / "text.txt", pack=True)]
    assert [token for window in windows for token in window] == tiny.tokenizer()(text, verbose=False).input_ids
    assert {len(window) for window in windows[:-1]} == {512}


def test_every_form_of_a_dialogue_is_trained_on_its_answers_and_their_ends():
    forms = [
        {"messages": MESSAGES},
        {"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in TURNS]},
        {
            "conversations": [
                {"from": {"user": "human", "assistant": "gpt"}[role], "value": text} for role, text in TURNS
            ]
        },
    ]
    whole = tiny.tokenizer().apply_chat_template(MESSAGES, tokenize=False)
    assert shown(forms) == [(whole, "Hello<|im_end|>Hi again<|im_end|>")] * 3
    assert shown(forms[:1], answers_only=False) == [(whole, whole)]
    others = [
        {"prompt": "Two and two:", "completion": " four"},
        {"instruction": "Add.", "input": "2 2", "output": " four"},
    ]
    assert [labelled for _, labelled in shown(others)] == [" four<|im_end|>"] * 2
    (ready,) = read([{"input_ids": [5, 6, 7, 0], "labels": [-100, -100, 7, -100], "attention_mask": [1, 1, 1, 0]}])
    assert (ready["input_ids"].tolist(), ready["labels"].tolist()) == ([[5, 6, 7]], [[-100, -100, 7]])


def test_tool_calls_are_kept_and_there_is_one_bos():
    tokenizer = AutoTokenizer.from_pretrained(tiny.SMOL, add_bos_token=True)
    assert tokenizer("a").input_ids[0] == tokenizer.bos_token_id
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "dive"}}]}
    rows = [{"messages": [MESSAGES[0], call]}]
    with pytest.raises(ShardwrightError, match="tool calls, which this chat template drops"):
        read(rows, tokenizer)
    tokenizer.chat_template = (
        "{{ bos_token }}{% for m in messages %}{{ m.role }}\n{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}(){% endfor %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant\n{% endif %}"
    )
    assert shown(rows, tokenizer) == [("<|im_start|>user\nHi<|im_end|>assistant\ndive()<|im_end|>", "dive()<|im_end|>")]
    assert shown([{"text": "<|im_start|>a"}], tokenizer)[0][0] == "<|im_start|>a<|im_end|>"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"text": "cut\n' + JSONL, r"a.jsonl, line 4: this is not valid JSON"),
        ("a.jsonl", JSONL + '\n{"words": "x"}', r"a.jsonl, line 5: the row has words"),
        ("a.jsonl", '{"text": 5}', "line 1: text must be a string"),
        ("a.jsonl", '{"messages": [{"role": "whale", "content": "x"}]}', "line 1: a message has the role 'whale'"),
        ("a.jsonl", '{"input_ids": [1, 99999]}', "line 1: token 99999 is outside"),
        ("a.jsonl", '{"text": ' + "[" * 100000, "nests more than 100 deep"),
        ("a.jsonl", '{"text": "' + "a" * (1 << 21), "the row is over"),
        ("a.csv", "id,text\n1,a,b\n", "a.csv, line 2: the row has 3 cells"),
        ("a.txt", "one\ncaf\udce9", "a.txt, line 2: byte 0xe9 is not UTF-8"),
        ("a.parquet", "PAR1 and no more", "is not a whole Parquet file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_an_error_with_its_file_and_line(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(tables, "MOST_CHARACTERS", 1 << 20)
    (tmp_path / name).write_text(content, errors="surrogateescape")
    with pytest.raises(ShardwrightError, match=message):
        read(tmp_path / name)


def test_short_rows_are_packed_apart_and_what_is_cut_or_left_out_is_counted(caplog):
    rows = [{"input_ids": [n] * n, "labels": [n] * n} for n in (3, 4, 5, 6, 12)] + [
        {"input_ids": [1, 2], "labels": [-100] * 2}
    ]
    with caplog.at_level("INFO", "shardwright"):
        batches = read(rows, length=9, pack=True)
    assert "1 cut short; 1 left out for having no label" in caplog.text
    assert [b["position_ids"][0].tolist() for b in batches[:2]] == [[0, 1, 2, 0, 1, 2, 3], [0, 1, 2, 3, 4]]


def test_data_is_tokenized_once_until_it_changes_and_each_epoch_is_a_new_shuffle(tmp_path, monkeypatch):
    (file := tmp_path / "a.jsonl").write_text(JSONL * 9)
    found = corpus.read(file, tiny.tokenizer, 50000, 64, pack=False)
    with monkeypatch.context() as patch:
        patch.setattr(corpus.Encoder, "row", None)
        assert len(read(file)) == 27
    file.write_text(JSONL)
    assert len(read(file)) == 3
    epochs = np.array([corpus.Order(found, 1)[position] for position in range(54)]).reshape(2, 27)
    assert (np.sort(epochs) == np.arange(27)).all()
    assert (epochs[0] != epochs[1]).any()
