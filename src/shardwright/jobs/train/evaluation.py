"""Judges a run on its held-out sets, and knows which step was the best."""

import difflib
import math

from shardwright.config.train import TrainOptions
from shardwright.data import corpus
from shardwright.data.source import name_of
from shardwright.errors import ShardwrightError, some
from shardwright.jobs import held_out
from shardwright.jobs.answering.exam import Exam, Sample
from shardwright.jobs.train.objectives import Figures, Task
from shardwright.jobs.train.reading import Data
from shardwright.jobs.train.state import TrainState
from shardwright.runtime.logs import log
from shardwright.runtime.progress import announced

LESS_IS_BETTER = ("loss", "cross_entropy", "mean_absolute_error", "cut_off", "failed_tool_calls", "rejected_reward")
SHOWN = 3  # of each set's samples, in the log


class Evaluation:
    """A run's evaluations. All ranks make one, and call it together."""

    def __init__(self, data: Data, exam: Exam, settings: TrainOptions, state: TrainState) -> None:
        self._sets, self._exam, self._settings, self._state = data.sets, exam, settings, state
        self.figures: dict[int, Figures] = {}  # by step
        way, _, name = (settings.best_by or "loss").partition(":")
        self.name = name if way in ("min", "max") else settings.best_by or "loss"
        is_least = way == "min" or (way != "max" and self.name.rpartition("/")[2] in LESS_IS_BETTER)
        self._sign = 1 if is_least else -1
        self._overlaps = [held_out.Overlap(name_of(given), one) for given, one in data.sets.values()]
        for overlap in self._overlaps:
            overlap.add(data.trained)
            for stream, _ in corpus.streams_of(data.trained).values():
                stream.on_block.append(overlap.add)

    @announced("scoring the held-out data")
    def run(self, task: Task) -> tuple[Figures, list[Sample], bool]:
        """Returns the model's figures and samples, and whether it is the best so far."""
        state, totals, samples = self._state, {}, list[Sample]()
        for stem, (_, data) in self._sets.items():
            totals[stem] = task.summed(data, held_out.indices_of(data))
            scores, own = self._exam.sit(task.state, stem, task.answered(data))
            totals[stem], samples = totals[stem] + scores, samples + own
        self.figures[state.step] = figures = held_out.figures_of(totals)
        others = "".join(f", {name.replace('_', ' ')} {x:.4f}" for name, x in figures.items() if name != "loss")
        log.info(f"step {state.step}: the held-out loss is {figures['loss']:.4f}{others}")
        for stem in self._sets:
            for sample in [sample for sample in samples if sample.set == stem][:SHOWN]:
                log.info(f"  {sample}")
        if not state.step:
            state.first_eval_loss = figures["loss"]
        return figures, samples, self._is_best(figures)

    def _is_best(self, figures: Figures) -> bool:
        state = self._state
        if not (self._settings.keep_best or self._settings.patience):
            return False
        if self.name not in figures and state.best_eval_loss is None:
            close = difflib.get_close_matches(self.name, figures, 1)
            advice = f"did you mean {close[0]}?" if close else f"use one of {some(figures, 20)}"
            raise ShardwrightError(f"--best-by is {self.name!r}, which is not one of the run's figures; {advice}")
        value = self._sign * figures.get(self.name, math.nan)
        value = math.inf if math.isnan(value) else value
        if is_best := state.best_eval_loss is None or value < state.best_eval_loss:
            state.stale_evals = 0
        else:
            state.stale_evals += 1
        self._value = value
        return is_best

    def note_best(self) -> None:
        """Records the step that was just evaluated as the best, once its model is safe."""
        self._state.best_eval_loss, self._state.best_step = self._value, self._state.step

    @property
    def is_out_of_patience(self) -> bool:
        return self._state.stale_evals >= (self._settings.patience or math.inf)

    def conclude(self) -> None:
        """Warns of what only the end of the run shows."""
        for overlap in self._overlaps:
            overlap.warn()
        first, last = self._state.first_eval_loss, self.figures.get(self._state.step, {}).get("loss")
        if first is not None and last is not None and not last <= first:
            advice = "" if self._settings.keep_best else ", or pass --keep-best with --eval-every"
            log.warning(
                f"the held-out loss ended at {last:.4f}, above the {first:.4f} at which it began; lower "
                f"--learning-rate, or train for fewer steps{advice}"
            )
