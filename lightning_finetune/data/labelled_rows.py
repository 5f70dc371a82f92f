"""The one way from a file's rows to labels, for every kind of input, in training and in evaluation."""

import filecmp
import os
import sys
from abc import ABC, abstractmethod
from array import array
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from lightning_finetune.data.strings import Labels
from lightning_finetune.data.times import TimeColumns
from lightning_finetune.data.unused_columns import UnusedColumns
from lightning_finetune.errors import DataError
from lightning_finetune.old_runs import old_run
from lightning_finetune.reading.columns import Columns, as_list
from lightning_finetune.reading.rows import Row, Table
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.base import Objection
from lightning_finetune.tasks.detection import DEFAULT_TASK, find_task
from lightning_finetune.tasks.label_cells import LabelCells
from lightning_finetune.tasks.labels import NO, LabelColumn, LabelStyle, unlabelled_marks

AnyFile = TypeVar("AnyFile", bound="LabelledRows")

_STYLE_OF_OLD_RUNS = LabelStyle(unlabelled=[], has_codes=False, no_mark=NO, blank_is_no=True, may_be_thousands=False)


class DroppedRow(NamedTuple):
    """A row that was left out. `line` is the line of the file on which it starts, counted from 1."""

    line: int
    reason: str


class FileToScore(NamedTuple):
    path: Path
    text_column: Columns
    label_column: Columns
    encoding: str | None


Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | None


def by_part(files_of_split: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """A split's first file is the part of its name, and further ones are "train 2" and so on."""
    return {
        split if number == 1 else f"{split} {number}": file
        for split, files in files_of_split.items()
        for number, file in enumerate(files, 1)
    }


def distinct_paths(given: Paths) -> list[str]:
    """Files with the same contents count once."""
    paths: list[str] = []
    for path in map(str, [given] if isinstance(given, str | os.PathLike) else given or ()):
        if path and not any(_are_equal(path, other) for other in paths):
            paths.append(path)
    return paths


def split_of(part: str) -> str:
    return part.partition(" ")[0]


def _are_equal(path: str, other: str) -> bool:
    try:
        return Path(path).samefile(other) or filecmp.cmp(path, other, shallow=False)
    except OSError:  # Reading the file will name the cause.
        return False


@dataclass
class LabelledRows(ABC):
    """The label cells of a file's usable rows, as they are written, and the rows that were left out.

    Each kind of input adds what goes into the model.
    """

    file: str
    label_cells: LabelCells
    # None while only the labels can tell. The rows are then taken as for classes.
    task: type[Task] | None
    # Set for a file that may be split by time.
    times: TimeColumns | None = field(default=None, kw_only=True)
    unused: UnusedColumns | None = field(default=None, kw_only=True)
    # Where those two are another file's: for each column of that file, its place in this one, if it has one.
    _places: list[int | None] | None = field(default=None, init=False)

    @abstractmethod
    def hashes(self) -> np.ndarray:
        """A `row_hash` for each row."""

    @abstractmethod
    def describe(self, at: int) -> str:
        """A row as the report shows it."""

    @abstractmethod
    def parsed(self, encoder: Any) -> Sequence[Any]:
        """The rows as that encoder of their kind takes them."""

    def go_on_from(self, first: "LabelledRows", table: Table, used: Sequence[int]) -> None:
        """For a further training file, before `collect`: its times and its unused cells join those of the first."""
        self.times, self.unused = first.times, first.unused
        places = {name.casefold(): at for at, name in enumerate(table.columns)}
        self._places = [places.get(name.casefold()) for name in first._columns]
        if len(first._columns) == len(table.columns) and all(at is None for at in self._places):
            self._places = None  # One of the two has no header.
        elif self.unused:
            self.unused.add_names(UnusedColumns(table, used).names)
        if self.times:
            self.times.files.append(str(table.path))

    def collect(
        self,
        table: Table,
        parse: Callable[[list[str]], Any],
        keep: Callable[[Any], None],
        max_rows: int | None,
        style: LabelStyle,
    ) -> None:
        """`parse` takes a row's cells, and raises a ValueError if they are unusable. `keep` gets what it returns."""
        self._columns: Sequence[str] = table.columns
        self._sample = self._sampled_cells(table.sample)
        verdicts = _Verdicts(self._screen(style))
        label_ids, lines = array("q"), array("q")
        self.dropped: list[DroppedRow] = []
        self.malformed = 0
        self._rejected = Counter[str]()
        for line, values, problem in table:
            if problem:
                self.malformed += 1
                self.dropped.append(DroppedRow(line, sys.intern(problem)))
                continue
            try:
                inputs, cell = parse(values), self.label_cells.cell(values)
            except ValueError as reason:
                self.dropped.append(DroppedRow(line, sys.intern(str(reason))))
                continue
            if isinstance(verdict := verdicts[cell], str):
                self._rejected[cell] += 1
                self.dropped.append(DroppedRow(line, verdict))
                continue
            keep(inputs)
            if self._places:
                values = ["" if at is None else values[at] for at in self._places]
            if self.times:
                self.times.add(values)
            if self.unused:
                self.unused.add(values)
            lines.append(line)
            label_ids.append(verdict)
            if len(label_ids) == max_rows:
                break
        self.cells = Labels(verdicts.kept, np.array(label_ids, dtype=np.int64))
        self.lines = np.asarray(lines)

    def column(self, style: LabelStyle, *, with_rejected: bool = False) -> LabelColumn:
        counts = self.cells.counts() + self._rejected if with_rejected else self.cells.counts()
        return LabelColumn(counts, self.label_cells.name, self.file, style)

    def has_the_rows_of(self, style: LabelStyle) -> bool:
        """Whether reading the file in this style would keep the same rows."""
        objection = self._screen(style)
        return not any(map(objection, self.cells.names)) and all(map(objection, self._rejected))

    def labels(self, task: type[Task], style: LabelStyle) -> Labels:
        label_of_cell = {cell: self.label_cells.label(cell, style) for cell in self.cells.names}
        settled = task.settle(self.column(style).mapped(lambda cell: [label_of_cell[cell]]))
        return self.cells.renamed({cell: settled[label] for cell, label in label_of_cell.items()})

    def require_most_rows(self, advice: str = "") -> None:
        """Most rows of a table must be usable, but for those that nobody has labelled."""
        kept, dropped = len(self.cells), self.dropped
        if self.unparsed() > kept or not kept:
            example = f" Line {dropped[0].line}: {dropped[0].reason}." if dropped else ""
            raise DataError(
                f"Only {kept:,} of {kept + len(dropped):,} rows of {self.file} can be used.{example}{advice}"
            )

    def unparsed(self) -> int:
        """How many rows were dropped for another reason than an empty cell."""
        return sum("blank" not in row.reason and "missing" not in row.reason for row in self.dropped)

    def _screen(self, style: LabelStyle) -> Objection:
        return self.label_cells.screen(self.task or DEFAULT_TASK, self._sample, style)

    def _sampled_cells(self, sample: Sequence[Row]) -> list[str]:
        cells = []
        for row in sample:
            if not row.problem:
                with suppress(ValueError):
                    cells.append(self.label_cells.cell(row.values))
        return cells


class _Verdicts(dict[str, int | str]):
    """For each cell, its place in `kept`, or the reason why it is no label."""

    def __init__(self, objection: Objection) -> None:
        self.kept: list[str] = []
        self._objection = objection

    def __missing__(self, cell: str) -> int | str:
        self[cell] = self._objection(cell) or len(self.kept)
        if self[cell] == len(self.kept):
            self.kept.append(cell)
        return self[cell]


@dataclass
class Settled(Generic[AnyFile]):
    """Files and their rows' labels, by the parts of `by_part`. The training files have settled the style."""

    files: Mapping[str, AnyFile]
    labels: dict[str, Labels]
    task: type[Task]
    style: LabelStyle

    def config(self) -> dict[str, Any]:
        """The keys of config.json by which evaluation reads labels as this run did."""
        names = self.files["train"].label_cells.names
        return {"label_column": names if len(names) > 1 else names[0], **self.style.config()}


def trained_label_columns(config: Mapping[str, Any]) -> list[str]:
    return [str(name) for name in as_list(config.get("label_column"))]


def read_and_settle(
    read: Callable[[type[Task] | None, LabelStyle], Mapping[str, AnyFile]],
    task: type[Task] | None,
    style: LabelStyle,
    find: Callable[[LabelColumn], type[Task]] = find_task,
) -> Settled[AnyFile]:
    """`style` has what the settings or an earlier training have settled. The training files settle the rest.

    The task and the style decide which rows are usable, so finding them can take further reads.
    """
    is_old_run = old_run()
    style = _STYLE_OF_OLD_RUNS if is_old_run else style
    named, files = task, read(task, style)
    first, *others = files.values()
    if not (task := first.task):
        marked = style.filled(unlabelled=unlabelled_marks(_training_column(files, style)))
        counts = sum((file.column(marked, with_rejected=True).counts for file in files.values()), Counter[str]())
        task = find(first.column(marked)._replace(counts=counts))
        if task is not DEFAULT_TASK:
            named, files = task, read(task, style)
            first, *others = files.values()
    if "train 2" in files:
        # Which values are labels shows only in all rows, whereas each file may write them in its own way.
        together = first.label_cells.style_of(task, _training_column(files, style))
        style = style.filled(unlabelled=together.unlabelled, has_codes=together.has_codes)
    style = first.label_cells.style_of(task, first.column(style))
    # What is a label in the first file is one in the others, however rare it is there.
    for_reading = style.filled(names=first.cells.names) if others and not is_old_run else style
    if not all(file.has_the_rows_of(for_reading) for file in files.values()):
        files = read(named, for_reading)
    labels, names = dict[str, Labels](), style.names
    for part, file in files.items():
        own = file.label_cells.style_of(task, file.column(replace(style, names=names))) if labels else style
        labels[part] = file.labels(task, own)
        if (found := task.names_of(labels[part].names)) is None:
            continue
        if names and not found and split_of(part) != "train" and not is_old_run:
            raise DataError(f"{file.column(own)} gives no row a label, so there is nothing to score. Label its rows.")
        names = list(dict.fromkeys([*(names or ()), *found]))
    return Settled(files, labels, task, style)


def _training_column(files: Mapping[str, LabelledRows], style: LabelStyle) -> LabelColumn:
    first, *others = (file.column(style) for part, file in files.items() if split_of(part) == "train")
    return first._replace(counts=sum((each.counts for each in others), first.counts))
