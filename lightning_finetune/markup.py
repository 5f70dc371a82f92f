"""Small pieces of HTML. Every string is escaped unless it is already `Markup`, so users' text stays text."""

import html
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

_WIDTH, _HEIGHT = 460, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 32, 10, 36  # The margins.
_MOST_POINTS = 200
_MOST_DOTS = 1000
_MOST_MARKED = 15


class Markup(str):
    """HTML that is safe as it is."""


class Illustrated(str):
    """A text that a page shows under a small picture. `picture` makes its data URL, which few of them need."""

    picture: Callable[[], str | None]

    def __new__(cls, text: str, picture: Callable[[], str | None] = lambda: None) -> "Illustrated":
        illustrated = super().__new__(cls, text)
        illustrated.picture = picture
        return illustrated


def picture_of(text: str) -> Markup:
    url = isinstance(text, Illustrated) and text.picture()
    return Markup(f'<img alt="" src="{html.escape(url)}">' if url else "")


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
    axes = _step_axes([*points, *marks], len(per_step))
    return axes.figure(title, [axes.line(points), *axes.marks(marks)])


def curves(title: str, points_of_name: Mapping[str, Sequence[Sequence[float]]]) -> Markup:
    """A line of its own colour through each list of (step, value), and a legend."""
    every = [point for points in points_of_name.values() for point in points]
    if not every:
        return tag("p", f"{title}: no finite values.")
    axes = _step_axes(every, math.ceil(max(step for step, _ in every)))
    lines, legend = [], []
    for at, (name, points) in enumerate(points_of_name.items()):
        marks = axes.marks(points) if len(points) <= _MOST_MARKED else []
        lines.append(tag("g", axes.line(points), *marks, class_=f"series-{at}"))
        legend.append(tag("li", name, class_=f"series-{at}"))
    return axes.figure(title, lines, tag("ul", *legend, class_="legend"))


def scatter(title: str, true: np.ndarray, predicted: np.ndarray) -> Markup:
    """A dot for each row, or for some hundreds of them, on equal axes."""
    ends = min(true.min(), predicted.min()), max(true.max(), predicted.max())
    axes = _Axes(("true", "predicted"), ends, ends)
    shown = range(0, len(true), -(-len(true) // _MOST_DOTS))
    dots = [axes.dot(true[at], predicted[at], r=2, opacity=0.5) for at in shown]
    return axes.figure(title, [axes.diagonal(), *dots])


def curve(
    title: str,
    names: tuple[str, str],
    xs: np.ndarray,
    ys: np.ndarray,
    *,
    lowest: float = 0,
    is_reliability: bool = False,
) -> Markup:
    """A line through shares from 0 to 1. A reliability diagram also has the diagonal, and a dot at each point."""
    axes = _Axes(names, (0, 0.5, 1), (lowest, (lowest + 1) / 2, 1))
    shown = np.linspace(0, len(xs) - 1, min(len(xs), _MOST_POINTS)).round().astype(np.int64)
    shapes = [axes.line((xs[at], ys[at]) for at in shown)]
    if is_reliability:
        shapes += [axes.diagonal(), *(axes.dot(xs[at], ys[at], r=3) for at in shown)]
    return axes.figure(title, shapes)


class _Axes(NamedTuple):
    """Each runs from the first of its ticks to the last."""

    names: tuple[str, str]
    x_ticks: Sequence[float]
    y_ticks: Sequence[float]

    def x(self, value: float) -> float:
        return round(_LEFT + _share(value, self.x_ticks) * (_WIDTH - _LEFT - _RIGHT), 1)

    def y(self, value: float) -> float:
        return round(_TOP + (1 - _share(value, self.y_ticks)) * (_HEIGHT - _TOP - _BOTTOM), 1)

    def line(self, points: Iterable[Sequence[float]]) -> Markup:
        return tag("polyline", points=" ".join(f"{self.x(x)},{self.y(y)}" for x, y in points))

    def diagonal(self) -> Markup:
        return tag("line", x1=_LEFT, y1=_HEIGHT - _BOTTOM, x2=_WIDTH - _RIGHT, y2=_TOP)

    def dot(self, x: float, y: float, *children: Markup, **style: float) -> Markup:
        return tag("circle", *children, cx=self.x(x), cy=self.y(y), **style)

    def marks(self, points: Iterable[Sequence[float]]) -> list[Markup]:
        return [self.dot(x, y, tag("title", f"{y:.3f}"), r=4) for x, y in points]

    def figure(self, title: str, shapes: list[Markup], *below: Markup) -> Markup:
        parts = [
            tag("text", self.names[0], x=(_LEFT + _WIDTH - _RIGHT) / 2, y=_HEIGHT - 4, text_anchor="middle"),
            tag("text", self.names[1], transform=f"translate(12 {_HEIGHT / 2}) rotate(-90)", text_anchor="middle"),
        ]
        for tick in self.x_ticks:
            label = f"{tick:,}" if isinstance(tick, int) else f"{tick:.4g}"
            parts.append(tag("text", label, x=self.x(tick), y=_HEIGHT - _BOTTOM + 16, text_anchor="middle"))
        for tick in self.y_ticks:
            parts.append(tag("line", x1=_LEFT, x2=_WIDTH - _RIGHT, y1=self.y(tick), y2=self.y(tick)))
            parts.append(tag("text", f"{tick:.4g}", x=_LEFT - 6, y=self.y(tick) + 4, text_anchor="end"))
        drawing = tag("svg", *parts, *shapes, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
        return tag("figure", tag("figcaption", title), drawing, *below)


def _share(value: float, ticks: Sequence[float]) -> float:
    return (value - ticks[0]) / (ticks[-1] - ticks[0] or 1)


def _step_axes(points: Iterable[Sequence[float]], steps: int) -> _Axes:
    top = _round_up(max(value for _, value in points))
    return _Axes(("step", ""), sorted({0, steps // 2, steps}), (0, top / 2, top))


def _round_up(value: float) -> float:
    if value <= 0:
        return 1.0
    unit = 10.0 ** math.floor(math.log10(value)) / 5
    return math.ceil(value / unit) * unit
