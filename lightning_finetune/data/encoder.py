"""An encoder, and the rows that it has encoded."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from lightning_finetune.reading.columns import Columns
from lightning_finetune.reading.rows import Table
from lightning_finetune.tasks import Task

# The numbers of a batch's examples, and the model's outputs for them.
Batch = tuple[np.ndarray, np.ndarray]


class RowLayout:
    """How rows become examples, which are the lines of a batch. Here each row is one; a long text can be several."""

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

    @abstractmethod
    def inputs(self, examples: np.ndarray) -> tuple[np.ndarray, ...]:
        """The model's arguments."""

    @abstractmethod
    def batches(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """The examples of these rows, in the groups that a CPU answers fastest."""


class Encoder(ABC):
    """Turns cells into the model's arguments, and keeps what that takes in the model folder."""

    name: ClassVar[str]

    @classmethod
    @abstractmethod
    def open(cls, folder: Path, config: Mapping[str, Any]) -> "Encoder": ...

    @abstractmethod
    def save(self, folder: Path, task: Task) -> None:
        """Write config.json, and all else that a client needs beside the exported model."""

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
