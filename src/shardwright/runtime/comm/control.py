"""Small host-side messages that keep ranks in agreement, and errors on all of them or none."""

import os
import pickle
import socket
import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwright.errors import ShardwrightError
from shardwright.runtime import private
from shardwright.runtime.comm import job

T = TypeVar("T")
SHORT_MESSAGE = 248  # bytes that travel with their length, in a single collective
LONE_CALL_SECONDS = 30.0


def gather(call: str, value: T, patient: bool = False) -> list[T]:
    """All-gathers a picklable `value`. Ranks that have reached different calls are refused.

    A `patient` call outwaits the job's timeout, for work that only some ranks do, such as a download.
    """
    if job.size() == 1 or job.fake.get():
        return [value] * job.size()
    message = pickle.dumps((call, value))
    heads = _gather_bytes(len(message).to_bytes(8, "little") + message[:SHORT_MESSAGE], 8 + SHORT_MESSAGE, patient)
    longest = max(int.from_bytes(head[:8], "little") for head in heads)
    bodies = _gather_bytes(message, longest, patient) if longest > SHORT_MESSAGE else [head[8:] for head in heads]
    calls, values = zip(*(pickle.loads(body) for body in bodies), strict=True)
    for rank, other in enumerate(calls):
        if other != calls[0]:
            raise ShardwrightError(
                f"rank 0 called {calls[0]} while rank {rank} called {other}; every rank must make the same calls"
            )
    return list(values)


def _gather_bytes(data: bytes, width: int, patient: bool) -> list[bytes]:
    current = job.join()
    mine = torch.frombuffer(bytearray(data.ljust(width, b"\0")), dtype=torch.uint8)
    every = torch.empty(job.size(), width, dtype=torch.uint8, device="cpu")
    work = dist.all_gather(list(every), mine, group=current.control, async_op=True)
    with job.waiting(on_device=False):
        work.wait() if patient else work.wait(current.timeout)
    return [row.tobytes() for row in every.numpy()]


def gather_results(call: str, work: Callable[[], T], patient: bool = False) -> list[T]:
    """Runs `work` on each rank and gathers the results. A refusal on any rank is raised on all."""
    result: Any
    try:
        result = work()
    except ShardwrightError as error:
        if job.size() == 1:
            raise
        result = error
    results = gather(call, result, patient)
    for found in results:
        if isinstance(found, ShardwrightError):
            raise found from None
    return results


def together(call: str, work: Callable[[], T]) -> T:
    """Runs `work` on each rank, however long it takes, and keeps the result there. All ranks raise a refusal."""
    kept: list[T] = []
    gather_results(call, lambda: kept.append(work()), patient=True)
    return kept[0]


def from_first(call: str, work: Callable[[], T]) -> T:
    """Runs `work` on rank 0 alone, however long it takes, and gives all ranks its result or its refusal."""
    results: list[Any] = gather_results(call, work if job.rank() == 0 else lambda: None, patient=True)  # type: ignore[arg-type]
    return results[0]


def broadcast(call: str, work: Callable[[], T]) -> T:
    """Does what `from_first` does, for a result of megabytes, of which a gather would hold a copy for each rank."""
    if job.size() == 1 or job.fake.get():
        return work()
    message = bytearray()
    size = from_first(call, lambda: message.extend(pickle.dumps(work())) or len(message))  # type: ignore[func-returns-value]
    message = message or bytearray(size)
    sending = dist.broadcast(torch.frombuffer(message, dtype=torch.uint8), 0, job.join().control, async_op=True)
    with job.waiting(on_device=False):
        sending.wait()
    return pickle.loads(message)


def host_ranks(call: str) -> list[int]:
    """Lists the ranks that share this one's host. Under torchrun, a host is what one agent runs."""
    hosts = gather(call, (socket.gethostname(), os.environ.get("GROUP_RANK")), patient=True)
    return [rank for rank, host in enumerate(hosts) if host == hosts[job.rank()]]


def once_a_host(call: str, work: Callable[[], T]) -> T:
    """Runs `work`, such as a download, on one rank of each host, and gives the host's other ranks its result."""
    leader = host_ranks(call)[0]
    results: list[Any] = gather_results(call, work if job.rank() == leader else lambda: None, patient=True)  # type: ignore[arg-type]
    return results[leader]


def roll_call(call: str) -> None:
    """Refuses a call made under `if rank == 0`, where the others may wait in a barrier that we cannot see."""
    if job.size() == 1:
        return
    current, store = job.join(), private.default_store()
    key = f"roll call {current.roll_calls}"
    if job.rank() != 0:
        store.add(key, 1)
    deadline = time.monotonic() + LONE_CALL_SECONDS
    while job.rank() == 0:
        gone = store.add("finished", 0)
        if store.add(key, 0):
            break
        if gone or time.monotonic() > deadline:
            raise ShardwrightError(
                f"only rank 0 called {call}; every rank must call it, so remove the test of the rank"
            )
        time.sleep(0.005)
    current.roll_calls += 1
