"""How a job tells of its progress, without knowing how that is shown."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from shardwright.runtime.logs import log

QUIET_SECONDS = 5.0


class Progress(Protocol):
    """A callback that a job calls with how many of its steps are done, and a line of status."""

    def __call__(self, done: int, total: int, status: str) -> None: ...


def silent(done: int, total: int, status: str) -> None:
    """Shows nothing."""


@contextmanager
def announced(work: str) -> Iterator[None]:
    """Logs that `work` is still going on, ever less often, for work that has no count of its own."""
    done, began = threading.Event(), time.monotonic()

    def announce() -> None:
        while not done.wait(min(60.0, max(QUIET_SECONDS, (time.monotonic() - began) / 2))):
            log.info(f"{work}: {time.monotonic() - began:.0f} s so far")

    threading.Thread(target=announce, name="shardwright-progress", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def size_text(count: float) -> str:
    """Formats a count of bytes to three digits, such as "1.25 GB"."""
    units = ("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)
    unit, scale = next(((unit, scale) for unit, scale in units if count >= scale), ("B", 1))
    return f"{count / scale:.{0 if scale == 1 or count >= 100 * scale else 1 if count >= 10 * scale else 2}f} {unit}"
