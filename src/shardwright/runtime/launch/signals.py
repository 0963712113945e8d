"""Lets a job finish its step when it is told to stop."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

STOPPING = (signal.SIGTERM, signal.SIGHUP)


@contextmanager
def noting_sigterm() -> Iterator[Callable[[], bool]]:
    """Catches SIGTERM, and yields a function that tells whether it has come.

    A hang-up counts, unless nohup ignores it.
    """
    heard: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    caught = [n for n in STOPPING if is_main and (n == signal.SIGTERM or signal.getsignal(n) != signal.SIG_IGN)]
    before = {number: signal.signal(number, lambda number, _: heard.append(number)) for number in caught}
    try:
        yield lambda: bool(heard)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
