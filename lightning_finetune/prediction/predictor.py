"""Answers from a model folder alone."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lightning_finetune.console import progress_bar
from lightning_finetune.data.encoders import ENCODERS, Encoded
from lightning_finetune.data.reading import Row, Table, open_table
from lightning_finetune.data.reading.columns import Columns
from lightning_finetune.errors import ConfigError, DataError, FineTuneWarning
from lightning_finetune.model_folder import read_model_config
from lightning_finetune.prediction.runtime import open_model
from lightning_finetune.prediction.spreadsheet import csv_writer
from lightning_finetune.tasks.base import Prediction, tasks_by_name

_ROWS_PER_WINDOW = 4096
_ADDED_COLUMNS = ("prediction", "confidence")


class Predictor:
    """Runs the exported file of a run's `model/` folder, on the CPU."""

    def __init__(self, model_folder: str | os.PathLike[str]) -> None:
        folder = Path(model_folder)
        config = read_model_config(folder)
        if config["inputs"] not in ENCODERS:
            raise ConfigError(
                f"{folder} holds a model whose inputs only its own DataModule can make. Load its model.pt in your own "
                "code. Prediction serves models of texts and of tables."
            )
        if config["task"] not in tasks_by_name():
            raise ConfigError(
                f"{folder} holds a model of the task {config['task']!r}, which is not built in.\n"
                "Use Predictor in a program that has imported the task's class."
            )
        self.labels: list[str] = config["labels"]
        self._task = tasks_by_name()[config["task"]].from_config(config)
        self._encoder = ENCODERS[config["inputs"]].open(folder, config)
        self._forward = open_model(folder)

    def predict(self, rows: Iterable[Any]) -> list[Prediction]:
        """An answer for each row: a text, a tuple of texts, a list of words, or a mapping from column to value."""
        if isinstance(rows, str | Mapping):
            raise DataError("predict takes several rows. Put a single one in a list: predict([row]).")
        parsed = []
        for index, row in enumerate(rows):
            try:
                parsed.append(self._encoder.parse(self._encoder.cells(row)))
            except ValueError as reason:
                raise DataError(f"Row {index} cannot be answered: {reason}.") from None
        windows = (parsed[start : start + _ROWS_PER_WINDOW] for start in range(0, len(parsed), _ROWS_PER_WINDOW))
        return [answer for window in windows for answer in self._answer(window, lambda count: None)]

    def predict_file(
        self,
        path: str | os.PathLike[str],
        output: str | os.PathLike[str] | None = None,
        *,
        text_column: Columns = None,
        encoding: str | None = None,
        progress: bool = False,
    ) -> int:
        """Write the file's rows as CSV with `prediction` and `confidence` added, and return how many there were.

        With no `output` they go to the standard output. A row that cannot be answered stays, with those two empty.
        """
        count, unanswered, first_reason = 0, 0, ""
        with open_table(path, encoding=encoding) as opened:
            table, places = self._encoder.locate(opened, text_column)
            if output is not None and Path(output).exists() and Path(output).samefile(path):
                raise ConfigError(f"The output {output} is the input file. Name another one.")
            # A bar would be torn apart by rows that go to the same terminal.
            hidden = not progress or (output is None and sys.stdout.isatty())
            with csv_writer(output) as write, progress_bar("Predicting", "row", disable=hidden) as bar:
                write([*_column_titles(table), *_ADDED_COLUMNS])
                rows = table.with_blank_rows()
                while window := list(islice(rows, _ROWS_PER_WINDOW)):
                    parsed = [self._parse_row(row, places) for row in window]
                    answers = iter(
                        self._answer([each for each in parsed if not isinstance(each, ValueError)], bar.update)
                    )
                    for row, each in zip(window, parsed, strict=True):
                        if isinstance(each, ValueError):
                            unanswered, first_reason = unanswered + 1, first_reason or f"line {row.line}: {each}"
                            write([*row.values, "", ""])
                        else:
                            write([*row.values, *self._as_cells(next(answers))])
                    count += len(window)
        if unanswered:
            message = f"{unanswered:,} of {count:,} rows are kept with no prediction. The first is at {first_reason}."
            warnings.warn(message, FineTuneWarning, stacklevel=2)
        return count

    def _parse_row(self, row: Row, places: Sequence[int]) -> Any:
        try:
            return ValueError(row.problem) if row.problem else self._encoder.parse([row.values[at] for at in places])
        except ValueError as reason:
            return reason

    def _as_cells(self, answer: Prediction) -> list[str]:
        return [self._task.as_cell(answer.label), "" if answer.confidence is None else f"{answer.confidence:.6f}"]

    def _answer(self, parsed: Sequence[Any], on_progress: Callable[[int], Any]) -> list[Prediction]:
        if not parsed:
            return []
        encoded = self._encoder.encode(parsed)
        estimates = self._estimates(encoded, np.arange(len(parsed)), on_progress)
        return [self._task.answer(estimate, encoded.understood(row)) for row, estimate in enumerate(estimates)]

    def _estimates(self, encoded: Encoded, rows: np.ndarray, on_progress: Callable[[int], Any]) -> np.ndarray:
        batches, begun = [], set[int]()
        for examples in encoded.batches(rows):
            batches.append((examples, self._forward(*encoded.inputs(examples)).astype(np.float64)))
            new_rows = set(encoded.rows_of(examples).tolist()) - begun
            begun |= new_rows
            on_progress(len(new_rows))
        return self._task.estimates(encoded.by_row(batches)[1])


def _column_titles(table: Table) -> list[str]:
    if not table.has_header:
        return ["text"] if len(table.columns) == 1 else [f"column_{name}" for name in table.columns]
    titles = list(table.columns)
    for at, title in enumerate(titles):
        if title in _ADDED_COLUMNS:
            while titles[at] in (*_ADDED_COLUMNS, *titles[:at], *titles[at + 1 :]):
                titles[at] = f"input_{titles[at]}"
    return titles
