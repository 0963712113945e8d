"""Rows from Parquet and Arrow files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from shardwright.data.files import decoding
from shardwright.data.files.decoding import Readable
from shardwright.errors import ShardwrightError, brief

AT_ONCE = 256
MAGIC = {b"PAR1": "Parquet", b"ARROW1": "Arrow", b"\xff\xff\xff\xff": "Arrow stream"}


def without_nulls(value: Any) -> Any:
    """Removes null keys from nested objects.

    Arrow gives every object of a column all the keys that any has, such as the arguments of every other tool.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [without_nulls(item) for item in value]
    return value


@contextmanager
def _opened(path: Readable, kind: str) -> Iterator[Any]:
    import pyarrow
    import pyarrow.ipc
    import pyarrow.parquet

    parquet = partial(pyarrow.parquet.ParquetFile, buffer_size=1 << 20, pre_buffer=False)
    try:
        with decoding.opened(path) as raw:
            yield {"Parquet": parquet, "Arrow": pyarrow.ipc.open_file}.get(kind, pyarrow.ipc.open_stream)(raw)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise ShardwrightError(f"{path} is not a whole {kind} file ({brief(error)}); write it again") from None


def group_rows(path: Readable) -> list[int]:
    """Returns the row count of each row group of a Parquet file."""
    with _opened(path, "Parquet") as file:
        return [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]


def rows(path: Readable, kind: str, groups: range | None = None, before: int = 0) -> Iterator[tuple[str, Any]]:
    """Yields each row with its place for messages. `kind` is one of the values of `MAGIC`.

    Of a Parquet file it can read some row `groups` alone, which have so many rows `before` them.
    """
    with _opened(path, kind) as file:
        if kind == "Parquet":
            batches = file.iter_batches(AT_ONCE, None if groups is None else list(groups), use_threads=False)
        else:
            batches = map(file.get_batch, range(file.num_record_batches)) if kind == "Arrow" else file
        slices = (batch.slice(at, AT_ONCE) for batch in batches for at in range(0, len(batch), AT_ONCE))
        for number, row in enumerate((row for part in slices for row in part.to_pylist()), before + 1):
            yield f"{path}, row {number}", without_nulls(row)


def features(path: Readable, kind: str) -> dict[str, Any]:
    """Returns the types that `datasets` has recorded of a readable file's columns, if it wrote the file."""
    with _opened(path, kind) as file, suppress(TypeError, KeyError, ValueError):
        schema = file.schema_arrow if kind == "Parquet" else file.schema
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}
