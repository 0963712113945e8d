"""Opens a text file however it was saved: compressed, with a byte-order mark, in UTF-16 or UTF-32, with CRLF."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from shardwright.errors import ShardwrightError, brief

CHUNK = 1 << 18
MOST_CHARACTERS = 1 << 26  # in a row
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def _zstandard(raw: IO[bytes]) -> Any:
    import pyarrow

    return io.BufferedReader(pyarrow.CompressedInputStream(raw, "zstd"))


_DECOMPRESSORS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": _zstandard,
}


def too_long(place: str) -> ShardwrightError:
    return ShardwrightError(
        f"{place}: the row is over {MOST_CHARACTERS:,} characters; split it, or save it as a text file"
    )


def head(path: Path) -> bytes:
    with opened(path) as raw:
        return raw.read(4096)


@contextmanager
def opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as raw:
            start = raw.peek(16)
            yield next((opener(raw) for magic, opener in _DECOMPRESSORS.items() if re.match(magic, start)), raw)
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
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


def chunks(path: Path) -> Generator[str, None, None]:
    """The file's text in pieces of bounded size, with every kind of line end as a line feed."""
    with opened(path) as raw:
        encoding = _encoding(head(path))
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


def lines(path: Path) -> Generator[str, None, None]:
    partial: list[str] = []
    count = 0
    for chunk in chunks(path):
        *complete, rest = chunk.split("\n")
        for line in complete:
            yield "".join([*partial, line, "\n"])
            partial, count = [], count + 1
        partial.append(rest)
        if len(partial) * CHUNK > MOST_CHARACTERS + CHUNK:
            raise too_long(f"{path}, line {count + 1}")
    yield "".join(partial)
