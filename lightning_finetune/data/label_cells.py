"""Where a row's label stands: in one cell, or in a column of 0 and 1 for each label."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from lightning_finetune.cells import is_missing, normalize_label
from lightning_finetune.data.encoders.features import number
from lightning_finetune.data.reading import Row, Table
from lightning_finetune.data.reading.columns import profile
from lightning_finetune.errors import ConfigError
from lightning_finetune.tasks import Classification, MultiLabel, Task
from lightning_finetune.tasks.finding import doubt
from lightning_finetune.wording import listing

_MARKS = dict.fromkeys(("1", "true", "yes", "y", "x"), True) | dict.fromkeys(("0", "false", "no", "n", ""), False)
# A column of 0 and 1 with one of these words describes the row, and is no label.
_NO_FLAG_WORDS = {
    "id",
    "index",
    "idx",
    "unnamed",
    "split",
    "fold",
    "verified",
    "vine",
    "votes",
    "prediction",
    "predicted",
}


@dataclass
class LabelCells:
    """One column."""

    places: list[int]
    names: list[str]

    @property
    def name(self) -> str:
        return ", ".join(self.names)

    def cell(self, values: list[str]) -> str:
        """The row's label as one cell. A ValueError says why there is none."""
        return values[self.places[0]]


@dataclass
class Flags(LabelCells):
    """A column for each label."""

    one_class: bool
    # Where 0 is written out, a row of empty cells has not been labelled.
    writes_zeros: bool

    def cell(self, values: list[str]) -> str:
        cells = [values[at].strip() for at in self.places]
        marks = [_mark(cell) for cell in cells]
        if None in marks:
            at = marks.index(None)
            raise ValueError(f"{self.names[at]} is {cells[at]!r:.40}, and not 0 or 1")
        if self.writes_zeros and not any(cells):
            raise ValueError("the labels are blank")
        names = [name for name, mark in zip(self.names, marks, strict=True) if mark]
        if not self.one_class:
            return json.dumps(names, ensure_ascii=False)
        if len(names) != 1:
            raise ValueError(f"{len(names)} classes are marked, and not one")
        return names[0]


@dataclass
class FlagsAndOthers(Flags):
    """Also reads the marks in `others`, by place. They may be no labels at all, so they never spoil a row."""

    others: dict[int, str]

    def cell(self, values: list[str]) -> str:
        marked = [name for at, name in self.others.items() if _mark(values[at].strip())]
        if not self.one_class:
            return json.dumps([*json.loads(super().cell(values)), *marked], ensure_ascii=False)
        if len(marked) == 1 and not any(_mark(values[at].strip()) for at in self.places):
            return marked[0]
        return super().cell(values)


@dataclass
class Threshold(LabelCells):
    """A number that makes the class 1 from `positive_from` on, and the class 0 below."""

    positive_from: float

    def cell(self, values: list[str]) -> str:
        cell = super().cell(values)
        if is_missing(cell):
            return cell
        return str(int(number(normalize_label(cell), self.name) >= self.positive_from))


def label_cells(
    columns: Sequence[str], sample: Sequence[Row], places: list[int], task: type[Task] | None, file: str
) -> tuple[LabelCells, type[Task] | None]:
    """Also returns the task, which several columns settle."""
    names = [columns[at] for at in places]
    if len(places) == 1:
        return LabelCells(places, names), task
    rows = [[row.values[at].strip() for at in places] for row in sample if not row.problem]
    are_marks = 2 * sum(_mark(cell) is None for row in rows for cell in row) < len(rows) / 2
    if not are_marks or (task and not issubclass(task, Classification | MultiLabel)):
        raise ConfigError(
            f"data.label_column names several columns of {file}: {listing(names)}. That is for a column of 0 and 1 per "
            "label.\nFor classes or numbers, train a model on each column."
        )
    if task is None and all(sum(_mark(cell) is True for cell in row) == 1 for row in rows):
        raise doubt(f"In {file}, each row has a 1 in just one of {listing(names)}", Classification, MultiLabel)
    task = task or MultiLabel
    writes_zeros = any(cell and _mark(cell) is False for row in rows for cell in row)
    return Flags(places, names, issubclass(task, Classification), writes_zeros), task


def find_flags(table: Table, other_than: Collection[int]) -> list[int]:
    """The columns of 0 and 1, if at least two of them vary."""
    places, varying = [], 0
    for column in profile(table, other_than):
        if column.words & _NO_FLAG_WORDS:
            continue
        marks = [_mark(cell) for cell in column.cells]
        # A few other values are slips, or mark rows with no label.
        if marks.count(None) <= 0.05 * len(marks) and any(column.cells) and len(set(column.cells)) <= 6:
            places.append(column.at)
            varying += True in marks and False in marks
    return places if varying > 1 else []


def _mark(cell: str) -> bool | None:
    mark = _MARKS.get(cell)
    return _MARKS.get(normalize_label(cell).lower()) if mark is None else mark
