"""Computes the coordinates and ticks of the report's charts."""

import math
from dataclasses import dataclass, replace

# In the picture's units. LEFT and BOTTOM leave room for the ticks' labels.
WIDTH = 440
HEIGHT = 220
LEFT = 58
BOTTOM = 24
MARGIN = 10
MAX_POINTS = 300
Point = tuple[float, float]


@dataclass
class Chart:
    """A chart's points and ticks, in the coordinates of the picture that the template draws."""

    title: str
    lines: list[list[Point]]  # one for each run, in the picture's coordinates
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    is_line: bool = True


def chart(title: str, series: list[list[Point]]) -> Chart | None:
    """Lays out one line for each series of (step, value). Returns None if all are empty."""
    series = [_downsample(points) for points in series]
    steps = [x for points in series for x, _ in points]
    if not steps:
        return None
    x_ticks = [(x, f"{x:,.0f}") for x in _ticks(0, max(steps), min_spacing=1)]
    return _lay_out(title, series, x_ticks, (0, x_ticks[-1][0]))


def scatter(
    title: str, series: list[list[Point]], x_ticks: list[tuple[float, str]]
) -> Chart | None:
    """Lay out a scatter plot, or return None if it is empty. `x_ticks` must span all points."""
    if not any(series):
        return None
    low, high = x_ticks[0][0], x_ticks[-1][0]
    margin = (high - low) / 10 or 1
    return replace(_lay_out(title, series, x_ticks, (low - margin, high + margin)), is_line=False)


def _lay_out(
    title: str, series: list[list[Point]], x_ticks: list[tuple[float, str]], x_range: Point
) -> Chart:
    values = [y for points in series for _, y in points]
    y_ticks = _ticks(min(values), max(values))

    def scale_x(x: float) -> float:
        fraction = (x - x_range[0]) / (x_range[1] - x_range[0])
        return round(LEFT + (WIDTH - LEFT - 2 * MARGIN) * fraction, 1)

    def scale_y(y: float) -> float:
        fraction = (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0])
        return round(HEIGHT - BOTTOM - (HEIGHT - BOTTOM - MARGIN) * fraction, 1)

    return Chart(
        title=title,
        lines=[[(scale_x(x), scale_y(y)) for x, y in points] for points in series],
        x_ticks=[(scale_x(x), label) for x, label in x_ticks],
        y_ticks=[(scale_y(y), f"{y:.5g}") for y in y_ticks],
    )


def _downsample(points: list[Point]) -> list[Point]:
    """Replaces each group of neighbours with their mean, to leave at most `MAX_POINTS`."""
    group_size = max(1, math.ceil(len(points) / MAX_POINTS))
    means = []
    for start in range(0, len(points), group_size):
        group = points[start : start + group_size]
        last_x, _ = group[-1]
        means.append((last_x, sum(y for _, y in group) / len(group)))
    return means


def _ticks(low: float, high: float, min_spacing: float = 0.0) -> list[float]:
    """Returns about five round values that enclose the range."""
    span = max(high - low, abs(high) / 1000) or 1.0
    unit = 10.0 ** math.floor(math.log10(span / 5))
    spacing = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= span / 5)
    spacing = max(min_spacing, spacing)
    first = math.floor(low / spacing)
    last = max(first + 1, math.ceil(high / spacing))
    return [index * spacing for index in range(first, last + 1)]
