"""Starts ranks and watches them. This process never imports torch unless it has to count devices."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from shardwright.config.shared import MOST_LOCAL_RANKS, LaunchOptions
from shardwright.errors import JobError, ShardwrightError, brief
from shardwright.runtime.environment import ALLOCATOR, KERNEL_CACHES, job_size
from shardwright.runtime.launch import sending
from shardwright.runtime.launch.signals import STOPPING

T = TypeVar("T")


@dataclass
class Outcome:
    """What a rank leaves for the launcher."""

    at: float
    value: Any = None
    error: BaseException | None = None
    stack: str = ""
    echo: bool = False  # the error only says that another rank has gone
    aborted: bool = False  # by a fault of its own, or by NCCL, for waiting too long


def launch(
    fn: Callable[..., T],
    *args: Any,
    ranks: int | None = None,
    device: str | None = None,
    timeout: float = LaunchOptions.timeout,
) -> T | None:
    """Runs `fn(*args)` on each rank with a process group up, and returns rank 0's result.

    `ranks` defaults to one per accelerator, or one. `device` is a type such as "cpu" or "cuda". `timeout` is how
    many seconds a rank waits for the others. If a rank fails, all stop and its error is raised here. Under
    torchrun this joins that job instead, and ranks other than 0 get None.
    """
    LaunchOptions.verify(ranks=ranks, timeout=timeout)
    size = job_size()
    if size is not None:
        if ranks not in (None, size):
            raise ShardwrightError(
                f"{ranks} ranks were asked for, but this job already has {size}; ask for {size}, or leave the count out"
            )
        from shardwright.runtime.comm import job

        job.join(device, timeout)
        sending.hand_over(fn, args)
        try:
            result = fn(*args)
        except RuntimeError as error:
            if job.size() > 1 and job.is_lost_contact(error):
                raise JobError(
                    f"{job.absent()} stopped answering, and rank {job.rank()} gave up waiting: {brief(error)}"
                ) from None
            raise
        return result if job.rank() == 0 else None
    if ranks is None:
        from shardwright.runtime import devices

        ranks = devices.default_ranks(device)

    if ranks > MOST_LOCAL_RANKS:
        raise ShardwrightError(
            f"{ranks} ranks are more than the {MOST_LOCAL_RANKS} that we start on one host; ask for fewer, or "
            "run on several hosts with torchrun or srun"
        )
    work = sending.serialize(fn, args)
    with tempfile.TemporaryDirectory(prefix="shardwright-") as name:
        folder = Path(name)
        (folder / "work").write_bytes(pickle.dumps((sys.path, sys.argv, device, timeout, work)))
        with _started(ranks, folder) as processes:
            return _watch(processes, folder)


def _environment(ranks: int, port: int) -> dict[str, str]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {
        "OMP_NUM_THREADS": str(max(1, cores // ranks)),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "KINETO_LOG_LEVEL": "6",
    }
    if not any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ):
        defaults |= ALLOCATOR | KERNEL_CACHES
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    return defaults | dict(os.environ) | {name: str(value) for name, value in job.items()}


@contextmanager
def _started(ranks: int, folder: Path) -> Iterator[list[subprocess.Popen[bytes]]]:
    processes: list[subprocess.Popen[bytes]] = []
    # The ranks hold the reading end, and exit when it closes: that also covers this process being killed.
    lifeline, held = os.pipe()
    is_main = threading.current_thread() is threading.main_thread()
    caught = [number for number in STOPPING if is_main and not signal.getsignal(number)]
    terminated: list[float] = []

    def pass_on(number: int, _: object) -> None:
        """Ranks may want to save first. A later signal does not wait for them; `timeout` sends two at once."""
        if number == signal.SIGHUP and terminated:  # the shell and the terminal each send one
            return
        if len(processes) < ranks or (terminated and time.monotonic() > terminated[0] + 1):
            sys.exit(128 + number)
        terminated.append(time.monotonic())
        for process in processes:
            process.terminate()

    for number in caught:
        signal.signal(number, pass_on)
    try:
        # Rank 0 inherits the bound socket, so no other job can take the port in between.
        with socket.create_server(("127.0.0.1", 0)) as server:
            environment = _environment(ranks, server.getsockname()[1])
            for rank in range(ranks):
                inherited = [lifeline, server.fileno()] if rank == 0 else [lifeline]
                command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py")), str(folder)]
                processes.append(
                    subprocess.Popen(
                        command + [str(fd) for fd in inherited],
                        env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                        pass_fds=inherited,
                    )
                )
        yield processes
    except JobError as error:
        if terminated and "SIGTERM" in str(error):
            sys.exit(128 + signal.SIGTERM)
        raise
    finally:
        _stop(processes)
        os.close(lifeline)
        os.close(held)
        for number in caught:
            signal.signal(number, signal.SIG_DFL)


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    import psutil

    for process in processes:
        if process.poll() is None:
            with suppress(psutil.Error):
                for descendant in psutil.Process(process.pid).children(recursive=True):
                    descendant.kill()
            process.kill()
    for process in processes:
        process.wait()


def _watch(processes: list[subprocess.Popen[bytes]], folder: Path) -> Any:
    outcomes: dict[int, Outcome] = {}
    give_up = float("inf")
    while len(outcomes) < len(processes) and time.monotonic() < give_up:
        time.sleep(0.02)
        for rank, process in enumerate(processes):
            if rank not in outcomes and (outcome := _outcome(process, rank, folder)):
                outcomes[rank] = outcome
                if outcome.error is not None:
                    # An echo can reach us just before its cause does.
                    give_up = min(give_up, time.monotonic() + (2.0 if outcome.echo or outcome.aborted else 0.0))
    failures = [(o.echo, o.at, rank, o.error) for rank, o in outcomes.items() if o.error is not None]
    if not failures:
        return outcomes[0].value
    echo, at, rank, error = min(failures)
    if echo and (early := [r for r, o in outcomes.items() if o.error is None and o.at < at]):
        raise JobError(
            f"rank {early[0]} finished while rank {rank} still needed it; all ranks must make the same calls"
        )
    silent = ", ".join(str(r) for r in range(len(processes)) if r not in outcomes)
    if echo and silent:
        raise JobError(f"rank {silent} stopped answering, and rank {rank} gave up waiting: {brief(error)}")
    if outcomes[rank].aborted and silent:
        raise JobError(f"{error}. If it wrote above that a collective timed out, then rank {silent} stopped answering")
    if outcomes[rank].stack and not isinstance(error, ShardwrightError | JobError):
        error.add_note(f"Raised on rank {rank}:\n{outcomes[rank].stack}")
    raise error


def _outcome(process: subprocess.Popen[bytes], rank: int, folder: Path) -> Outcome | None:
    status = process.poll()
    if status is None:
        return None
    with suppress(FileNotFoundError):
        return pickle.loads((folder / f"outcome-{rank}").read_bytes())
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited early with status {status}"
    hint = ", which is often the system running out of memory" if status == -signal.SIGKILL else ""
    return Outcome(at=0.0, error=JobError(f"rank {rank} {how}{hint}"), aborted=status == -signal.SIGABRT)
