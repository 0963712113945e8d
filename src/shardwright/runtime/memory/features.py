"""Keeps the features of images off the device, so that a frozen tower need not encode them again."""

import shutil
from collections.abc import Collection
from contextlib import suppress

from torch import Tensor

from shardwright.errors import ShardwrightError
from shardwright.runtime.memory import scratch
from shardwright.runtime.memory.store import Handle, OffloadStore

RECENT_BYTES = 1 << 27  # in host memory, besides those of the last batch
FREE_DISK = 0.2  # the share of the disk that is left free


class FeatureCache:
    """The most recent features in host memory, or after `use_disk`, all of them in a nameless file."""

    def __init__(self) -> None:
        self._recent: dict[int, tuple[Handle, int]] = {}  # with their sizes, the oldest first
        self._lasting: dict[int, Handle] = {}
        self._host, self._disk = OffloadStore("cpu"), list[OffloadStore]()

    def use_disk(self) -> None:
        """Keeps all features from now on, for a run that will see its images again, as long as the disk has room."""
        with suppress(ShardwrightError):
            self._disk = self._disk or [OffloadStore("disk")]

    def __contains__(self, key: int) -> bool:
        return key in self._lasting or key in self._recent

    def __getitem__(self, key: int) -> Tensor:
        if key in self._lasting:
            return self._lasting[key]()
        self._recent[key] = self._recent.pop(key)
        return self._recent[key][0]()

    def __setitem__(self, key: int, rows: Tensor) -> None:
        with suppress(ShardwrightError, OSError):  # a cache that cannot be written only costs time
            if self._disk and (room := shutil.disk_usage(scratch.root())).free > FREE_DISK * room.total:
                self._lasting[key] = self._disk[0].put(rows)
                return
        self._recent[key] = self._host.put(rows), rows.nbytes

    def trim(self, but: Collection[int]) -> None:
        """Drops the oldest from host memory."""
        others = [key for key in self._recent if key not in but]
        total = sum(self._recent[key][1] for key in others)
        for key in others:
            if total > RECENT_BYTES:
                total -= self._recent.pop(key)[1]

    def clear(self) -> None:
        """Drops all."""
        self._recent, self._lasting = {}, {}
