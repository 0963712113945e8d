"""Carries the simulated collectives, one at a time and in the order of their calls, as one queue of a GPU does.

Both ends of each message state what they take it for. So two ranks that call in different orders get an error,
where NCCL would hang or mix the data up. It goes over Unix sockets, and shares no fault with gloo.
"""

import os
import queue
import resource
import sys
import threading
from collections import defaultdict
from concurrent.futures import Future
from contextlib import suppress
from multiprocessing.connection import Client, Listener

import torch.distributed as dist


class Network:
    def __init__(self, store, rank):
        self._store, self._rank, self._peers = store, rank, {}
        self._calls = queue.SimpleQueue()
        self._inboxes = defaultdict(queue.SimpleQueue)  # by peer, and by whether it offers data or asks for it
        self._listener = Listener(family="AF_UNIX", backlog=64)
        store.set(f"address {rank}", self._listener.address)
        for serve in (self._accept, self._run):
            threading.Thread(target=serve, daemon=True).start()

    def exchange(self, what, sends, receives, timeout):
        """`sends` are (peer, label, bytes) and `receives` are (peer, label). The future has the bytes that arrive."""
        self._calls.put((future := Future(), what, sends, receives, timeout))
        return future

    def _accept(self):
        while True:
            threading.Thread(target=self._read, args=(self._listener.accept(),), daemon=True).start()

    def _read(self, connection):
        with suppress(EOFError, OSError):  # NCCL does not notice that a rank has gone
            while True:
                peer, label, data = connection.recv()
                self._inboxes[peer, data is not None].put((label, data))

    def _post(self, peer, label, data):
        with suppress(OSError):
            if peer not in self._peers:
                self._peers[peer] = Client(self._store.get(f"address {peer}").decode())
            self._peers[peer].send((self._rank, label, data))

    def _run(self):
        while True:
            future, what, sends, receives, timeout = self._calls.get()
            try:
                for peer, label, data in [*((peer, label, None) for peer, label in receives), *sends]:
                    self._post(peer, label, data)
                awaited = [(peer, label, True) for peer, label in receives] + [
                    (peer, label, False) for peer, label, _ in sends
                ]
                answers = [self._inboxes[peer, has_data].get(timeout=timeout) for peer, _, has_data in awaited]
                for (peer, ours, _), (theirs, _) in zip(awaited, answers, strict=True):
                    if theirs != ours:
                        raise dist.DistBackendError(
                            f"calls out of order: rank {self._rank} is at {ours}, and rank {peer} at {theirs}"
                        )
                future.set_result([data for _, data in answers[: len(receives)]])
            except queue.Empty:
                print(f"[rank {self._rank}] Watchdog caught collective operation timeout: {what}", file=sys.stderr)
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                os.abort()  # as torch's watchdog for NCCL does
            except Exception as error:
                future.set_exception(error)
