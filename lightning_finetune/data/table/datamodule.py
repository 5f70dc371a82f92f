"""The DataModule of a table with sparse and dense columns."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lightning_finetune.data.baselines import Baseline, Rows, linear_baseline
from lightning_finetune.data.labelled_rows import Paths, read_and_settle, split_of
from lightning_finetune.data.layouts import Layout
from lightning_finetune.data.samples import sample_table
from lightning_finetune.data.strings import Labels
from lightning_finetune.data.table.encoder import (
    CRITEO_DENSE,
    CRITEO_SPARSE,
    Features,
    TableEncoder,
    TableRows,
    dense_statistics,
    locate,
    typed,
)
from lightning_finetune.data.table.files import Records, TableFile, repeat_by_chance
from lightning_finetune.data.task import FileData, Source, TaskData
from lightning_finetune.data.times import TimeColumns
from lightning_finetune.data.unused_columns import UnusedColumns
from lightning_finetune.errors import ConfigError, DataError
from lightning_finetune.old_runs import old_run
from lightning_finetune.reading.columns import Columns, as_list
from lightning_finetune.reading.opening import open_table
from lightning_finetune.reading.rows import Table
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.detection import find_task
from lightning_finetune.tasks.label_cells import Threshold, label_cells
from lightning_finetune.tasks.labels import LabelColumn, LabelStyle
from lightning_finetune.wording import listing

_NAME_THE_COLUMNS = "data.label_column=NAME 'data.sparse_columns=[A,B]' 'data.dense_columns=[C,D]'"


class TableData(FileData):
    """Rows from a Criteo click log, from any table whose columns are named, or from a sample."""

    # Equal rows of a table may well have ended differently.
    warns_of_conflicts = False

    def __init__(
        self,
        *,
        path: Paths = None,
        validation_path: Paths = None,
        test_path: Paths = None,
        label_column: Columns = None,
        encoding: str | None = None,
        max_rows: int | None = None,
        sample: str | None = None,
        sparse_columns: Sequence[str | int] | None = None,
        dense_columns: Sequence[str | int] | None = None,
        positive_from: float | None = None,
        min_count: int = 2,
        **options: Any,
    ) -> None:
        options |= {"path": path, "validation_path": validation_path, "test_path": test_path}
        super().__init__(label_column=label_column, encoding=encoding, max_rows=max_rows, **options)
        if not self._paths and sample is None:
            raise ConfigError(
                f"This experiment needs your file: data.path=FILE.\nUnless it is a Criteo log, add {_NAME_THE_COLUMNS}."
            )
        self._is_criteo = sparse_columns is None and dense_columns is None
        if self._is_criteo:
            sparse_columns, dense_columns = CRITEO_SPARSE, CRITEO_DENSE
        if not sparse_columns:
            raise ConfigError("DeepFM needs at least one column of categories or ids: 'data.sparse_columns=[A,B]'.")
        if self._task_class and self._task_class.unit != TableEncoder.unit:
            raise ConfigError(f"data.task={self._task_class.name} is for texts. Use +experiment=bert_reviews.")
        self._label_columns = [str(name) for name in as_list(self._label_column)] or ["label"]
        if positive_from is not None:
            self._task_class = Threshold.task(self._task_class, len(self._label_columns))
        self._sparse_columns = [str(name) for name in sparse_columns]
        self._dense_columns = [str(name) for name in dense_columns or []]
        self._sample, self._positive_from, self._min_count = sample, positive_from, min_count

    def read(self) -> dict[str, Source]:
        settled = read_and_settle(self._read_each_file, self._task_class, self._style, _find_task)
        sources = self._sources_of(settled)
        labels = [Labels.of(source.labels) for source in sources.values()]
        if (keys := self._keys(Labels.joined(labels).ids, len(labels[0]))) is not None:
            for source, own in zip(sources.values(), np.split(keys, np.cumsum(list(map(len, labels)))), strict=False):
                source.keys = own
        return sources

    def _keys(self, label_ids: np.ndarray, training_rows: int) -> np.ndarray | None:
        """None where equal rows are no copies."""
        hashes = np.asarray(self._records.hashes)
        columns = [*self._records.codes.T, *self._records.numbers.view(np.int64).T]
        if not old_run():
            return None if repeat_by_chance(hashes, columns, label_ids) else hashes
        if len(self._paths) < 2:
            return None
        keys = np.fromiter((hash(tuple(row.tolist())) for row in np.stack(columns, axis=1)), np.int64, len(hashes))
        return keys if len(np.unique(keys[:training_rows])) > 0.99 * training_rows else None

    def _read_each_file(self, task: type[Task] | None, style: LabelStyle) -> dict[str, TableFile]:
        self._records = Records(self._sparse_columns, self._dense_columns)
        self._layout: Layout | None = None
        if not self._paths:
            return {"train": self._read_table(sample_table(str(self._sample)), "train", task, style, None)}
        files: dict[str, TableFile] = {}
        for part, path in self._paths.items():
            first = files.get("train")
            with open_table(path, encoding=self._encoding) as table:
                files[part] = self._read_table(table, part, first.task if first else task, style, first)
        return files

    def _read_table(
        self, table: Table, part: str, task: type[Task] | None, style: LabelStyle, first: TableFile | None
    ) -> TableFile:
        if self._is_criteo and len(table.columns) != 40:
            raise DataError(
                f"{table.path} has {len(table.columns)} columns ({listing(table.columns)}), but a Criteo log has 40: "
                f"the label, 13 numbers and 26 categories.\nFor another table, add {_NAME_THE_COLUMNS}."
            )
        places, count = self._places_in(table), len(self._label_columns)
        if twice := [table.columns[place] for place in set(places) if places.count(place) > 1]:
            raise ConfigError(f"The column {listing(twice)} is named twice. Each is the label, sparse or dense.")
        labels, task = label_cells(table, places[:count], task)
        if count == 1:
            labels.names = self._label_columns
        if self._positive_from is not None:
            labels = Threshold(labels.places, labels.names, self._positive_from)
        file = TableFile(str(table.path), labels, task, self._records)
        if first is None:
            file.unused = UnusedColumns(table, places)
        elif split_of(part) == "train":
            file.go_on_from(first, table, places)
        is_split = any(share for each, share in self._fractions.items() if each not in self._paths)
        if first is None and self._times_wanted(by_default=is_split):
            named = locate(table, [str(name) for name in as_list(self._time_column)], "data.time_column")
            file.times = TimeColumns(table, labels.places, named)
        file.read(table, places[count:], self._max_rows, style)
        file.require_most_rows("\nCheck data.label_column, and move columns that hold words to data.sparse_columns.")
        return file

    def _places_in(self, table: Table) -> list[int]:
        """Those of the labels, the sparse and the dense columns. A position is one in the training file."""
        if self._layout and not old_run():
            return self._layout.numbered(table, [*self._layout.labels, *self._layout.inputs])
        labels = locate(table, self._label_columns, "data.label_column")
        inputs = locate(table, self._sparse_columns, "data.sparse_columns")
        inputs += locate(table, self._dense_columns, "data.dense_columns")
        if any(map(str.isdecimal, [*self._label_columns, *self._sparse_columns, *self._dense_columns])):
            layout = Layout.of(table, inputs, labels)
            # The user has named these columns, so even the 0, 1 and 2 of pandas are names.
            self._layout = self._layout or (replace(layout, names=list(table.columns)) if table.has_header else layout)
        return [*labels, *inputs]

    def encode(self) -> None:
        if self.learning_task.is_binary and self.score_names is TaskData.score_names:
            self.score_names = ("auc", "loss")
        records, train, is_old_run = self._records, self.splits["train"], old_run()
        # The copies of a row must not make its values common.
        counted = train
        if self._duplicates and not is_old_run:
            counted = train[np.unique(self._duplicates.keys[train], return_index=True)[1]]
        vocabularies = {}
        for column, values, codes in zip(records.sparse, records.values, records.codes.T, strict=True):
            # Rare values share id 0 with unseen ones, which is how that id gets trained.
            frequent = np.bincount(codes[counted], minlength=len(values)) >= self._min_count
            vocabularies[column] = [values[code] for code in np.flatnonzero(frequent)]
            if not is_old_run:  # In the order of the file, the vocabularies side by side would spell out its rows.
                vocabularies[column].sort()
        numbers = {column: records.numbers[train, at] for at, column in enumerate(records.dense)}
        self.features = Features(vocabularies, dense_statistics(numbers), any_spelling=not is_old_run)
        self.row_encoder = TableEncoder(self.features, self._layout)
        self._rows = TableRows(records.ids(self.features), self.features.scale(records.numbers))

    def inputs(self, rows: np.ndarray) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.from_numpy, self._rows.inputs(rows)))

    def linear_baseline_maker(self) -> tuple[str, Callable[[Rows], Baseline]] | None:
        task = self.learning_task
        return (task.linear_baseline, self._linear_baseline) if task.has_linear_models() else None

    def _linear_baseline(self, rows: Rows) -> Baseline:
        """On the model's own inputs, with the ids one-hot."""
        from sklearn.compose import make_column_transformer
        from sklearn.preprocessing import OneHotEncoder

        one_hot = OneHotEncoder(categories=[np.arange(size) for size in self.features.vocabulary_sizes])
        transformer = make_column_transformer((one_hot, slice(len(self._sparse_columns))), remainder="passthrough")
        settings = [{"C": c} for c in (0.03, 0.1, 0.3, 1)]
        return linear_baseline(
            rows, lambda some: transformer.fit_transform(np.hstack(self._rows.inputs(some))), settings
        )

    def describe(self, row: int) -> str:
        return self._records.describe(row)

    def row_cells(self, row: int) -> dict[str, str]:
        return self._records.cells(row, "{:.15g}".format)

    def raw_row(self, row: int) -> dict[str, Any]:
        cells = self._records.cells(row, str)
        return {name: typed(cell, self.features.sparse.get(name, ())) for name, cell in cells.items()}

    def how_to_read(self, columns: Sequence[str]) -> str:
        return ", by data.sparse_columns or data.dense_columns"

    def facts(self) -> dict[str, Any]:
        return {"sparse_columns": self._sparse_columns, "dense_columns": self._dense_columns}


def _find_task(column: LabelColumn) -> type[Task]:
    """In a table, a rating is more often a number to predict than a class."""
    try:
        return find_task(column, most_numbered_classes=2)
    except DataError as error:
        raise DataError(
            f"{error}\nOr make two classes of a rating, by where the positive one starts: data.positive_from=4."
        ) from None
