"""Lays out line charts, which the page draws as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

WIDTH, HEIGHT = 440, 210
LEFT, RIGHT, TOP, BOTTOM = 56, 426, 8, 186
MOST_POINTS = 300
Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Line:
    """One curve."""

    label: str
    points: Points
    colour: int
    kind: int  # 0 for training, 1 for held-out data, and more for each of its sets


@dataclass(frozen=True)
class Chart:
    """Curves and ticks, in the picture's coordinates."""

    title: str
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def number(value: float) -> str:
    """Formats a figure to four digits."""
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e15 else f"{value:.4g}"


def chart(title: str, lines: Sequence[Line]) -> Chart:
    """Scales curves of steps and values. A long one becomes the means of its stretches."""
    thinned = [_thinned(line.points) for line in lines]
    steps, values = zip(*(point for points in thinned for point in points), strict=True)
    xs, ys = _ticks(0, max(*steps, 1), 1), _ticks(min(values), max(values), 0)
    xs = [x for x in xs if x <= max(*steps, 1)]

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / max(*steps, 1), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - ys[0]) / (ys[-1] - ys[0]), 1)

    placed = [
        Line(one.label, [(x(a), y(b)) for a, b in points], one.colour, one.kind)
        for one, points in zip(lines, thinned, strict=True)
    ]
    return Chart(title, placed, [(x(at), number(at)) for at in xs], [(y(at), f"{at:.5g}") for at in ys])


def _thinned(points: Points) -> Points:
    size = math.ceil(len(points) / MOST_POINTS)
    parts = (points[start : start + size] for start in range(0, len(points), size))
    return [(fmean(x for x, _ in part), fmean(y for _, y in part)) for part in parts]


def _ticks(least: float, most: float, smallest: float) -> list[float]:
    """Round numbers that span a range."""
    if most - least <= 1e-9 * max(abs(most), 1e-100):
        least, most = (0, 1) if not most else sorted((0.9 * least, 1.1 * least))
    unit = 10 ** math.floor(math.log10((most - least) / 4))
    gap = max(smallest, next(unit * x for x in (1, 2, 5, 10) if (most - least) / (unit * x) <= 5))
    return [index * gap for index in range(math.floor(least / gap), math.ceil(most / gap) + 1)]
