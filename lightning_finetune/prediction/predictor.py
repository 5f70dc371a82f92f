"""Answers from a model folder alone."""

import os
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_finetune.console import progress_bar
from lightning_finetune.data import features as feature_rules
from lightning_finetune.data.reading import Row, Table, find_column, find_text_column, open_table
from lightning_finetune.data.tokens import TokenRows, find_tokenizer
from lightning_finetune.errors import ConfigError, DataError, FineTuneWarning
from lightning_finetune.export.worker import load_forward
from lightning_finetune.extras import import_onnxruntime
from lightning_finetune.model_folder import FILE_OF_FORMAT, TEXT_CLASSIFICATION, read_model_config
from lightning_finetune.prediction.spreadsheet import csv_writer

_ROWS_PER_WINDOW = 4096
_TOKENS_PER_BATCH = 4096
_ADDED_COLUMNS = ("prediction", "confidence")

_Batch = tuple[np.ndarray, tuple[np.ndarray, ...]]


class Prediction(NamedTuple):
    """The most probable label, as the training file spelt it, and its probability."""

    label: str
    confidence: float


class _TextInputs:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        if not (folder / "tokenizer.json").is_file():
            raise ConfigError(f"{folder} has no tokenizer.json. Copy the run's whole model folder.")
        self._tokenizer, self._config = find_tokenizer([str(folder / "tokenizer.json")]), config

    def places(self, table: Table, text_column: str | int | None) -> list[int]:
        trained_on = str(self._config.get("text_column", "")).casefold()
        if text_column is None and table.has_header and trained_on in filter(None, map(str.casefold, table.columns)):
            text_column = trained_on
        key = "--text-column"
        at = find_text_column(table, key) if text_column is None else find_column(table, text_column, key)
        if header := table.unconfirmed_header(text_column):
            warnings.warn(
                f"{table.path}, line {header.line}: {table.columns[at]!r:.60} is taken for the name of the column, so "
                f"it gets no prediction. If it is a text, add a header as the first line. If not, pass it as {key}.",
                FineTuneWarning,
                stacklevel=3,
            )
        return [at]

    def cells(self, row: Any) -> list[str]:
        if not isinstance(row, str):
            raise ValueError(f"this model takes texts, and this is a {type(row).__name__}")
        return [row]

    def parse(self, cells: Sequence[str]) -> str:
        if not cells[0].strip():
            raise ValueError("the text is blank")
        return cells[0].strip()

    def batches(self, texts: Sequence[Any]) -> Iterator[_Batch]:
        """Rows of equal length go together, so no time is spent on padding."""
        tokens = TokenRows(texts, self._tokenizer, self._config["max_length"])
        rows_of_length = defaultdict(list)
        for row, length in enumerate(tokens.lengths.tolist()):
            rows_of_length[length].append(row)
        for length, rows in rows_of_length.items():
            for batch in np.array_split(np.array(rows), min(len(rows), -(-len(rows) * length // _TOKENS_PER_BATCH))):
                yield batch, tokens.padded(batch)


class _TableInputs:
    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        self._features = feature_rules.Features.open(folder)
        self._id_maps = self._features.id_maps()
        self._columns = [*self._features.sparse, *self._features.dense]

    def places(self, table: Table, text_column: str | int | None) -> list[int]:
        if text_column is not None:
            raise ConfigError(f"This model takes no text, but the columns {', '.join(self._columns)}.")
        return feature_rules.locate(table, self._columns, "the model's column")

    def cells(self, row: Any) -> list[str]:
        if not isinstance(row, Mapping) or not all(column in row for column in self._columns):
            raise ValueError(f"this model takes mappings with the keys {', '.join(self._columns)}")
        return ["" if row[column] is None else str(row[column]) for column in self._columns]

    def parse(self, cells: Sequence[str]) -> tuple[list[int], list[float]]:
        ids = [known.get(feature_rules.category(cell), 0) for known, cell in zip(self._id_maps, cells, strict=False)]
        return ids, list(map(feature_rules.number, cells[len(ids) :], self._features.dense))

    def batches(self, rows: Sequence[Any]) -> Iterator[_Batch]:
        ids, numbers = zip(*rows, strict=True)
        yield np.arange(len(rows)), (np.array(ids, dtype=np.int64), self._features.scale(np.array(numbers)))


_INPUTS_OF_TASK: dict[str, Callable[..., _TextInputs | _TableInputs]] = {
    TEXT_CLASSIFICATION: _TextInputs,
    feature_rules.TABULAR_TASK: _TableInputs,
}


class Predictor:
    """Runs the exported file of a run's `model/` folder, on the CPU."""

    def __init__(self, model_folder: str | os.PathLike[str]) -> None:
        folder = Path(model_folder)
        config = read_model_config(folder)
        if config["task"] not in _INPUTS_OF_TASK:
            raise ConfigError(
                f"{folder} holds a model of the task {config['task']!r}, whose inputs only its own DataModule can "
                f"make. Load its model.pt in your own code. Prediction serves: {', '.join(_INPUTS_OF_TASK)}."
            )
        self.labels: list[str] = config["labels"]
        self._inputs = _INPUTS_OF_TASK[config["task"]](folder, config)
        self._forward = _open_model(folder)

    def predict(self, rows: Iterable[str] | Iterable[Mapping[str, Any]]) -> list[Prediction]:
        """An answer for each text or, with a model of tables, for each mapping from column to value."""
        if isinstance(rows, str | Mapping):
            raise DataError("predict takes several rows. Put a single one in a list: predict([row]).")
        parsed = []
        for index, row in enumerate(rows):
            try:
                parsed.append(self._inputs.parse(self._inputs.cells(row)))
            except ValueError as reason:
                raise DataError(f"Row {index} cannot be answered: {reason}.") from None
        windows = (parsed[start : start + _ROWS_PER_WINDOW] for start in range(0, len(parsed), _ROWS_PER_WINDOW))
        return [answer for window in windows for answer in self._answer(window, lambda count: None)]

    def predict_file(
        self,
        path: str | os.PathLike[str],
        output: str | os.PathLike[str] | None = None,
        *,
        text_column: str | int | None = None,
        encoding: str | None = None,
        progress: bool = False,
    ) -> int:
        """Write the file's rows as CSV with `prediction` and `confidence` added, and return how many there were.

        With no `output` they go to the standard output. A row that cannot be answered stays, with those two empty.
        """
        count, unanswered, first_reason = 0, 0, ""
        with open_table(path, encoding=encoding) as table:
            places = self._inputs.places(table, text_column)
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
                            label, confidence = next(answers)
                            write([*row.values, label, f"{confidence:.6f}"])
                    count += len(window)
        if unanswered:
            message = f"{unanswered:,} of {count:,} rows are kept with no prediction. The first is at {first_reason}."
            warnings.warn(message, FineTuneWarning, stacklevel=2)
        return count

    def _parse_row(self, row: Row, places: Sequence[int]) -> Any:
        try:
            return ValueError(row.problem) if row.problem else self._inputs.parse([row.values[at] for at in places])
        except ValueError as reason:
            return reason

    def _answer(self, parsed: Sequence[Any], on_progress: Callable[[int], Any]) -> list[Prediction]:
        probabilities = np.zeros((len(parsed), len(self.labels)))
        # The optimizing executor would compile again for each new length.
        with torch.no_grad(), torch.jit.optimized_execution(False):
            for rows, inputs in self._inputs.batches(parsed) if parsed else ():
                output = self._forward(*map(torch.from_numpy, inputs))
                logits = output if isinstance(output, torch.Tensor) else output[0]
                probabilities[rows] = logits.double().softmax(dim=1).numpy()
                on_progress(len(rows))
        return [Prediction(self.labels[each.argmax()], float(each.max())) for each in probabilities]


def _column_titles(table: Table) -> list[str]:
    if not table.has_header:
        return ["text"] if len(table.columns) == 1 else [f"column_{name}" for name in table.columns]
    titles = list(table.columns)
    for at, title in enumerate(titles):
        if title in _ADDED_COLUMNS:
            while titles[at] in (*_ADDED_COLUMNS, *titles[:at], *titles[at + 1 :]):
                titles[at] = f"input_{titles[at]}"
    return titles


def _open_model(folder: Path) -> Callable[..., Any]:
    path = next((folder / name for name in FILE_OF_FORMAT.values() if (folder / name).is_file()), None)
    if path is None:
        raise ConfigError(
            f"{folder} holds none of {', '.join(FILE_OF_FORMAT.values())}. Copy the run's whole model folder."
        )
    if path.suffix == ".onnx":
        import_onnxruntime(f"Running {path}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # That TorchScript is deprecated is no news to this call's user.
            return load_forward(str(path))
    except Exception as error:  # Each runtime has error classes of its own.
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"{path} cannot be loaded: {cause}\nCopy it again from the run that made it.") from error
