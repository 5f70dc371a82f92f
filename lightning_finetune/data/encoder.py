"""What a kind of input must do with a row, in training and in prediction alike. Nothing here needs torch."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lightning_finetune.data import frames
from lightning_finetune.data.layouts import Layout
from lightning_finetune.data.windows import Windows
from lightning_finetune.errors import DataError
from lightning_finetune.model_folder import write_model_config
from lightning_finetune.reading.columns import Columns
from lightning_finetune.reading.opening import open_table
from lightning_finetune.reading.rows import Table
from lightning_finetune.tasks import Task

# The numbers of a batch's examples, and the model's outputs for them.
Batch = tuple[np.ndarray, np.ndarray]


class RowLayout:
    """How rows become examples, which are the lines of a batch. Here each row is one; a long text can be several."""

    # Where the outputs of a row's examples are averaged.
    windows: Windows | None = None

    def examples_of(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def rows_of(self, examples: np.ndarray) -> np.ndarray:
        return examples

    def example_weights(self, row_weights: np.ndarray) -> np.ndarray:
        return row_weights

    def aligned(self, targets: np.ndarray, examples: np.ndarray, inputs: Sequence[Any]) -> np.ndarray:
        """The targets of the examples' rows, shaped for the model's outputs on these inputs."""
        return targets

    def by_row(self, batches: Sequence[Batch]) -> tuple[np.ndarray, np.ndarray]:
        """The rows that the batches cover, in order, and the outputs for each."""
        rows, outputs = map(np.concatenate, zip(*batches, strict=True))
        order = rows.argsort()
        return rows[order], outputs[order]

    def understood(self, row: int) -> Any:
        """What a task needs of the row to word its answer."""
        return None


class Encoded(RowLayout, ABC):
    # Tokens per example, where examples differ in length.
    lengths: np.ndarray | None = None
    # How many rows the model does not see to their end.
    truncated = 0

    @abstractmethod
    def inputs(self, examples: np.ndarray) -> tuple[np.ndarray, ...]:
        """The model's arguments."""

    @abstractmethod
    def batches(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """The examples of these rows, in the groups that a CPU answers fastest. None of them is padded."""

    def padded_batches(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """The same for a model that is known to ignore padding."""
        return self.batches(rows)


class Encoder(ABC):
    """Turns cells into the model's arguments, and keeps what that takes in the model folder."""

    # The value of "inputs" in config.json.
    name: ClassVar[str]
    # What gets an answer. It serves the tasks that have the same.
    unit: ClassVar[str] = "row"
    # What `open` reads beside config.json.
    file: ClassVar[str]
    # Of the training file. A sample has none, and neither has a model folder of an earlier release.
    layout: Layout | None

    @classmethod
    @abstractmethod
    def open(cls, folder: Path, config: Mapping[str, Any]) -> "Encoder": ...

    def save(self, folder: Path, task: Task) -> None:
        """Write config.json, and all else that a client needs beside the exported model."""
        more = task.config() | self._write_files(folder, task) | (self.layout.config() if self.layout else {})
        write_model_config(folder, task=task.name, inputs=self.name, labels=task.labels, **more)

    @abstractmethod
    def _write_files(self, folder: Path, task: Task) -> dict[str, Any]:
        """Returns the encoder's keys of config.json."""

    def open_rows(self, path: str | os.PathLike[str], encoding: str | None) -> AbstractContextManager[Table]:
        """The rows of a path that is to be answered."""
        return open_table(path, encoding=encoding)

    @abstractmethod
    def locate(self, table: Table, text_column: Columns) -> tuple[Table, list[int]]:
        """The rows to answer in a file, and the places of the model's columns among their cells."""

    @abstractmethod
    def cells(self, row: Any) -> list[str]:
        """The cells of a row that a program passes. A ValueError says what is wrong with it."""

    @abstractmethod
    def parse(self, cells: Sequence[str]) -> Any:
        """A row as `encode` takes it. A ValueError says why it cannot be used."""

    @abstractmethod
    def encode(self, rows: Sequence[Any]) -> Encoded: ...

    def as_scored(self, rows: Sequence[Any], targets: np.ndarray) -> tuple[Sequence[Any], np.ndarray]:
        """Parsed rows and their targets, in the form in which they are trained on and scored."""
        return rows, targets

    def parse_rows(self, rows: Iterable[Any]) -> list[Any]:
        """The rows that a program passes: one by one, or as a table such as a DataFrame."""
        if isinstance(rows, str | Mapping):
            raise DataError("A Predictor takes several rows. Put a single one in a list: predict([row]).")
        is_frame, parsed = bool(frames.column_names(rows)), []
        for index, row in enumerate(self._cells_of_frame(rows) if is_frame else frames.plain(rows)):
            try:
                parsed.append(self.parse(row if is_frame else self.cells(frames.plain(row))))
            except ValueError as reason:
                raise DataError(f"Row {index} cannot be answered: {reason}.") from None
        return parsed

    def _cells_of_frame(self, frame: Any) -> list[list[str]]:
        if (table := frames.as_table(frame)) is None:
            return []
        try:
            table, places = self.locate(table, None)
        except DataError as error:
            finding = str(error).rpartition("\n")[0]
            raise DataError(f"{finding}\nName its columns as in training, or pass the rows in a list.") from None
        return [[row.values[at] for at in places] for row in table]
