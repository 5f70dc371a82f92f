"""Answers from a model folder alone."""

import os
import sys
import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from lightning_finetune.console import progress_bar, say
from lightning_finetune.data.labelled_rows import FileToScore
from lightning_finetune.errors import FineTuneWarning
from lightning_finetune.own_files import user_path
from lightning_finetune.prediction.abstaining import least_sureness
from lightning_finetune.prediction.served import ROWS_PER_WINDOW, Cuts, ServedModel
from lightning_finetune.prediction.spreadsheet import answer_cells, apart_from, csv_writer
from lightning_finetune.reading.columns import Columns
from lightning_finetune.reading.rows import Row, Table
from lightning_finetune.tasks.base import Prediction


class Predictor:
    """Runs an exported file of a run's `model/` folder, on the CPU. An ONNX file needs no torch.

    `format` is one of the run's `export.formats`. By default it is the first that the folder has of torchscript, onnx,
    pt2, huggingface and onnx_int8. With `abstain=0.05`, a row that is less sure than all but 5% of the held-out rows
    gets the label None.
    """

    def __init__(
        self, model_folder: str | os.PathLike[str], *, format: str | None = None, abstain: float | None = None
    ) -> None:
        self._model = ServedModel(user_path(model_folder), format)
        self._task, self._encoder = self._model.task, self._model.encoder
        self.labels: list[str] = self._task.labels
        self.format = self._model.format
        self._least_sureness = 0.0 if abstain is None else least_sureness(self._model, abstain)

    def predict(self, rows: Iterable[Any]) -> list[Prediction]:
        """An answer for each row: a text, a tuple of texts, a list of words, or a mapping from column to value.

        A picture is a path or a Pillow image. A table, such as a DataFrame, is read as a file is.
        """
        return [self._answer(*each) for each in self._estimates(rows)]

    def probabilities(self, rows: Iterable[Any]) -> np.ndarray:
        """A line for each row, with a probability for each of `labels`. In tagging, each row has a line per word."""
        return self._task.probabilities(estimate for estimate, _ in self._estimates(rows))

    def evaluate(
        self,
        path: str | os.PathLike[str],
        output: str | os.PathLike[str] | None = None,
        *,
        text_column: Columns = None,
        label_column: Columns = None,
        encoding: str | None = None,
        progress: bool = False,
    ) -> dict[str, Any]:
        """Score the model on a labelled file. The folder `output` gets report.html, and the result as result.json."""
        # Imported late, so that a first answer does not wait for the report's code.
        from lightning_finetune.prediction.evaluation import evaluate

        file = FileToScore(user_path(path), text_column, label_column, encoding)
        return evaluate(self._model, file, None if output is None else user_path(output), progress=progress).as_stored()

    def predict_file(
        self,
        path: str | os.PathLike[str],
        output: str | os.PathLike[str] | None = None,
        *,
        text_column: Columns = None,
        encoding: str | None = None,
        probabilities: bool = False,
        progress: bool = False,
    ) -> int:
        """Write the file's rows as CSV with `prediction` and `confidence` added, and return how many there were.

        With no `output` they go to the standard output. A row that cannot be answered stays, with those two empty.
        One that the model abstains on keeps its confidence. `probabilities` adds a column for each label.
        """
        added = ["prediction", "confidence", *(self._task.probability_columns() if probabilities else ())]
        count, unanswered, unsure, first_reason, cuts = 0, 0, 0, "", Cuts()
        with self._encoder.open_rows(path, encoding) as opened:
            table, places = self._encoder.locate(opened, text_column)
            # A bar would be torn apart by rows that go to the same terminal.
            hidden = not progress or (output is None and sys.stdout.isatty())
            target = None if output is None else user_path(output)
            with csv_writer(target) as write, progress_bar("Predicting", "row", disable=hidden) as bar:
                write([*_column_titles(table, added), *added])
                rows = table.with_blank_rows()
                while window := list(islice(rows, ROWS_PER_WINDOW)):
                    parsed = [self._parse_row(row, places) for row in window]
                    usable = [each for each in parsed if not isinstance(each, ValueError)]
                    estimates = self._model.estimates(usable, bar.update, cuts)
                    for row, each in zip(window, parsed, strict=True):
                        if isinstance(each, ValueError):
                            unanswered, first_reason = unanswered + 1, first_reason or f"line {row.line}: {each}"
                            write([*row.values, *[""] * len(added)])
                        else:
                            estimate, understood = next(estimates)
                            answer = self._answer(estimate, understood)
                            unsure += answer.label is None
                            more = self._task.probability_cells(estimate, understood) if probabilities else []
                            write([*row.values, *answer_cells(self._task, answer), *more])
                    count += len(window)
        self._model.warn_of(cuts)
        if unanswered:
            message = f"{unanswered:,} of {count:,} rows are kept with no prediction. The first is at {first_reason}."
            warnings.warn(message, FineTuneWarning, stacklevel=2)
        if progress and self._least_sureness:
            say(f"The model is too unsure of {unsure:,} of {count:,} rows, which have no prediction.")
        return count

    def _parse_row(self, row: Row, places: Sequence[int]) -> Any:
        try:
            return ValueError(row.problem) if row.problem else self._encoder.parse([row.values[at] for at in places])
        except ValueError as reason:
            return reason

    def _estimates(self, rows: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
        cuts = Cuts()
        yield from self._model.estimates(self._encoder.parse_rows(rows), cuts=cuts)
        self._model.warn_of(cuts)

    def _answer(self, estimate: Any, row: Any) -> Prediction:
        answer = self._task.answer(estimate, row)
        least = self._least_sureness
        is_unsure = least and self._task.sureness(self._task.stacked([estimate]), lambda _: row)[0] < least
        return answer._replace(label=None) if is_unsure else answer


def _column_titles(table: Table, added: Sequence[str]) -> list[str]:
    if not table.has_header:
        return ["text"] if len(table.columns) == 1 else [f"column_{name}" for name in table.columns]
    return apart_from(added, table.columns)
