"""A data file on this machine or at an fsspec URL, which knows how much of it has been read."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from shardwright.config.data import without_secrets
from shardwright.errors import ShardwrightError, brief
from shardwright.runtime.logs import log

REQUEST_BYTES = 1 << 19


@dataclass(eq=False)
class File:
    """A file, with the part of `Path`'s interface that the readers use."""

    path: str
    size: int
    system: Any = None  # fsspec's, if the file is remote
    position: int = 0  # after the last read

    @classmethod
    def local(cls, path: Path) -> "File":
        """Returns the file at a path."""
        return cls(str(path), path.stat().st_size)

    def __str__(self) -> str:
        return without_secrets(self.system.unstrip_protocol(self.path)) if self.system else self.path

    @property
    def name(self) -> str:
        return Path(str(self)).name

    @property
    def parent(self) -> Path:
        """The folder that its rows' paths are relative to."""
        return Path() if self.system else Path(self.path).parent

    def open(self, mode: str = "rb") -> io.BufferedReader:
        """Opens it for reading. Whatever goes wrong, now or later, is an OSError."""
        with _as_os_error():
            if self.system is None:
                return io.BufferedReader(_Followed(self, open(self.path, mode, buffering=0)))
            opened = self.system.open(self.path, mode, block_size=REQUEST_BYTES)
            return io.BufferedReader(_Followed(self, opened), 1 << 16)


class _Followed(io.RawIOBase):
    def __init__(self, file: File, inner: IO[bytes]) -> None:
        self._file, self._inner, self._at, file.position = file, inner, 0, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._inner.seekable()

    def tell(self) -> int:
        return self._at

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._file.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        with _as_os_error():
            if self._inner.tell() != self._at:  # some backends give all who open a file one object
                self._inner.seek(self._at)
            data = self._inner.read(len(buffer))
        buffer[: len(data)] = data
        self._file.position = self._at = self._at + len(data)
        return len(data)

    def close(self) -> None:
        self._inner.close()
        super().close()


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # fsspec's backends have no common base for their errors
        raise OSError(without_secrets(brief(error))) from None


def is_url(name: str) -> bool:
    """Whether a name is for fsspec."""
    return bool(re.match(r"(\w+::)*[a-zA-Z][\w+.-]+://", name))


def at_url(url: str) -> tuple[list[File], str | None]:
    """Lists the files that a URL names: one, those of a pattern, or those of a folder, whose path is returned too."""
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(url)
        folder = None
        if "*" in path:
            found = system.glob(path, detail=True)
        elif not url.endswith("/") and (about := system.info(path))["type"] == "file":
            found = {path: about}
        else:
            found, folder = system.find(path, detail=True), path.rstrip("/")
        names = sorted(name for name, about in found.items() if about["type"] == "file")
        if names and "http" in system.protocol and not _serves_ranges(system, names[0]):
            log.info(f"the server of {without_secrets(url)} sends only whole files, so they are downloaded first")
            system = fsspec.filesystem("simplecache", fs=system, skip_instance_cache=True)
        files = [File(name, found[name]["size"] or system.size(name) or 0, system) for name in names]
    except ImportError as error:
        raise ShardwrightError(f"{without_secrets(url)} cannot be read ({brief(error)}); install that") from None
    except Exception as error:
        cause = "it is not found" if isinstance(error, FileNotFoundError) else without_secrets(brief(error))
        raise ShardwrightError(
            f"{without_secrets(url)} cannot be read ({cause}); check the URL, the network and your credentials"
        ) from None
    if not files:
        raise ShardwrightError(f"there is no file at {without_secrets(url)}; check the URL")
    return files, folder


def _serves_ranges(system: Any, path: str) -> bool:
    with suppress(ValueError), system.open(path, cache_type="none") as file:
        file.seek(1)
        file.read(1)
        return True
    return False
