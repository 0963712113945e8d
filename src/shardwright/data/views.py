"""What may follow a `#` in the name of some data: which of its rows and columns are read, and as what."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from os.path import lexists
from typing import Any

from shardwright.data import shapes
from shardwright.data.fields import fields_of, is_blank, key_of, string
from shardwright.errors import ShardwrightError, some

FIELDS = (*shapes.FOR_THE_MODEL, "rejected", "answer", "label", "kto_tag", "margin", "images", "input_ids", "labels")
# The prompts of Stanford Alpaca (Taori et al., 2023), for rows with an input and without.
ALPACA = (
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    "response that appropriately completes the request.\n\n### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n"
    "### Response:\n",
    "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
    "### Instruction:\n{instruction}\n\n### Response:\n",
)
Rows = Iterator[tuple[str, Any]]  # each with its place for messages


@dataclass(frozen=True)
class View:
    """A choice of rows and columns."""

    rows: int | None = None  # the first so many
    fields: tuple[tuple[str, tuple[str, ...]], ...] = ()  # each with the columns that are joined into it
    format: str | None = None
    unique: bool = False
    images_in: str | None = None

    @classmethod
    def split_off(cls, name: str) -> tuple[str, "View"]:
        """Parses `NAME#KEY=VALUE,...`. A file that has such a name is itself."""
        bare, _, text = name.rpartition("#")
        if not bare or not re.fullmatch(r"\w+=[^,]*(,\w+=[^,]*)*", text) or lexists(name):
            return name, cls()
        given = {key.lower(): value for key, _, value in (part.partition("=") for part in text.split(","))}
        forms = {"rows": "[1-9][0-9]{0,17}", "format": "alpaca", "unique": "true|false", "images_in": ".+"}
        for key, value in given.items():
            if not re.fullmatch(forms.get(key) or (".+" if key in FIELDS else "(?!)"), value):
                raise ShardwrightError(
                    f"the data's name has {key}={value} after its #; write rows=N, unique=true, format=alpaca, "
                    "images_in=FOLDER, or a field and its column, such as messages=dialog"
                )
        fields = tuple((key, tuple(map(key_of, x.split("+")))) for key, x in given.items() if key not in forms)
        rows, unique = int(given["rows"]) if "rows" in given else None, given.get("unique") == "true"
        return bare, cls(rows, fields, given.get("format"), unique, given.get("images_in"))

    def columns(self, usual: Collection[str]) -> Collection[str]:
        """Returns the columns by which a table's header is found."""
        return [column for _, columns in self.fields for column in columns] or usual

    def counted(self, rows: Iterable[Any]) -> Iterator[Any]:
        """Yields those of a whole source's entries that are read. An entry is a place, a row, and anything more."""
        seen = set[bytes]()
        for entry in islice(rows, self.rows):
            if self.unique:
                if (digest := hashlib.blake2b(repr(entry[1]).encode(errors="replace")).digest()[:12]) in seen:
                    continue
                seen.add(digest)
            yield entry

    def shaped(self, rows: Rows) -> Rows:
        """Yields each row with the fields that were asked for."""
        for place, row in rows:
            try:
                yield place, self.row(row)
            except ShardwrightError as error:
                raise ShardwrightError(f"{place}: {error}") from None

    def row(self, row: Any) -> Any:
        """Returns one row with the fields that were asked for."""
        if not (isinstance(row, Mapping) and (self.fields or self.format)):
            return row
        given = found = fields_of(row)
        if self.fields:
            if given and not given.keys() & (named := self.columns(())):
                raise ShardwrightError(f"the row has none of {some(named)}, only {some(given)}; correct the columns")
            found = {}
            for field, columns in self.fields:
                values = [(name, given[name]) for name in columns if not is_blank(given.get(name))]
                if len(values) > 1:
                    found[field] = "\n".join(string(value, name) for name, value in values)
                elif values or columns[0] in given:
                    found[field] = values[0][1] if values else given[columns[0]]
        if self.format is None:
            return found
        if not found.keys() >= {"instruction", "output"}:
            raise ShardwrightError(f"format=alpaca needs instruction and output, and the row has {some(found)}")
        return {"prompt": ALPACA[is_blank(found.get("input"))].format_map(found), "completion": found["output"]}
