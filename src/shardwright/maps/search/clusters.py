"""Groups operators into clusters, lists the ways to shard each cluster over the mesh, and prices them.

A map redistributes tensors only where they enter or leave a layer, which the traced graph shows by marker nodes. So all
the operators between two markers form a cluster, and are sharded together. A `Way` is one consistent choice of strategy
for each of a cluster's operators, on each mesh axis.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from itertools import product

import numpy as np
from torch.distributed.tensor import Partial, Replicate, Shard

from shardwright.maps.format import Placements
from shardwright.maps.moves import traffic, without_partials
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
    """Converts a tensor's state on each mesh axis into DTensor placements, for the tensor or for its gradient."""
    partial = SHARED if gradient else PARTIAL
    return tuple(Shard(s) if isinstance(s, int) else Partial() if s == partial else Replicate() for s in states)


@dataclass(frozen=True)
class Cost:
    """The predicted time, memory in bytes, and bytes sent by each kind of collective, on one rank."""

    seconds: float = 0.0
    memory: float = 0.0
    sent: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "Cost") -> "Cost":
        sent = self.sent + other.sent if self.sent and other.sent else self.sent or other.sent
        return Cost(self.seconds + other.seconds, self.memory + other.memory, sent)


class Prices:
    """The cost model: what an operator or a redistribution costs one rank, forward and backward together."""

    def __init__(self, grid: np.ndarray, hardware: Hardware) -> None:
        self.shape, self._hardware = grid.shape, hardware
        lines = (np.moveaxis(grid, axis, -1).reshape(-1, count).tolist() for axis, count in enumerate(grid.shape))
        self._links = [min(map(hardware.link, groups)) for groups in lines]
        self.moving = cache(self._moving)

    def shard_count(self, states: States) -> int:
        """Returns the number of shards that a tensor in these states is split into."""
        return math.prod(count for count, state in zip(self.shape, states, strict=True) if isinstance(state, int))

    def divides(self, node: Node, states: States) -> bool:
        """Whether these states split the node's tensor into equal shards."""
        return all(
            node.shape[d] % self.shard_count(tuple(s if s == d else WHOLE for s in states)) == 0
            for d in states
            if isinstance(d, int)
        )

    def _moving(self, size: int, needs_grad: bool, source: States, target: States) -> Cost:
        sends = list(traffic(size, placed(source), placed(target), self.shape))
        kept = size / self.shard_count(target) if sends else 0.0
        if needs_grad:
            sends += traffic(size, placed(target, gradient=True), without_partials(placed(source)), self.shape)
        seconds, sent = 0.0, Counter[str]()
        for axis, kind, count in sends:
            bandwidth, latency = self._links[axis]
            seconds += count / bandwidth + latency * (self.shape[axis] - 1) * (1 + (kind == "all_reduce"))
            sent[kind] += round(count)
        return Cost(seconds, kept, sent)

    def running(self, node: Node, makes: States) -> Cost:
        """Returns the cost of computing a node whose output has the states `makes`.

        The backward pass counts as twice the forward pass. Every output that is not a view counts as saved for it.
        """
        if node.kind in strategies.VIEWS or node.kind in MARKERS:
            return Cost()
        hardware, size = self._hardware, node.nbytes / self.shard_count(makes)
        splits = math.prod(count for count, state in zip(self.shape, makes, strict=True) if state != WHOLE)
        seconds = 2 * size / hardware.memory_bandwidth
        if work := strategies.flops(node):
            share = hardware.attention_share if "attention" in node.kind else hardware.matmul_share
            seconds = work / splits / (hardware.rate(node.value.element_size()) * share)
        return Cost(seconds * (3 if node.needs_grad else 1), size * node.needs_grad)


def makes(way: Way, node: Node) -> States:
    """Returns the states of a node's output under `way`, one for each mesh axis."""
    return tuple(axis[node].makes for axis in way)


def needs(way: Way, node: Node, operand: Node) -> States:
    """Returns the states that a node requires of one of its operands under `way`, one for each mesh axis."""
    return tuple(axis[node].needs.get(operand, WHOLE) for axis in way)


def group(nodes: list[Node]) -> list[list[Node]]:
    """Groups the graph's nodes into clusters.

    Nodes that are replicated under every map are left out: constants, and operators that have no sharding rule.
    """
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
    """Lists the ways to shard a cluster over the mesh that give equal shards."""
    one = _on_one_axis(members)

    def divides(way: Way) -> bool:
        return all(
            prices.divides(node, makes(way, node)) and all(prices.divides(x, needs(way, node, x)) for x in node.inputs)
            for node in members
        )

    return list(filter(divides, product(*(one if count > 1 else one[:1] for count in prices.shape))))


def own_cost(members: list[Node], way: Way, prices: Prices) -> Cost:
    """Returns a cluster's cost under `way`, without the redistributions that depend on another cluster's way."""
    inside, total = set(members), Cost()
    for node in members:
        if node.kind == "parameter":
            return Cost(memory=node.nbytes * (1 + node.needs_grad) / prices.shard_count(makes(way, node)))
        total += prices.running(node, makes(way, node))
        if node.kind in MARKERS:
            continue
        for x in node.inputs:
            source = makes(way, x) if x in inside else (WHOLE,) * len(way)
            if x.kind != "parameter" and not (node.kind == "linear" and x.kind == "enter"):
                total += prices.moving(x.nbytes, x.needs_grad, source, needs(way, node, x))
    return total
