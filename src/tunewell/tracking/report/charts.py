"""The geometry of a line chart, for the page to draw."""

import math
from dataclasses import dataclass

WIDTH, HEIGHT, LEFT, BOTTOM, MARGIN = 440, 220, 58, 24, 10
MAX_POINTS = 300
Point = tuple[float, float]


@dataclass
class Chart:
    title: str
    lines: list[list[Point]]  # one for each run, in the picture's coordinates
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(title: str, series: list[list[Point]]) -> Chart | None:
    series = [_thinned(points) for points in series]
    if not (every := [point for points in series for point in points]):
        return None
    xs = _ticks(0, max(x for x, _ in every), least=1)
    ys = _ticks(min(y for _, y in every), max(y for _, y in every))

    def across(x: float) -> float:
        return round(LEFT + (WIDTH - LEFT - 2 * MARGIN) * x / xs[-1], 1)

    def up(y: float) -> float:
        share = (y - ys[0]) / (ys[-1] - ys[0])
        return round(HEIGHT - BOTTOM - (HEIGHT - BOTTOM - MARGIN) * share, 1)

    return Chart(
        title,
        [[(across(x), up(y)) for x, y in points] for points in series],
        [(across(x), f"{x:,.0f}") for x in xs],
        [(up(y), f"{y:.5g}") for y in ys],
    )


def _thinned(points: list[Point]) -> list[Point]:
    """Each point that is drawn is the mean of its neighbours."""
    size = math.ceil(len(points) / MAX_POINTS) or 1
    groups = [points[start : start + size] for start in range(0, len(points), size)]
    return [(group[-1][0], sum(y for _, y in group) / len(group)) for group in groups]


def _ticks(low: float, high: float, least: float = 0.0) -> list[float]:
    """A few round values that enclose the range."""
    span = max(high - low, abs(high) / 1000) or 1.0
    unit = 10.0 ** math.floor(math.log10(span / 5))
    step = max(least, next(unit * n for n in (1, 2, 5, 10) if unit * n >= span / 5))
    first = math.floor(low / step)
    return [index * step for index in range(first, max(first + 1, math.ceil(high / step)) + 1)]
