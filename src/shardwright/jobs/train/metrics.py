"""Keeps a run's records and its page, and on request feeds TensorBoard and Weights & Biases. Rank 0 only."""

import re
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardwright.config.train import TrainOptions
from shardwright.errors import ShardwrightError, brief
from shardwright.jobs.answering.exam import Sample
from shardwright.jobs.report import page, records
from shardwright.jobs.report.records import METRICS, SAMPLES, About
from shardwright.jobs.train.state import TrainState

PAGE_SECONDS = 30.0


def verify(settings: TrainOptions) -> None:
    """Refuses `--tensorboard` or `--wandb` if that package is not installed."""
    for package in ("tensorboard", "wandb"):
        if getattr(settings, package) and find_spec(package) is None:
            raise ShardwrightError(f"--{package} needs that package; run pip install {package}")


class Metrics:
    """Writes each step's figures and samples to the run's folder, and to the trackers that were asked for."""

    def __init__(
        self, out: Path, settings: TrainOptions, run: TrainState, options: dict[str, Any], about: About
    ) -> None:
        """Rows past the run's step are of steps that it repeats."""
        self._out, self._about, start = out, about, run.step
        self._board: Any = None
        self._wandb: Any = None
        for file in [out / METRICS, *(file for file in [out / SAMPLES] if file.exists())]:
            records.keep_up_to(file, start or -1)
        if start:
            about.warnings[:] = dict.fromkeys([*About.read(out).warnings, *about.warnings])
        self._show()
        if settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            name = re.sub(r"[^\w -]", "_", settings.run_name or "")
            self._board = SummaryWriter(str(out / "tensorboard" / name), purge_step=start + 1 if start else 0)
        if settings.wandb:
            import wandb

            team, _, project = (settings.project or "").rpartition("/")
            names: Any = {"entity": team or None, "project": project or None, "name": settings.run_name}
            try:
                self._wandb = wandb.init(dir=out, id=run.run_id, resume="allow", config=options, **names)
            except wandb.Error as error:
                raise ShardwrightError(
                    f"Weights & Biases did not start ({brief(error)}); run `wandb login`, or set WANDB_MODE=offline"
                ) from None

    def _show(self) -> None:
        began = time.monotonic()
        self._about.write(self._out)
        page.refresh(self._out)
        self._due = time.monotonic() + max(PAGE_SECONDS, 200 * (time.monotonic() - began))

    def add(self, step: int, values: dict[str, float], samples: Sequence[Sample]) -> None:
        """Records one step. The page follows within a minute, unless the run is so long that writing it would show."""
        records.append(self._out / METRICS, step, [values])
        if samples:
            records.append(self._out / SAMPLES, step, list(map(asdict, samples)))
        if time.monotonic() > self._due:
            self._show()
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(name, value, step)
        if self._wandb:
            self._wandb.log(values, step=step)

    def close(self) -> None:
        from matplotlib.figure import Figure

        if self._board:
            self._board.close()
        if self._wandb:
            self._wandb.finish()
        with suppress(ShardwrightError):  # a full disk has been reported already
            self._show()
        figure, rows = Figure(figsize=(7, 4), layout="constrained"), list(records.rows(self._out / METRICS))
        axes = figure.subplots()
        name = "reward" if any("reward" in row for row in rows) else "loss"  # a policy gradient's loss says nothing
        for key, label, style in ((name, "training", "-"), (f"eval_{name}", "held out", "o-")):
            if points := [(row["step"], row[key]) for row in rows if key in row]:
                axes.plot(*zip(*points, strict=True), style, label=label)
                axes.legend()
        axes.set(xlabel="step", ylabel=name)
        with suppress(OSError):
            figure.savefig(self._out / "loss.png", dpi=120)
