"""What a single cell holds: a label, a number as people write it, or nothing."""

import datetime
import json
import math
import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

_PLAIN_NUMBER = re.compile(r"[+-]?((0|[1-9]\d{0,30})(\.\d{0,30})?|\.\d{1,30})([eE][+-]?\d{1,2})?")
_WHOLE_WITH_DECIMAL_COMMA = re.compile(r"([+-]?\d+),00?")
_NUMBER = re.compile(r"[+-]?[.,]?\d[\d.,]*([eE][+-]?\d+)?")
_MISSING = frozenset(
    ("", "-", "?", "na", "n/a", "<na>", "nan", "none", "null", "\\n", "inf", "-inf", "infinity", "-infinity")
)
_SPREADSHEET_ERROR = re.compile(r"#(n/a|name\?|[a-z/0]+!)")
_SURROGATE = re.compile("[\ud800-\udfff]")
_ASCII_OF_SIGN = {ord("\N{MINUS SIGN}"): "-"} | {ord(sign) + 0xFEE0: sign for sign in "+-.0123456789"}  # Full width.
_INVISIBLE = dict.fromkeys(map(ord, "\0\u200b\u200e\u200f\ufeff"))

_UNIT = re.compile(r"^([+-]?)[$€£¥₹₺₽]|[$€£¥₹₺₽%]$")
_SPACE_IN_THOUSANDS = re.compile(r"(?<=\d)[ '\u2019](?=\d{3}(?!\d))")
# The point or the comma is the decimal mark, and the other one separates thousands.
_WITH_MARK = {
    ".": re.compile(r"[+-]?(([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d+)(\.\d*)?|\.\d+)([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(([1-9]\d{0,2}(\.\d{3})+|\d+)(,\d*)?|,\d+)([eE][+-]?\d+)?"),
}


def tidy(cell: str) -> str:
    """A name or label without what cannot be seen: outer space, zero-width marks, and how accents are stored."""
    return " ".join(unicodedata.normalize("NFC", cell).translate(_INVISIBLE).split())


def normalize_label(cell: str) -> str:
    """One spelling for each label: `5`, `5.0` and ` 5` are all "5". Words and codes such as `007` stay as they are."""
    label = tidy(cell)
    number = label.translate(_ASCII_OF_SIGN)
    if whole := _WHOLE_WITH_DECIMAL_COMMA.fullmatch(number):
        number = whole[1]
    # "1e5" with neither point nor sign is as likely a hexadecimal code.
    if not _PLAIN_NUMBER.fullmatch(number) or (number.isalnum() and not number.isdigit() and number[-2:] != "e0"):
        return label
    digits = f"{Decimal(number):f}"
    digits = digits.rstrip("0").rstrip(".") if "." in digits else digits
    return "0" if digits == "-0" else digits


def are_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def has_letter(text: str) -> bool:
    return any(map(str.isalpha, text))


def is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(cell.strip()) is not None


def is_missing(cell: str) -> bool:
    """Whether the cell is blank, or is what some program writes for a missing value."""
    mark = cell.strip().lower()
    return mark in _MISSING or _SPREADSHEET_ERROR.fullmatch(mark) is not None


def to_cell(value: Any) -> str:
    """The text of a value from a typed format: JSON, Parquet or a workbook."""
    if isinstance(value, str):
        # Half of an escaped emoji, as a cut text leaves it, is no character, and tokenizers refuse it.
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if type(value) is int:
        return str(value)
    if value is None or value != value:
        return ""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, list | tuple | dict):
        return to_cell(json.dumps(value, ensure_ascii=False, default=to_cell, skipkeys=True))
    if isinstance(value, bytes):
        return value.decode("utf-8", "replace")
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value)


def number_readings(cell: str) -> dict[str, float]:
    """The cell's value under each decimal mark that fits it. `1,250` has two, and a word none."""
    text = unicodedata.normalize("NFKC", cell).strip().translate(_ASCII_OF_SIGN)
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
    return {next(iter(values)) for values in map(number_readings, cells) if len(values) == 1}


def number_or_nan(cell: str) -> float:
    """A finite number as a program writes it."""
    try:
        return value if math.isfinite(value := float(cell)) else math.nan
    except ValueError:
        return math.nan


def plain_number(cell: str, column: str) -> float:
    """A number as a program writes it: NaN if it is missing, and a ValueError that says so if it is no number."""
    try:
        value = float(cell)
    except ValueError:
        if is_missing(cell):
            return math.nan
        raise ValueError(f"{column} is {cell[:40]!r}, which is not a number") from None
    if math.isinf(value):
        raise ValueError(f"{column} is infinite")
    return value
