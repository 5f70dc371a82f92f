"""Pieces of messages. A message shows what a file holds only in quotes, by `!r` or `listing`."""

import math
import re
from collections.abc import Sequence

# Up to an opening quote or the end of the line, or through the name of another library's error.
_BEFORE_ANY_ROW = re.compile(
    r""".*?(?:(?<!\w)(?=b?['"])|(?=\n)|\Z|\b(?!(?:Config|Data|Export|FineTune|Gradient)Error)[A-Z]\w*[a-z]: )"""
)


def listing(names: Sequence[str], most: int = 6) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def cut_before_rows(message: str) -> str:
    """All of the rest goes, since a quote that was cut short has no end."""
    start = _BEFORE_ANY_ROW.match(message)
    assert start is not None
    return message if start[0] == message else f"{start[0].rstrip()} [...]"


def figure(value: float | None) -> str:
    """Three decimals, or what suits a number in a large or a tiny unit."""
    if value is None or math.isnan(value):
        return "n/a"
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.1e}" if 0 < abs(value) < 0.001 else f"{value:.3f}"
