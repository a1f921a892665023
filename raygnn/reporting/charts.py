"""Lays out the report's charts, which `templates/parts.html` draws as inline SVG.

A plotting library would add a second of imports to every run, and would draw no tooltips.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

Points = Sequence[tuple[float, float]]
COLOURS = ("#2f6fb3", "#e08a1e", "#3a9a5c", "#c8423b", "#8562b5", "#1fa3a8", "#8c6b4f", "#777f8a")
_HEIGHT, _LEFT, _RIGHT_MARGIN, _TOP, _BOTTOM = 190, 48, 14, 20, 158  # of a line chart, in pixels
_BARS_LEFT, _LONGEST_BAR, _ROW_HEIGHT = 80, 780, 24
_MOST_POINTS = 400


class Mark(NamedTuple):
    """A vertical line with a tooltip, for something that happened at `x`."""

    x: float
    text: str
    colour: str


class Curve(NamedTuple):
    """One series of a line chart, as an SVG polyline."""

    name: str
    points: str
    colour: str
    width: float


@dataclass(frozen=True)
class LineChart:
    """A line chart with every position in pixels. A tick is a position and its label."""

    title: str
    x_label: str
    width: int
    right: int
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[Mark]
    curves: list[Curve]
    legend: Mapping[str, str]
    """Colours by name. It is empty for a single curve."""
    height: int = _HEIGHT
    left: int = _LEFT
    top: int = _TOP
    bottom: int = _BOTTOM


class Segment(NamedTuple):
    """One coloured part of a stacked bar."""

    x: float
    width: float
    colour: str
    tooltip: str


class Bar(NamedTuple):
    """One row of a bar chart, with its total written after it."""

    name: str
    y: int
    segments: list[Segment]
    total_x: float
    total: str


@dataclass(frozen=True)
class BarChart:
    """Horizontal stacked bars, with every position in pixels."""

    height: int
    bars: list[Bar]
    legend: Mapping[str, str]


def line_chart(
    title: str,
    x_label: str,
    series: Mapping[str, Points],
    marks: Sequence[Mark] = (),
    *,
    width: int = 460,
    from_zero: bool = False,
) -> LineChart:
    """Choose the axes for some series, and scale the series and `marks` to them. The x axis has whole-number labels."""
    xs = [x for points in series.values() for x, _ in points] + [mark.x for mark in marks]
    ys = [y for points in series.values() for _, y in points]
    x_low, x_high = (min(xs), max(xs)) if xs and min(xs) < max(xs) else (0, max([1, *xs]))
    x_ticks = [x for x in _ticks(x_low, x_high) if x_low <= x <= x_high and math.isclose(x, round(x), rel_tol=1e-12)]
    y_ticks = _ticks(0 if from_zero else min(ys, default=0), max(ys, default=1))
    right = width - _RIGHT_MARGIN

    def x_pixel(x: float) -> float:
        return round(_LEFT + (x - x_low) / (x_high - x_low) * (right - _LEFT), 1)

    def y_pixel(y: float) -> float:
        return round(_BOTTOM - (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]) * (_BOTTOM - _TOP), 1)

    colours = {name: COLOURS[at % len(COLOURS)] for at, name in enumerate(series)}
    curves = []
    for name, points in series.items():
        # The first point comes twice, so that a series of one point is drawn as a dot.
        path = " ".join(f"{x_pixel(x)},{y_pixel(y)}" for x, y in [*points[:1], *points])
        curves.append(Curve(name, path, colours[name], 6 if len(points) == 1 else 1.6))
    return LineChart(
        title,
        x_label,
        width,
        right,
        x_ticks=[(x_pixel(x), f"{x:,.0f}") for x in x_ticks],
        y_ticks=[(y_pixel(y), f"{y:,.6g}") for y in y_ticks],
        marks=[mark._replace(x=x_pixel(mark.x)) for mark in marks],
        curves=curves,
        legend=colours if len(series) > 1 else {},
    )


def stacked_bars(values: Mapping[str, Mapping[str, float]], colours: Mapping[str, str], unit: str) -> BarChart:
    """Lay out a bar for each name in `values`, with a segment for each of its parts. `colours` are by part."""
    longest, bars = max(sum(parts.values()) for parts in values.values()) or 1, []
    for row, (name, parts) in enumerate(values.items()):
        x, segments = float(_BARS_LEFT), []
        for part, value in parts.items():
            width, tooltip = _LONGEST_BAR * value / longest, f"{name}, {part}: {value:.1f} {unit}"
            segments.append(Segment(round(x, 1), round(max(0.0, width), 1), colours[part], tooltip))
            x += width
        bars.append(Bar(name, _ROW_HEIGHT * row, segments, round(x + 6, 1), f"{sum(parts.values()):.1f} {unit}"))
    return BarChart(_ROW_HEIGHT * len(bars), bars, colours)


def thinned(points: Points, *, highest: bool = False) -> Points:
    """Downsample a long series, by the mean or the highest of neighbouring points. Values that are not finite go."""
    points = [(x, y) for x, y in points if y is not None and math.isfinite(y)]
    size = max(1, math.ceil(len(points) / _MOST_POINTS))
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(run[-1][0], (max if highest else fmean)([y for _, y in run])) for run in runs]


def _ticks(low: float, high: float) -> list[float]:
    """Return a few round numbers for an axis, from `low` or below to `high` or above."""
    high = max(high, low + 1e-4 * abs(low)) if high > low else low + (abs(low) / 10 or 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    gap = next(power * each for each in (1, 2, 5, 10) if (high - low) / (power * each) <= 6)
    return [gap * count for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
