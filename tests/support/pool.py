"""Long-lived ranks that run one function after another, since starting a rank costs seconds."""

import gc
import os
import pickle
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Client, Listener, wait
from unittest.mock import patch

import cloudpickle
import psutil
import torch

import shardwright as sw
from shardwright.runtime.memory.usage import free_bytes

ROOM = 8e9  # bytes, for the largest test and for the other worker's
_by_last_use = {}


def make_room():
    """An idle rank holds up to a GB, and a long run starts dozens. Those that were used longest ago are ended."""
    while len(_by_last_use) > 1 and free_bytes(torch.device("cpu")) < ROOM:
        next(iter(_by_last_use)).close()


def _serve(address):
    import torch.distributed as dist

    import shardwright.api  # noqa: F401

    gc.freeze()
    with Client(address) as connection:
        connection.send((dist.get_rank(), os.getpid()))
        while message := connection.recv_bytes():
            try:
                fn, args, kwargs = pickle.loads(message)
                answer = cloudpickle.dumps((True, fn(*args, **kwargs)))
            except BaseException:
                answer = cloudpickle.dumps((False, traceback.format_exc()))
            connection.send_bytes(answer)


class Pools:
    """pools(n, fn, *args) runs fn on n ranks, and returns each one's result."""

    def __init__(self, *options):
        self._options, self._pools = options, {}

    def __call__(self, ranks, fn, *args, **kwargs):
        if ranks not in self._pools or not self._pools[ranks].alive:
            self._pools[ranks] = Pool(ranks, *self._options)
        return self._pools[ranks].run(fn, *args, **kwargs)

    def close(self):
        for pool in self._pools.values():
            pool.close()


class Pool:
    def __init__(self, ranks, device="cpu", environment=()):
        self.ranks, self.device, self.alive = ranks, device, True
        with (
            patch.dict(os.environ, environment),
            tempfile.TemporaryDirectory() as folder,
            Listener(f"{folder}/socket", backlog=ranks) as listener,
        ):
            self._thread = threading.Thread(target=self._launch, args=(listener.address,), daemon=True)
            self._thread.start()
            greeted = sorted(((c := listener.accept()).recv(), c) for _ in range(ranks))
        self._pids = [pid for (_, pid), _ in greeted]
        self._connections = [connection for _, connection in greeted]

    def _launch(self, address):
        try:
            sw.launch(_serve, address, ranks=self.ranks, device=self.device, timeout=100)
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
