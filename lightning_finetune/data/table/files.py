"""The sparse and dense cells of a file's usable rows, and which rows are copies of each other."""

import math
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from lightning_finetune.data.labelled_rows import FileToScore, LabelledRows, trained_label_columns
from lightning_finetune.data.table.encoder import Features, TableEncoder, category, locate
from lightning_finetune.data.trained_rows import row_hash
from lightning_finetune.errors import DataError
from lightning_finetune.reading.cells import plain_number
from lightning_finetune.reading.columns import as_list, find_label_column, has_columns
from lightning_finetune.reading.opening import open_table
from lightning_finetune.reading.rows import Table
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.label_cells import Threshold, find_flags, label_cells
from lightning_finetune.tasks.labels import LabelStyle

_MOST_ROWS_OF_AN_ID = 5


class Records:
    """The inputs of all rows so far, in flat arrays. `codes`, `values` and `numbers` are for when all are there."""

    def __init__(self, sparse: Sequence[str], dense: Sequence[str]) -> None:
        self.sparse, self.dense = sparse, dense
        self.hashes = array("Q")
        # A value's code is the order in which its column first showed it.
        self._code_of_value: list[dict[str, int]] = [{} for _ in sparse]
        self._codes, self._numbers = array("i"), array("d")

    def append(self, row: tuple[list[str], list[float]]) -> None:
        categories, numbers = row
        columns = zip(categories, self._code_of_value, strict=True)
        self._codes.extend(known.setdefault(value, len(known)) for value, known in columns)
        self._numbers.extend(numbers)
        self.hashes.append(table_hash(categories, numbers))

    @cached_property
    def codes(self) -> np.ndarray:
        return np.asarray(self._codes).reshape(-1, len(self.sparse))

    @cached_property
    def values(self) -> list[list[str]]:
        """For each sparse column, the value of each code."""
        return [list(known) for known in self._code_of_value]

    @cached_property
    def numbers(self) -> np.ndarray:
        return np.asarray(self._numbers).reshape(len(self.hashes), len(self.dense))

    def ids(self, features: Features) -> np.ndarray:
        ids = np.zeros_like(self.codes)
        for at, (known, values) in enumerate(zip(features.id_maps(), self.values, strict=True)):
            ids[:, at] = np.array([known.get(value, 0) for value in values])[self.codes[:, at]]
        return ids

    def cells(self, row: int, write_number: Callable[[float], str]) -> dict[str, str]:
        cells = [values[code] for values, code in zip(self.values, self.codes[row], strict=True)]
        cells += ["" if math.isnan(value) else write_number(value) for value in self.numbers[row].tolist()]
        return dict(zip([*self.sparse, *self.dense], cells, strict=True))

    def describe(self, row: int) -> str:
        return ", ".join(f"{column}={cell}" for column, cell in self.cells(row, "{:.12g}".format).items())


@dataclass
class TableFile(LabelledRows):
    # The files of a run share them.
    records: Records

    def read(self, table: Table, places: Sequence[int], max_rows: int | None, style: LabelStyle) -> None:
        """`places` are those of the sparse and then the dense columns."""
        records, start = self.records, len(self.records.hashes)
        sparse = places[: len(records.sparse)]
        dense = list(zip(places[len(sparse) :], records.dense, strict=True))

        def parse(values: list[str]) -> tuple[list[str], list[float]]:
            return [category(values[at]) for at in sparse], [plain_number(values[at], name) for at, name in dense]

        self.collect(table, parse, records.append, max_rows, style)
        self._rows = slice(start, len(records.hashes))

    def hashes(self) -> np.ndarray:
        return np.asarray(self.records.hashes)[self._rows]

    def describe(self, at: int) -> str:
        return self.records.describe(self._rows.start + at)

    def parsed(self, encoder: TableEncoder) -> list[tuple[np.ndarray, np.ndarray]]:
        return list(zip(self.records.ids(encoder.features), self.records.numbers, strict=True))[self._rows]


def read_table_to_score(
    file: FileToScore, encoder: TableEncoder, task: type[Task], config: Mapping[str, Any], style: LabelStyle
) -> TableFile:
    with open_table(file.path, encoding=file.encoding) as opened:
        table, places = encoder.locate(opened, file.text_column)
        names = list(map(str, as_list(file.label_column))) or trained_label_columns(config) or ["label"]
        if encoder.layout and not file.label_column:
            label_places = encoder.layout.numbered(table, encoder.layout.labels)
        elif file.label_column or not table.has_header or has_columns(table, names):
            label_places = locate(table, names, "--label-column")
        else:
            flags = find_flags(table, places) if len(names) > 1 else []
            label_places = flags or [find_label_column(table, other_than=places)]
        if set(label_places) & set(places):
            raise DataError(f"{file.path} has no column of labels beside the model's inputs.")
        cells, _ = label_cells(table, label_places, task)
        cells = cells if file.label_column else cells.with_other_flags(table, places)
        if (positive_from := config.get("positive_from")) is not None:
            cells = Threshold(cells.places, cells.names, positive_from)
        rows = TableFile(str(file.path), cells, task, Records([*encoder.features.sparse], [*encoder.features.dense]))
        rows.read(table, places, None, style)
    rows.require_most_rows()
    return rows


def table_hash(categories: Iterable[str], numbers: Sequence[float]) -> int:
    """The hash of a row, whether its file has `True` or `true`."""
    return row_hash("\0".join(categories).lower().encode("utf-8", "surrogatepass") + array("d", numbers).tobytes())


def repeat_by_chance(hashes: np.ndarray, columns: Iterable[np.ndarray], label_ids: np.ndarray) -> bool:
    """Whether the equal rows of a table are different events, and not copies as a join or a second export makes."""
    _, groups, sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    if len(sizes) > 0.99 * len(hashes):
        return False
    if len(sizes) ** 2 <= 5 * len(hashes):
        return True
    # One very common row, such as that with every cell missing, would make most of the pairs.
    usual = sizes[groups] <= 10 * np.median(sizes[groups])
    groups, label_ids = groups[usual], label_ids[usual]
    pairs, distinct = len(groups) * (len(groups) - 1) / 2, len(np.unique(groups))
    equal, by_chance = _equal_pairs(groups), pairs
    for column in columns:
        is_id = len(np.unique(column[usual])) == distinct >= len(groups) / _MOST_ROWS_OF_AN_ID
        by_chance *= 0 if is_id else _equal_pairs(column[usual]) / pairs
    if equal <= 1.5 * by_chance + 4 * by_chance**0.5:
        return True
    # Columns that follow from each other make more equal rows too. But events differ in their labels, and copies don't.
    differing = equal - _equal_pairs(groups * (label_ids.max() + 1) + label_ids)
    return bool(differing > (1 - _equal_pairs(label_ids) / pairs) * (1.25 * by_chance + 0.05 * equal))


def _equal_pairs(values: np.ndarray) -> float:
    counts = np.unique(values, return_counts=True)[1].astype(float)
    return float(counts @ (counts - 1) / 2)
