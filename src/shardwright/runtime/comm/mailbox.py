"""Messages to rank 0 from ranks that each go at their own pace. They pass through the job's store, so nobody waits."""

import pickle
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from shardwright.runtime import private
from shardwright.runtime.comm import job

POLL_SECONDS = 0.02


class Mailbox:
    """All ranks make one at the same point of the job, and each closes its own."""

    def __init__(self) -> None:
        self._own, self._taken, self._open, self._polled = deque[Any](), 0, job.size(), 0.0
        current = job.join()
        self._key, current.mailboxes = f"mailbox {current.mailboxes}", current.mailboxes + 1

    def send(self, message: object) -> None:
        """Sends anything but None."""
        if job.rank() == 0:
            self._own.append(message)
        else:
            store = private.default_store()
            store.set(f"{self._key} {store.add(self._key, 1)}", pickle.dumps(message))  # type: ignore[arg-type]

    def arrived(self) -> Iterator[Any]:
        """On rank 0, yields what has come since the last call."""
        if job.rank() == 0 and job.size() > 1 and time.monotonic() - self._polled >= POLL_SECONDS:
            store, self._polled = private.default_store(), time.monotonic()
            for _ in range(store.add(self._key, 0) - self._taken):
                self._taken += 1
                self._own.append(pickle.loads(store.get(key := f"{self._key} {self._taken}")))
                store.delete_key(key)
        while self._own:
            if (message := self._own.popleft()) is None:
                self._open -= 1
            else:
                yield message

    def close(self) -> Iterator[Any]:
        """Says that this rank has sent all. On rank 0, yields the rest as it comes, until every rank has closed."""
        self.send(None)
        yield from self.arrived()
        while job.rank() == 0 and self._open:
            time.sleep(POLL_SECONDS)
            yield from self.arrived()
