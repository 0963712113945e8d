"""The integer linear program that picks one way to shard each cluster, for the least time within a memory limit."""

from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array


@dataclass
class Program:
    """The costs of the choices: `own` for each cluster's ways, and `pairs` for two clusters' ways together.

    Each array's last dim is (seconds, bytes). Infinite seconds forbid a combination. It knows nothing of the model.
    """

    own: list[np.ndarray] = field(default_factory=list)  # (ways, 2)
    pairs: dict[tuple[int, int], np.ndarray] = field(default_factory=dict)  # (ways, ways, 2)

    def add_pair(self, a: int, b: int, costs: np.ndarray) -> None:
        """Adds costs that depend on the ways of both cluster `a` and cluster `b`."""
        if a == b:
            self.own[a] = self.own[a] + costs.diagonal().T
        else:
            self.pairs[a, b] = self.pairs.get((a, b), 0) + costs

    def total(self, chosen: list[int]) -> np.ndarray:
        """Returns the (seconds, bytes) of a solution, which has one way for each cluster."""
        parts = [costs[way] for costs, way in zip(self.own, chosen, strict=True)]
        return np.sum(parts + [costs[chosen[a], chosen[b]] for (a, b), costs in self.pairs.items()], 0)

    def solve(self, memory: float, seconds: float, least: int = 0) -> tuple[list[int], float] | None:
        """Returns the best way for each cluster and the optimality gap, or None if no solution was found.

        It minimizes time, or with `least=1` memory. `memory` limits the bytes, and `seconds` the solver's own time. To
        keep the program linear, a pair of clusters has a variable for each combination of their ways. Summed over the
        ways of either cluster, those must equal the other cluster's choice.
        """
        blocks = [*self.own, *(costs.reshape(-1, 2) for costs in self.pairs.values())]
        starts, costs = np.cumsum([0, *map(len, blocks)]), np.concatenate(blocks)
        rows: list[tuple[np.ndarray, int | None]] = [
            (starts[i] + np.arange(len(c)), None) for i, c in enumerate(self.own)
        ]
        for start, ((a, b), matrix) in zip(starts[len(self.own) :], self.pairs.items(), strict=False):
            grid = start + np.arange(matrix[..., 0].size).reshape(matrix.shape[:2])
            rows += [
                (line, starts[side] + way) for side, lines in ((a, grid), (b, grid.T)) for way, line in enumerate(lines)
            ]
        entries = [(1, row, column) for row, (line, _) in enumerate(rows) for column in line]
        entries += [(-1, row, column) for row, (_, column) in enumerate(rows) if column is not None]
        values, *places = zip(*entries, strict=True)
        sums = [int(column is None) for _, column in rows]
        allowed = np.isfinite(costs[:, 0])
        costs = np.where(allowed[:, None], costs, 0)
        constraints = [LinearConstraint(coo_array((values, places), (len(rows), len(costs))), sums, sums)]
        if np.isfinite(memory):
            constraints.append(LinearConstraint(costs[:, 1] / memory * 1e3, 0, 1e3))
        # Scaled by a cost that no answer is below, since the solver's tolerances are absolute.
        floor = sum(float(block[np.isfinite(block[:, 0]), least].min(initial=np.inf)) for block in blocks) or 1.0
        result = milp(
            costs[:, least] / floor * 1e3,
            constraints=constraints,
            integrality=np.arange(len(costs)) < starts[len(self.own)],
            bounds=Bounds(0, allowed),
            options={"time_limit": seconds, "mip_rel_gap": 1e-6},
        )
        if result.x is None:
            return None
        return [int(result.x[starts[i] : starts[i + 1]].argmax()) for i in range(len(self.own))], float(
            result.mip_gap or 0
        )
