"""Labels mean the same in any file, and one that is ambiguous or unknown is refused."""

import pytest

import shardwright as sw
from shardwright.data import labels
from shardwright.families.classifier import ONE_LABEL, REGRESSION, SEVERAL_LABELS

TWO = ["LABEL_0", "LABEL_1"]


@pytest.mark.parametrize(
    ("given", "problem", "names", "coded"),
    [
        (["b", " a", "b"], ONE_LABEL, ["a", "b"], [1, 0, 1]),
        ([10, "2", 1], ONE_LABEL, ["1", "2", "10"], [2, 1, 0]),
        ([True, "FALSE"], ONE_LABEL, ["false", "true"], [1, 0]),
        (["007", "7"], ONE_LABEL, ["7", "007"], [1, 0]),
        ([0.5, "2", "1e-3"], REGRESSION, TWO[:1], [[0.5], [2], [0.001]]),
        ([["b", "a"], "[]", "['b']"], SEVERAL_LABELS, ["a", "b"], [[1, 1], [0, 0], [0, 1]]),
        ([[0, 1], "[1, 1]"], SEVERAL_LABELS, TWO, [[0, 1], [1, 1]]),
        ([[0, 1], [1]], SEVERAL_LABELS, ["0", "1"], [[1, 1], [0, 1]]),
        (["['b' 'a']", "[]"], SEVERAL_LABELS, ["a", "b"], [[1, 1], [0, 0]]),
        (["[0 1\n 1]", [0, 0, 1], []], SEVERAL_LABELS, [*TWO, "LABEL_2"], [[0, 1, 1], [0, 0, 1], [0, 0, 0]]),
        ([[0.5, 3], [1, 2]], REGRESSION, TWO, [[0.5, 3], [1, 2]]),
    ],
)
def test_the_labels_form_decides_the_problem(given, problem, names, coded):
    read = [labels.label_of(value, "label") for value in given]
    assert (labels.problem_in(read), labels.names_in(read, problem)) == (problem, names)
    found = map(labels.Coder(names, problem), read)
    assert [x if problem == ONE_LABEL else x.tolist() for x in found] == coded


def test_a_number_is_an_index_only_where_no_name_is_a_number():
    assert labels.Coder(["bad", "good"], ONE_LABEL)(1) == 1
    with pytest.raises(sw.ShardwrightError, match="the label 0 is not among those of the training, 1, 2"):
        labels.Coder(["1", "2"], ONE_LABEL)(0)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ([[3, 4], [1, 2]], "pass --problem-type"),
        (["a", "a"], "1 distinct labels"),
        ([float("nan")], "holds nan"),
        ([0.5, 1.5, "N/A"], "the label is 'N/A', and the model takes 1 number"),
        ([[0, 1, 1], [0, 0, 1], [1, 1]], "has 2 values, and the model 3 outputs"),
        ([0, 1, 2, -1], "the label -1, which often means"),
        ([{"a": 1}], "give a name"),
    ],
)
def test_what_is_unclear_is_refused(given, cause):
    with pytest.raises(sw.ShardwrightError, match=cause):
        read = [labels.label_of(value, "label") for value in given]
        problem = labels.problem_in(read)
        list(map(labels.Coder(labels.names_in(read, problem), problem), read))
