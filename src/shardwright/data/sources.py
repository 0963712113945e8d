"""What `--data` names: files, folders, a pattern, a URL or a hub data set."""

import glob
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from shardwright.config.data import without_secrets
from shardwright.data.files import arrow, decoding, delimited, json_rows
from shardwright.data.files.decoding import Readable
from shardwright.data.files.file import File, at_url, is_url
from shardwright.errors import ShardwrightError, brief, some
from shardwright.runtime import paths
from shardwright.runtime.logs import log

KINDS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    ".csv": "csv",
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".txt", ".text", ".raw", ".md", ".rst"), "text"),
    ".parquet": "Parquet",
    **dict.fromkeys((".arrow", ".feather"), "Arrow"),
}
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev", "eval", "evaluation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_HUB = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<subset>[^:]+))?(:(?P<split>.+))?")


def suffix_of(file: Path | File) -> str:
    """Returns a file's suffix, without that of its compression."""
    path = Path(file.name)
    return (Path(path.stem) if path.suffix.lower() in decoding.COMPRESSED else path).suffix.lower()


def _split_among(splits: Collection[str], held_out: bool, name: object, example: str) -> str:
    """The split to read: the only one, or else the one for training or for evaluation."""
    if len(splits) == 1:
        return next(iter(splits))
    kinds = {split: _split_of(split) for split in splits}
    for wanted in ("validation", "test") if held_out else ("train",):
        fitting = [split for split, kind in kinds.items() if kind == wanted]
        if found := [split for split in fitting if split == wanted] or fitting[: len(fitting) == 1]:
            log.info(f"of {name}, the split {found[0]} is read")
            return found[0]
    raise ShardwrightError(f"{name} has the splits {some(splits)}; name one, such as {example}{next(iter(splits))}")


def _split_of(name: str) -> str | None:
    """The kind of split that a name stands for, if one of its words says so."""
    return next((SPLITS[word] for word in re.split(r"[^a-z]+", name.lower()) if word in SPLITS), None)


def files_of(name: str, held_out: bool = False) -> list[File] | None:
    """Lists the files that a `--data` value names, or returns None if it can only be a hub data set.

    `held_out` chooses among splits.
    """
    if is_url(name):
        files, folder = at_url(name)
        inside = {file: Path(file.path.removeprefix(f"{folder}/")) for file in files}
        return files if folder is None else _data_among(inside, without_secrets(name), held_out)
    path = paths.given(name)
    if path.is_dir() and (saved := _saved_by_datasets(path, held_out)):
        return list(map(File.local, saved))
    if path.is_dir():
        inside = {File.local(f): f.relative_to(path) for f in sorted(path.rglob("*")) if f.is_file()}
        return _data_among(inside, name, held_out)
    if path.is_file():
        return [File.local(path)]
    if path.exists():
        raise ShardwrightError(f"{name} is not an ordinary file; save the data to one")
    if matches := [Path(match) for match in sorted(glob.glob(str(path), recursive=True)) if Path(match).is_file()]:
        return list(map(File.local, matches))
    if _HUB.fullmatch(name) and suffix_of(path) not in KINDS and not path.parent.is_dir():
        return None
    raise ShardwrightError(
        f"the data {name} does not exist; give a file, a folder, a pattern, a URL, a hub data set (owner/name) or "
        "random"
    )


def _data_among(inside: dict[File, Path], name: str, held_out: bool) -> list[File]:
    """The data files of a folder, or those of one split. `inside` has each file's path in the folder."""
    found = [file for file, path in inside.items() if not any(part.startswith(".") for part in path.parts)]
    data = [f for f in found if suffix_of(f) in KINDS and inside[f].stem.upper() not in ("README", "LICENSE")]
    if not data:
        raise ShardwrightError(
            f"the folder {name} has no file ending in {', '.join(KINDS)}; name the files by a pattern"
        )
    if left := sorted(file.name for file in set(found) - set(data)):
        log.info(f"not read as data in {name}: {some(left, 4)}")
    splits = {file: _split_of(str(inside[file])) for file in data}
    if "train" not in splits.values() or not {"validation", "test"} & set(splits.values()):
        return data
    if unsure := [file.name for file, split in splits.items() if split is None]:
        raise ShardwrightError(
            f"{name} has files for training and for evaluation, and {some(unsure, 3)} could be either; name the "
            f"files to read by a pattern, such as '{name.rstrip('/')}/*train*'"
        )
    chosen = _split_among({str(split) for split in splits.values()}, held_out, name, "")
    return [file for file in data if splits[file] == chosen]


def _saved_by_datasets(folder: Path, held_out: bool) -> list[Path]:
    """The files of a `save_to_disk` folder."""
    try:
        if (folder / "dataset_dict.json").is_file():
            splits = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            folder /= _split_among(splits, held_out, folder, f"{folder}/")
        if not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
            return []
        listed = json.loads((folder / "state.json").read_bytes())["_data_files"]
        return [(folder / Path(entry["filename"]).name).resolve(strict=True) for entry in listed]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise ShardwrightError(f"{folder} is not a whole saved data set ({brief(error)}); save it again") from None


def arrow_kind(head: bytes) -> str | None:
    """Tells Parquet and Arrow files by their first bytes."""
    return next((kind for magic, kind in arrow.MAGIC.items() if head.startswith(magic) and b"\0" in head), None)


def rows_of(path: Readable, columns: Collection[str], asked: bool) -> Iterator[tuple[str, Any]] | None:
    """Reads a file's rows, each with its place for messages, or returns None for plain text.

    The format is told by the content, and then by the name. `asked` says that the user named a column.
    """
    head, named = decoding.head(path), KINDS.get(suffix_of(path))
    binary = arrow_kind(head)
    if binary or named in arrow.MAGIC.values():
        return arrow.rows(path, binary or str(named))
    if head.startswith(b"PK\3\4"):
        raise ShardwrightError(f"{path} is a zip archive or a workbook; unpack it, or save the sheet as CSV")
    if named == "json" or json_rows.starts_with_a_row(path, columns):
        return json_rows.rows(path, columns)
    if named in ("csv", "tsv"):
        return delimited.rows(path, columns, delimited.header_of(path, columns), tabs=named == "tsv")
    if header := delimited.starts_as_a_table(path, columns, asked):
        return delimited.rows(path, columns, header, tabs=True)
    if asked and "text" not in columns:
        raise ShardwrightError(f"{path} is plain text, with no column {some(columns)}; leave out --column")
    return None


def rows_in(rows: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    """Yields the rows of a list or a `datasets.Dataset`, each with its place for messages."""
    is_arrow = hasattr(rows, "features")
    return ((f"row {number}", arrow.without_nulls(row) if is_arrow else row) for number, row in enumerate(rows, 1))


def hub_files(name: str, held_out: bool) -> tuple[list[File], int | None]:
    """Lists the files of a hub data set's split without fetching them, and the row count of a slice such as [:1000].

    There are none if only `datasets` can read them, or only it can tell what is wrong.
    """
    import datasets
    import fsspec

    parts = _HUB.fullmatch(name)
    assert parts is not None
    try:
        listed = dict(datasets.load_dataset_builder(parts["name"], parts["subset"]).config.data_files)
        split, rows = re.fullmatch(r"([\w.]*)(?:\[0?:([1-9]\d*)\])?", parts["split"] or "").groups()  # type: ignore[union-attr]
        urls = list(listed[split or _split_among(list(map(str, listed)), held_out, name, f"{name}:")])
        system = fsspec.core.url_to_fs(urls[0])[0]
        files = [File(url, system.size(url), system) for url in urls]
    except Exception:  # the library has no common base for its errors
        return [], None
    return files if all(KINDS.get(suffix_of(file)) not in (None, "text") for file in files) else [], int(
        rows or 0
    ) or None


def hub_dataset(name: str, held_out: bool = False) -> Any:
    """Loads one split of a hub data set.

    The name is `owner/name`, then optionally `@subset`, then optionally `:split`, which may be sliced as in
    `:train[:1000]`.
    """
    import datasets

    parts = _HUB.fullmatch(name)
    assert parts is not None
    try:
        found = datasets.load_dataset(parts["name"], parts["subset"], split=parts["split"])
    except Exception as error:  # the library has no common base for its errors
        raise ShardwrightError(
            f"{name} is no file, and no hub data set that can be read ({brief(error)}); check the name"
        ) from None
    return found if parts["split"] else found[_split_among(list(found), held_out, name, f"{name}:")]
