"""The labels of rows that are classified: what each is, what all of them together mean, and their numbers."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from shardwright.data.fields import is_blank, parsed
from shardwright.errors import ShardwrightError, counted, some
from shardwright.families.classifier import IGNORED, ONE_LABEL, REGRESSION, SEVERAL_LABELS

Label = str | int | float | list[str | int | float]
MOST_CLASSES = 1 << 16
_ITEM = r"""'[^']*'|"[^"]*"|[^\s,'"\]]+"""
_SPACED = re.compile(rf"\s*\[\s*((?:{_ITEM})(?:\s+(?:{_ITEM}))*)\s*\]\s*")  # a list as numpy prints it


def label_of(value: Any, name: str) -> Label | None:
    """Reads a field as a name, a number or a list of those, the same from JSON as from a table's cell."""
    if isinstance(value, str) and (spaced := _SPACED.fullmatch(value)):
        value = [parsed(x, name) if x[0] in "'\"" else x for x in re.findall(_ITEM, spaced[1])]
    elif not isinstance(value, str) or re.fullmatch(r"\s*\[.*\]\s*", value, re.DOTALL):
        value = parsed(value, name)
    if isinstance(value, list | tuple):
        return [_scalar(one, name) for one in value]
    return None if value is None or is_blank(str(value).strip()) else _scalar(value, name)


def _scalar(value: Any, name: str) -> str | int | float:
    text = str(value).strip()
    if not isinstance(value, str | int | float) or not text or (isinstance(value, float) and not math.isfinite(value)):
        raise ShardwrightError(f"{name} holds {value!r:.40}; give a name, a number or a list of those")
    if re.fullmatch(r"[+-]?(0|[1-9]\d{0,17})", text):
        return int(text)
    if re.fullmatch(r"[+-]?(\d*\.\d+|\d+\.|\d(?=e))(e[+-]?\d\d?)?", text, re.IGNORECASE):
        return float(text)
    return text.lower() if text.lower() in ("true", "false") else text


def _name(value: str | int | float) -> str:
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _listed(label: Label) -> list[str | int | float]:
    return label if isinstance(label, list) else [label]


def problem_in(labels: Sequence[Label]) -> str:
    """Returns the kind of problem that labels imply. Whole numbers are classes, as in transformers."""
    values = [value for label in labels for value in _listed(label)]
    has_names, has_fractions = (any(isinstance(value, kind) for value in values) for kind in (str, float))
    if not any(isinstance(label, list) for label in labels):
        numbers = {value for value in values if isinstance(value, int)}
        if not has_fractions and (marks := numbers & {-1, IGNORED}) and (IGNORED in marks or {2, -2} & numbers == {2}):
            raise ShardwrightError(
                f"some rows have the label {min(marks)}, which often means that they have none; remove them, or if it "
                f"is a class, pass --problem-type {ONE_LABEL}"
            )
        return REGRESSION if has_fractions else ONE_LABEL
    if has_names or len({len(_listed(label)) for label in labels}) > 1 or set(values) <= {0, 1}:
        return SEVERAL_LABELS
    if has_fractions:
        return REGRESSION
    raise ShardwrightError(
        f"labels such as {labels[0]} may list classes or be values to predict; pass --problem-type {SEVERAL_LABELS} "
        f"or {REGRESSION}"
    )


def names_in(labels: Sequence[Label], problem: str) -> list[str]:
    """Returns the names of the outputs that a model needs for these labels."""
    values, widths = {x for label in labels for x in _listed(label)}, Counter(len(_listed(label)) for label in labels)
    are_shares = all(not isinstance(x, str) and 0 <= x <= 1 for x in values)
    repeats = are_shares and any(len(set(own)) < len(own) for own in map(_listed, labels))  # as no list of classes does
    if problem == REGRESSION or (problem == SEVERAL_LABELS and are_shares and (len(widths) == 1 or repeats)):
        return [f"LABEL_{index}" for index in range(max(1, widths.most_common(1)[0][0]))]
    names = list(dict.fromkeys(map(_name, sorted(values, key=lambda x: (isinstance(x, str), x)))))
    if not 1 + (problem == ONE_LABEL) <= len(names) <= MOST_CLASSES:
        raise ShardwrightError(
            f"the rows have {len(names):,} distinct labels ({some(names, 3)}), and a classifier takes 2 to "
            f"{MOST_CLASSES:,}; check --label-column, or for numbers pass --problem-type {REGRESSION}"
        )
    return names


class Coder:
    """Turns labels into what the loss takes. A class goes by its name.

    With `has_indices` it also goes by its index, unless some name is a number.
    """

    def __init__(self, names: Sequence[str], problem: str, has_indices: bool = True) -> None:
        self._names, self._problem = names, problem
        self._are_words = all(isinstance(_scalar(name or "?", ""), str) for name in names)
        self._index = {str(index): index for index in range(len(names) * (has_indices and self._are_words))}
        self._index |= {_name(_scalar(name or "?", "")): index for index, name in enumerate(names)}

    def _class(self, value: str | int | float) -> int:
        if (index := self._index.get(_name(value))) is None:
            raise ShardwrightError(
                f"the label {value!r:.60} is not among those of the training, {some(self._names)}; correct or remove "
                "the row"
            )
        return index

    def __call__(self, label: Label) -> Any:
        values, count = _listed(label), len(self._names)
        are_numbers = len(values) == count and not any(isinstance(value, str) for value in values)
        if self._problem == ONE_LABEL and len(values) == 1:
            return self._class(values[0])
        if self._problem == REGRESSION and are_numbers:
            return np.array(values, np.float64)
        if self._problem != SEVERAL_LABELS:
            wanted = "one class" if self._problem == ONE_LABEL else counted(count, "number")
            raise ShardwrightError(f"the label is {label!r:.60}, and the model takes {wanted} a row; mend the row")
        if are_numbers and self._are_words and all(0 <= float(value) <= 1 for value in values):
            return np.array(values, np.float64)
        if len(set(values)) < len(values) and not any(isinstance(value, str) for value in values):
            raise ShardwrightError(f"the label has {len(values)} values, and the model {count} outputs; mend the row")
        return np.isin(np.arange(count), list(map(self._class, values))).astype(np.float64)
