"""The DataModule of a table with sparse and dense columns, and a label of two classes."""

import math
from array import array
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lightning_finetune.data import baselines
from lightning_finetune.data import features as encoding_rules
from lightning_finetune.data.features import Features
from lightning_finetune.data.labelled_text import DroppedRow
from lightning_finetune.data.labels import listing
from lightning_finetune.data.reading import Row, normalize_label, open_table
from lightning_finetune.data.reading.cells import is_missing
from lightning_finetune.data.samples import sample_columns
from lightning_finetune.data.strings import Strings
from lightning_finetune.data.task import Source, TaskData, given_paths
from lightning_finetune.errors import ConfigError, DataError
from lightning_finetune.model_folder import write_model_config

_NAME_THE_COLUMNS = "data.label_column=NAME 'data.sparse_columns=[A,B]' 'data.dense_columns=[C,D]'"


class TableData(TaskData):
    """Rows from a Criteo click log, from any table whose columns are named, or from a sample."""

    score_names = ("auc", "loss")

    def __init__(
        self,
        *,
        path: str | None = None,
        validation_path: str | None = None,
        test_path: str | None = None,
        sample: str | None = None,
        label_column: str | int | None = None,
        sparse_columns: Sequence[str | int] | None = None,
        dense_columns: Sequence[str | int] | None = None,
        positive_from: float | None = None,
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
        self._label_column = "label" if label_column is None else str(label_column)
        self._sparse_columns = [str(name) for name in sparse_columns]
        self._dense_columns = [str(name) for name in dense_columns or []]
        self._sample, self._positive_from, self._min_count = sample, positive_from, min_count
        self._encoding, self._max_rows = encoding, max_rows

    def read(self) -> dict[str, Source]:
        # A value's code is the order in which its column first showed it.
        self._codes_of_column: list[dict[str, int]] = [{} for _ in self._sparse_columns]
        codes, numbers = array("i"), array("d")
        if self._paths:
            sources = {split: self._read_file(path, codes, numbers) for split, path in self._paths.items()}
        else:
            sources = {"train": self._read_sample(str(self._sample), codes, numbers)}
        self._codes = np.asarray(codes).reshape(-1, len(self._sparse_columns))
        self._numbers = np.asarray(numbers).reshape(len(self._codes), len(self._dense_columns))
        if len(sources) > 1:
            self._mark_copies(sources)
        return sources

    def _mark_copies(self, sources: dict[str, Source]) -> None:
        """Where rows are nearly all distinct, equal ones are copies. In a table of few values they are just chance."""
        cells = np.hstack([self._codes.astype(np.int64), self._numbers.view(np.int64)])
        keys = np.fromiter((hash(tuple(row.tolist())) for row in cells), np.int64, len(cells))
        parts = np.split(keys, np.cumsum([len(source.labels) for source in sources.values()])[:-1])
        if len(np.unique(parts[0])) > 0.99 * len(parts[0]):
            for source, part in zip(sources.values(), parts, strict=True):
                source.keys = part

    def _read_file(self, path: str, codes: Any, numbers: Any) -> Source:
        with open_table(path, encoding=self._encoding) as table:
            if self._is_criteo and len(table.columns) != 40:
                raise DataError(
                    f"{path} has {len(table.columns)} columns ({listing(table.columns)}), but a Criteo log has 40: "
                    f"the label, 13 numbers and 26 categories.\nFor another table, add {_NAME_THE_COLUMNS}."
                )
            places = [
                *encoding_rules.locate(table, [self._label_column], "data.label_column"),
                *encoding_rules.locate(table, self._sparse_columns, "data.sparse_columns"),
                *encoding_rules.locate(table, self._dense_columns, "data.dense_columns"),
            ]
            return self._take(path, table, table.columns, places, codes, numbers)

    def _read_sample(self, sample: str, codes: Any, numbers: Any) -> Source:
        cells = sample_columns(sample)
        names, wanted = list(cells), [self._label_column, *self._sparse_columns, *self._dense_columns]
        if unknown := [name for name in wanted if name not in names]:
            raise ConfigError(f"The {sample} sample has no column {listing(unknown)}. It has {listing(names, 20)}.")
        rows = (Row(at + 2, list(values), None) for at, values in enumerate(zip(*cells.values(), strict=True)))
        return self._take(f"the {sample} sample", rows, names, [names.index(name) for name in wanted], codes, numbers)

    def _take(
        self, name: str, rows: Iterable[Row], columns: Sequence[str], places: list[int], codes: Any, numbers: Any
    ) -> Source:
        """Append the rows to `codes` and `numbers`. `places` are the label's, the sparse and the dense columns."""
        if twice := [columns[place] for place in set(places) if places.count(place) > 1]:
            raise ConfigError(f"The column {listing(twice)} is named twice. Each is the label, sparse or dense.")
        first_dense = 1 + len(self._sparse_columns)
        sparse = list(zip(places[1:first_dense], self._codes_of_column, strict=True))
        dense = list(zip(places[first_dense:], self._dense_columns, strict=True))
        labels, dropped = Strings(), []
        for row in rows:
            try:
                label = self._label_of(row, places[0])
                numbers.extend([encoding_rules.number(row.values[place], column) for place, column in dense])
            except ValueError as reason:
                dropped.append(DroppedRow(line=row.line, reason=str(reason)))
                continue
            codes.extend(known.setdefault(encoding_rules.category(row.values[at]), len(known)) for at, known in sparse)
            labels.append(label)
            if len(labels) == self._max_rows:
                break
        if len(dropped) > len(labels) or not labels:
            example = f" Line {dropped[0].line}: {dropped[0].reason}." if dropped else ""
            raise DataError(
                f"Only {len(labels):,} of {len(labels) + len(dropped):,} rows of {name} can be used.{example}\n"
                "Check data.label_column, and move columns that hold words to data.sparse_columns."
            )
        return Source(name, labels, self._label_column, dropped=dropped)

    def _label_of(self, row: Row, place: int) -> str:
        if row.problem:
            raise ValueError(row.problem)
        label = "" if is_missing(row.values[place]) else normalize_label(row.values[place])
        if label and self._positive_from is not None:
            label = str(int(encoding_rules.number(label, self._label_column) >= self._positive_from))
        if not label:
            raise ValueError("no label")
        return label

    def encode(self) -> None:
        if len(self.labels) != 2:
            raise DataError(
                f"DeepFM tells two classes apart, but {self._label_column!r} has {len(self.labels)}: "
                f"{listing(self.labels)}.\nFor a rating, say where the positive class starts: data.positive_from=4."
            )
        train = self.splits["train"]
        self._ids = np.zeros_like(self._codes)
        self._values_of_column = [list(known) for known in self._codes_of_column]
        vocabularies = {}
        for at, (column, values) in enumerate(zip(self._sparse_columns, self._values_of_column, strict=True)):
            # Rare values share id 0 with unseen ones, which is how that id gets trained.
            frequent = np.bincount(self._codes[train, at], minlength=len(values)) >= self._min_count
            vocabularies[column] = [values[code] for code in np.flatnonzero(frequent)]
            self._ids[:, at] = (frequent.cumsum() * frequent)[self._codes[:, at]]
        numbers = {column: self._numbers[train, at] for at, column in enumerate(self._dense_columns)}
        self.features = Features(vocabularies, encoding_rules.dense_statistics(numbers))
        self._dense = self.features.scale(self._numbers)

    def inputs(self, rows: np.ndarray) -> tuple[torch.Tensor, ...]:
        return torch.from_numpy(self._ids[rows]).long(), torch.from_numpy(self._dense[rows])

    def baselines(self) -> dict[str, np.ndarray]:
        from sklearn.compose import make_column_transformer
        from sklearn.preprocessing import OneHotEncoder

        one_hot = OneHotEncoder(categories=[np.arange(size) for size in self.features.vocabulary_sizes])
        transformer = make_column_transformer((one_hot, slice(len(self._sparse_columns))), remainder="passthrough")

        def features(rows: np.ndarray) -> Any:
            return transformer.fit_transform(np.hstack([self._ids[rows], self._dense[rows]]))

        candidates = [{"C": c} for c in (0.03, 0.1, 0.3, 1)]
        probabilities = baselines.logistic_regression(features, self.label_ids, self.splits, candidates, "auc")
        return {"logistic_regression": probabilities}

    def describe(self, row: int) -> str:
        cells = [values[code] for values, code in zip(self._values_of_column, self._codes[row], strict=True)]
        cells += ["" if math.isnan(value) else f"{value:.12g}" for value in self._numbers[row]]
        columns = self._sparse_columns + self._dense_columns
        return ", ".join(f"{column}={cell}" for column, cell in zip(columns, cells, strict=True))

    def facts(self) -> dict[str, Any]:
        return {"sparse_columns": self._sparse_columns, "dense_columns": self._dense_columns}

    def write_model_files(self, folder: Path) -> None:
        self.features.save(folder)
        write_model_config(folder, task=encoding_rules.TABULAR_TASK, labels=self.labels)
