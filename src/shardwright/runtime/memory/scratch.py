"""Where temporary data goes, and nameless files that a host's ranks share. With no name, no crash leaves one behind."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from shardwright.errors import ShardwrightError
from shardwright.runtime.comm import control


def root() -> Path:
    """Returns the cache folder: SHARDWRIGHT_CACHE, or by default ~/.cache/shardwright."""
    base = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardwright"
    return Path(os.environ.get("SHARDWRIGHT_CACHE") or base)


def no_room(what: str, error: OSError) -> ShardwrightError:
    """Returns the error for a failed write of `what` to the cache folder."""
    return ShardwrightError(
        f"cannot write {what} to {root()}: {error.strerror}; make room there, or set SHARDWRIGHT_CACHE"
    )


def private_file() -> IO[bytes]:
    """Opens a nameless temporary file in the cache folder."""
    root().mkdir(parents=True, exist_ok=True)
    return tempfile.TemporaryFile(dir=root())


def shared_file(call: str, size: int, in_memory: bool) -> IO[bytes]:
    """Opens one nameless file of `size` bytes in all ranks of a host.

    All ranks call it. The file is sparse. In memory it is a memfd, which a small /dev/shm does not limit.
    """
    with ExitStack() as stack:

        def create() -> str:
            try:
                if hasattr(os, "memfd_create"):
                    file = stack.enter_context(
                        os.fdopen(os.memfd_create("shardwright"), "r+b") if in_memory else private_file()
                    )
                    name = f"/proc/{os.getpid()}/fd/{file.fileno()}"
                else:
                    file = stack.enter_context(tempfile.NamedTemporaryFile())
                    name = file.name
                file.truncate(max(size, 1))
            except OSError as error:
                raise no_room("offloaded weights", error) from None
            return name

        name = control.once_a_host(call, create)
        return control.together(call, lambda: open(name, "r+b", buffering=0))
