"""Small pieces of HTML. Every string is escaped unless it is already `Markup`, so users' text stays text."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _EDGE = 460, 220, 72, 36, 10
_MOST_POINTS = 200
_MOST_DOTS = 1000
_MOST_MARKED = 15


class Markup(str):
    """HTML that is safe as it is."""


def tag(name: str, *children: object, **attributes: object) -> Markup:
    """An element. `class_` stands for class, and an underscore within an attribute's name for a dash."""
    pairs = "".join(f' {key.rstrip("_").replace("_", "-")}="{html.escape(str(v))}"' for key, v in attributes.items())
    inside = "".join(child if isinstance(child, Markup) else html.escape(str(child)) for child in children)
    return Markup(f"<{name}{pairs}>{inside}</{name}>")


def table(header: Sequence[object], rows: Iterable[Sequence[object]], *, text_columns: int = 1) -> Markup:
    """The first `text_columns` are aligned left, and the rest, which hold figures, right."""

    def line(kind: str, cells: Sequence[object]) -> Markup:
        return tag(
            "tr", *(tag(kind, cell, class_="text" if at < text_columns else "figure") for at, cell in enumerate(cells))
        )

    body = tag("tbody", *(line("td", row) for row in rows))
    return tag("div", tag("table", tag("thead", line("th", header)), body), class_="scroll")


def thinned(per_step: Sequence[float]) -> list[tuple[float, float]]:
    """The finite values of steps 1, 2 and so on, as so few means of (step, value) that a chart can show them."""
    steps, values = np.arange(1, len(per_step) + 1), np.array(per_step, dtype=float)
    steps, values = steps[np.isfinite(values)], values[np.isfinite(values)]
    buckets = np.array_split(np.arange(len(values)), min(len(values), _MOST_POINTS)) if len(values) else []
    return [(float(steps[bucket].mean()), float(values[bucket].mean())) for bucket in buckets]


def chart(title: str, per_step: Sequence[float], marks: Sequence[tuple[int, float]] = ()) -> Markup:
    """A line through the values of steps 1, 2 and so on, with a dot at each (step, value) of `marks`."""
    if not (points := thinned(per_step)):
        return tag("p", f"{title}: no finite values.")
    axes = _step_axes(len(per_step), [value for _, value in [*points, *marks]])
    return axes.figure(title, [axes.line(points), *axes.dots(marks)])


def curves(title: str, points_of_name: Mapping[str, Sequence[Sequence[float]]]) -> Markup:
    """A line of its own colour through each list of (step, value), and a legend."""
    every = [point for points in points_of_name.values() for point in points]
    if not every:
        return tag("p", f"{title}: no finite values.")
    axes = _step_axes(math.ceil(max(step for step, _ in every)), [value for _, value in every])
    lines, legend = [], []
    for at, (name, points) in enumerate(points_of_name.items()):
        dots = axes.dots(points) if len(points) <= _MOST_MARKED else []
        lines.append(tag("g", axes.line(points), *dots, class_=f"series-{at}"))
        legend.append(tag("li", name, class_=f"series-{at}"))
    return axes.figure(title, lines, tag("ul", *legend, class_="legend"))


def scatter(title: str, true: np.ndarray, predicted: np.ndarray) -> Markup:
    """A dot for each row, or for some hundreds of them, on equal axes."""
    ticks = {end: f"{end:.4g}" for end in (min(true.min(), predicted.min()), max(true.max(), predicted.max()))}
    axes, step = _Axes(ticks, ticks, "true", "predicted"), -(-len(true) // _MOST_DOTS)
    dots = axes.dots(zip(true[::step], predicted[::step], strict=True), radius=2)
    return axes.figure(title, [axes.diagonal(), tag("g", *dots, fill_opacity=0.5)])


def curve(
    title: str, names: tuple[str, str], xs: np.ndarray, ys: np.ndarray, *, is_reliability: bool = False
) -> Markup:
    """A line through shares from 0 to 1. A reliability diagram also has the diagonal, and a dot at each point."""
    ticks = {share: str(share) for share in (0, 0.5, 1)}
    axes, shown = _Axes(ticks, ticks, *names), np.linspace(0, len(xs) - 1, min(len(xs), _MOST_POINTS)).round()
    points = [(xs[at], ys[at]) for at in shown.astype(np.int64)]
    more = [axes.diagonal(), *axes.dots(points, radius=3)] if is_reliability else []
    return axes.figure(title, [axes.line(points), *more])


class _Axes(NamedTuple):
    """The text of each tick, by its value. The outermost ticks are the ends of an axis."""

    x_ticks: Mapping[float, str]
    y_ticks: Mapping[float, str]
    x_name: str
    y_name: str = ""

    def _x(self, value: float) -> float:
        return round(_LEFT + _way_along(self.x_ticks, value) * (_WIDTH - _LEFT - 2 * _EDGE), 1)

    def _y(self, value: float) -> float:
        return round(_EDGE + (1 - _way_along(self.y_ticks, value)) * (_HEIGHT - _BOTTOM - _EDGE), 1)

    def line(self, points: Iterable[Sequence[float]]) -> Markup:
        return tag("polyline", points=" ".join(f"{self._x(x)},{self._y(y)}" for x, y in points))

    def dots(self, points: Iterable[Sequence[float]], radius: int = 4) -> list[Markup]:
        return [tag("circle", tag("title", f"{y:.3f}"), cx=self._x(x), cy=self._y(y), r=radius) for x, y in points]

    def diagonal(self) -> Markup:
        return tag("line", x1=_LEFT, y1=_HEIGHT - _BOTTOM, x2=_WIDTH - 2 * _EDGE, y2=_EDGE)

    def figure(self, title: str, shapes: Sequence[Markup], *below: Markup) -> Markup:
        parts, middle = [], (_EDGE + _HEIGHT - _BOTTOM) / 2
        for y, text in self.y_ticks.items():
            parts.append(tag("line", x1=_LEFT, x2=_WIDTH - 2 * _EDGE, y1=self._y(y), y2=self._y(y)))
            parts.append(tag("text", text, x=_LEFT - 6, y=self._y(y) + 4, text_anchor="end"))
        for x, text in self.x_ticks.items():
            parts.append(tag("text", text, x=self._x(x), y=_HEIGHT - _BOTTOM + 16, text_anchor="middle"))
        parts.append(tag("text", self.x_name, x=(_LEFT + _WIDTH) / 2 - _EDGE, y=_HEIGHT - 4, text_anchor="middle"))
        parts.append(tag("text", self.y_name, transform=f"translate(24 {middle}) rotate(-90)", text_anchor="middle"))
        drawing = tag("svg", *parts, *shapes, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
        return tag("figure", tag("figcaption", title), drawing, *below)


def _way_along(ticks: Mapping[float, str], value: float) -> float:
    return (value - min(ticks)) / (max(ticks) - min(ticks) or 1)


def _step_axes(steps: int, values: Sequence[float]) -> _Axes:
    """Steps from left to right, and values from 0 up to a round number."""
    top = 1.0
    if max(values) > 0:
        unit = 10.0 ** math.floor(math.log10(max(values))) / 5
        top = math.ceil(max(values) / unit) * unit
    return _Axes({at: f"{at:,}" for at in (0, steps // 2, steps)}, {y: f"{y:.3g}" for y in (0, top / 2, top)}, "step")
