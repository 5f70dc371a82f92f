"""How the cells of a table become DeepFM's inputs, in training and in prediction alike."""

import json
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product, zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from lightning_finetune.data import frames
from lightning_finetune.data.encoder import Encoded, Encoder
from lightning_finetune.data.layouts import Layout
from lightning_finetune.errors import ConfigError
from lightning_finetune.own_files import write_text
from lightning_finetune.reading.cells import normalize_label, plain_number, to_cell
from lightning_finetune.reading.columns import Columns, find_column
from lightning_finetune.reading.rows import Table
from lightning_finetune.tasks import Task

FEATURES_FILE = "features.json"
_FORMAT_VERSION = 2
_MOST_DEVIATIONS = 10
# How programs write the same value.
_SPELLINGS = (
    ("true", "True", "TRUE", "1"),
    ("false", "False", "FALSE", "0"),
    ("", "nan", "NaN", "null", "NULL", "None", "<NA>", "NaT", "NA", "\\N"),
)

CRITEO_DENSE = [f"I{number}" for number in range(1, 14)]
CRITEO_SPARSE = [f"C{number}" for number in range(1, 27)]


def locate(table: Table, names: Sequence[str], key: str) -> list[int]:
    """Where the named columns stand. A Criteo log has no header, and no label column if it is for prediction."""
    layout = ["label", *CRITEO_DENSE, *CRITEO_SPARSE][-len(table.columns) :]
    if not table.has_header and len(table.columns) in (39, 40) and set(names) <= set(layout):
        return [layout.index(name) for name in names]
    return [find_column(table, name, key) for name in names]


def category(cell: str) -> str:
    """A cell of a sparse column. `7` and `7.0` are one id, but a hash such as `12e45678` is no number."""
    cell = cell.strip()
    return normalize_label(cell) if cell.endswith("0") and "." in cell else cell


def _squash(values: np.ndarray) -> np.ndarray:
    # Counts have long tails, which would leave all but a few rows at the mean.
    return np.sign(values) * np.log1p(np.abs(values))


@dataclass
class Features:
    """The vocabulary of each sparse column, and the mean and deviation of each dense one."""

    # A value's id is its place in the list plus 1. Id 0 stands for every rare or unseen value.
    sparse: dict[str, list[str]]
    dense: dict[str, tuple[float, float]]
    # Whether a value that the vocabulary has in another spelling gets that one's id. Not so for an old run.
    any_spelling: bool

    @property
    def vocabulary_sizes(self) -> list[int]:
        return [len(values) + 1 for values in self.sparse.values()]

    def id_maps(self) -> list[dict[str, int]]:
        maps = [{value: place + 1 for place, value in enumerate(values)} for values in self.sparse.values()]
        for ids, spellings in product(maps, _SPELLINGS if self.any_spelling else ()):
            if known := [ids[each] for each in spellings if each in ids]:
                ids |= {each: known[0] for each in spellings if each not in ids}
        return maps

    def scale(self, numbers: np.ndarray) -> np.ndarray:
        """Dense inputs from raw numbers. A missing one becomes the mean."""
        mean, deviation = np.array(list(self.dense.values())).reshape(-1, 2).T
        scaled = np.nan_to_num((_squash(numbers) - mean) / deviation)
        return scaled.clip(-_MOST_DEVIATIONS, _MOST_DEVIATIONS).astype(np.float32)

    def save(self, folder: Path) -> None:
        dense = {name: {"mean": mean, "deviation": deviation} for name, (mean, deviation) in self.dense.items()}
        content = {
            "format_version": _FORMAT_VERSION,
            "any_spelling": self.any_spelling,
            "sparse": self.sparse,
            "dense": dense,
        }
        write_text(folder / FEATURES_FILE, json.dumps(content, ensure_ascii=False))

    @classmethod
    def open(cls, folder: Path) -> "Features":
        path = folder / FEATURES_FILE
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
            if content["format_version"] > _FORMAT_VERSION:
                raise ConfigError(f"{path} was written by a newer lightning-finetune. Upgrade the package.")
            dense = {name: (each["mean"], each["deviation"]) for name, each in content["dense"].items()}
            return cls(content["sparse"], dense, content.get("any_spelling", content["format_version"] > 1))
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"{path} cannot be read: {error}\nCopy the run's whole model folder.") from error


def dense_statistics(columns: Mapping[str, np.ndarray]) -> dict[str, tuple[float, float]]:
    statistics = {}
    for name, numbers in columns.items():
        present = _squash(numbers[~np.isnan(numbers)])
        varies = len(present) > 0 and np.ptp(present) > 0
        statistics[name] = (float(present.mean()) if len(present) else 0.0, float(present.std()) if varies else 1.0)
    return statistics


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
    file = FEATURES_FILE

    def __init__(self, features: Features, layout: Layout | None = None) -> None:
        """Columns that training was given by their positions are found by the `layout` of its file."""
        self.features, self.layout = features, layout
        self._id_maps = features.id_maps()
        self.columns = [*features.sparse, *features.dense]

    @classmethod
    def open(cls, folder: Path, config: Mapping[str, Any]) -> "TableEncoder":
        return cls(Features.open(folder), Layout.from_config(config))

    def _write_files(self, folder: Path, task: Task) -> dict[str, Any]:
        self.features.save(folder)
        return {}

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
        return ids, list(map(plain_number, cells[len(ids) :], self.features.dense))

    def parse_rows(self, rows: Iterable[Any]) -> list[Any]:
        # As records, the values of a frame keep their types, so a bool finds its spelling.
        has_the_columns = set(self.columns) <= set(frames.column_names(rows))
        return super().parse_rows(frames.records(rows, self.columns) if has_the_columns else rows)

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
