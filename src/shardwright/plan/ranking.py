"""Orders all layouts and choices by the cost model, and takes in what rehearsals find."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from shardwright.config.layout import Layout
from shardwright.plan.choices import Candidate, Choice, Job
from shardwright.plan.cost import HEADROOM, MODEL_MARGIN, REHEARSAL_MARGIN, Costs
from shardwright.plan.shape import Shape
from shardwright.runtime.hardware import Hardware

At = tuple[int, int]  # a layout, and a choice
TOO_LARGE = 1e12  # added to the bytes of what does not fit, which then ranks after every time in seconds


class Ranking:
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
        # Among equals, the first choice is the plainest.
        self._scores = np.where(self.fits, self._seconds * (1 + 1e-6 * np.arange(len(choices))), size)
        self.rehearsed: dict[At, Candidate] = {}

    def best(self, count: int) -> list[At]:
        """The best choice for each of the best layouts."""
        return [
            (int(row), int(self._scores[row].argmin())) for row in self._scores.min(1).argsort(kind="stable")[:count]
        ]

    def smallest(self) -> At | None:
        """Of those that are thought to fit."""
        row, column = np.unravel_index(np.where(self.fits, self._costs.peak, np.inf).argmin(), self.fits.shape)
        return (int(row), int(column)) if self.fits.any() else None

    def candidate(self, at: At) -> Candidate:
        costs, layout, seconds = self._costs, self.layouts[at[0]], float(self._seconds[at])
        choice = replace(self._choices[at[1]], micro_batch_size=int(costs.rows[at]))
        memory = {kind: int(np.broadcast_to(sizes, self.fits.shape)[at]) for kind, sizes in costs.memory.items()}
        figures = bool(self.fits[at]), sum(memory.values()), memory, int(costs.host[at]), int(self._sent[at])
        rest = seconds, costs.job.batch_size * costs.job.length / seconds, False, self._command(layout, choice)
        return self.rehearsed.get(at) or Candidate(*vars(choice).values(), str(layout), *figures, *rest)  # type: ignore[call-arg, arg-type]

    def correct(self, at: At, found: Candidate) -> None:
        """Where the cost model fell short, it is taken to do so by as much for all that keep activations that way."""
        costs, self.rehearsed[at] = self._costs, found
        if self.fits[at] and not found.fits:
            alike = (costs.again == costs.again[0, at[1]]) & (costs.spills == costs.spills[0, at[1]])
            peaks = costs.peak * REHEARSAL_MARGIN * found.peak_memory_bytes / costs.peak[at]
            doubted = self.fits & alike & (peaks > HEADROOM * costs.hardware.memory)
            self.fits[doubted], self._scores[doubted] = False, TOO_LARGE + peaks[doubted]
        for where, tried in self.rehearsed.items():
            self.fits[where] = tried.fits
            self._scores[where] = self._seconds[where] if tried.fits else TOO_LARGE + tried.peak_memory_bytes

    def settle(self) -> None:
        """What has not been rehearsed fits only with room for the worst error that was seen, or else that is known."""
        costs, activations = self._costs, np.broadcast_to(self._costs.memory["activations"], self.fits.shape)
        seen = [
            (x.peak_memory_bytes - costs.peak[at]) / activations[at] for at, x in self.rehearsed.items() if x.confirmed
        ]
        peaks = REHEARSAL_MARGIN * (costs.peak + activations * (max(*seen, 0) + 0.15 if seen else MODEL_MARGIN - 1))
        doubted = self.fits & (peaks > HEADROOM * costs.hardware.memory)
        for at in self.rehearsed:
            doubted[at] = False
        self.fits[doubted], self._scores[doubted] = False, TOO_LARGE + costs.peak[doubted]
