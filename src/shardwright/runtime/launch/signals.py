"""Lets a job finish its step when it is told to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def noting_sigterm() -> Iterator[Callable[[], bool]]:
    """Yields what tells whether this rank has had the signal."""
    heard: list[int] = []
    catches = threading.current_thread() is threading.main_thread()
    before = signal.signal(signal.SIGTERM, lambda number, _: heard.append(number)) if catches else None
    try:
        yield lambda: bool(heard)
    finally:
        if before is not None:
            signal.signal(signal.SIGTERM, before)
