"""Names the rank that has stalled, while the ranks that wait for it are still alive.

gloo raises in a rank that has waited too long. NCCL aborts that rank's process, which then looks like the cause. So on
an accelerator a thread of ours gives up before NCCL would. Ranks that are waiting say so in the store, and those that
do not are the cause. A rank that compiles a kernel says so too, and the timeout then counts from when it has done.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist

from shardwright.errors import JobError, some

GRACE = timedelta(seconds=30)
COMPILING = timedelta(minutes=30)  # the longest that a rank is waited for on that ground


def _compiled_until(store: dist.Store, size: int) -> float:
    """The latest time at which any rank has been compiling, or expects to be."""
    found = [0.0]

    def ask() -> None:
        with suppress(dist.DistError):
            keys = (f"compiling {rank}" for rank in range(size))
            found.extend(float(store.get(key)) for key in keys if store.check([key]))

    asking = threading.Thread(target=ask, daemon=True)  # the store may be on the rank that has stalled
    asking.start()
    asking.join(3)
    return max(found)


def stalled_ranks(store: dist.Store, rank: int, size: int) -> str:
    """Names the ranks that are not waiting, for a rank that has given up on them."""
    found = ["rank 0, or its host,"]

    def is_waiting(other: int) -> bool:
        return store.check([f"waiting {other}"]) and store.get(f"waiting {other}") == b"True"

    def ask() -> None:
        with suppress(dist.DistError):
            store.set(f"waiting {rank}", "True")
            time.sleep(2)
            silent = [str(other) for other in range(size) if not is_waiting(other)]
            found.append(f"rank {some(silent)}" if silent else "a link between ranks")

    asking = threading.Thread(target=ask, daemon=True)  # the store may be on the rank that has stalled
    asking.start()
    asking.join(6)
    return found[-1]


def abandon(error: JobError | None = None) -> NoReturn:
    """Ends the process. An ordinary exit would wait for the collective that is still open."""
    if error is not None:
        print(f"error: {error}", file=sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


class Watchdog:
    """A thread that calls `give_up` when this rank has waited too long for a collective.

    A rank waits either on the host, inside a call, or on the device, whose stream stands at a collective.
    """

    def __init__(
        self, store: dist.Store, device: torch.device, timeout: float, give_up: Callable[[JobError], object]
    ) -> None:
        self._store, self._device, self._timeout, self._give_up = store, device, timeout, give_up
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._blocked: tuple[float, bool] | None = None  # since when the host has been, and whether on a collective
        self._latest: tuple[float, torch.Event] | None = None  # follows the last collective on the compute stream
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, name="shardwright-watchdog", daemon=True).start()

    @contextmanager
    def waiting(self, on_device: bool) -> Iterator[None]:
        """Marks a call in which this rank waits for others."""
        self._blocked = time.monotonic(), on_device
        try:
            yield
        finally:
            self._blocked = None
        if on_device:
            self._latest = time.monotonic(), torch.accelerator.current_stream(self._device).record_event()

    @contextmanager
    def compiling(self) -> Iterator[None]:
        """Marks work for which the others wait beyond the timeout."""
        self._store.set(f"compiling {self._rank}", str(time.time() + COMPILING.total_seconds()))
        try:
            yield
        finally:
            self._store.set(f"compiling {self._rank}", str(time.time()))

    def stop(self) -> None:
        """Ends the thread."""
        self._stopped.set()

    def _watch(self) -> None:
        torch.accelerator.set_device_index(self._device.index)
        watched, announced, queued = None, False, False
        while not self._stopped.wait(min(1.0, self._timeout / 8)):
            if not queued and watched is not self._latest:
                watched, queued = self._latest, True
            queued = queued and watched is not None and not watched[1].query()
            waits = [self._blocked, (watched[0], True) if watched and queued else None]
            seconds = [(time.monotonic() - since, on_device) for since, on_device in filter(None, waits)]
            # Said early, since a rank that waits for a waiting rank began later, and must not be blamed.
            if announced != any(waited > self._timeout / 4 for waited, _ in seconds):
                announced = not announced
                with suppress(dist.DistError):
                    self._store.set(f"waiting {self._rank}", str(announced))
            # Host-side messages have a timeout of their own, or are meant to outwait it.
            late = max((waited - self._timeout for waited, on_device in seconds if on_device), default=0)
            if late > 0:
                is_excused = time.time() < _compiled_until(self._store, self._size) + self._timeout
                if is_excused and late < COMPILING.total_seconds():
                    continue
                cause = stalled_ranks(self._store, self._rank, self._size)
                self._give_up(
                    JobError(
                        f"{cause} stopped answering, and rank {self._rank} gave up after {self._timeout:g} seconds"
                    )
                )
                return
