"""The DataModule of a table with sparse and dense columns."""

import math
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_finetune.data import baselines
from lightning_finetune.data.duplicates import repeat_by_chance, table_hash
from lightning_finetune.data.labelled_rows import LabelledRows, read_and_settle
from lightning_finetune.data.layouts import Layout
from lightning_finetune.data.samples import sample_columns
from lightning_finetune.data.strings import Labels
from lightning_finetune.data.table import encoder as encoding_rules
from lightning_finetune.data.table.encoder import Features, TableEncoder, TableRows, typed
from lightning_finetune.data.task import Source, TaskData, given_paths
from lightning_finetune.data.times import TimeColumns
from lightning_finetune.errors import ConfigError, DataError
from lightning_finetune.old_runs import old_run
from lightning_finetune.reading.cells import plain_number
from lightning_finetune.reading.columns import Columns, as_list
from lightning_finetune.reading.opening import open_table
from lightning_finetune.reading.rows import SAMPLE_ROWS, Row, Table
from lightning_finetune.tasks import Classification, Regression, Task
from lightning_finetune.tasks.detection import find_task
from lightning_finetune.tasks.label_cells import Threshold, label_cells
from lightning_finetune.tasks.labels import LabelColumn, LabelStyle
from lightning_finetune.wording import listing

_NAME_THE_COLUMNS = "data.label_column=NAME 'data.sparse_columns=[A,B]' 'data.dense_columns=[C,D]'"


class TableData(TaskData):
    """Rows from a Criteo click log, from any table whose columns are named, or from a sample."""

    # Equal rows of a table may well have ended differently.
    warns_of_conflicts = False

    def __init__(
        self,
        *,
        path: str | None = None,
        validation_path: str | None = None,
        test_path: str | None = None,
        sample: str | None = None,
        label_column: Columns = None,
        sparse_columns: Sequence[str | int] | None = None,
        dense_columns: Sequence[str | int] | None = None,
        time_column: str | int | None = None,
        positive_from: float | None = None,
        unlabelled: Sequence[str | float] | None = None,
        blank_is_no: bool | None = None,
        min_count: int = 2,
        encoding: str | None = None,
        max_rows: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self._paths = given_paths(path, validation_path, test_path)
        if not self._paths and sample is None:
            raise ConfigError(
                f"This experiment needs your file: data.path=FILE.\nUnless it is a Criteo log, add {_NAME_THE_COLUMNS}."
            )
        self._is_criteo = sparse_columns is None and dense_columns is None
        if self._is_criteo:
            sparse_columns, dense_columns = encoding_rules.CRITEO_SPARSE, encoding_rules.CRITEO_DENSE
        if not sparse_columns:
            raise ConfigError("DeepFM needs at least one column of categories or ids: 'data.sparse_columns=[A,B]'.")
        if self._task_class and self._task_class.tags_words:
            raise ConfigError(f"data.task={self._task_class.name} is for texts. Use +experiment=bert_reviews.")
        if positive_from is not None:
            if self._task_class not in (None, Classification) or len(as_list(label_column)) > 1:
                raise ConfigError("data.positive_from makes two classes of one column. Leave it out for another task.")
            self._task_class = Classification
        self._label_columns = [str(name) for name in as_list(label_column)] or ["label"]
        self._sparse_columns = [str(name) for name in sparse_columns]
        self._dense_columns = [str(name) for name in dense_columns or []]
        self._style = LabelStyle.of_settings(unlabelled, blank_is_no)
        self._sample, self._positive_from, self._min_count = sample, positive_from, min_count
        self._encoding, self._max_rows = encoding, max_rows
        self._time_column = None if time_column is None else str(time_column)

    def read(self) -> dict[str, Source]:
        settled = read_and_settle(self._read_each_file, self._task_class, self._style, _find_task)
        files, self._task_class, self.label_config = settled.files, settled.task, settled.config()
        labels = list(settled.labels.values())
        sources = {
            split: Source(file.file, each, file.label_cells.name, dropped=file.dropped)
            for (split, file), each in zip(files.items(), labels, strict=True)
        }
        hashes = np.asarray(self._hashes)
        keys = self._keys(hashes, Labels.joined(labels).ids, len(labels[0]))
        end = 0
        for source in sources.values():
            rows = slice(end, end := end + len(source.labels))
            source.hashes, source.keys = hashes[rows], None if keys is None else keys[rows]
        if times := files["train"].times:
            sources["train"].times = times.chosen()
        return sources

    def _read_each_file(self, task: type[Task] | None, style: LabelStyle) -> dict[str, LabelledRows]:
        self._style_of_reading = style
        # A value's code is the order in which its column first showed it.
        self._codes_of_column: list[dict[str, int]] = [{} for _ in self._sparse_columns]
        codes, numbers = array("i"), array("d")
        self._layout: Layout | None = None
        self._hashes = array("Q")
        files = {} if self._paths else {"train": self._read_sample(str(self._sample), task, codes, numbers)}
        for split, path in self._paths.items():
            files[split] = self._read_file(path, files["train"].task if files else task, codes, numbers)
        self._codes = np.asarray(codes).reshape(-1, len(self._sparse_columns))
        self._numbers = np.asarray(numbers).reshape(len(self._codes), len(self._dense_columns))
        return files

    def _keys(self, hashes: np.ndarray, label_ids: np.ndarray, training_rows: int) -> np.ndarray | None:
        """None where equal rows are no copies."""
        columns = [*self._codes.T, *self._numbers.view(np.int64).T]
        if not old_run():
            return None if repeat_by_chance(hashes, columns, label_ids) else hashes
        if len(self._paths) < 2:
            return None
        keys = np.fromiter((hash(tuple(row.tolist())) for row in np.stack(columns, axis=1)), np.int64, len(hashes))
        return keys if len(np.unique(keys[:training_rows])) > 0.99 * training_rows else None

    def _read_file(self, path: str, task: type[Task] | None, codes: Any, numbers: Any) -> LabelledRows:
        with open_table(path, encoding=self._encoding) as table:
            if self._is_criteo and len(table.columns) != 40:
                raise DataError(
                    f"{path} has {len(table.columns)} columns ({listing(table.columns)}), but a Criteo log has 40: "
                    f"the label, 13 numbers and 26 categories.\nFor another table, add {_NAME_THE_COLUMNS}."
                )
            places = self._places_in(table)
            file = self._labelled_rows(path, table.columns, table.sample, places, task)
            if self._looks_for_times():
                named = self._time_column and encoding_rules.locate(table, [self._time_column], "data.time_column")
                file.times = TimeColumns(path, table.columns, table.sample, file.label_cells.places, *named or ())
            self._collect(file, table, table.sample, places, codes, numbers)
            return file

    def _places_in(self, table: Table) -> list[int]:
        """Those of the labels, the sparse and the dense columns. A position is one in the training file."""
        if self._layout and not old_run():
            return self._layout.numbered(table, [*self._layout.labels, *self._layout.inputs])
        labels = encoding_rules.locate(table, self._label_columns, "data.label_column")
        inputs = encoding_rules.locate(table, self._sparse_columns, "data.sparse_columns")
        inputs += encoding_rules.locate(table, self._dense_columns, "data.dense_columns")
        if any(map(str.isdecimal, [*self._label_columns, *self._sparse_columns, *self._dense_columns])):
            layout = Layout.of(table, inputs, labels)
            # The user has named these columns, so even the 0, 1 and 2 of pandas are names.
            self._layout = self._layout or (replace(layout, names=list(table.columns)) if table.has_header else layout)
        return [*labels, *inputs]

    def _read_sample(self, sample: str, task: type[Task] | None, codes: Any, numbers: Any) -> LabelledRows:
        cells = sample_columns(sample)
        names, wanted = list(cells), [*self._label_columns, *self._sparse_columns, *self._dense_columns]
        time_column = [self._time_column] if self._time_column else []
        if unknown := [name for name in wanted + time_column if name not in names]:
            raise ConfigError(f"The {sample} sample has no column {listing(unknown)}. It has {listing(names, 20)}.")
        rows = [Row(at + 2, list(values), None) for at, values in enumerate(zip(*cells.values(), strict=True))]
        places = [names.index(name) for name in wanted]
        file = self._labelled_rows(f"the {sample} sample", names, rows[:SAMPLE_ROWS], places, task)
        if self._looks_for_times():
            named = map(names.index, time_column)
            file.times = TimeColumns(file.file, names, rows[:SAMPLE_ROWS], file.label_cells.places, *named)
        self._collect(file, rows, rows[:SAMPLE_ROWS], places, codes, numbers)
        return file

    def _looks_for_times(self) -> bool:
        is_training_file = len(self._hashes) == 0
        is_split = any(share for split, share in self._fractions.items() if split not in self._paths)
        return is_training_file and self._times_wanted(self._time_column, by_default=is_split)

    def _labelled_rows(
        self, name: str, columns: Sequence[str], sample: Sequence[Row], places: list[int], task: type[Task] | None
    ) -> LabelledRows:
        """`places` are those of the labels, the sparse and the dense columns."""
        if twice := [columns[place] for place in set(places) if places.count(place) > 1]:
            raise ConfigError(f"The column {listing(twice)} is named twice. Each is the label, sparse or dense.")
        labels, task = label_cells(columns, sample, places[: len(self._label_columns)], task, name)
        if len(labels.places) == 1:
            labels.names = self._label_columns
        if self._positive_from is not None:
            labels = Threshold(labels.places, labels.names, self._positive_from)
        return LabelledRows(name, labels, task)

    def _collect(
        self,
        file: LabelledRows,
        rows: Iterable[Row],
        sample: Sequence[Row],
        places: list[int],
        codes: Any,
        numbers: Any,
    ) -> None:
        """Append the usable rows to `codes` and `numbers`."""
        first_sparse = len(self._label_columns)
        first_dense = first_sparse + len(self._sparse_columns)
        dense = list(zip(places[first_dense:], self._dense_columns, strict=True))

        def parse(values: list[str]) -> tuple[list[str], list[float]]:
            return values, [plain_number(values[place], column) for place, column in dense]

        def keep(row: tuple[list[str], list[float]]) -> None:
            categories = [encoding_rules.category(row[0][at]) for at in places[first_sparse:first_dense]]
            codes.extend(
                known.setdefault(value, len(known))
                for value, known in zip(categories, self._codes_of_column, strict=True)
            )
            numbers.extend(row[1])
            self._hashes.append(table_hash(categories, row[1]))

        file.collect(rows, sample, parse, keep, self._max_rows, self._style_of_reading)
        file.require_most_rows("\nCheck data.label_column, and move columns that hold words to data.sparse_columns.")

    @property
    def has_two_classes(self) -> bool:
        return isinstance(self.learning_task, Classification) and len(self.labels) == 2

    def encode(self) -> None:
        if self.has_two_classes and self.score_names is TaskData.score_names:
            self.score_names = ("auc", "loss")
        train = self.splits["train"]
        # The copies of a row must not make its values common.
        counted = train
        if self._copies and not old_run():
            counted = train[np.unique(self._copies.keys[train], return_index=True)[1]]
        self._values_of_column = [list(known) for known in self._codes_of_column]
        vocabularies = {}
        for at, (column, values) in enumerate(zip(self._sparse_columns, self._values_of_column, strict=True)):
            # Rare values share id 0 with unseen ones, which is how that id gets trained.
            frequent = np.bincount(self._codes[counted, at], minlength=len(values)) >= self._min_count
            vocabularies[column] = [values[code] for code in np.flatnonzero(frequent)]
            if not old_run():  # In the order of the file, the vocabularies side by side would spell out its rows.
                vocabularies[column].sort()
        numbers = {column: self._numbers[train, at] for at, column in enumerate(self._dense_columns)}
        self.features = Features(vocabularies, encoding_rules.dense_statistics(numbers), any_spelling=not old_run())
        ids = np.zeros_like(self._codes)
        for at, (known, values) in enumerate(zip(self.features.id_maps(), self._values_of_column, strict=True)):
            ids[:, at] = np.array([known.get(value, 0) for value in values])[self._codes[:, at]]
        self._rows = TableRows(ids, self.features.scale(self._numbers))

    def inputs(self, rows: np.ndarray) -> tuple[torch.Tensor, ...]:
        return tuple(map(torch.from_numpy, self._rows.inputs(rows)))

    def baseline_makers(self) -> Iterator[tuple[str, Callable[[], baselines.Baseline]]]:
        yield from super().baseline_makers()
        if self.learning_task.has_linear_models():
            name = "linear_regression" if isinstance(self.learning_task, Regression) else "logistic_regression"
            yield name, partial(baselines.table_baseline, self.rows_for_baselines(), self._rows, self.features)

    def _cells(self, row: int, write_number: Callable[[float], str]) -> dict[str, str]:
        cells = [values[code] for values, code in zip(self._values_of_column, self._codes[row], strict=True)]
        cells += ["" if math.isnan(value) else write_number(value) for value in self._numbers[row].tolist()]
        return dict(zip(self._sparse_columns + self._dense_columns, cells, strict=True))

    def describe(self, row: int) -> str:
        return ", ".join(f"{column}={cell}" for column, cell in self._cells(row, "{:.12g}".format).items())

    def raw_row(self, row: int) -> dict[str, Any]:
        return {name: typed(cell, self.features.sparse.get(name, ())) for name, cell in self._cells(row, str).items()}

    def facts(self) -> dict[str, Any]:
        return {"sparse_columns": self._sparse_columns, "dense_columns": self._dense_columns}

    def write_model_files(self, folder: Path) -> None:
        TableEncoder(self.features, self._layout).save(folder, self.learning_task)


def _find_task(column: LabelColumn) -> type[Task]:
    """In a table, a rating is more often a number to predict than a class."""
    try:
        return find_task(column, most_numbered_classes=2)
    except DataError as error:
        raise DataError(
            f"{error}\nOr make two classes of a rating, by where the positive one starts: data.positive_from=4."
        ) from None
