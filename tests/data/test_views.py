"""What follows a # in the name of some data, and the rows that are left out for their length."""

from dataclasses import replace

import pytest

from shardwright.config.data import Selection
from shardwright.data import corpus
from shardwright.data.rows import Reading
from shardwright.errors import ShardwrightError
from tests.support import online, templates
from tests.support.preferences import written

TOKENIZER = templates.tokenizer_for(online.TEMPLATE, online.MARKERS)
ROWS = [{"Q": "Add.", "more": "1, 2", "A": "3", "text": "unread"}, {"Q": "Hi", "more": "", "A": "Ho"}]


def texts(name, length=256, **selection):
    data = corpus.read(replace(Selection([str(name)]), **selection), lambda: TOKENIZER, Reading(300), length)
    return [TOKENIZER.decode([max(x, ~x) for x in document]) for document in data.in_file_order()]


@pytest.mark.parametrize("kind", ["jsonl", "csv"])
def test_columns_are_renamed_and_joined_and_the_rest_is_not_read(tmp_path, kind):
    file = written(tmp_path / f"rows.{kind}", ROWS)
    if kind == "csv":
        file.write_text('A title\nQ;more;A\nAdd.;"1, 2";3\nHi;;Ho\n')
    assert texts(f"{file}#instruction=q+more,output=A") == [
        "<|user|>Add.\n1, 2</s><|assistant|>3</s>",
        "<|user|>Hi</s><|assistant|>Ho</s>",
    ]
    first, second = texts(f"{file}#instruction=Q,input=more,output=A,format=alpaca")
    assert first.endswith("the request.\n\n### Instruction:\nAdd.\n\n### Input:\n1, 2\n\n### Response:\n3</s>")
    assert second.startswith("Below is an instruction that describes a task. Write") and "Input" not in second


def test_the_first_rows_or_the_distinct_ones_are_read_and_a_file_keeps_its_own_name(tmp_path):
    file = written(tmp_path / "rows.jsonl", rows := [{"text": x} for x in "abac"])
    assert texts(f"{file}#rows=3") == ["a</s>", "b</s>", "a</s>"]
    assert texts(f"{file}#unique=true") == ["a</s>", "b</s>", "c</s>"]
    assert len(texts(written(tmp_path / "odd#rows=1", rows))) == 4


@pytest.mark.parametrize(
    ("view", "message"),
    [("rows=0", "write rows=N"), ("txt=A", "has txt=A"), ("text=B", "line 1: the row has none of b")],
)
def test_a_wrong_view_is_refused(tmp_path, view, message):
    with pytest.raises(ShardwrightError, match=message):
        texts(f"{written(tmp_path / 'rows.jsonl', ROWS)}#{view}")


def test_long_and_short_rows_are_left_out_on_request(tmp_path, caplog):
    file = written(tmp_path / "rows.jsonl", [{"prompt": "?", "completion": "x" * size} for size in (1, 6, 7, 20)])
    assert list(map(len, texts(file, 8, drops_long_rows=True, min_length=4))) == [len("?xxxxxx</s>")]
    assert "3 of the 4 documents" in caplog.text
