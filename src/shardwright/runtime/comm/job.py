"""This process's place in a job. A plain process is a job of one rank, with no process group."""

import atexit
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from shardwright.config.shared import LaunchOptions
from shardwright.errors import JobError, ShardwrightError, brief
from shardwright.runtime import devices, logs, private
from shardwright.runtime.comm import rendezvous, watchdog
from shardwright.runtime.environment import job_size


@dataclass
class Job:
    """This process's device, process groups and open collectives.

    It lives as long as torch's default process group does.
    """

    world: dist.ProcessGroup | None
    device: torch.device
    timeout: timedelta
    # Host-side messages: they never wait for a device, and one rank may download for hours while the rest wait.
    control: dist.ProcessGroup | None = None
    groups: dict[object, dist.ProcessGroup] = field(default_factory=dict)
    roll_calls: int = 0
    mailboxes: int = 0
    # By ("collective", *ranks), ("send", peer) and ("receive", peer); and those that nobody has waited for, in order.
    begun: Counter[tuple[Any, ...]] = field(default_factory=Counter)
    unfinished: dict[Any, None] = field(default_factory=dict)
    watchdog: "watchdog.Watchdog | None" = None


_job: Job | None = None


_alone: ContextVar[bool] = ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Makes this rank act as a job of one, so that calls made for all ranks need no other."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


@dataclass(frozen=True)
class FakeJob:
    """The rank that a dry run pretends to be."""

    rank: int
    size: int
    kind: str  # of device


fake: ContextVar[FakeJob | None] = ContextVar("fake", default=None)


@contextmanager
def faking(rank: int, size: int, kind: str) -> Iterator[None]:
    """Pretends to be one rank of a job, for a dry run: the device is meta, and collectives move nothing."""
    tokens = fake.set(FakeJob(rank, size, kind)), devices.meta_stands_for.set(kind)
    try:
        yield
    finally:
        fake.reset(tokens[0])
        devices.meta_stands_for.reset(tokens[1])


def rank() -> int:
    """Returns this process's global rank."""
    if faked := fake.get():
        return faked.rank
    return dist.get_rank() if dist.is_initialized() and not _alone.get() else 0


def size() -> int:
    """Returns the world size."""
    if faked := fake.get():
        return faked.size
    return dist.get_world_size() if dist.is_initialized() and not _alone.get() else 1


def waiting(on_device: bool = True) -> AbstractContextManager[None]:
    """Tells the watchdog that this rank waits for others, so that a stall is noticed and is not blamed on it."""
    return _job.watchdog.waiting(on_device) if _job and _job.watchdog else nullcontext()


def compiling() -> AbstractContextManager[None]:
    """Tells the other ranks that this one compiles or tunes a kernel, which may take longer than the timeout."""
    return _job.watchdog.compiling() if _job and _job.watchdog else nullcontext()


def start(device: str | None, timeout: float, server: int | None, give_up: Callable[[JobError], object]) -> None:
    """Brings up a rank of `launch`. Rank 0 serves the store on the socket `server`."""
    claimed, shortage = _claim(device)
    if shortage:
        raise ShardwrightError(shortage)
    store = dist.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=server is not None,
        wait_for_workers=False,
        timeout=timedelta(seconds=max(timeout, LaunchOptions.timeout)),
        master_listen_fd=server,
    )
    # Ranks finish importing at different times, which must not count against a short timeout.
    ranks = int(os.environ["WORLD_SIZE"])
    rendezvous.barrier(store, "started", ranks)
    _init_group(claimed, timeout, store=store, rank=int(os.environ["RANK"]), world_size=ranks)
    _adopt(claimed, timeout, give_up)


def join(device: str | None = None, timeout: float = LaunchOptions.timeout) -> Job:
    """Returns the current job.

    The first call adopts the user's process group, or starts the one that torchrun describes.
    """
    if fake.get():
        return Job(None, torch.device("meta"), timedelta(seconds=timeout))
    world = dist.group.WORLD if dist.is_initialized() else None
    if _job is not None and _job.world is world and (world is not None or job_size() is None):
        if device is not None and devices.device_type(device) != _job.device.type:
            raise ShardwrightError(f"this job already runs on {_job.device.type}; leave the device {device} out")
        return _job
    logs.set_up(own_process=False)
    if world is not None and device is None and dist.get_backend() == "gloo":
        device = "cpu"
    joins, (claimed, shortage) = world is None and job_size() is not None, _claim(device)
    if joins:
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        store = rendezvous.fresh_store(rank, ranks, max(timeout, LaunchOptions.timeout))
        rendezvous.refuse_shared_devices(store, ranks, devices.identity(claimed) if shortage else None, shortage or "")
        rendezvous.choose_gloo_interface(store, ranks)
        _init_group(claimed, timeout, store=store, rank=rank, world_size=ranks)
        atexit.register(_leave)
    elif world is not None and dist.get_backend() != "gloo":
        rendezvous.choose_gloo_interface(private.default_store(), dist.get_world_size())
    return _adopt(claimed, timeout, watchdog.abandon)


def _claim(device: str | None) -> tuple[torch.device, str | None]:
    """This rank's device, and why it may not be this rank's alone."""
    found = devices.device_type(device)
    if "LOCAL_RANK" in os.environ:
        local_rank = int(os.environ["LOCAL_RANK"])
    else:
        local_rank = 0 if found == "cpu" else torch.accelerator.current_device_index()
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
    return devices.claim(found, local_rank, local_ranks), devices.shortage(found, local_ranks)


def group_timeout(device: torch.device, timeout: timedelta, is_ours: bool) -> timedelta:
    """Returns a process group's timeout. On an accelerator it is longer, so that our watchdog comes first.

    That does not see the user's collectives on the default group, which therefore does not wait for a compiler.
    """
    return timeout + watchdog.GRACE + is_ours * watchdog.COMPILING if devices.is_accelerator(device) else timeout


@contextmanager
def _connecting() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "gloo" not in str(error).lower():
            raise
        raise JobError(
            f"the ranks could not connect over gloo ({brief(error)}); set GLOO_SOCKET_IFNAME on each host to the "
            "network interface that joins them, such as eth0"
        ) from None


def _init_group(device: torch.device, timeout: float, **where: object) -> None:
    with _connecting():
        dist.init_process_group(
            dist.get_default_backend_for_device(device),
            timeout=group_timeout(device, timedelta(seconds=timeout), is_ours=False),
            device_id=None if device.type == "cpu" else device,
            **where,  # type: ignore[arg-type]
        )


def _adopt(device: torch.device, timeout: float, give_up: Callable[[JobError], object]) -> Job:
    global _job
    _forget()
    _job = Job(dist.group.WORLD if dist.is_initialized() else None, device, timedelta(seconds=timeout))
    if size() > 1:
        private.gather_without_coalescing()
        # torch looks in each new group for a backend of the device that the job is bound to.
        backend = "gloo" if device.type in ("cpu", "cuda") else f"cpu:gloo,{device.type}:gloo"
        with _connecting():
            _job.control = dist.new_group(backend=backend, timeout=timedelta(days=7))
        # One end of a connection is ready before the other, which fails if the first has left by then.
        dist.all_reduce(torch.zeros(1, device="cpu"), group=_job.control)
        if devices.is_accelerator(device):
            _job.watchdog = watchdog.Watchdog(private.default_store(), device, timeout, give_up)
    return _job


def _forget() -> None:
    global _job
    if _job is not None and _job.watchdog is not None:
        _job.watchdog.stop()
    _job = None


def _leave() -> None:
    _forget()
    if dist.is_initialized():
        dist.destroy_process_group()


def finish() -> None:
    """Ends a rank of `launch`. Rank 0 serves the store, so it lingers for ranks that are a moment behind."""
    if dist.is_initialized() and size() > 1:
        store = private.default_store()
        try:
            store.add("finished", 1)
        except dist.DistError:
            return  # rank 0 has stopped lingering
        deadline = time.monotonic() + 3
        while rank() == 0 and store.add("finished", 0) < size() and time.monotonic() < deadline:
            time.sleep(0.01)
    _leave()


def is_lost_contact(error: BaseException) -> bool:
    """Whether an error only says that some other rank has gone or stalled."""
    signs = r"Connection (closed|reset)|Broken pipe|[Tt]imed out|Read error|remote process exited"
    return isinstance(error, dist.DistNetworkError | dist.DistStoreError) or (
        isinstance(error, RuntimeError) and re.search(signs, str(error)) is not None
    )


def absent() -> str:
    """Names the ranks that have stalled, for a rank that has lost contact and is about to end."""
    atexit.register(watchdog.abandon)
    return watchdog.stalled_ranks(private.default_store(), rank(), size())
