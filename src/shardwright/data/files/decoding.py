"""Opens a text file however it was saved: compressed, with a byte-order mark, in UTF-16 or UTF-32, with CRLF."""

import bz2
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from shardwright.data.files.file import File
from shardwright.errors import ShardwrightError, brief

Readable = Path | File
CHUNK = 1 << 18
MOST_CHARACTERS = 1 << 26  # in a row
COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zstd")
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
    """Returns the error for a row that is over the size limit."""
    return ShardwrightError(
        f"{place}: the row is over {MOST_CHARACTERS:,} characters; split it, or save it as a text file"
    )


def head(path: Readable) -> bytes:
    """Returns the file's first bytes, decompressed."""
    with opened(path) as raw:
        return raw.read(4096)


@contextmanager
def opened(path: Readable) -> Iterator[IO[bytes]]:
    """Opens a file for binary reading, and decompresses it if its first bytes call for that, whatever its suffix."""
    with explained(path), path.open("rb") as raw:
        start = raw.peek(16)
        yield next((opener(raw) for magic, opener in _DECOMPRESSORS.items() if re.match(magic, start)), raw)


@contextmanager
def explained(path: Readable) -> Iterator[None]:
    """Turns a failure to read a file into a message for the user."""
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise ShardwrightError(
            f"{path} cannot be read ({brief(error)}); check that it is whole and yours to read"
        ) from None


def _not_text(character: str) -> str:
    if character == "\0":
        return "it has a null byte, so the file is binary, damaged, or UTF-16 with no byte-order mark"
    return f"byte {ord(character) & 0xFF:#04x} is not UTF-8, and nothing says which encoding the file has"


def _pieces(path: Readable, read: Callable[[IO[str]], str]) -> Generator[tuple[int, str], None, None]:
    """Each result of `read`, with the line on which it starts."""
    encoding, line = json.detect_encoding(start := head(path)), 1
    if encoding.endswith(("-le", "-be")) and start.count(0) <= len(start) // 8:  # no mark, and a stray null
        encoding = "utf-8"
    with opened(path) as raw:
        text = io.TextIOWrapper(raw, encoding, "surrogateescape")
        try:
            while piece := read(text):
                if bad := _NOT_TEXT.search(piece):
                    line += piece.count("\n", 0, bad.start())
                    raise ShardwrightError(f"{path}, line {line}: {_not_text(bad.group())}; save it as UTF-8 text")
                yield line, piece
                line += piece.count("\n")
        except UnicodeError:
            raise ShardwrightError(
                f"{path}, after line {line}: this is not valid {encoding}; save it as UTF-8"
            ) from None


def chunks(path: Readable) -> Generator[str, None, None]:
    """Yields the file's text in pieces of bounded size, with every kind of line end as a line feed."""
    return (chunk for _, chunk in _pieces(path, lambda text: text.read(CHUNK)))


def lines(path: Readable) -> Generator[str, None, None]:
    """Yields the file's lines, each with its line feed. One that is too long for a row is refused."""
    for number, line in _pieces(path, lambda text: text.readline(MOST_CHARACTERS + 2)):
        if len(line) > MOST_CHARACTERS + 1:
            raise too_long(f"{path}, line {number}")
        yield line
