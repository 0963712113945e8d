"""Loads and calls the user's rewards, tools and environments, within a time limit.

As under TRL, a plain function runs on the main thread, where it may use signals, and async ones share one event loop.
"""

import asyncio
import importlib.util
import inspect
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from shardwright.config.data import InMemory
from shardwright.errors import JobError, ShardwrightError, brief
from shardwright.runtime import paths
from shardwright.runtime.comm import watchdog

DEAF_SECONDS = 30  # after its limit, when a call that no signal reaches ends the process


class _Late(BaseException):
    """It is no `Exception`, which the function might catch."""


def described(error: BaseException) -> str:
    """Returns what a user's function raised, and where."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
    return str(error) if isinstance(error, TimeoutError) else f"raised {type(error).__name__} ({brief(error)}){where}"


@cache
def _module(file: Path, changed: int) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"shardwright_user_{file.stem}", file)
    assert spec and spec.loader
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    if str(file.parent) not in sys.path:  # so that it finds its neighbours
        sys.path.append(str(file.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise ShardwrightError(f"importing {file} {described(error)}; mend it") from None
    return module


def load(flag: str, given: str | InMemory, takes_all: bool = False) -> dict[str, Callable[..., Any]]:
    """Returns what `FILE.py:NAME` names, by its name. With `takes_all`, a file alone means its public functions."""
    if isinstance(given, InMemory):
        return {str(given): given.rows}
    name, _, wanted = (given, "", "") if given.endswith(".py") else given.rpartition(":")
    if not name.endswith(".py") or not (wanted or takes_all):
        raise ShardwrightError(f"{flag} is {given!r}; name something in a Python file, as FILE.py:NAME")
    if not (file := paths.given(name).resolve()).is_file():
        raise ShardwrightError(f"{flag} names {name}, which is not a file here; check the path")
    module = _module(file, file.stat().st_mtime_ns)
    if wanted:
        found = {wanted: getattr(module, wanted, None)}
    else:
        functions = inspect.getmembers(module, inspect.isfunction)
        found = {key: x for key, x in functions if x.__module__ == module.__name__ and not key.startswith("_")}
    if not found or not all(map(callable, found.values())):
        raise ShardwrightError(f"{name} has no function or class {wanted or 'that is public'}; correct {flag}")
    return found  # type: ignore[return-value]


@cache
def _loop() -> asyncio.AbstractEventLoop:
    threading.Thread(
        target=(loop := asyncio.new_event_loop()).run_forever, name="shardwright-async", daemon=True
    ).start()
    return loop


@contextmanager
def _limited(seconds: float, what: str) -> Iterator[None]:
    """Interrupts the main thread after so long. SIGALRM is left to the function itself."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    done, main = threading.Event(), threading.get_ident()

    def interrupt(*_: object) -> None:
        if not done.is_set():
            raise _Late

    def ring() -> None:
        for wait in (min(seconds, threading.TIMEOUT_MAX), *[1] * DEAF_SECONDS):
            if done.wait(wait):
                return
            signal.pthread_kill(main, signal.SIGVTALRM)
        watchdog.abandon(JobError(f"{what} has not returned, and cannot be interrupted; resume from a checkpoint"))

    before, ringing = signal.signal(signal.SIGVTALRM, interrupt), threading.Thread(target=ring, daemon=True)
    ringing.start()
    try:
        yield
    finally:
        done.set()
        ringing.join()
        signal.signal(signal.SIGVTALRM, before)


class Call:
    """One call. A plain function has run when this is made, and an async one has begun. `what` names it in an error."""

    def __init__(self, function: Callable[..., Any], arguments: Mapping[str, Any], seconds: float, what: str) -> None:
        self._late = TimeoutError(f"took more than the --call-timeout of {seconds:g} seconds")
        self._future, self._deadline = Future[Any](), time.monotonic() + seconds
        try:
            with _limited(seconds, what):
                value = function(**arguments)
            if inspect.iscoroutine(value):
                self._future = asyncio.run_coroutine_threadsafe(value, _loop())
            else:
                self._future.set_result(value)
        except (Exception, _Late) as error:
            self._future.set_exception(self._late if isinstance(error, _Late) else error)

    def result(self) -> Any:
        """Waits for its value, or raises what it raised, or a `TimeoutError`."""
        try:
            return self._future.result(max(0, self._deadline - time.monotonic()))
        except TimeoutError:
            raise self._late if self._future.cancel() else self._future.exception() or self._late from None
