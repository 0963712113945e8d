import bz2
import csv
import fcntl
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
from datetime import date
from pydoc_data.topics import topics

import datasets
import numpy as np
import pandas
import psutil
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from transformers import AutoTokenizer

from shardwright.config.data import DataOptions
from shardwright.data import corpus, encoding, tokenizing, workers
from shardwright.data.files import decoding
from shardwright.data.rows import Reading
from shardwright.errors import ShardwrightError
from shardwright.runtime.memory import scratch
from tests.support import templates, tiny
from tests.support.options import selected
from tests.support.templates import call, say, tool

TEXTS = ["Call me Ishmael.", 'He said, "no; thanks"\nand left.', "Café 鯨"]
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
TURNS = [("user", "Hi"), ("assistant", "Hello"), ("user", "Hello"), ("assistant", "Hi again")]
MESSAGES = [{"role": role, "content": text} for role, text in TURNS]


def read(data, tokenizer=None, length=512, packing=None, day=None, **reading):
    found = corpus.read(
        selected(data), lambda: tokenizer or tiny.tokenizer(), Reading(50000, **reading), length, None, packing, day
    )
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


def arrow(write):
    write(pyarrow.table({"text": TEXTS}), stream := io.BytesIO())
    return stream.getvalue()


FILES = {
    "clean.jsonl": JSONL.encode(),
    "marked.jsonl": JSONL.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
    "wide.jsonl": JSONL.encode("utf-16"),
    "unmarked.jsonl": JSONL.encode("utf-16-be"),
    "unmarked wide.jsonl": JSONL.encode("utf-32-le"),
    "lines.json": JSONL.replace('"text"', '"Text"').encode(),
    "array.jsonl": json.dumps([{"text": text} for text in TEXTS], indent=2).encode(),
    "wrapped.json": json.dumps({"data": [{"text": text} for text in TEXTS]}).encode(),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "nameless": JSONL.encode(),
    "clean.csv": table(",").encode(),
    "titled.CSV": ("Whales, 2024\r\n\r\n" + table(";", "TEXT") + ";\r\n").encode("utf-8-sig"),
    "tabs.tsv": table("\t").encode("utf-16"),
    "rows.parquet": arrow(pyarrow.parquet.write_table),
    "rows.arrow": arrow(pyarrow.feather.write_feather),
    "text in title.csv": ("Support tickets, text, 2024\n" + table(",")).encode(),
    "excel.txt": table("\t").encode("utf-16"),
    "rows.tab": table("\t").encode(),
    "table.dat": table(";").encode(),
    "rows.jsonl.zst": pyarrow.compress(JSONL.encode(), "zstd", asbytes=True),
    "rows.csv.bz2": bz2.compress(table(",").encode()),
    "rows.jsonl.xz": lzma.compress(JSONL.encode()),
    **{
        f"pandas {orient}.json": pandas.DataFrame({"id": range(3), "text": TEXTS}).to_json(orient=orient).encode()
        for orient in ("columns", "index", "split", "table")
    },
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_the_same_tokens_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    expected = [(f"{text}<|im_end|>",) * 2 for text in TEXTS]
    assert shown(tmp_path / name) == shown(tmp_path / name, column="text") == expected


@pytest.mark.parametrize("cells", [['"Ahoy', "he said", 'twice"'], ['"Ahoy" he said', "b"], ['"Ahoy', "no end"]])
def test_a_quote_in_a_tsv_that_quotes_nothing_swallows_no_row(tmp_path, cells):
    (tmp_path / "a.tsv").write_text("id\ttext\n" + "".join(f"{n}\t{cell}\n" for n, cell in enumerate(cells)))
    assert [text for text, _ in shown(tmp_path / "a.tsv")] == [f"{cell}<|im_end|>" for cell in cells]


def test_a_value_that_is_a_columns_name_is_no_header_and_prose_is_no_table(tmp_path):
    (tmp_path / "a.csv").write_text("kind,text\ntext,Ahoy there\ninput,Avast\n")
    assert len(read(tmp_path / "a.csv")) == 2
    (tmp_path / "a.txt").write_text(prose := "Of whales\nIt takes sound, text, and pictures.\nOne, two, three.\n")
    assert shown(tmp_path / "a.txt")[0][0] == prose
    with pytest.raises(ShardwrightError, match="is plain text, with no column body"):
        read(tmp_path / "a.txt", column="body")


def test_a_chat_means_the_same_in_every_container_and_under_any_column(tmp_path):
    first = [say("user", "Tide?"), say("assistant", "No.", weight=0), say("user", "Do.")]
    rows = [
        {"messages": [*first, say("assistant", None, tool_calls=[call("tide", port="Hull")])], "label": True},
        {"messages": [say("user", "Wind?"), say("assistant", None, tool_calls=[call("wind", day=2)])], "label": True},
        {"messages": MESSAGES, "label": False},
    ]
    rows = [row | {"tools": [tool("tide")], "system": "Be brief."} for row in rows]
    tokenizer = templates.tokenizer_for(templates.source("llama3_1"))
    expected = shown(rows, tokenizer, length=2048)
    assert [labelled for _, labelled in expected] == [
        '{"name": "tide", "parameters": {"port": "Hull"}}<|eot_id|>',
        '{"name": "wind", "parameters": {"day": 2}}<|eot_id|>',
    ]
    for column in ("messages", "Chat"):
        (folder := tmp_path / column).mkdir()
        frame = pandas.DataFrame(rows).rename(columns={"messages": column})
        frame.to_csv(folder / "printed.csv")
        frame.map(lambda cell: cell if isinstance(cell, str) else json.dumps(cell)).to_csv(
            folder / "json.tsv", sep="\t"
        )
        frame.to_json(folder / "pandas.json")
        frame.to_parquet(folder / "rows.parquet")
        datasets.DatasetDict(train=(held := datasets.Dataset.from_pandas(frame)), test=held.take(1)).save_to_disk(
            folder / "saved"
        )
        for data in (*folder.iterdir(), held):
            assert shown(data, tokenizer, length=2048, column=None if column == "messages" else column) == expected, (
                data
            )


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


@pytest.mark.parametrize("model", [tiny.SMOL, "google-t5/t5-small"])
def test_a_long_text_has_the_tokens_of_the_whole_in_consecutive_windows(tmp_path, monkeypatch, model):
    monkeypatch.setattr(decoding, "CHUNK", 7000)
    monkeypatch.setattr(tokenizing, "WINDOW", 5000)
    tokenizer = AutoTokenizer.from_pretrained(model)
    text = topics["specialnames"][:40000] + " " * 9000 + "a" + "=" * 30001 + " 鯨" * 4000 + "end"
    (tmp_path / "text.txt").write_text(text)
    windows = [batch["input_ids"][0].tolist() for batch in read(tmp_path / "text.txt", tokenizer, packing="best fit")]
    whole = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
    assert [token for window in windows for token in window] == whole
    assert {len(window) for window in windows[:-1]} == {512}
    assert read([{"text": text}], tokenizer, 1 << 20)[0]["input_ids"][0].tolist() == [*whole, tokenizer.eos_token_id]


def test_the_tokenizer_sees_a_bounded_piece_of_a_run_of_one_character_and_each_twice_at_most(monkeypatch):
    monkeypatch.setattr(tokenizing, "WINDOW", 20001)
    seen, real = [], tokenizing.Window.of
    monkeypatch.setattr(tokenizing.Window, "of", lambda *args: seen.append(len(args[-1])) or real(*args))
    read([{"text": "=" * 200000}])
    assert max(seen) < 25000
    assert sum(seen) < 2.5 * 200000


def test_workers_give_the_tokens_of_one_process_and_name_a_bad_row(tmp_path, monkeypatch):
    rows = [{"messages": [say("user", f"Q{n}"), say("assistant", "A" * n)]} for n in range(1, 40)]
    monkeypatch.setattr(workers, "cores", lambda: 1)
    alone = shown(rows)
    monkeypatch.setattr(workers, "cores", lambda: 3)
    monkeypatch.setattr(encoding, "BATCH_BYTES", 200)
    assert shown(rows) == alone
    assert len(set(workers.ordered_map(lambda _: os.getpid(), range(30)))) > 1
    with pytest.raises(ShardwrightError, match="row 40: text must be a string"):
        read([*rows, {"text": 5}])


def test_no_worker_outlives_a_parent_that_is_killed_with_results_in_flight():
    program = """
import itertools, time
from shardwright.data import workers
workers.cores = lambda: 2
for number, _ in enumerate(workers.ordered_map(lambda _: bytes(1 << 19), itertools.count())):
    if number == 8:
        print(flush=True)
        time.sleep(600)
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        assert len(psutil.Process(parent.pid).children()) == 2
        parent.kill()
        assert parent.communicate(timeout=30)[0] == b""  # the pipe closes only when the workers have gone too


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
        ("a.csv", "Tickets,text\nprompt,completion\na,b\n", "line 1 and line 2 could each be the header"),
        ("a.jsonl", '{"messages": [{"role": "assistant", "content": 0}]}', "line 1: a message's content must be a str"),
        ("a.dat", '{"words": "a"}\n{"words": "b"}', "line 1: the row has words"),
        ("a.xlsx", "PK\3\4", "save the sheet as CSV"),
        ("a.txt", "one\ncaf\udce9", "a.txt, line 2: byte 0xe9 is not UTF-8"),
        ("a.txt", "a\0 stray null is no sign of UTF-16.", "a.txt, line 1: it has a null byte"),
        ("a.csv", "text\n" + "a" * (1 << 21), "a.csv, line 2: the row is over"),
        ("a.parquet", "PAR1 and no more", "is not a whole Parquet file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_row_is_an_error_with_its_file_and_line(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(decoding, "MOST_CHARACTERS", 1 << 20)
    (tmp_path / name).write_text(content, errors="surrogateescape")
    with pytest.raises(ShardwrightError, match=message):
        read(tmp_path / name)


def test_short_rows_are_packed_apart_and_what_is_cut_or_left_out_is_counted(caplog):
    rows = [{"input_ids": [n] * n, "labels": [n] * n} for n in (3, 4, 5, 6, 12)] + [
        {"input_ids": [1, 2], "labels": [-100] * 2}
    ]
    with caplog.at_level("INFO", "shardwright"):
        batches = read(rows, length=9, packing="best fit")
    assert "1 cut short; 1 left out for having no label" in caplog.text
    assert [b["position_ids"][0].tolist() for b in batches[:2]] == [
        [0, 1, 2, 0, 1, 2, 3, 4, 5],
        [0, 1, 2, 3, 0, 1, 2, 3, 4],
    ]


def test_data_is_tokenized_once_until_it_changes_and_each_epoch_is_a_new_shuffle(tmp_path, monkeypatch):
    (file := tmp_path / "a.jsonl").write_text(JSONL * 9)
    found = corpus.read(selected(file), tiny.tokenizer, Reading(50000), 64, packing=None)
    with monkeypatch.context() as patch:
        patch.setattr(corpus.Encoder, "row", None)
        assert len(read(file)) == 27
    file.write_text(JSONL)
    assert len(read(file)) == 3
    epochs = np.array([corpus.Order(found, 1)[position] for position in range(54)]).reshape(2, 27)
    assert (np.sort(epochs) == np.arange(27)).all()
    assert (epochs[0] != epochs[1]).any()


def test_packing_leaves_under_2_percent_empty_and_holds_each_row_once():
    sizes = np.random.default_rng(0).lognormal(6, 0.8, 1000).clip(2, 2048).astype(int)
    rows = [{"input_ids": [n] * size} for n, size in enumerate(sizes.tolist())]
    found = corpus.read(selected(rows), tiny.tokenizer, Reading(1000), 2048, seed=0)
    sequences = [found.documents(index) for index in range(len(found))]
    assert sorted(document[0] for sequence in sequences for document in sequence) == list(range(1000))
    assert max(sum(map(len, sequence)) for sequence in sequences) <= 2048
    assert sizes.sum() / len(found) / 2048 > 0.98


def test_sources_are_mixed_by_their_weights_at_every_point_or_else_each_read_once(tmp_path):
    names = []
    for source, count in enumerate((20, 7, 3)):
        names.append(str(tmp_path / f"{source}.jsonl"))
        (tmp_path / f"{source}.jsonl").write_text("".join(f'{{"input_ids": [{source}, {n}]}}' for n in range(count)))

    def drawn(weights, places, seed=0):
        found = corpus.read(
            DataOptions(data=names, data_weights=weights).selection, tiny.tokenizer, Reading(99), 2, seed
        )
        return [tuple(found.documents(corpus.Order(found, seed)[place])[0]) for place in places]

    assert len(set(drawn(None, range(30)))) == 30
    mixed = drawn("1,0,3", range(80))
    assert all(abs(sum(source == 2 for source, _ in mixed[:n]) - 0.75 * n) <= 1 for n in range(80))
    assert sorted(n for source, n in mixed if source == 0) == list(range(20))
    assert drawn("1,0,3", range(50, 80)) == mixed[50:] != drawn("1,0,3", range(50, 80), seed=1)


@pytest.mark.parametrize(
    ("data", "weights"),
    [([""], None), (["a", "random"], None), *((["a", "b"], w) for w in ("1", "0,0", "1,-1", "1,nan", "1,inf", "a,b"))],
)
def test_data_options_that_mean_nothing_are_refused(data, weights):
    with pytest.raises(ShardwrightError):
        DataOptions(data=data, data_weights=weights)


def test_the_cache_follows_the_tokenizers_settings_and_the_day_of_a_template_that_writes_it(tmp_path):
    (file := tmp_path / "a.jsonl").write_text('{"text": "a<|im_start|>b"}')
    splitting = AutoTokenizer.from_pretrained(tiny.SMOL, split_special_tokens=True)
    assert read(file)[0]["input_ids"].shape[1] == 4 < read(file, splitting)[0]["input_ids"].shape[1]
    file.write_text(json.dumps({"messages": MESSAGES}))
    dated = templates.tokenizer_for(templates.source("llama3_2"))
    for day in (date(2031, 3, 4), date(2031, 3, 5)):
        assert day.strftime("%d %b %Y") in shown(file, dated, day=day)[0][0]


def test_what_a_killed_build_left_is_removed_and_a_live_ones_stays():
    dead, alive = (scratch.root() / "tokens" / f".partial-{name}" for name in ("dead", "alive"))
    for folder in (dead, alive):
        folder.mkdir(parents=True)
        (folder / "lock").touch()
    with (alive / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        read([{"text": "a b"}])
    assert (dead.exists(), alive.exists()) == (False, True)
