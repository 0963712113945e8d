"""Ranks all layouts and memory options by the cost model, and corrects the ranking with the results of dry runs."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from shardwright.config.layout import Layout
from shardwright.plan.choices import Candidate, Choice, Job
from shardwright.plan.cost import DRY_RUN_MARGIN, HEADROOM, MODEL_MARGIN, Costs
from shardwright.plan.shape import Shape
from shardwright.runtime.hardware import Hardware

At = tuple[int, int]  # the index of a layout, and of a choice
TOO_LARGE = 1e12  # added to the bytes of what does not fit, which then ranks after every time in seconds


class Ranking:
    """Scores every pair of a layout and a `Choice`: by step time if it fits in memory, and after those by size."""

    def __init__(
        self,
        shape: Shape,
        job: Job,
        hardware: Hardware,
        layouts: list[Layout],
        choices: list[Choice],
        command: Callable[[Layout, Choice], str],
    ) -> None:
        self.layouts, self._choices, self._command = layouts, choices, command
        self._costs = costs = Costs(shape, job, hardware, layouts, choices)
        (self._seconds, self._sent), self.fits = costs.speed(), costs.fits & costs.valid
        size = TOO_LARGE + np.where(costs.valid, costs.peak + costs.host / 1e3, np.inf)
        # Ties go to the earlier choice, which is the simpler one.
        self._scores = np.where(self.fits, self._seconds * (1 + 1e-6 * np.arange(len(choices))), size)
        self.dry_runs: dict[At, Candidate] = {}

    def best(self, count: int) -> list[At]:
        """Returns the best `count` layouts in order, each with its best choice."""
        return [
            (int(row), int(self._scores[row].argmin())) for row in self._scores.min(1).argsort(kind="stable")[:count]
        ]

    def smallest(self) -> At | None:
        """Returns the pair with the least peak memory among those that are predicted to fit, if there is one."""
        row, column = np.unravel_index(np.where(self.fits, self._costs.peak, np.inf).argmin(), self.fits.shape)
        return (int(row), int(column)) if self.fits.any() else None

    def candidate(self, at: At) -> Candidate:
        """Returns a pair's figures: from its dry run if it had one, and otherwise from the cost model."""
        costs, layout, seconds = self._costs, self.layouts[at[0]], float(self._seconds[at])
        choice = replace(self._choices[at[1]], micro_batch_size=int(costs.rows[at]))
        memory = {kind: int(np.broadcast_to(sizes, self.fits.shape)[at]) for kind, sizes in costs.memory.items()}
        return self.dry_runs.get(at) or Candidate(
            **vars(choice),
            layout=str(layout),
            fits=bool(self.fits[at]),
            peak_memory_bytes=sum(memory.values()),
            memory=memory,
            host_memory_bytes=int(costs.host[at]),
            bytes_sent=int(self._sent[at]),
            seconds_per_step=seconds,
            tokens_per_second=costs.job.batch_size * costs.job.length / seconds,
            confirmed=False,
            command=self._command(layout, choice),
        )

    def record_dry_run(self, at: At, found: Candidate) -> None:
        """Updates the ranking with the result of a dry run.

        If the pair was predicted to fit and does not, the cost model is assumed to underestimate by the same factor for
        all pairs with the same checkpointing and activation offload.
        """
        costs, self.dry_runs[at] = self._costs, found
        if self.fits[at] and not found.fits:
            alike = (costs.again == costs.again[0, at[1]]) & (costs.spills == costs.spills[0, at[1]])
            peaks = costs.peak * DRY_RUN_MARGIN * found.peak_memory_bytes / costs.peak[at]
            too_tight = self.fits & alike & (peaks > HEADROOM * costs.hardware.memory)
            self.fits[too_tight], self._scores[too_tight] = False, TOO_LARGE + peaks[too_tight]
        for where, tried in self.dry_runs.items():
            self.fits[where] = tried.fits
            self._scores[where] = self._seconds[where] if tried.fits else TOO_LARGE + tried.peak_memory_bytes

    def add_safety_margin(self) -> None:
        """Marks the pairs that had no dry run as too large, unless they fit with a margin on their activations.

        The margin is 15% plus the worst underestimate that a dry run found. With no dry run, it is MODEL_MARGIN.
        """
        costs, activations = self._costs, np.broadcast_to(self._costs.memory["activations"], self.fits.shape)
        seen = [
            (x.peak_memory_bytes - costs.peak[at]) / activations[at] for at, x in self.dry_runs.items() if x.confirmed
        ]
        peaks = DRY_RUN_MARGIN * (costs.peak + activations * (max(*seen, 0) + 0.15 if seen else MODEL_MARGIN - 1))
        too_tight = self.fits & (peaks > HEADROOM * costs.hardware.memory)
        for at in self.dry_runs:
            too_tight[at] = False
        self.fits[too_tight], self._scores[too_tight] = False, TOO_LARGE + costs.peak[too_tight]
