"""The column of times by which a file is split."""

import re
from collections.abc import Collection, Sequence
from datetime import date
from typing import NamedTuple

import numpy as np

from lightning_finetune.data.strings import Strings
from lightning_finetune.errors import DataError
from lightning_finetune.reading.cells import number_or_nan
from lightning_finetune.reading.names import words_of
from lightning_finetune.reading.rows import Table

# A column with more gaps, such as the day on which an order came back, would split by what fills it.
_LEAST_SHARE_OF_TIMES = 0.9
_PLAIN_WORDS = {"timestamp", "date", "datetime", "datum", "fecha", "tarih", "дата", "日期"}
_TIME_WORDS = _PLAIN_WORDS | {"time", "ts", "t", "dt", "at", "on", "epoch", "unix", "unixtime", "day", "hour"}
_TIME_WORDS |= {"created", "when", "stamp", "utc", "zeit"}
_BIRTH_WORDS = {"birth", "birthday", "birthdate", "born", "dob"}
# Seconds since 1970, 20240131, and 20240131183000 as `_numbers` leaves it.
_RANGES_OF_TIMES = ((3e8, 4.2e9), (1.9e7, 2.1e7), (1.9e10, 2.1e10))
_SECONDS_OF_OUR_YEARS, _DAYS_OF_A_SPREADSHEET = (7.8e8, 2.2e9), (25_000, 60_000)
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_CLOCK = re.compile(
    r"(?<!\d)(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))?\s?(?:([ap])\.?m\.?)?\s?(?:z|[a-z]{1,3}[tc])?\s?"
    r"(?:([+-])(\d\d):?(\d\d)?)?"
)
_FIELD = r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?"
_DAY = re.compile(
    rf"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?{_FIELD}([-/., 年]+){_FIELD}(?:[-/., 月]+{_FIELD})?[.,日]?"
)
_LONGEST_TIME = 60
# The places of the year, the month and the day.
_ORDERS = _DAY_FIRST, _MONTH_FIRST, _YEAR_FIRST = (2, 1, 0), (2, 0, 1), (0, 1, 2)


class Times(NamedTuple):
    """Numbers in the order of the rows' times, and NaN for a row with none."""

    column: str
    values: np.ndarray


class TimeColumns:
    """Keeps the cells of those columns whose first rows hold times, and then chooses one."""

    def __init__(self, table: Table, other_than: Collection[int], named: Sequence[int]) -> None:
        """`other_than` and `named` are places of columns. A named one is taken whatever its first rows hold."""
        self.files, self._columns, self._is_named = [str(table.path)], table.columns, bool(named)
        rows = [row.values for row in table.sample if not row.problem]
        others = (at for at in range(len(table.columns)) if at not in other_than)
        found = (at for at in others if _holds_times(table.columns[at], [row[at] for row in rows]))
        self._cells = {at: Strings() for at in named or found}

    def add(self, values: Sequence[str]) -> None:
        for at, cells in self._cells.items():
            cells.append(values[at])

    def chosen(self) -> Times | None:
        """Of several, one with a plain name. Else the latest, since a row also tells of earlier events."""
        readings = {at: _readings(cells) for at, cells in self._cells.items()}
        places = [at for at, each in readings.items() if self._is_named or _vary(each[0])]
        if not places:
            return None

        def rank(at: int) -> tuple[bool, float]:
            return _is_plain(self._columns[at]), float(np.median(np.nan_to_num(readings[at][0])))

        at = max(places, key=rank)
        return Times(self._columns[at], self._only_reading(at, readings[at]))

    def _only_reading(self, at: int, readings: list[np.ndarray]) -> np.ndarray:
        where, cells = f"The column {self._columns[at]!r} of {' and '.join(self.files)}", self._cells[at]
        way_on = "Write the times as 2024-01-31 or 2024-01-31 18:30, set data.time_column, or set data.split=random."
        is_time = ~np.isnan(readings[0])
        if not _are_mostly(is_time):
            raise DataError(
                f"{where} has no time in {(~is_time).sum():,} of {len(cells):,} rows, such as "
                f"{cells[int(is_time.argmin())]!r:.60}, so the rows cannot be split by time.\n{way_on}"
            )
        if len({each.argsort(kind="stable").tobytes() for each in readings}) == 1:
            return readings[0]
        in_order = [each for each in readings if _is_sorted(each)]
        if len(in_order) != 1:
            raise DataError(
                f"{where} leaves open which number is the day, as in "
                f"{cells[int(is_time.argmax())]!r}, so the rows cannot be split by time.\n{way_on}"
            )
        return in_order[0]


def _holds_times(name: str, cells: Sequence[str]) -> bool:
    words = words_of(name)
    if words & _BIRTH_WORDS or not cells:
        return False
    numbers = _numbers(cells)
    if not _are_mostly(~np.isnan(numbers)):
        # 1.2.10 is as likely a version, and 10-11-12 a code.
        is_date = words & _TIME_WORDS or any(re.search(r"\d{4}|/|[^\W\d]", cell) for cell in cells)
        return bool(is_date) and _are_mostly(~np.isnan(_readings(cells)[0]))
    # Ids and amounts can be as large as times, so numbers need the name of a time, or a file with no names.
    ranges = [
        *(_RANGES_OF_TIMES if words & _TIME_WORDS else ()),
        *([_DAYS_OF_A_SPREADSHEET] if words & _PLAIN_WORDS else ()),
        *(() if words else [_SECONDS_OF_OUR_YEARS]),
    ]
    return _is_plain(name) or any(_are_mostly((low <= numbers) & (numbers <= high)) for low, high in ranges)


def _is_plain(name: str) -> bool:
    return len(words := words_of(name)) == 1 and words <= _PLAIN_WORDS


def _are_mostly(is_time: np.ndarray) -> bool:
    return bool(is_time.sum() >= _LEAST_SHARE_OF_TIMES * len(is_time))


def _vary(times: np.ndarray) -> bool:
    return len(np.unique(times[~np.isnan(times)])) > 1


def _is_sorted(times: np.ndarray) -> bool:
    steps = np.diff(times[~np.isnan(times)])
    return bool((steps >= 0).all() or (steps <= 0).all())


def _readings(cells: Sequence[str]) -> list[np.ndarray]:
    """The times, in each order of day, month and year that reads most cells."""
    numbers = _numbers(cells)
    if _are_mostly(~np.isnan(numbers)):
        return [numbers]
    readings = np.fromiter(map(_Dates().__getitem__, cells), dtype=(float, len(_ORDERS)), count=len(cells)).T
    gaps = np.isnan(readings).sum(axis=1)
    return list(readings[gaps == gaps.min()])


def _numbers(cells: Sequence[str]) -> np.ndarray:
    """Milliseconds, microseconds and nanoseconds since 1970 become seconds."""
    numbers = np.fromiter(map(number_or_nan, cells), dtype=float, count=len(cells))
    for _ in range(3):
        numbers[numbers > 1e11] /= 1000
    return numbers


class _Dates(dict[str, list[float]]):
    """For a cell, the seconds since 1970 in each of the orders. It keeps those of each day."""

    def __missing__(self, cell: str) -> list[float]:
        text = cell.lower().strip() if len(cell) <= _LONGEST_TIME else ""
        if clock := _CLOCK.search(text):
            seconds = _seconds_of_clock(*clock.groups())
            return [each + seconds for each in self[f"{text[: clock.start()].rstrip('t:')} {text[clock.end() :]}"]]
        day = _DAY.fullmatch(text)
        self[cell] = [_midnight(day, order) if day else np.nan for order in _ORDERS]
        return self[cell]


def _seconds_of_clock(*parts: str | None) -> float:
    hour, minute, second, half, sign, zone_hours, zone_minutes = (part or "0" for part in parts)
    hours = int(hour) % 12 + 12 * (half == "p") if half in "ap" else int(hour)
    zone = (int(zone_hours) * 60 + int(zone_minutes)) * (-1 if sign == "-" else 1)
    return (hours * 60 + int(minute) - zone) * 60 + float(second.replace(",", "."))


def _midnight(day: re.Match[str], order: tuple[int, int, int]) -> float:
    """`order` counts only where the cell leaves it open."""
    first, separator, second, third = day.groups()
    if first.isdigit() and len(first) == 4:
        order = _YEAR_FIRST
    elif third is None or (order == _YEAR_FIRST and not re.fullmatch(r"\d\d-\d\d-\d\d", day[0])):
        return np.nan
    elif first.isalpha():
        order = _MONTH_FIRST
    elif second.isalpha() or "." in separator:
        order = _DAY_FIRST
    year, month, number = ((first, second, third or "1")[at] for at in order)
    try:
        years = int(year) + (0 if len(year) != 2 else 2000 if int(year) < 69 else 1900)
        when = date(years, _MONTHS.index(month[:3]) + 1 if month.isalpha() else int(month), int(number))
    except ValueError:
        return np.nan
    return (when - date(1970, 1, 1)).days * 86_400.0 if 1900 <= years <= 2100 else np.nan
