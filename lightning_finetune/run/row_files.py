"""The two CSV files of a run that point at rows of the user's files."""

from pathlib import Path

import numpy as np

from lightning_finetune.data.baselines import Estimates
from lightning_finetune.data.task import TaskData
from lightning_finetune.own_files import is_ours
from lightning_finetune.prediction.spreadsheet import answer_cells, apart_from, csv_writer
from lightning_finetune.run.output import OutputFolder
from lightning_finetune.tasks.base import are_finite

# Nobody looks through more.
_MOST_DOUBTFUL = 10_000
# A spreadsheet would spill a cell of over 32,767 characters into the next rows.
_LONGEST_CELL = 30_000


def write_row_files(folder: OutputFolder, data: TaskData, scored: Estimates, unseen: Estimates) -> None:
    """`unseen` come from models that have not trained on their row."""
    if are_finite(scored.values):
        _write(folder.test_predictions, data, "prediction", scored)
    doubts = data.learning_task.doubts(data.row_targets[unseen.rows], unseen.values)
    if doubts is None or not are_finite(unseen.values):
        return
    order = np.argsort(-doubts, kind="stable")[: min(np.count_nonzero(doubts), _MOST_DOUBTFUL)]
    _write(folder.doubtful_labels, data, "suggested", (unseen.rows[order], unseen.values[order]))


def _write(path: Path, data: TaskData, answer_title: str, estimates: tuple[np.ndarray, np.ndarray]) -> None:
    task, before, after = data.learning_task, ["file", "line"], ["label", answer_title, "confidence"]
    with csv_writer(path, is_ours) as write:
        write([*before, *apart_from([*before, *after], data.row_cells(0)), *after])
        for row, estimate in zip(estimates[0].tolist(), estimates[1], strict=True):
            (file, line), understood = data.place_of(row), data.row_layout.understood(row)
            label = task.label_cell(data.settled_labels[row], data.row_targets[row], understood)
            answer = answer_cells(task, task.answer(estimate, understood))
            write([file, str(line or ""), *map(_cut, [*data.row_cells(row).values(), label, *answer])])


def _cut(cell: str) -> str:
    return cell if len(cell) <= _LONGEST_CELL else f"{cell[:_LONGEST_CELL]}…"
