import json

import pandas
import pytest

from shardwright.data import corpus
from shardwright.data.rows import Reading
from shardwright.errors import ShardwrightError
from tests.support import preferences, tiny
from tests.support.options import selected
from tests.support.preferences import EARLIER, assistant, user


def read(rows, objective="dpo", length=256):
    data = corpus.read(selected(rows), tiny.tokenizer, Reading(49152, objective=objective), length)
    return data, [[document.tolist() for document in data.documents(index)] for index in range(len(data))]


def shared(turns):
    return [{"from": {"user": "human", "assistant": "gpt"}[turn["role"]], "value": turn["content"]} for turn in turns]


HISTORY = [["Hello.", "Hi."]]
TWINS = {
    "UltraFeedback": lambda q, a, b: (
        preferences.SHAPES["implied chat"](q, a, b)
        | {"prompt": q, "messages": [*EARLIER, user(q), assistant(a)], "score_chosen": 9}
    ),
    "ShareGPT": lambda q, a, b: {
        "conversations": shared([*EARLIER, user(q)]),
        "chosen": shared([assistant(a)])[0],
        "rejected": shared([assistant(b)])[0],
    },
    "Alpaca": lambda q, a, b: {"instruction": q, "input": "", "history": HISTORY, "chosen": a, "rejected": b},
    "Orca": lambda q, a, b: {"system": "", "question": q, "history": HISTORY, "chosen": a, "rejected": b},
    "bare answers": lambda q, a, b: {"prompt": [*EARLIER, user(q)], "chosen": a, "rejected": b},
}


@pytest.mark.parametrize("shape", TWINS)
def test_other_shapes_give_the_tokens_of_trls_also_from_a_table(tmp_path, shape):
    rows, expected = [TWINS[shape](*answers) for answers in preferences.ANSWERS], read(preferences.rows())[1]
    cells = [{key: x if isinstance(x, str) else json.dumps(x) for key, x in row.items()} for row in rows]
    pandas.DataFrame(cells).to_csv(tmp_path / "rows.csv", index=False)
    for given in (rows, str(tmp_path / "rows.csv")):
        data, found = read(given)
        assert (found, data.warnings()) == (expected, [])


@pytest.mark.parametrize(
    "shape",
    [
        lambda q, a, good: {"prompt": [*EARLIER, user(q)], "completion": [assistant(a)], "label": good},
        lambda q, a, good: {"messages": [*EARLIER, user(q), assistant(a)], "label": int(good)},
        lambda q, a, good: {"instruction": q, "history": HISTORY, "output": a, "kto_tag": str(good)},
    ],
)
def test_labelled_answers_are_read_as_their_pairs_are(shape):
    data, found = read([shape(q, x, x is a) for q, a, b in preferences.ANSWERS for x in (a, b)], "kto")
    assert (
        found == read(preferences.rows(), "kto")[1] == [[one] for pair in read(preferences.rows())[1] for one in pair]
    )
    assert (data.are_good.tolist(), data.unlabelled) == ([True, False] * 4, 0)


def test_a_pair_whose_prompt_fills_the_length_is_left_out_whole():
    data, found = read(preferences.rows("text"), length=8)
    assert [[len(document) for document in pair] for pair in found] == [[8, 6], [8, 8]]
    assert "lose their end" in data.warnings()[0]


@pytest.mark.parametrize(
    ("row", "objective", "message"),
    [
        ({"prompt": "a", "completion": "b", "label": True}, "dpo", "use --objective kto"),
        ({"text": "a"}, "kto", "a completion and a label"),
        ({"prompt": "a", "completion": "b", "label": "maybe"}, "kto", "use true for a good answer"),
        ({"chosen": [user("a"), assistant("b")], "rejected": [user("c"), assistant("d")]}, "dpo", "different prompts"),
        ({"chosen": [assistant("b")], "rejected": [assistant("d")]}, "dpo", "no prompt"),
        ({"chosen": [user("a")], "rejected": [user("a")]}, "dpo", "does not end with"),
        ({"prompt": "a", "chosen": 1, "rejected": 2}, "dpo", "must be a string"),
    ],
)
def test_a_row_that_is_no_preference_is_refused(row, objective, message):
    with pytest.raises(ShardwrightError, match=message):
        read([row], objective)
