"""The one way from a table's rows to labels, for texts and tables alike."""

import sys
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lightning_finetune.data.label_cells import LabelCells
from lightning_finetune.data.reading import Row
from lightning_finetune.data.strings import Labels
from lightning_finetune.tasks import Classification, Task
from lightning_finetune.tasks.base import LabelColumn, Objection

AnyFile = TypeVar("AnyFile", bound="LabelledRows")


class DroppedRow(NamedTuple):
    """A row that was left out. `line` is the line of the file on which it starts, counted from 1."""

    line: int
    reason: str


@dataclass
class LabelledRows:
    """The label cells of a file's usable rows, as they are written, and the rows that were left out."""

    file: str
    label_cells: LabelCells
    # None while only the labels can tell. The rows are then taken as for classes.
    task: type[Task] | None

    def collect(
        self,
        rows: Iterable[Row],
        sample: Sequence[Row],
        parse: Callable[[list[str]], Any],
        keep: Callable[[Any], None],
        max_rows: int | None,
    ) -> None:
        """`parse` takes a row's cells, and raises a ValueError if they are unusable. `keep` gets what it returns."""
        verdicts = _Verdicts((self.task or Classification).screen(self._sampled_cells(sample)))
        label_ids = array("q")
        self.dropped: list[DroppedRow] = []
        self.malformed = 0
        self._rejected = Counter[str]()
        for line, values, problem in rows:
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
            label_ids.append(verdict)
            if len(label_ids) == max_rows:
                break
        self.cells = Labels(verdicts.kept, np.array(label_ids, dtype=np.int64))

    def column(self, *, with_rejected: bool = False) -> LabelColumn:
        counts = self.cells.counts() + self._rejected if with_rejected else self.cells.counts()
        return LabelColumn(counts, self.label_cells.name, self.file)

    def unparsed(self) -> int:
        """How many rows were dropped for another reason than an empty cell."""
        return sum("blank" not in row.reason and "missing" not in row.reason for row in self.dropped)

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


def read_for_their_task(
    read: Callable[[type[Task] | None], Mapping[str, AnyFile]],
    task: type[Task] | None,
    find_task: Callable[[LabelColumn], type[Task]],
) -> tuple[Mapping[str, AnyFile], type[Task]]:
    """A run's files by split, and the task. That decides which rows are usable, so finding it can take two reads."""
    files = read(task)
    if task := files["train"].task:
        return files, task
    columns = [file.column(with_rejected=True) for file in files.values()]
    task = find_task(columns[0]._replace(counts=sum((column.counts for column in columns), Counter[str]())))
    return (files if task is Classification else read(task)), task


def settled_labels(files: Sequence[LabelledRows], task: type[Task]) -> list[Labels]:
    label_of_cell = task.settle([file.column() for file in files])
    return [file.cells.renamed(label_of_cell) for file in files]
