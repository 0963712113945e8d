"""`report.html`: one run, or several side by side, as one file with no script and nothing to fetch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2

from shardwright.config.data import without_secrets
from shardwright.config.report import ReportOptions
from shardwright.config.train import TrainOptions
from shardwright.errors import ShardwrightError, counted
from shardwright.jobs.report import charts, records
from shardwright.jobs.report.charts import Chart, Line, Points
from shardwright.jobs.report.records import About
from shardwright.runtime import durable, output, paths
from shardwright.runtime.logs import printable, warn_once

PAGE, COMPARISON = "report.html", "comparison.html"
MARK = '<meta name="generator" content="shardwright">'  # a file without it is the user's
HELD_OUT = "eval_"
LAST = ("learning_rate", "grad_norm", "tokens_per_second", "peak_memory_gb")
MOST_SAMPLES, MOST_CHARACTERS = 50, 4000


@dataclass(frozen=True)
class Run:
    """A run's records."""

    name: str
    options: dict[str, Any]
    about: About
    curves: dict[str, Points]
    step: int
    samples: dict[int, list[dict[str, Any]]]  # of its first evaluation, and of the one that stands for its result

    @classmethod
    def read(cls, folder: Path, name: str) -> "Run":
        """Reads a run's folder, which a run may be writing to."""
        options, about, curves = records.saved_options(folder), About.read(folder), defaultdict[str, Points](list)
        if not options:
            raise ShardwrightError(f"{folder} has no {records.OPTIONS} of a run; name a folder that train had as --out")
        step, samples = 0, dict[int, list[dict[str, Any]]]()
        for row in records.rows(folder / records.METRICS):
            step = row.pop("step")
            for figure, value in row.items():
                if isinstance(value, int | float) and abs(value) < 1e100:
                    title, unit = ("peak_memory_gb", 1e9) if figure == "peak_memory_bytes" else (figure, 1)
                    curves[title].append((step, value / unit))
        for row in records.rows(folder / records.SAMPLES):
            if about.saved_step is None or row["step"] <= about.saved_step:
                if row["step"] not in samples and len(samples) == 2:
                    samples.popitem()
                samples.setdefault(row["step"], []).append(row)
        return cls(str(options.get("run_name") or name), options, about, dict(curves), step, samples)

    def held_out(self) -> dict[str, tuple[tuple[float, float], tuple[float, float]]]:
        """Returns each held-out figure's step and value: at first, and of the saved model or else at last."""
        found = {}
        for name, points in self.curves.items():
            if name.startswith(HELD_OUT) and (points := [x for x in points if x[0] >= self.about.sets_since]):
                saved = [point for point in points if point[0] == self.about.saved_step]
                found[name.removeprefix(HELD_OUT)] = points[0], (saved or points)[-1]
        return found


@dataclass(frozen=True)
class Report:
    """What `report` prints with `--json`."""

    out: str
    runs: list[str]
    options: dict[str, list[Any]]  # those that differ, with each run's value
    figures: dict[str, list[float | None]]  # on held-out data


def _differing(runs: Sequence[Run]) -> dict[str, list[Any]]:
    defaults = {name: one.default for name, one in TrainOptions.declared().items()}  # for those added since a run
    names = _each(name for run in runs for name in run.options if name not in ("out", "run_name"))
    values = {str(name): [run.options.get(name, defaults.get(name)) for run in runs] for name in names}
    return {name: [_plain(x) for x in some] for name, some in values.items() if any(x != some[0] for x in some)}


def _plain(value: Any) -> Any:
    text = ", ".join(map(str, value)) if isinstance(value, list) else value
    return text if isinstance(text, int | float | None) else without_secrets(str(text))


def _each(items: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(items))


def _charts(runs: Sequence[Run]) -> list[Chart]:
    lines = defaultdict[str, list[Line]](list)
    for index, run in enumerate(runs):
        for name, points in run.curves.items():
            figure, label, kind = (
                name.removeprefix(HELD_OUT),
                *(("held out", 1) if name.startswith(HELD_OUT) else ("training", 0)),
            )
            for number, stem in enumerate(run.about.sets if kind else (), 2):
                if figure.startswith(f"{stem}/"):
                    figure, label, kind = figure.removeprefix(f"{stem}/"), stem, number
                    break
            if figure == "loss" and kind and "reward" in run.curves:
                continue  # it is the held-out reward's negative, and no policy gradient's loss
            is_alone = len(runs) == 1
            lines[figure].append(
                Line(label if is_alone else f"{run.name}, {label}", points, kind if is_alone else index, kind)
            )
    first = "reward" if "reward" in lines else "loss"
    order = sorted(lines, key=lambda name: (name != first, name in LAST, not any(line.kind for line in lines[name])))
    return [charts.chart(name, sorted(lines[name], key=lambda line: (line.colour, line.kind))) for name in order]


def _samples(runs: Sequence[Run]) -> list[tuple[dict[str, Any], list[tuple[str, dict[str, Any]]]]]:
    """Each prompt, with its answers. Runs that begin with the same answer show it once."""
    found: dict[str, tuple[dict[str, Any], list[tuple[str, dict[str, Any]]]]] = {}
    for position in (0, 1):
        for run in runs:
            for step, rows in list(run.samples.items())[position : position + 1]:
                for row in rows:
                    answers = found.setdefault(f"{row.get('row')} {row.get('prompt')}", (row, []))[1]
                    when = f"after {counted(step, 'step')}" if step else "before"
                    if step or all(row.get("answer") != other.get("answer") for _, other in answers):
                        answers.append((when if len(runs) == 1 else f"{run.name}, {when}", row))
    return list(found.values())[:MOST_SAMPLES]


def _shown(value: Any) -> Any:
    """All that the template writes passes through here, and is then escaped."""
    if not isinstance(value, str):
        return value
    return printable(
        value
        if len(value) <= MOST_CHARACTERS
        else f"{value[: MOST_CHARACTERS // 2]} … {value[-MOST_CHARACTERS // 2 :]}"
    )


def _write(file: Path, runs: Sequence[Run]) -> None:
    environment = jinja2.Environment(autoescape=True, finalize=_shown, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": charts.number, "plain": _plain}
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    held_out = [run.held_out() for run in runs]
    text = template.render(
        runs=runs,
        held_out=held_out,
        figures=_each(name for found in held_out for name in found),
        differing=_differing(runs),
        charts=_charts(runs),
        samples=_samples(runs),
        frame=charts,
    )
    with output.explained(file):
        durable.replace_text(file, text.encode("ascii", "xmlcharrefreplace").decode())


def _is_free(file: Path) -> bool:
    with suppress(OSError), file.open("rb") as opened:
        return MARK.encode() in opened.read(1024)
    return not file.exists()


def refresh(out: Path) -> None:
    """Writes the page of the run in a folder, from its records. A failure must not end the run."""
    try:
        if not _is_free(out / PAGE):
            raise ShardwrightError("the file of that name is yours; `shardwright report` can write the page elsewhere")
        _write(out / PAGE, [Run.read(out, out.resolve().name)])
    except ShardwrightError as error:
        warn_once(f"{out / PAGE} is not written: {error}")


def report(options: ReportOptions) -> Report:
    """Writes the page of one run, or of several side by side."""
    folders = [paths.given(name) for name in options.runs]
    short = [folder.resolve().name for folder in folders]
    names = short if len(set(short)) == len(short) else options.runs
    runs = list(map(Run.read, folders, names))
    file = paths.given(options.out) if options.out else folders[0] / PAGE if len(runs) == 1 else Path(COMPARISON)
    if file.is_dir() or not (_is_free(file) or options.overwrite):
        raise ShardwrightError(f"{file} exists, and is not one of our reports; name another file as --out")
    with output.explained(file):
        file.parent.mkdir(parents=True, exist_ok=True)
    _write(file, runs)
    held_out = [run.held_out() for run in runs]
    every = _each(name for found in held_out for name in found)
    figures = {name: [found[name][1][1] if name in found else None for found in held_out] for name in every}
    return Report(str(file), [run.name for run in runs], _differing(runs), figures)
