"""Rows from Parquet and Arrow files."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardwright.data.files import decoding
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


def rows(path: Path, kind: str) -> Iterator[tuple[str, Any]]:
    """Yields each row with its place for messages. `kind` is one of the values of `MAGIC`."""
    import pyarrow
    import pyarrow.ipc
    import pyarrow.parquet

    try:
        with decoding.opened(path) as raw:
            if kind == "Parquet":
                batches = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20).iter_batches(AT_ONCE)
            elif kind == "Arrow":
                file = pyarrow.ipc.open_file(raw)
                batches = map(file.get_batch, range(file.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(raw)
            slices = (batch.slice(at, AT_ONCE) for batch in batches for at in range(0, len(batch), AT_ONCE))
            for number, row in enumerate((row for part in slices for row in part.to_pylist()), 1):
                yield f"{path}, row {number}", without_nulls(row)
    except (pyarrow.ArrowException, ValueError, OverflowError) as error:
        raise ShardwrightError(f"{path} is not a whole {kind} file ({brief(error)}); write it again") from None


def features(path: Path, kind: str) -> dict[str, Any]:
    """Returns the types that `datasets` has recorded of a readable file's columns, if it wrote the file."""
    import pyarrow.ipc
    import pyarrow.parquet

    opener = {"Parquet": pyarrow.parquet.ParquetFile, "Arrow": pyarrow.ipc.open_file}.get(kind, pyarrow.ipc.open_stream)
    with decoding.opened(path) as raw, suppress(TypeError, KeyError, ValueError):
        schema = opener(raw).schema_arrow if kind == "Parquet" else opener(raw).schema
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}
