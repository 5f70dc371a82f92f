"""The texts and classes of a user's file, and every row that had to be left out."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from lightning_finetune.data.labelled_rows import DroppedRow, read_and_settle
from lightning_finetune.data.strings import Labels, Strings
from lightning_finetune.data.text.columns import TextColumns, require_different, require_two_columns
from lightning_finetune.data.text.files import TextFile, TextReader, warn_of_text_left_out
from lightning_finetune.errors import FineTuneWarning
from lightning_finetune.reading.columns import find_column, find_label_column, find_text_column
from lightning_finetune.reading.rows import Table
from lightning_finetune.reading.sentences import as_sentences
from lightning_finetune.tasks import Classification, Task
from lightning_finetune.tasks.detection import examine
from lightning_finetune.tasks.label_cells import LabelCells, find_flags
from lightning_finetune.tasks.labels import LabelStyle
from lightning_finetune.wording import listing


@dataclass(frozen=True)
class LabelledText:
    """Texts and their labels in file order, the rows left out, and the names of the two columns."""

    texts: Strings
    labels: Labels
    dropped: list[DroppedRow]
    text_column: str
    label_column: str


def read_labelled_text(
    path: str | os.PathLike[str],
    *,
    text_column: str | int | None = None,
    label_column: str | int | None = None,
    encoding: str | None = None,
    max_rows: int | None = None,
    unlabelled: Sequence[str | float] | None = None,
) -> LabelledText:
    """Read a table of texts and labels, in any format that `docs/data-files.md` lists.

    A column is given by its name, in any letter case, or by its position, counted from 1. One that is not given is
    found where the file leaves no doubt. Reading stops once `max_rows` rows are kept. A file that seems to hold more
    than one text and one class in a row gives a warning. `unlabelled` are the labels that stand for none, such as -1.
    """

    def read(task: type[Task] | None, style: LabelStyle) -> dict[str, TextFile]:
        reader = TextReader(text_column, label_column, encoding, max_rows, style=style)
        return {"train": reader.read(path, task, find=_two_columns)}

    settled = read_and_settle(read, Classification, LabelStyle.of_settings(unlabelled))
    file, labels = settled.files["train"], settled.labels["train"]
    column = file.column(settled.style, with_rejected=True)
    tasks, reason = examine(column)
    if tasks != (Classification,):
        _warn_of_other_task(f"{column} {reason}", *(task.name for task in tasks if task is not Classification))
    if text_column is None:
        warn_of_text_left_out(file, "If the label depends on both, train with data.text_column=[FIRST,SECOND].")
    return LabelledText(file.texts, labels, file.dropped, file.text_columns[0], file.label_cells.name)


def _two_columns(table: Table, text: str | int | None, label: str | int | None, task: type[Task]) -> TextColumns:
    require_two_columns(table)
    if as_sentences(table):
        _warn_of_other_task(f"{table.path} has a word and its tags in each row", "tagging")
    labels = [] if label is None else [find_column(table, label, "data.label_column")]
    texts = [
        find_text_column(table, other_than=labels) if text is None else find_column(table, text, "data.text_column")
    ]
    require_different(table, texts, labels)
    if not labels:
        labels = [find_label_column(table, other_than=texts)]
        if labels[0] in (flags := find_flags(table, texts)) and table.columns[labels[0]].casefold() != "label":
            names = listing([table.columns[at] for at in flags])
            _warn_of_other_task(f"{table.path} may have several labels in a row, in {names}", "multi_label")
    return TextColumns(table, texts, LabelCells(labels, [table.columns[labels[0]]]), task)


def _warn_of_other_task(finding: str, *task_names: str) -> None:
    settings = " or ".join(f"data.task={name}" for name in task_names)
    advice = f" The training command reads such a file with {settings}." if settings else ""
    warnings.warn(
        f"{finding}. read_labelled_text takes each value of one column for a class of its own.{advice}",
        FineTuneWarning,
        stacklevel=3,
    )
