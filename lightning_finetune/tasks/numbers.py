"""Numbers as people write them: with decimal commas, separators of thousands, and a currency or a percent sign."""

import math
import re
import unicodedata
from collections.abc import Iterable

_SIGNS = {ord("\N{MINUS SIGN}"): "-"}
_UNIT = re.compile(r"^([+-]?)[$€£¥₹₺₽]|[$€£¥₹₺₽%]$")
_SPACE_IN_THOUSANDS = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
# The point or the comma is the decimal mark, and the other one separates thousands.
_WITH_MARK = {
    ".": re.compile(r"[+-]?(([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d*)?|,\d+)([eE][+-]?\d+)?"),
}


def readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that fits it. `1,250` has two, and a word none."""
    text = unicodedata.normalize("NFKC", cell).strip().translate(_SIGNS)
    text = _SPACE_IN_THOUSANDS.sub("", _UNIT.sub(r"\1", text).strip())
    values = {
        mark: float(text.replace("," if mark == "." else ".", "").replace(",", "."))
        for mark, pattern in _WITH_MARK.items()
        if pattern.fullmatch(text)
    }
    return {mark: value for mark, value in values.items() if math.isfinite(value)}


def unit_of(cell: str) -> str:
    return re.sub(r"[^$€£¥₹₺₽%]", "", cell)


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that some cell proves, as `3,5` and `1,250.5` do."""
    return {next(iter(values)) for values in map(readings, cells) if len(values) == 1}
