"""Long-lived ranks that run one function after another, since starting a rank costs seconds."""

import gc
import multiprocessing
import os
import pickle
import random
import socket
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Client, Listener, wait
from unittest.mock import patch

import cloudpickle
import numpy as np
import psutil
import torch

import shardwright as sw
from shardwright.runtime import logs
from shardwright.runtime.comm import job, watchdog
from shardwright.runtime.launch import launcher
from shardwright.runtime.memory.usage import free_bytes

TIMEOUT = 100
ROOM = 8e9  # bytes, for the largest test and for the other worker's
_by_last_use = {}


def make_room():
    """An idle rank holds up to a GB, and a long run starts dozens. Those that were used longest ago are ended."""
    while len(_by_last_use) > 1 and free_bytes(torch.device("cpu")) < ROOM:
        next(iter(_by_last_use)).close()


def _serve(address):
    import torch.distributed as dist

    gc.disable()
    import shardwright.api  # noqa: F401

    gc.freeze()
    gc.enable()
    with Client(address) as connection:
        connection.send((dist.get_rank(), os.getpid()))
        while message := connection.recv_bytes():
            try:
                fn, args, kwargs = pickle.loads(message)
                answer = cloudpickle.dumps((True, fn(*args, **kwargs)))
            except BaseException:
                answer = cloudpickle.dumps((False, traceback.format_exc()))
            connection.send_bytes(answer)


def _forked(environment, server, address):
    os.environ.update(environment)
    for seed in (torch.seed, random.seed, np.random.seed):  # or every rank would draw the same numbers
        seed()
    logs.set_up(own_process=True)
    job.start("cpu", TIMEOUT, server and server.detach(), watchdog.abandon)
    _serve(address)


def _fork(ranks, address):
    """Starts CPU ranks from a process that has done the imports. Unlike launched ones, they hash strings alike."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.support.preload"])
    with socket.create_server(("127.0.0.1", 0)) as server:
        shared = launcher._environment(ranks, server.getsockname()[1])
        for rank in range(ranks):
            own = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            with patch.dict(
                os.environ, {name: x for name, x in shared.items() if name.startswith(("MALLOC", "TORCH"))}
            ):
                context.Process(target=_forked, args=(own, None if rank else server, address)).start()


class Pools:
    """pools(n, fn, *args) runs fn on n ranks, and returns each one's result."""

    def __init__(self, *options, forks=False):
        self._options, self._forks, self._pools = options, forks, {}

    def __call__(self, ranks, fn, *args, **kwargs):
        if ranks not in self._pools or not self._pools[ranks].alive:
            self._pools[ranks] = Pool(ranks, *self._options, forks=self._forks)
        return self._pools[ranks].run(fn, *args, **kwargs)

    def close(self):
        for pool in self._pools.values():
            pool.close()


class Pool:
    def __init__(self, ranks, device="cpu", environment=(), forks=False):
        self.ranks, self.device, self.alive = ranks, device, True
        with (
            patch.dict(os.environ, environment),
            tempfile.TemporaryDirectory() as folder,
            Listener(f"{folder}/socket", backlog=ranks) as listener,
        ):
            start = partial(_fork, ranks) if forks else self._launch
            self._thread = threading.Thread(target=start, args=(listener.address,), daemon=True)
            self._thread.start()
            greeted = sorted(((c := listener.accept()).recv(), c) for _ in range(ranks))
        self._pids = [pid for (_, pid), _ in greeted]
        self._connections = [connection for _, connection in greeted]

    def _launch(self, address):
        try:
            sw.launch(_serve, address, ranks=self.ranks, device=self.device, timeout=TIMEOUT)
        except Exception:
            if os.path.exists(address):  # the ranks never came up; otherwise the pool was killed
                Client(address).close()
                raise

    def run(self, fn, *args, timeout=200, **kwargs):
        """Every rank's result. A failure that leaves some rank waiting ends the pool."""
        module = sys.modules.get(fn.__module__)
        if module is not None and "test_" in fn.__module__:
            cloudpickle.register_pickle_by_value(module)
        message = cloudpickle.dumps((fn, args, kwargs))
        _by_last_use[self] = _by_last_use.pop(self, None)
        results, deadline = {}, time.monotonic() + timeout
        try:
            for connection in self._connections:
                connection.send_bytes(message)
            while ready := wait(
                [c for c in self._connections if c not in results], max(0, deadline - time.monotonic())
            ):
                results |= {connection: pickle.loads(connection.recv_bytes()) for connection in ready}
                if len(results) == self.ranks:
                    break
                if not all(passed for passed, _ in results.values()):
                    deadline = min(deadline, time.monotonic() + 2)
        finally:
            if len(results) < self.ranks:
                self.close()
        for connection, (passed, result) in results.items():
            assert passed, f"rank {self._connections.index(connection)} failed:\n{result}"
        assert self.alive, f"the ranks hung for {timeout} seconds"
        return [results[connection][1] for connection in self._connections]

    def close(self):
        if self.alive:
            self.alive = False
            _by_last_use.pop(self, None)
            for pid in self._pids:
                with suppress(psutil.Error):
                    psutil.Process(pid).kill()
            self._thread.join()
