"""This process's place in a job. A plain process is a job of one rank, with no process group."""

import atexit
import os
import re
import secrets
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import timedelta

import torch
import torch.distributed as dist

from shardwright.errors import JobError, brief, some
from shardwright.runtime import devices, logs, private
from shardwright.runtime.launch import DEFAULT_TIMEOUT, job_size


@dataclass
class Job:
    """What lives as long as torch's default process group does."""

    world: dist.ProcessGroup | None
    device: torch.device
    timeout: timedelta
    # Host-side messages: they never wait for a device, and one rank may download for hours while the rest wait.
    control: dist.ProcessGroup | None = None
    groups: dict[object, dist.ProcessGroup] = field(default_factory=dict)
    roll_calls: int = 0


_job: Job | None = None


_alone: ContextVar[bool] = ContextVar("alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Inside, this rank acts as a job of one, so that calls made for all ranks need no other."""
    token = _alone.set(True)
    try:
        yield
    finally:
        _alone.reset(token)


@dataclass(frozen=True)
class Pretence:
    rank: int
    size: int
    kind: str  # of device


pretence: ContextVar[Pretence | None] = ContextVar("pretence", default=None)


@contextmanager
def pretending(rank: int, size: int, kind: str) -> Iterator[None]:
    """Inside, this is one rank of a job whose device is meta and whose collectives move nothing."""
    tokens = pretence.set(Pretence(rank, size, kind)), devices.meta_stands_for.set(kind)
    try:
        yield
    finally:
        pretence.reset(tokens[0])
        devices.meta_stands_for.reset(tokens[1])


def rank() -> int:
    if pretended := pretence.get():
        return pretended.rank
    return dist.get_rank() if dist.is_initialized() and not _alone.get() else 0


def size() -> int:
    if pretended := pretence.get():
        return pretended.size
    return dist.get_world_size() if dist.is_initialized() and not _alone.get() else 1


def start(device: str | None, timeout: float, server: int | None) -> None:
    """Brings up a rank of `launch`. Rank 0 serves the store on the socket `server`."""
    claimed = _claim(device)
    store = dist.TCPStore(
        os.environ["MASTER_ADDR"],
        int(os.environ["MASTER_PORT"]),
        is_master=server is not None,
        wait_for_workers=False,
        timeout=timedelta(seconds=max(timeout, DEFAULT_TIMEOUT)),
        master_listen_fd=server,
    )
    # Ranks finish importing at different times, which must not count against a short timeout.
    ranks = int(os.environ["WORLD_SIZE"])
    if store.add("started", 1) == ranks:
        store.set("all started", "")
    store.wait(["all started"])
    _init_group(claimed, timeout, store=store, rank=int(os.environ["RANK"]), world_size=ranks)
    _adopt(claimed, timeout)


def join(device: str | None = None, timeout: float = DEFAULT_TIMEOUT) -> Job:
    """The current job. The first call adopts the user's process group, or starts the one that torchrun describes."""
    if pretence.get():
        return Job(None, torch.device("meta"), timedelta(seconds=timeout))
    world = dist.group.WORLD if dist.is_initialized() else None
    if _job is not None and _job.world is world and (world is not None or job_size() is None):
        return _job
    logs.set_up(own_process=False)
    if world is not None and device is None and dist.get_backend() == "gloo":
        device = "cpu"
    joins, claimed = world is None and job_size() is not None, _claim(device)
    if joins:
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        _init_group(claimed, timeout, store=_fresh_store(rank, ranks, timeout), rank=rank, world_size=ranks)
        atexit.register(_leave)
    return _adopt(claimed, timeout)


def _fresh_store(rank: int, ranks: int, timeout: float) -> dist.Store:
    """torchrun's store outlives a restart, with the dead ranks' addresses in it. So each attempt agrees on a prefix."""
    deadline, name = time.monotonic() + max(timeout, DEFAULT_TIMEOUT), secrets.token_hex(8)
    try:
        store = next(dist.rendezvous("env://", timeout=timedelta(seconds=max(timeout, DEFAULT_TIMEOUT))))[0]
        if rank:
            store.set(f"asking {rank}", name)
            name = store.get(f"answer {name}").decode()
            store.set(f"{name} heard {rank}", "")
        while not rank and (waiting := [r for r in range(1, ranks) if not store.check([f"{name} heard {r}"])]):
            if time.monotonic() > deadline:
                raise JobError(f"rank {some(map(str, waiting))} never joined the job")
            for other in (r for r in waiting if store.check([f"asking {r}"])):
                store.set(f"answer {store.get(f'asking {other}').decode()}", name)
            time.sleep(0.02)
    except dist.DistError as error:
        place = f"{os.environ['MASTER_ADDR']}:{os.environ.get('MASTER_PORT')}"
        raise JobError(
            f"the ranks could not meet at {place} ({brief(error)}); check MASTER_ADDR and MASTER_PORT"
        ) from None
    return dist.PrefixStore(name, store)


def _claim(device: str | None) -> torch.device:
    if "SLURM_GPUS_PER_TASK" in os.environ and torch.accelerator.device_count() == 1:
        return devices.claim(device, 0, 1)  # each task sees its own alone
    if "LOCAL_RANK" in os.environ:
        local_rank = int(os.environ["LOCAL_RANK"])
    else:
        local_rank = 0 if devices.device_type(device) == "cpu" else torch.accelerator.current_device_index()
    return devices.claim(device, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1)))


def _init_group(device: torch.device, timeout: float, **where: object) -> None:
    dist.init_process_group(
        dist.get_default_backend_for_device(device),
        timeout=timedelta(seconds=timeout),
        device_id=None if device.type == "cpu" else device,
        **where,  # type: ignore[arg-type]
    )


def _adopt(device: torch.device, timeout: float) -> Job:
    global _job
    _job = Job(dist.group.WORLD if dist.is_initialized() else None, device, timedelta(seconds=timeout))
    if size() > 1:
        _job.control = dist.new_group(backend="gloo", timeout=timedelta(days=7))
    return _job


def _leave() -> None:
    global _job
    _job = None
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


def _abandon() -> None:
    """An ordinary exit would wait for the collective that is still open."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)


def absent() -> str:
    """For a rank that has lost contact: the others that have too say so in the store, and the rest are the cause."""
    found = ["rank 0, or its host,"]

    def ask() -> None:
        with suppress(dist.DistError):
            store = private.default_store()
            store.set(f"waiting {rank()}", "")
            time.sleep(2)
            silent = [str(other) for other in range(size()) if not store.check([f"waiting {other}"])]
            found.append(f"rank {some(silent)}" if silent else "a link between ranks")

    asking = threading.Thread(target=ask, daemon=True)  # the store may be on the rank that has stalled
    asking.start()
    asking.join(6)
    atexit.register(_abandon)
    return found[-1]
