"""A run's figures: a JSONL file, a plot of the loss, and on request TensorBoard and Weights & Biases. Rank 0 only."""

import json
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardwright.config.train import TrainOptions
from shardwright.errors import ShardwrightError, brief
from shardwright.runtime import durable, output


def verify(settings: TrainOptions) -> None:
    """Refuses `--tensorboard` or `--wandb` if that package is not installed."""
    for package in ("tensorboard", "wandb"):
        if getattr(settings, package) and find_spec(package) is None:
            raise ShardwrightError(f"--{package} needs that package; run pip install {package}")


class Metrics:
    """Writes each step's figures to `metrics.jsonl`, and to the trackers that were asked for."""

    def __init__(self, out: Path, settings: TrainOptions, start: int, run_id: str, options: dict[str, Any]) -> None:
        """Rows past `start` are of steps that a resumed run repeats."""
        self._file = out / "metrics.jsonl"
        self._board: Any = None
        self._wandb: Any = None
        with output.explained(self._file):
            kept = [row for row in self._rows() if row["step"] <= start] if start else []
            durable.replace_text(self._file, "".join(json.dumps(row) + "\n" for row in kept))
        if settings.tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(out / "tensorboard"), purge_step=start + 1 if start else 0)
        if settings.wandb:
            import wandb

            try:
                self._wandb = wandb.init(dir=out, id=run_id, resume="allow", config=options)
            except wandb.Error as error:
                raise ShardwrightError(
                    f"Weights & Biases did not start ({brief(error)}); run `wandb login`, or set WANDB_MODE=offline"
                ) from None

    def _rows(self) -> list[dict[str, Any]]:
        rows = []
        with suppress(FileNotFoundError, ValueError), self._file.open() as lines:  # a kill can cut the last line short
            for line in lines:
                rows.append(json.loads(line))
        return rows

    def add(self, step: int, values: dict[str, float]) -> None:
        with output.explained(self._file), self._file.open("a") as file:
            file.write(json.dumps({"step": step} | values) + "\n")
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
        figure, rows = Figure(figsize=(7, 4), layout="constrained"), self._rows()
        axes = figure.subplots()
        name = "reward" if any("reward" in row for row in rows) else "loss"  # a policy gradient's loss says nothing
        for key, label, style in ((name, "training", "-"), (f"eval_{name}", "held out", "o-")):
            if points := [(row["step"], row[key]) for row in rows if key in row]:
                axes.plot(*zip(*points, strict=True), style, label=label)
                axes.legend()
        axes.set(xlabel="step", ylabel=name)
        with suppress(OSError):  # a full disk has been reported already
            figure.savefig(self._file.with_name("loss.png"), dpi=120)
