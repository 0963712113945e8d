"""Groups of ranks, and the collectives between them. Each starts at once and is waited for later."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.errors import JobError
from shardwright.runtime import devices
from shardwright.runtime.comm import control, job

T = TypeVar("T")

# Bytes that this rank has sent, by kind of collective, as a ring algorithm sends them.
bytes_sent: Counter[str] = Counter()
calls: Counter[str] = Counter()

_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass(frozen=True)
class Group:
    """A process group: its global `ranks`, and this rank's `index` among them."""

    ranks: tuple[int, ...]
    index: int
    handle: dist.ProcessGroup | None = None

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def is_gloo(self) -> bool:
        faked = job.fake.get()
        return faked.kind == "cpu" if faked else dist.get_backend(self.handle) == "gloo"


ALONE = Group((0,), 0)


def new_group(partition: Sequence[Sequence[int]], purpose: str = "") -> Group:
    """Returns this rank's group in a partition of the job. All ranks call it with the same partition.

    Groups of different `purpose` have separate channels, so that one's traffic does not queue behind the other's.
    """
    parts = tuple(tuple(sorted(part)) for part in partition)
    mine = next(part for part in parts if job.rank() in part)
    shared = [list(part) for part in parts if len(part) > 1]
    if not shared or job.fake.get():
        return Group(mine, mine.index(job.rank()))
    current, key = job.join(), (purpose, parts)
    if key not in current.groups:
        # A rank that is in none of the groups takes part too: NCCL splits them off the world's communicator.
        with job.waiting():
            timeout = job.group_timeout(current.device, current.timeout, is_ours=True)
            handle, _ = dist.new_subgroups_by_enumeration(shared, timeout)
            if handle is not None and devices.is_accelerator(current.device):
                # If it has not done so yet, it connects a group at its first call, which all members must make.
                dist.all_reduce(torch.zeros(4, device=current.device), group=handle)
        current.groups[key] = handle
    return Group(mine, mine.index(job.rank()), current.groups[key])


def everyone() -> Group:
    """Returns the group of all ranks."""
    return new_group([range(job.size())])


class Pending(Generic[T]):
    """A result that is on its way. `works` each have a `wait`, and `keep` holds buffers that are still being read."""

    def __init__(self, finish: Callable[[], T], works: Sequence[Any] = (), keep: object = None) -> None:
        self._finish, self._works, self._keep = finish, works, keep

    def wait(self) -> T:
        """Waits for the collective, and returns its result."""
        for work in self._works:
            work.wait()
        self._works, self._keep = (), None
        return self._finish()


class _Watched:
    """It lives until it has been waited for, even if an exception drops its owner: gloo cancels what is freed."""

    def __init__(self, work: Any) -> None:
        self.work, self._open = work, job.join().unfinished
        self._open[self] = None

    def wait(self) -> None:
        if self in self._open:  # gloo would wait for a second message
            del self._open[self]
            with job.waiting():
                self.work.wait()


def unfinished() -> bool:
    """Whether this rank has collectives that nobody has waited for. Between calls, only an exception leaves any."""
    return bool(job.join().unfinished)


def settle(theirs: Sequence[bool]) -> None:
    """Completes the collectives that an exception left open, given every rank's `unfinished`.

    Raises if the ranks stopped at different points.
    """
    if not any(theirs):
        return
    every = control.gather("settling", job.join().begun)
    for rank, begun in enumerate(every):
        for (kind, *others), count in begun.items():
            mirror = {"send": ("receive", rank), "receive": ("send", rank)}.get(kind, (kind, *others))
            if any(every[other][mirror] != count for other in others):
                raise JobError(
                    "an error stopped the ranks at different points of a step, so their messages no longer pair up; "
                    "start the job again from a checkpoint"
                )
    for work in list(job.join().unfinished):
        work.wait()


def count(kind: str, size: int) -> None:
    """Adds a collective that sends `size` bytes to this rank's traffic counters."""
    calls[kind] += 1
    bytes_sent[kind] += size


def _start(collective: Any, *args: Any, group: Group) -> list[Any]:
    if job.fake.get():
        return []
    job.join().begun["collective", *group.ranks] += 1
    with job.waiting():
        return [_Watched(collective(*args, group=group.handle, async_op=True))]


def _post(sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]], group: Group) -> list[Any]:
    if job.fake.get():
        return []
    ops = [dist.P2POp(dist.irecv, x, group.ranks[peer], group.handle) for peer, x in receives]
    ops += [dist.P2POp(dist.isend, x, group.ranks[peer], group.handle) for peer, x in sends]
    if not ops:
        return []
    job.join().begun.update(
        [("send", group.ranks[peer]) for peer, _ in sends] + [("receive", group.ranks[peer]) for peer, _ in receives]
    )
    with job.waiting():
        return [_Watched(work) for work in dist.batch_isend_irecv(ops)]


def send_receive(
    sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]], group: Group
) -> Pending[list[Tensor]]:
    """Sends and fills tensors, each given with its peer's index in the group."""
    sends = [(peer, x.contiguous()) for peer, x in sends]
    if sends:
        count("send", sum(x.nbytes for _, x in sends))
    return Pending(lambda: [x for _, x in receives], _post(sends, receives, group), sends)


def all_gather_rows(rows: Tensor, group: Group) -> Pending[Tensor]:
    """All-gathers in place: completes `rows`, of which each rank has filled `rows[its index]`."""
    if group.size == 1:
        return Pending(lambda: rows)
    mine = rows[group.index]
    count("all_gather", mine.nbytes * (group.size - 1))
    if group.is_gloo:
        # gloo's own gather and scatter stage everything through temporaries, and take several times as long.
        peers = [i for i in range(group.size) if i != group.index]
        return Pending(lambda: rows, _post([(i, mine) for i in peers], [(i, rows[i]) for i in peers], group))
    return Pending(lambda: rows, _start(_all_gather, rows.view(-1), mine.view(-1), group=group))


def all_gather(x: Tensor, group: Group) -> Tensor:
    """All-gathers `x`, stacked along a new first dimension."""
    rows = x.new_empty(group.size, *x.shape)
    rows[group.index] = x
    return all_gather_rows(rows, group).wait()


def reduce_scatter(rows: Tensor, group: Group) -> Pending[Tensor]:
    """Reduce-scatters: each rank gets the sum over ranks of `rows[its index]`."""
    if group.size == 1:
        return Pending(lambda: rows[0])
    rows = rows.contiguous()
    count("reduce_scatter", rows[0].nbytes * (group.size - 1))
    if not group.is_gloo:
        total = torch.empty_like(rows[0])
        return Pending(lambda: total, _start(_reduce_scatter, total.view(-1), rows.view(-1), group=group), rows)
    parts = [(i, torch.empty_like(rows[0])) for i in range(group.size) if i != group.index]

    def add_up() -> Tensor:
        total = parts[0][1].add_(rows[group.index])
        for _, part in parts[1:]:
            total.add_(part)
        return total

    return Pending(add_up, _post([(i, rows[i]) for i, _ in parts], parts, group))


def all_reduce(x: Tensor, group: Group) -> Pending[Tensor]:
    """All-reduces: sums `x` over the ranks, in place."""
    if group.size == 1:
        return Pending(lambda: x)
    count("all_reduce", 2 * x.nbytes * (group.size - 1) // group.size)
    return Pending(lambda: x, _start(dist.all_reduce, x, group=group))


def all_to_all(flat: Tensor, sizes_out: list[int], sizes_in: list[int], group: Group) -> Pending[Tensor]:
    """Sends consecutive pieces of `flat` to the ranks in turn, and joins the pieces that arrive."""
    count("all_to_all", (sum(sizes_out) - sizes_out[group.index]) * flat.element_size())
    arrived, flat = flat.new_empty(sum(sizes_in)), flat.contiguous()
    works = _start(dist.all_to_all_single, arrived, flat, sizes_in, sizes_out, group=group)
    return Pending(lambda: arrived, works, flat)


def broadcast(x: Tensor, source: int, group: Group) -> Tensor:
    """Overwrites `x` with that of the group's member `source`."""
    if group.size > 1:
        count("broadcast", x.nbytes * (group.index == source))
        Pending(lambda: x, _start(dist.broadcast, x, group.ranks[source], group=group)).wait()
    return x
