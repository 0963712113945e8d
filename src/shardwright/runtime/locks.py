"""Lets one job at a time write to a path."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from shardwright.errors import ShardwrightError


@contextmanager
def exclusive(file: Path, what: Path) -> Iterator[None]:
    """Holds `file` as the lock on `what`, and removes it afterwards. A second holder is refused."""
    with ExitStack() as stack:
        while not _lock(file, what, stack):
            pass  # its last holder removed it as we opened it
        yield


def _lock(file: Path, what: Path, stack: ExitStack) -> bool:
    """The kernel drops a `flock` with its process. It is on a file that is open for writing, which NFS needs."""
    file.parent.mkdir(parents=True, exist_ok=True)
    refusal = f"another run is writing to {what}; wait for it, or choose another --out"
    with ExitStack() as attempt:
        attempt.callback(os.close, descriptor := os.open(file, os.O_RDWR | os.O_CREAT, 0o666))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ShardwrightError(refusal) from None
        except OSError:  # the file system has none. A marker names its process, so its own host can tell that it died
            marker = file.with_name(f"{file.name}.owner")
            try:
                attempt.enter_context(filelock.SoftFileLock(marker, timeout=0.2, thread_local=False))
            except filelock.Timeout:
                raise ShardwrightError(f"{refusal}. If that run has died on another host, remove {marker}") from None
        if not (file.exists() and os.path.samestat(os.fstat(descriptor), file.stat())):
            return False
        stack.push(attempt.pop_all())
        stack.callback(file.unlink, missing_ok=True)
        return True
