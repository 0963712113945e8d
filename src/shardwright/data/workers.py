"""Runs a function over a stream on all the host's cores, with the results in order and a bounded amount in flight."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from itertools import chain, islice
from typing import Any, TypeVar

from shardwright.errors import JobError

T = TypeVar("T")
R = TypeVar("R")
ALONE = 4  # items that are done before any process is started, which small data never needs
MOST_WORKERS = 64  # one process reads for them all
_work: Callable[[Any], Any]


def cores() -> int:
    """Returns how many worker processes to use."""
    return min(MOST_WORKERS, len(os.sched_getaffinity(0))) if sys.platform == "linux" else 1


def _start(work: Callable[[Any], Any]) -> None:
    global _work
    _work = work
    gc.freeze()  # a collection writes to every object, which would copy all that is shared with the parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)

    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run(item: Any) -> Any:
    return _work(item)


def ordered_map(work: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
    """Yields `work(item)` for each item, in order, from a pool of processes.

    The workers are forked, since a new interpreter would spend seconds on imports. They touch no device.
    """
    items, count = iter(items), cores()
    yield from map(work, islice(items, None if count == 1 or multiprocessing.current_process().daemon else ALONE))
    if not (ahead := list(islice(items, 1))):
        return
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads do not survive a fork
    flying: deque[Future[R]] = deque()
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start, (work,))
    try:
        for item in chain(ahead, items):
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                flying.append(pool.submit(_run, item))
            if len(flying) > 2 * count:
                yield flying.popleft().result()
        while flying:
            yield flying.popleft().result()
    except BrokenExecutor:
        raise JobError("a process that was tokenizing died, which is often the system running out of memory") from None
    finally:
        pool.shutdown(cancel_futures=True)
