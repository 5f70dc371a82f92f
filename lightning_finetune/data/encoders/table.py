"""A row of sparse and dense columns."""

import json
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from lightning_finetune.data.encoders.base import Encoded, Encoder
from lightning_finetune.data.encoders.features import Features, category, locate, number
from lightning_finetune.errors import ConfigError
from lightning_finetune.model_folder import write_model_config
from lightning_finetune.reading.cells import to_cell
from lightning_finetune.reading.columns import Columns
from lightning_finetune.reading.layouts import Layout
from lightning_finetune.reading.rows import Table
from lightning_finetune.tasks import Task


@dataclass
class TableRows(Encoded):
    sparse_ids: np.ndarray
    dense: np.ndarray

    def inputs(self, examples: np.ndarray) -> tuple[np.ndarray, ...]:
        return self.sparse_ids[examples].astype(np.int64), self.dense[examples]

    def batches(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        yield rows


class TableEncoder(Encoder):
    name = "table"

    def __init__(self, features: Features, layout: Layout | None = None) -> None:
        """Columns that training was given by their positions are found by the `layout` of its file."""
        self.features, self.layout = features, layout
        self._id_maps = features.id_maps()
        self.columns = [*features.sparse, *features.dense]

    @classmethod
    def open(cls, folder: Path, config: Mapping[str, Any]) -> "TableEncoder":
        return cls(Features.open(folder), Layout.from_config(config))

    def save(self, folder: Path, task: Task) -> None:
        self.features.save(folder)
        more = task.config() | (self.layout.config() if self.layout else {})
        write_model_config(folder, task=task.name, inputs=self.name, labels=task.labels, **more)

    def locate(self, table: Table, text_column: Columns) -> tuple[Table, list[int]]:
        if text_column is not None:
            raise ConfigError(f"This model takes no text, but the columns {', '.join(self.columns)}.")
        if self.layout:
            return table, self.layout.numbered(table, self.layout.inputs)
        table = Layout.by_names(self.columns).with_header(table)
        return table, locate(table, self.columns, "the model's column")

    def cells(self, row: Any) -> list[str]:
        if not isinstance(row, Mapping) or not all(column in row for column in self.columns):
            raise ValueError(f"this model takes mappings with the keys {', '.join(self.columns)}")
        return [_cell(row[name], known) for name, known in zip_longest(self.columns, self._id_maps, fillvalue=())]

    def parse(self, cells: Sequence[str]) -> tuple[list[int], list[float]]:
        ids = [known.get(category(cell), 0) for known, cell in zip(self._id_maps, cells, strict=False)]
        return ids, list(map(number, cells[len(ids) :], self.features.dense))

    def encode(self, rows: Sequence[tuple[list[int], list[float]]]) -> TableRows:
        ids, numbers = zip(*rows, strict=True)
        return TableRows(np.array(ids), self.features.scale(np.array(numbers)))


def typed(cell: str, vocabulary: Container[str]) -> Any:
    """A cell as a program would hold it: None, a bool or a number where it is one."""
    try:
        value = json.loads(cell or "null")
    except (ValueError, RecursionError):
        return cell
    # Where a column has `True` as well as `true`, the bool stands for the first.
    is_taken = isinstance(value, bool) and str(value) in vocabulary
    return value if to_cell(value) == cell and not is_taken else cell


def _cell(value: Any, known: Container[str]) -> str:
    """As a typed file holds the value, unless the training file had it as Python prints it."""
    if value is not None and str(value) in known:
        return str(value)
    try:
        return to_cell(value.item() if isinstance(value, np.number | np.bool_) else value)
    except TypeError:  # pandas' NA cannot be compared.
        return ""
