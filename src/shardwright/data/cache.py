"""Tokenizes data once, into files that are read a few tokens at a time. A cache may be deleted at any time."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from shardwright.data import decoding, sources
from shardwright.data.rows import Encoder, Tokens
from shardwright.errors import ShardwrightError
from shardwright.runtime.memory import scratch

VERSION = 1  # part of the key: change it whenever the same data would give other tokens
DOCUMENT = np.dtype([("stop", "<i8"), ("first_label", "<i8"), ("continuous", "?")])


@dataclass(frozen=True)
class Cached:
    """`tokens` holds an int32 for each token: its id, or the id's complement where it is not a label."""

    tokens: np.ndarray
    documents: np.ndarray
    digest: str
    is_text: bool  # plain text files, not rows

    @classmethod
    def open(cls, folder: Path) -> "Cached":
        about = json.loads((folder / "about.json").read_text())
        tokens = np.memmap(folder / "tokens", "<i4", "r") if about["tokens"] else np.zeros(0, "<i4")
        documents = np.fromfile(folder / "documents", DOCUMENT)
        if (len(tokens), len(documents)) != (about["tokens"], about["documents"]):
            raise ValueError("the cache is damaged")
        return cls(tokens, documents, about["digest"], about["is_text"])


def build(data: Any, encoder: Encoder, vocabulary: int, tokenizer_key: str) -> Path:
    """`data` is what `--data` takes, or rows in memory. Returns the folder of its cache."""
    files = sources.files_of(str(data)) if isinstance(data, str | os.PathLike) else None
    rows = sources.hub_dataset(data) if files is None and isinstance(data, str) else data
    if files is None and not isinstance(rows, Iterable):
        raise ShardwrightError(
            f"the data is a {type(rows).__name__}; give a path, a hub id, a data set or a list of rows"
        )
    identity = (
        [(str(f.resolve()), (s := f.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for f in files]
        if files
        else getattr(rows, "_fingerprint", None)
    )
    options = VERSION, encoder.column, encoder.answers_only, vocabulary, tokenizer_key
    folder = scratch.root() / "tokens" / hashlib.sha256(repr((identity, options)).encode()).hexdigest()[:32]
    with suppress(OSError, ValueError, KeyError):
        if identity is not None and Cached.open(folder):
            return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder.parent) as partial:
            digest = _write(Path(partial), _documents(files, rows, encoder), vocabulary)
            folder = folder if identity is not None else folder.with_name(digest[:32])
            folder.mkdir(exist_ok=True)
            for name in ("tokens", "documents", "about.json"):  # each move is atomic, and twin jobs move the same bytes
                Path(partial, name).replace(folder / name)
    except OSError as error:
        raise scratch.no_room("tokens", error) from None
    return folder


def _documents(files: list[Path] | None, rows: Any, encoder: Encoder) -> Iterator[tuple[str, bool, Iterable[Tokens]]]:
    """Each document's place, whether it is a whole text file, and its tokens in parts."""
    for file in files or [None]:  # type: ignore[list-item]
        found = sources.rows_of(file, encoder.columns) if file else ((f"row {n}", row) for n, row in enumerate(rows, 1))
        if found is None:
            yield (
                str(file),
                True,
                (Tokens.of(ids, continuous=True) for ids in encoder.running_text(decoding.chunks(file))),
            )
            continue
        for place, row in found:
            try:
                tokens = encoder.row(row)
            except ShardwrightError as error:
                raise ShardwrightError(f"{place}: {error}") from None
            yield place, False, [tokens]


def _write(folder: Path, documents: Iterator[tuple[str, bool, Iterable[Tokens]]], vocabulary: int) -> str:
    digest, about = hashlib.sha256(), {"tokens": 0, "documents": 0, "is_text": True}
    with ExitStack() as stack:
        tokens, index = (stack.enter_context((folder / name).open("wb")) for name in ("tokens", "documents"))
        for place, is_text, parts in documents:
            start, first_label, continuous = about["tokens"], -1, False
            for part in parts:
                if (outside := part.ids[(part.ids < 0) | (part.ids >= vocabulary)]).size:
                    raise ShardwrightError(
                        f"{place}: token {outside[0]} is outside the model's {vocabulary}; use this model's tokenizer"
                    )
                targets = np.flatnonzero(part.labelled) + about["tokens"] - start
                if first_label < 0 and targets[targets > 0].size:
                    first_label = targets[targets > 0][0]
                written = np.where(part.labelled, part.ids, ~part.ids).astype("<i4").tobytes()
                tokens.write(written)
                digest.update(written)
                about["tokens"] += len(part.ids)
                continuous = part.continuous
            entry = np.array((about["tokens"], first_label, continuous), DOCUMENT).tobytes()
            index.write(entry)
            digest.update(entry)
            about["documents"] += 1
            about["is_text"] &= is_text
    (folder / "about.json").write_text(json.dumps(about | {"digest": digest.hexdigest()}))
    return digest.hexdigest()
