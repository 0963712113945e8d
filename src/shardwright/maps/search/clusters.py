"""Groups the operators between markers, and lists and prices each group's ways to run on the mesh.

A map moves tensors only into and out of layers. So all the operators between two such places take one way together.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from itertools import product

import numpy as np
from torch.distributed.tensor import Partial, Replicate, Shard

from shardwright.maps.format import Placements
from shardwright.maps.moves import settled, traffic
from shardwright.maps.search import strategies
from shardwright.maps.search.graph import Node
from shardwright.maps.search.strategies import PARTIAL, SHARED, WHOLE, State, Strategy
from shardwright.runtime.hardware import Hardware

MOST_WAYS = 64  # on one axis, while a cluster is searched
MARKERS = ("enter", "leave")
States = tuple[State, ...]  # on each axis
Way = tuple[dict[Node, Strategy], ...]  # on each axis


@cache
def placed(states: States, gradient: bool = False) -> Placements:
    partial = SHARED if gradient else PARTIAL
    return tuple(Shard(s) if isinstance(s, int) else Partial() if s == partial else Replicate() for s in states)


@dataclass(frozen=True)
class Cost:
    seconds: float = 0.0
    memory: float = 0.0
    sent: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Cost") -> "Cost":
        sent = self.sent + other.sent if self.sent and other.sent else self.sent or other.sent
        return Cost(self.seconds + other.seconds, self.memory + other.memory, sent)


class Prices:
    """Of a forward and a backward, on a rank."""

    def __init__(self, grid: np.ndarray, hardware: Hardware) -> None:
        self.shape, self._hardware = grid.shape, hardware
        lines = (np.moveaxis(grid, axis, -1).reshape(-1, count).tolist() for axis, count in enumerate(grid.shape))
        self._links = [min(map(hardware.link, groups)) for groups in lines]
        self.moving = cache(self._moving)

    def ways(self, states: States) -> int:
        return math.prod(count for count, state in zip(self.shape, states, strict=True) if isinstance(state, int))

    def divides(self, node: Node, states: States) -> bool:
        return all(
            node.shape[d] % self.ways(tuple(s if s == d else WHOLE for s in states)) == 0
            for d in states
            if isinstance(d, int)
        )

    def _moving(self, size: int, needs_grad: bool, source: States, target: States) -> Cost:
        sends = list(traffic(size, placed(source), placed(target), self.shape))
        kept = size / self.ways(target) if sends else 0.0
        if needs_grad:
            sends += traffic(size, placed(target, gradient=True), settled(placed(source)), self.shape)
        seconds, sent = 0.0, Counter[str]()
        for axis, kind, count in sends:
            bandwidth, latency = self._links[axis]
            seconds += count / bandwidth + latency * (self.shape[axis] - 1) * (1 + (kind == "all_reduce"))
            sent[kind] += round(count)
        return Cost(seconds, kept, sent)

    def running(self, node: Node, makes: States) -> Cost:
        """A backward is twice a forward. Every result but a view's counts as kept for it."""
        if node.kind in strategies.VIEWS or node.kind in MARKERS:
            return Cost()
        hardware, size = self._hardware, node.nbytes / self.ways(makes)
        splits = math.prod(count for count, state in zip(self.shape, makes, strict=True) if state != WHOLE)
        seconds = 2 * size / hardware.memory_bandwidth
        if work := strategies.flops(node):
            share = hardware.attention_share if "attention" in node.kind else hardware.matmul_share
            seconds = work / splits / (hardware.rate(node.value.element_size()) * share)
        return Cost(seconds * (3 if node.needs_grad else 1), size * node.needs_grad)


def makes(way: Way, node: Node) -> States:
    return tuple(axis[node].makes for axis in way)


def needs(way: Way, node: Node, operand: Node) -> States:
    return tuple(axis[node].needs.get(operand, WHOLE) for axis in way)


def group(nodes: list[Node]) -> list[list[Node]]:
    """Leaves out what is whole under any map: constants, and the results of operators that we have no rule for."""
    home: dict[Node, list[Node]] = {}
    for node in nodes:
        feeding = [x for x in node.inputs if x in home and x.kind != "parameter"]
        if node.kind in ("parameter", *MARKERS):
            home[node] = [node]
        elif feeding and strategies.is_known(node):
            merged, *others = sorted({id(home[x]): home[x] for x in feeding}.values(), key=len, reverse=True)
            for member in [*(member for other in others for member in other), node]:
                merged.append(member)
                home[member] = merged
    groups = defaultdict(list)
    for node in filter(home.__contains__, nodes):
        groups[id(home[node])].append(node)
    return list(groups.values())


def _on_one_axis(members: list[Node]) -> list[dict[Node, Strategy]]:
    inside = set(members)
    if members[0].kind == "parameter":
        return [{members[0]: Strategy({}, state)} for state in (WHOLE, *range(len(members[0].shape)))]
    found: list[dict[Node, Strategy]] = [{}]
    # A marker can make anything, so it waits for the first operator that reads it.
    order = [n for n in members if n.kind not in MARKERS] or members
    for node in order:
        extended = []
        for chosen, strategy in product(found, list(strategies.of(node))):
            more, fits = {node: strategy}, strategy.makes == WHOLE or node.kind in (*MARKERS, "embedding")
            sources = [] if node.kind in MARKERS else [x for x in node.inputs if x in inside]
            for x in sources:
                need = strategy.needs.get(x, WHOLE)
                if need == SHARED and not (node.kind == "linear" and x.kind == "enter"):
                    need, fits = WHOLE, fits and node.kind != "linear"
                fits |= need != WHOLE  # sharding starts at markers alone
                if x in chosen and chosen[x].makes != need:
                    break
                more[x] = chosen.get(x) or Strategy({}, need)
            else:
                if fits:
                    extended.append(chosen | more)
        found = extended[:MOST_WAYS]
    return [way for way in found if len(members) > 1 or way[members[0]].makes != SHARED]


def ways(members: list[Node], prices: Prices) -> list[Way]:
    one = _on_one_axis(members)

    def divides(way: Way) -> bool:
        return all(
            prices.divides(node, makes(way, node)) and all(prices.divides(x, needs(way, node, x)) for x in node.inputs)
            for node in members
        )

    return list(filter(divides, product(*(one if count > 1 else one[:1] for count in prices.shape))))


def own_cost(members: list[Node], way: Way, prices: Prices) -> Cost:
    """All but what depends on another cluster's way."""
    inside, total = set(members), Cost()
    for node in members:
        if node.kind == "parameter":
            return Cost(memory=node.nbytes * (1 + node.needs_grad) / prices.ways(makes(way, node)))
        total += prices.running(node, makes(way, node))
        if node.kind in MARKERS:
            continue
        for x in node.inputs:
            source = makes(way, x) if x in inside else (WHOLE,) * len(way)
            if x.kind != "parameter" and not (node.kind == "linear" and x.kind == "enter"):
                total += prices.moving(x.nbytes, x.needs_grad, source, needs(way, node, x))
    return total
