"""Searches for a module's fastest sharding map."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import nn

from shardwright.errors import ShardwrightError
from shardwright.maps.format import Placements, ShardingMap, grid_of, matching
from shardwright.maps.search import clusters, graph
from shardwright.maps.search.clusters import MARKERS, Cost, Prices, States, Way, makes, needs, placed
from shardwright.maps.search.graph import Node
from shardwright.maps.search.program import Program
from shardwright.maps.search.strategies import SHARED, WHOLE
from shardwright.runtime.hardware import Hardware
from shardwright.runtime.progress import announced, size_text

FORBIDDEN = Cost(math.inf)


def _patterns(module: nn.Module) -> Callable[[str], str]:
    """Returns a function that turns a name into a pattern, with `*` for its index in a list of identical blocks."""
    stacks = [
        f"{name}.".lstrip(".")
        for name, part in module.named_modules()
        if isinstance(part, nn.ModuleList | nn.Sequential)
        and len({type(block) for block in part}) == 1
        and any(True for _ in part[0].children())
    ]

    def pattern(name: str) -> str:
        for stack in (stack for stack in stacks if name.startswith(stack)):
            return f"{stack}*.{name[len(stack) :].partition('.')[2]}"
        return name

    return pattern


class Search:
    """Builds the integer program for a traced module, and converts a solution into a sharding map.

    Matching clusters in repeated blocks share one variable, so they are sharded alike.
    """

    def __init__(self, module: nn.Module, inputs: Any, grid: np.ndarray, hardware: Hardware) -> None:
        self.nodes, self.prices, self.pattern = graph.trace(module, inputs), Prices(grid, hardware), _patterns(module)
        self._whole: States = (WHOLE,) * grid.ndim
        self._variable: dict[Node, int] = {}
        self._twin: dict[Node, Node] = {}  # in the first cluster of its variable
        self.ways: list[list[Way]] = []
        self._own: list[list[Cost]] = []
        self._pairs: list[tuple[int, int, list[list[Cost]]]] = []
        self._fixed = Cost()
        self._add_clusters()
        known: dict[object, list[list[Cost]]] = {}
        for source, node, price in self._edges():
            if source not in self._variable and node not in self._variable:
                self._fixed += price(None, None)
                continue
            a, b = (self._variable.get(x) for x in (source, node))
            key = self._twin.get(source), self._twin.get(node), source.nbytes, source.needs_grad, price.__name__
            if key not in known:
                sides = ([None] if v is None else self.ways[v] for v in (a, b))
                firsts, seconds = sides
                known[key] = [[price(x, y) for y in seconds] for x in firsts]  # type: ignore[arg-type]
            if a is not None and b is not None:
                self._pairs.append((a, b, known[key]))
            else:
                only = a if b is None else b
                assert only is not None
                self._own[only] = [x + y for x, y in zip(self._own[only], sum(known[key], []), strict=True)]  # noqa: RUF017

    def _add_clusters(self) -> None:
        firsts: dict[object, tuple[int, list[Node], list[Cost]]] = {}
        for members in clusters.group(self.nodes):
            index = {node: i for i, node in enumerate(members)}
            key = tuple(
                (
                    n.kind,
                    n.shape,
                    n.needs_grad,
                    *map(self.pattern, n.names),
                    *((index.get(x), x.nbytes, x.needs_grad) for x in n.inputs),
                )
                for n in members
            )
            if key not in firsts:
                self.ways.append(clusters.ways(members, self.prices))
                self._own.append([Cost()] * len(self.ways[-1]))
                firsts[key] = (
                    len(self.ways) - 1,
                    members,
                    [clusters.own_cost(members, way, self.prices) for way in self.ways[-1]],
                )
            variable, twins, costs = firsts[key]
            self._own[variable] = [a + b for a, b in zip(self._own[variable], costs, strict=True)]
            self._variable |= dict.fromkeys(members, variable)
            self._twin |= dict(zip(members, twins, strict=True))

    def _makes(self, way: Way | None, node: Node) -> States:
        return self._whole if way is None else makes(way, self._twin[node])

    def _edges(self) -> Iterator[tuple[Node, Node, Callable[[Any, Any], Cost]]]:
        """Yields (source, node, price) for each cost that depends on the ways of two clusters."""
        marked: dict[tuple[str, str], Node] = {}
        for node in self.nodes:
            for position, x in enumerate(node.inputs):

                def moved(a: Way | None, b: Way | None, x: Node = x, node: Node = node) -> Cost:
                    return self.prices.moving(x.nbytes, x.needs_grad, self._makes(a, x), self._makes(b, node))

                def fetched(a: Way, b: Way, x: Node = x, node: Node = node, position: int = position) -> Cost:
                    """A layer works as its weight is stored, or gathers it if its input is sharded."""
                    stored, used = self._makes(a, x), needs(b, self._twin[node], self._twin[node].inputs[position])
                    gathers = node.kind in ("linear", "embedding")
                    if all(
                        s == u or (u == SHARED and (gathers or s == WHOLE)) for s, u in zip(stored, used, strict=True)
                    ):
                        return self.prices.moving(x.nbytes, x.needs_grad, stored, used)
                    return FORBIDDEN

                def kept_whole(a: Way, _: None, x: Node = x) -> Cost:
                    return Cost() if self._makes(a, x) == self._whole else FORBIDDEN

                if x.kind == "parameter" and node.kind not in MARKERS:
                    yield x, node, fetched if node in self._variable else kept_whole
                elif node.kind in MARKERS or (node not in self._variable and x in self._variable):
                    yield x, node, moved
            if node.kind not in MARKERS:
                continue
            for name in node.names:
                first = marked.setdefault((node.kind, name), node)

                def alike(a: Way, b: Way, first: Node = first, node: Node = node) -> Cost:
                    """A module that is called twice has one entry in the map."""
                    return Cost() if placed(self._makes(a, first)) == placed(self._makes(b, node)) else FORBIDDEN

                if first is not node:
                    yield first, node, alike
            if node not in self._variable and node.kind not in ("input", "output") and node.needs_grad:
                self._fixed += self.prices.running(node, self._whole)

    def program(self) -> Program:
        """Returns the integer program over the clusters' ways."""

        def numbers(costs: list[Cost]) -> np.ndarray:
            return np.array([(cost.seconds, cost.memory) for cost in costs])

        found, matrices = Program([numbers(costs) for costs in self._own]), {}
        found.own[0] = found.own[0] + numbers([self._fixed])
        for a, b, costs in self._pairs:
            if id(costs) not in matrices:
                matrices[id(costs)] = np.stack([numbers(row) for row in costs])
            found.add_pair(a, b, matrices[id(costs)])
        return found

    def cost(self, chosen: list[int]) -> Cost:
        """Returns the predicted cost of a solution, which has one way for each variable."""
        own = [costs[way] for costs, way in zip(self._own, chosen, strict=True)]
        return sum(own + [costs[chosen[a]][chosen[b]] for a, b, costs in self._pairs], self._fixed)

    def map(self, chosen: list[int], module: nn.Module) -> ShardingMap:
        """Converts a solution into a map. Only sharded parameters and redistributed tensors get an entry."""

        def state(node: Node) -> Placements:
            variable = self._variable.get(node)
            return placed(self._makes(None if variable is None else self.ways[variable][chosen[variable]], node))

        entries: dict[str, dict[str, Placements]] = defaultdict(dict)
        said: dict[str, set[str]] = defaultdict(set)
        for node in (node for node in self.nodes if node.names):
            entries[node.kind] |= dict.fromkeys(node.names, state(node))
            if state(node) != (state(node.inputs[0]) if node.inputs else placed(self._whole)):
                said[node.kind].update(node.names)
        modules = [name for name, _ in module.named_modules()]
        everything = {
            "parameter": [name for name, _ in module.named_parameters(remove_duplicate=False)],
            "enter": modules,
            "leave": modules,
        }
        sections = []
        for kind, names in everything.items():
            section, patterns = {}, dict.fromkeys(self.pattern(name) for name in entries[kind] if name in said[kind])
            for pattern in patterns:
                values = {name: entries[kind].get(name) for name in matching(pattern, names)}
                if len(set(values.values())) == 1:
                    section[pattern] = values.popitem()[1]
                else:
                    section |= {name: value for name, value in values.items() if name in said[kind]}
            sections.append(section)
        return ShardingMap(*sections)


@announced("searching for a map")
def autoshard(module: nn.Module, inputs: Any, mesh: Any, hardware: Hardware, time_limit: float) -> ShardingMap:
    """Returns the sharding map with the least predicted step time that fits the hardware's memory."""
    began, grid = time.perf_counter(), grid_of(mesh)
    if grid.ndim > 2:
        raise ShardwrightError(f"the mesh has {grid.ndim} axes; autoshard takes one or two")
    if not time_limit > 0:
        raise ShardwrightError(f"the time limit is {time_limit}; give a number of seconds above zero")
    if not any(True for _ in module.parameters()):
        raise ShardwrightError(f"{type(module).__name__} has no parameters to shard")
    search = Search(module, inputs, grid, hardware)
    program = search.program()
    found = program.solve(hardware.memory, time_limit)
    if found is None:
        smallest = program.solve(math.inf, time_limit, least=1)
        least = None if smallest is None else program.total(smallest[0])[1]
        if least is None or least <= hardware.memory:
            raise ShardwrightError(f"no map was found in {time_limit:g} seconds; raise the time limit")
        raise ShardwrightError(
            f"no map fits {size_text(hardware.memory)} a rank, and the smallest needs {size_text(least)}; "
            f"use more ranks, more memory or smaller inputs"
        )
    result, cost = search.map(found[0], module), search.cost(found[0])
    result.mesh = grid.tolist()
    result.prediction = {
        "hardware": hardware.name,
        "seconds_per_step": cost.seconds,
        "peak_memory_bytes": round(cost.memory),
        "bytes_sent": dict(cost.sent),
        "optimality_gap": found[1],
        "search_seconds": time.perf_counter() - began,
    }
    return result
