"""What `--data` names: files, folders, a pattern or a hub data set."""

import glob
import json
import re
from collections.abc import Collection
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from shardwright.data import decoding, tables
from shardwright.errors import ShardwrightError, brief, some
from shardwright.runtime.logs import log

KINDS = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".txt", ".text", ".raw", ".md", ".rst"), "text"),
    ".parquet": "parquet",
}
_HUB = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<subset>[^:]+))?(:(?P<split>.+))?")


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def files_of(name: str) -> list[Path] | None:
    """None for what can only be a hub data set."""
    path = Path(name).expanduser()
    if path.is_dir():
        found = [
            f
            for f in sorted(path.rglob("*"))
            if f.is_file() and not any(p.startswith(".") for p in f.relative_to(path).parts)
        ]
        data = [f for f in found if _suffix(f) in KINDS and f.stem.upper() not in ("README", "LICENSE")]
        if not data:
            raise ShardwrightError(
                f"the folder {name} has no file ending in {', '.join(KINDS)}; name the files by a pattern"
            )
        if left := [file.name for file in sorted(set(found) - set(data))]:
            log.info(f"not read as data in {name}: {some(left, 4)}")
        return data
    if path.is_file():
        return [path]
    if path.exists():
        raise ShardwrightError(f"{name} is not an ordinary file; save the data to one")
    if matches := [Path(match) for match in sorted(glob.glob(str(path), recursive=True)) if Path(match).is_file()]:
        return matches
    if _HUB.fullmatch(name) and _suffix(path) not in KINDS and not path.parent.is_dir():
        return None
    raise ShardwrightError(
        f"the data {name} does not exist; give a file, a folder, a pattern, a hub data set (owner/name) or random"
    )


def rows_of(path: Path, columns: Collection[str]) -> tables.Rows | None:
    """None for plain text."""
    with decoding.opened(path) as raw:
        parquet = raw.read(4) == b"PAR1"
    kind = "parquet" if parquet and KINDS.get(_suffix(path), "parquet") == "parquet" else KINDS.get(_suffix(path))
    if kind == "parquet":
        return tables.parquet_rows(path)
    if kind == "csv":
        return tables.csv_rows(path, columns)
    return tables.json_rows(path, columns) if kind == "json" or _starts_with_a_row(path, columns) else None


def _starts_with_a_row(path: Path, columns: Collection[str]) -> bool:
    with closing(decoding.chunks(path)) as chunks, suppress(ValueError, RecursionError):  # type: ignore[type-var]
        first = json.JSONDecoder().raw_decode(next(chunks, "").lstrip().removeprefix("[").lstrip())[0]
        return isinstance(first, dict) and any(tables.key_of(key) in columns for key in first)
    return False


def hub_dataset(name: str) -> Any:
    """`owner/name`, then optionally `@subset`, then optionally `:split`, which may be sliced as in `:train[:1000]`."""
    import datasets

    parts = _HUB.fullmatch(name)
    assert parts is not None
    try:
        return datasets.load_dataset(parts["name"], parts["subset"], split=parts["split"] or "train")
    except Exception as error:  # the library has no common base for its errors
        raise ShardwrightError(
            f"{name} is no file, and no hub data set that can be read ({brief(error)}); check the name"
        ) from None
