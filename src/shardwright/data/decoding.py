"""Opens a text file however it was saved: gzipped, with a byte-order mark, in UTF-16 or UTF-32, with CRLF."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from shardwright.errors import ShardwrightError, brief

CHUNK = 1 << 18
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as raw:
            zipped = raw.read(2) == b"\x1f\x8b"
            raw.seek(0)
            yield gzip.GzipFile(fileobj=raw) if zipped else raw  # type: ignore[misc]
    except (OSError, EOFError, zlib.error) as error:
        raise ShardwrightError(
            f"{path} cannot be read ({brief(error)}); check that it is whole and yours to read"
        ) from None


def _encoding(head: bytes) -> str:
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8 and min(even, odd) * 8 < max(even, odd):  # UTF-16 with no mark
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8-sig"


def chunks(path: Path) -> Iterator[str]:
    """The file's text in pieces of bounded size, with every kind of line end as a line feed."""
    with opened(path) as raw:
        encoding = _encoding(raw.read(4096))
        raw.seek(0)
        text, line = io.TextIOWrapper(raw, encoding, "surrogateescape"), 1
        try:
            while chunk := text.read(CHUNK):
                if bad := _NOT_TEXT.search(chunk):
                    line += chunk.count("\n", 0, bad.start())
                    raise ShardwrightError(
                        f"{path}, line {line}: byte {ord(bad.group()) & 0xFF:#04x} is not UTF-8 text, and nothing says "
                        "which encoding the file has; save it as UTF-8"
                    )
                line += chunk.count("\n")
                yield chunk
        except UnicodeError:
            raise ShardwrightError(
                f"{path}, after line {line}: this is not valid {encoding}; save it as UTF-8"
            ) from None
