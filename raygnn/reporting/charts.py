"""Charts as inline SVG. A plotting library would take every run a second to import, and draw no tooltips."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from xml.etree.ElementTree import Element

from raygnn.reporting.markup import tag

Points = Sequence[tuple[float, float]]
COLOURS = ("#2f6fb3", "#e08a1e", "#3a9a5c", "#c8423b", "#8562b5", "#1fa3a8", "#8c6b4f", "#777f8a")
_LEFT, _RIGHT, _TOP, _BOTTOM, _HEIGHT = 48, 14, 20, 32, 190
_MOST_POINTS = 400


@dataclass(frozen=True)
class Mark:
    """A moment on the x axis."""

    x: float
    text: str
    colour: str


def lines(
    title: str,
    x_label: str,
    series: Mapping[str, Points],
    marks: Sequence[Mark] = (),
    *,
    width: int = 460,
    from_zero: bool = False,
) -> Element:
    xs = [x for points in series.values() for x, _ in points] + [mark.x for mark in marks]
    ys = [y for points in series.values() for _, y in points]
    x_low, x_high = (min(xs), max(xs)) if xs and min(xs) < max(xs) else (0, max([1, *xs]))
    y_ticks = _ticks(0 if from_zero else min(ys, default=0), max(ys, default=1))
    right, bottom = width - _RIGHT, _HEIGHT - _BOTTOM

    def across(x: float) -> float:
        return _LEFT + (x - x_low) / (x_high - x_low) * (right - _LEFT)

    def up(y: float) -> float:
        return bottom - (y - y_ticks[0]) / (y_ticks[-1] - y_ticks[0]) * (bottom - _TOP)

    shapes = [
        tag("text", title, x=0, y=11, font_weight="bold"),
        tag("text", x_label, x=right, y=_HEIGHT - 3, text_anchor="end"),
    ]
    for y in y_ticks:
        shapes.append(tag("line", x1=_LEFT, x2=right, y1=up(y), y2=up(y), stroke="#e3e6ea"))
        shapes.append(tag("text", f"{y:,.6g}", x=_LEFT - 5, y=up(y) + 4, text_anchor="end"))
    for x in (x for x in _ticks(x_low, x_high) if x_low <= x <= x_high and math.isclose(x, round(x), rel_tol=1e-12)):
        shapes.append(tag("text", f"{x:,.0f}", x=across(x), y=bottom + 14, text_anchor="middle"))
    for mark in marks:
        place = {"x1": across(mark.x), "x2": across(mark.x), "y1": _TOP, "y2": bottom}
        shapes.append(tag("line", tag("title", mark.text), **place, stroke=mark.colour, stroke_width=2, opacity=0.6))
    colours = {name: COLOURS[at % len(COLOURS)] for at, name in enumerate(series)}
    for name, points in series.items():
        path = " ".join(f"{across(x):.1f},{up(y):.1f}" for x, y in [*points[:1], *points])
        look = {"stroke": colours[name], "stroke_width": 6 if len(points) == 1 else 1.6, "stroke_linecap": "round"}
        shapes.append(tag("polyline", tag("title", name), points=path, fill="none", **look))
    picture = tag("svg", shapes, viewBox=f"0 0 {width} {_HEIGHT}", role="img", aria_label=title)
    return tag("div", picture, legend(colours if len(series) > 1 else {}))


def stacked_bars(bars: Mapping[str, Mapping[str, float]], colours: Mapping[str, str], unit: str) -> Element:
    longest, shapes, left, width = max(sum(parts.values()) for parts in bars.values()) or 1, [], 80, 780
    for row, (name, parts) in enumerate(bars.items()):
        x, y = float(left), 24 * row
        shapes.append(tag("text", name, x=0, y=y + 14))
        for part, value in parts.items():
            size, tip = width * value / longest, tag("title", f"{name}, {part}: {value:.1f} {unit}")
            shapes.append(tag("rect", tip, x=x, y=y, width=max(0.0, size), height=20, fill=colours[part]))
            x += size
        shapes.append(tag("text", f"{sum(parts.values()):.1f} {unit}", x=x + 6, y=y + 14))
    return tag("div", tag("svg", shapes, viewBox=f"0 0 940 {24 * len(bars)}", role="img"), legend(colours))


def legend(colours: Mapping[str, str]) -> Element:
    keys = (tag("span", tag("i", style=f"background:{colour}"), name, kind="key") for name, colour in colours.items())
    return tag("div", keys)


def thinned(points: Points, *, highest: bool = False) -> Points:
    """Runs of neighbouring points become their mean, or their highest. Those without a finite value are left out."""
    points = [(x, y) for x, y in points if y is not None and math.isfinite(y)]
    size = max(1, math.ceil(len(points) / _MOST_POINTS))
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(run[-1][0], (max if highest else fmean)([y for _, y in run])) for run in runs]


def _ticks(low: float, high: float) -> list[float]:
    """A few round numbers, from `low` or below to `high` or above."""
    high = max(high, low + 1e-4 * abs(low)) if high > low else low + (abs(low) / 10 or 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    gap = next(power * each for each in (1, 2, 5, 10) if (high - low) / (power * each) <= 6)
    return [gap * count for count in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
