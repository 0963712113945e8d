"""The prompts of a call as a tree of shared prefixes, whose leaves are the samples.

A prompt's last token belongs to its samples, each of which begins by decoding it. So only decoding needs logits, and a
sample can begin, or begin again, whenever there is room.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np

from shardwright.generate.requests import Completion, Request

SHORTEST_SHARED = 16  # tokens. Fewer are not worth the page that they would leave part full


@dataclass(eq=False, slots=True)
class Node:
    """Consecutive tokens, which all the samples below have at these positions."""

    parent: "Node | None"
    start: int
    given: np.ndarray
    unfinished: int = 0  # samples, of itself or below it
    users: int = 0  # those of them that are running
    read: int = 0  # tokens whose forward has been issued
    slot: int = 0  # of its recurrent state and its row of the block table; 0 while it has none
    pages: list[int] = field(default_factory=list)
    routes: np.ndarray | None = None  # (most, routers, K), if its experts are recorded
    axes: np.ndarray | None = None  # those of a request below it

    def path(self) -> list["Node"]:
        """Returns its ancestors, from the root, and itself."""
        found = [self]
        while (parent := found[-1].parent) is not None:
            found.append(parent)
        return found[::-1]

    @property
    def prefilled(self) -> int:
        """How many of its tokens are read in chunks."""
        return len(self.given)

    @property
    def most(self) -> int:
        """How many tokens it may come to hold."""
        return len(self.given)

    def positions(self, part: range, count: int) -> np.ndarray:
        """Returns the positions (count, len(part)) of some of its tokens, along so many axes."""
        places = np.arange(self.start + part.start, self.start + part.stop)
        if self.axes is None:
            return np.broadcast_to(places, (count, len(places)))
        known = places.clip(max=self.axes.shape[1] - 1)  # a prompt ends in text, from which its answer counts on
        return self.axes[:, known] + places - known

    def tokens(self) -> np.ndarray:
        """Returns those that the host knows."""
        return self.given


@dataclass(eq=False, slots=True, kw_only=True)
class Sample(Node):
    """The end of a prompt, and an answer to it."""

    request: Request
    completion: Completion = field(default_factory=Completion)
    issued: int = 0  # decoding steps. Their tokens reach the host later
    ready: int = 0  # the first tick at which its newest token is on this rank's device
    is_fed: bool = False  # that token is in its slot there

    @property
    def prefilled(self) -> int:
        return len(self.given) + self.issued - 1

    @property
    def most(self) -> int:
        return len(self.given) + self.request.limit - 1

    def tokens(self) -> np.ndarray:
        return np.concatenate([self.given, np.array(self.completion.token_ids, np.int32)])


def samples(requests: Sequence[Request], shortest: int = SHORTEST_SHARED) -> list[Sample]:
    """Returns a leaf for each request. Those under one node follow each other, and long answers come first."""
    bodies = {id(request.prompt): request.prompt[:-1].tobytes() for request in requests}
    ordered = sorted(requests, key=lambda request: bodies[id(request.prompt)])
    found: list[Sample] = []
    waiting: list[tuple[Node | None, list[Request]]] = [(None, ordered)] if ordered else []
    while waiting:
        parent, alike = waiting.pop()
        start = 0 if parent is None else parent.start + len(parent.given)
        first, last = alike[0].prompt[:-1], alike[-1].prompt[:-1]
        differ = np.flatnonzero(first[: len(last)] != last[: len(first)])
        common = int(differ[0]) if len(differ) else min(len(first), len(last))
        if len(alike) > 1 and common - start >= shortest:
            parent, start = Node(parent, start, first[start:common], len(alike), axes=alike[0].axes), common
        if common == len(last):  # so all are equal
            alike = sorted(alike, key=_urgency)
            found += [Sample(parent, start, one.prompt[start:], 1, axes=one.axes, request=one) for one in alike]
        else:
            branches = sorted(_branches(alike, common), key=lambda branch: min(map(_urgency, branch)), reverse=True)
            waiting += [(parent, branch) for branch in branches]
    return found


def _urgency(request: Request) -> tuple[int, ...]:
    return -request.limit, request.index, request.number


def _branches(ordered: list[Request], position: int) -> Iterator[list[Request]]:
    for _, branch in groupby(ordered, lambda request: request.prompt[:-1][position : position + 1].tobytes()):
        yield list(branch)
