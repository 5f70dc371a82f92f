"""Small pieces of HTML. Every string is escaped unless it is already `Markup`, so users' text stays text."""

import html
import math
from collections.abc import Iterable, Sequence

import numpy as np

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _EDGE = 460, 220, 48, 36, 10
_MOST_POINTS = 200
_MOST_DOTS = 1000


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


def chart(title: str, per_step: Sequence[float], marks: Sequence[tuple[int, float]] = ()) -> Markup:
    """A line through the values of steps 1, 2 and so on, with a dot at each (step, value) of `marks`."""
    steps, values = np.arange(1, len(per_step) + 1), np.array(per_step, dtype=float)
    steps, values = steps[np.isfinite(values)], values[np.isfinite(values)]
    if len(values) == 0:
        return tag("p", f"{title}: no finite values.")
    buckets = np.array_split(np.arange(len(values)), min(len(values), _MOST_POINTS))
    points = [(steps[bucket].mean(), values[bucket].mean()) for bucket in buckets]
    top = _round_up(max(value for _, value in [*points, *marks]))

    def x(step: float) -> float:
        return round(_LEFT + step / len(per_step) * (_WIDTH - _LEFT - 2 * _EDGE), 1)

    def y(value: float) -> float:
        return round(_EDGE + (1 - value / top) * (_HEIGHT - _BOTTOM - _EDGE), 1)

    parts = []
    for level in (0, top / 2, top):
        parts.append(tag("line", x1=x(0), x2=x(len(per_step)), y1=y(level), y2=y(level)))
        parts.append(tag("text", f"{level:.3g}", x=_LEFT - 6, y=y(level) + 4, text_anchor="end"))
    for step in sorted({0, len(per_step) // 2, len(per_step)}):
        parts.append(tag("text", f"{step:,}", x=x(step), y=_HEIGHT - _BOTTOM + 16, text_anchor="middle"))
    parts.append(tag("text", "step", x=x(len(per_step) / 2), y=_HEIGHT - 4, text_anchor="middle"))
    parts.append(tag("polyline", points=" ".join(f"{x(step)},{y(value)}" for step, value in points)))
    parts += [tag("circle", tag("title", f"{value:.3f}"), cx=x(step), cy=y(value), r=4) for step, value in marks]
    drawing = tag("svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), drawing)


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


def _round_up(value: float) -> float:
    if value <= 0:
        return 1.0
    unit = 10.0 ** math.floor(math.log10(value)) / 5
    return math.ceil(value / unit) * unit
