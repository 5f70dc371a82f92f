"""Small pieces of HTML. Every string is escaped unless it is already `Markup`, so users' text stays text."""

import html
import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _EDGE = 460, 220, 48, 36, 10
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
    axes = _StepAxes(len(per_step), [value for _, value in [*points, *marks]])
    return tag("figure", tag("figcaption", title), axes.drawing(title, axes.line(points), *axes.dots(marks)))


def curves(title: str, points_of_name: Mapping[str, Sequence[Sequence[float]]]) -> Markup:
    """A line of its own colour through each list of (step, value), and a legend."""
    every = [point for points in points_of_name.values() for point in points]
    if not every:
        return tag("p", f"{title}: no finite values.")
    axes = _StepAxes(math.ceil(max(step for step, _ in every)), [value for _, value in every])
    lines, legend = [], []
    for at, (name, points) in enumerate(points_of_name.items()):
        dots = axes.dots(points) if len(points) <= _MOST_MARKED else []
        lines.append(tag("g", axes.line(points), *dots, class_=f"series-{at}"))
        legend.append(tag("li", name, class_=f"series-{at}"))
    return tag("figure", tag("figcaption", title), axes.drawing(title, *lines), tag("ul", *legend, class_="legend"))


class _StepAxes:
    """Steps from left to right, and values from 0 up."""

    def __init__(self, steps: int, values: Sequence[float]) -> None:
        self._steps, self._top = steps, _round_up(max(values))

    def _x(self, step: float) -> float:
        return round(_LEFT + step / self._steps * (_WIDTH - _LEFT - 2 * _EDGE), 1)

    def _y(self, value: float) -> float:
        return round(_EDGE + (1 - value / self._top) * (_HEIGHT - _BOTTOM - _EDGE), 1)

    def line(self, points: Iterable[Sequence[float]]) -> Markup:
        return tag("polyline", points=" ".join(f"{self._x(step)},{self._y(value)}" for step, value in points))

    def dots(self, points: Iterable[Sequence[float]]) -> list[Markup]:
        return [tag("circle", tag("title", f"{y:.3f}"), cx=self._x(x), cy=self._y(y), r=4) for x, y in points]

    def drawing(self, title: str, *shapes: Markup) -> Markup:
        x, y, parts = self._x, self._y, []
        for level in (0, self._top / 2, self._top):
            parts.append(tag("line", x1=x(0), x2=x(self._steps), y1=y(level), y2=y(level)))
            parts.append(tag("text", f"{level:.3g}", x=_LEFT - 6, y=y(level) + 4, text_anchor="end"))
        for step in sorted({0, self._steps // 2, self._steps}):
            parts.append(tag("text", f"{step:,}", x=x(step), y=_HEIGHT - _BOTTOM + 16, text_anchor="middle"))
        parts.append(tag("text", "step", x=x(self._steps / 2), y=_HEIGHT - 4, text_anchor="middle"))
        return tag("svg", *parts, *shapes, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)


def scatter(title: str, true: np.ndarray, predicted: np.ndarray) -> Markup:
    """A dot for each row, or for some hundreds of them, on equal axes."""
    least, most = min(true.min(), predicted.min()), max(true.max(), predicted.max())

    def x(value: float) -> float:
        return round(2 * _LEFT + (value - least) / (most - least or 1) * (_WIDTH - 3 * _LEFT), 1)

    def y(value: float) -> float:
        return round(_EDGE + (most - value) / (most - least or 1) * (_HEIGHT - _BOTTOM - _EDGE), 1)

    parts = [tag("line", x1=x(least), y1=y(least), x2=x(most), y2=y(most))]
    for level in (least, most):
        parts.append(tag("text", f"{level:.4g}", x=x(least) - 6, y=y(level) + 4, text_anchor="end"))
        parts.append(tag("text", f"{level:.4g}", x=x(level), y=y(least) + 16, text_anchor="middle"))
    middle = (least + most) / 2
    parts.append(tag("text", "true", x=x(middle), y=_HEIGHT - 4, text_anchor="middle"))
    parts.append(tag("text", "predicted", x=x(least) - 6, y=y(middle), text_anchor="end"))
    shown = range(0, len(true), -(-len(true) // _MOST_DOTS))
    parts += [tag("circle", cx=x(true[at]), cy=y(predicted[at]), r=2, opacity=0.5) for at in shown]
    drawing = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), drawing)


def curve(title: str, axes: tuple[str, str], xs: np.ndarray, ys: np.ndarray, *, is_reliability: bool = False) -> Markup:
    """A line through shares from 0 to 1. A reliability diagram also has the diagonal, and a dot at each point."""

    def x(value: float) -> float:
        return round(_LEFT + value * (_WIDTH - _LEFT - 2 * _EDGE), 1)

    def y(value: float) -> float:
        return round(_EDGE + (1 - value) * (_HEIGHT - _BOTTOM - _EDGE), 1)

    parts = []
    for level in (0, 0.5, 1):
        parts.append(tag("line", x1=x(0), x2=x(1), y1=y(level), y2=y(level)))
        parts.append(tag("text", level, x=_LEFT - 6, y=y(level) + 4, text_anchor="end"))
        parts.append(tag("text", level, x=x(level), y=y(0) + 16, text_anchor="middle"))
    parts.append(tag("text", axes[0], x=x(0.5), y=_HEIGHT - 4, text_anchor="middle"))
    parts.append(tag("text", axes[1], transform=f"translate(12 {y(0.5)}) rotate(-90)", text_anchor="middle"))
    shown = np.linspace(0, len(xs) - 1, min(len(xs), _MOST_POINTS)).round().astype(np.int64)
    parts.append(tag("polyline", points=" ".join(f"{x(xs[at])},{y(ys[at])}" for at in shown)))
    if is_reliability:
        parts.append(tag("line", x1=x(0), y1=y(0), x2=x(1), y2=y(1)))
        parts += [tag("circle", cx=x(xs[at]), cy=y(ys[at]), r=3) for at in shown]
    drawing = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), drawing)


def _round_up(value: float) -> float:
    if value <= 0:
        return 1.0
    unit = 10.0 ** math.floor(math.log10(value)) / 5
    return math.ceil(value / unit) * unit
