"""A labelled file, read by training's code, with what the model's training settled."""

import warnings
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lightning_finetune.data.labelled_rows import (
    FileToScore,
    LabelledRows,
    read_and_settle,
    trained_label_columns,
)
from lightning_finetune.errors import ConfigError, DataError, FineTuneWarning
from lightning_finetune.prediction.served import ServedModel
from lightning_finetune.tasks import Task
from lightning_finetune.wording import listing

# The readers name the keys of a run, where the evaluation has options.
_OPTION_OF_KEY = {
    "data.text_column=": "--text-column ",
    "data.label_column=": "--label-column ",
    "data.encoding=": "--encoding ",
    "data.text_column": "--text-column",
    "data.label_column": "--label-column",
    "data.encoding": "--encoding",
}


class ScoredFile(NamedTuple):
    rows: LabelledRows
    # As the model's encoder takes them.
    parsed: Sequence[Any]
    # The model's task, with further labels for the names that only the file has.
    task: Task
    targets: np.ndarray
    # How many rows or spans have each of those names, in the order of the labels.
    unknown: dict[str, int]


def read_to_score(model: ServedModel, file: FileToScore) -> ScoredFile:
    read = partial(model.kind.read_to_score, file, model.encoder, type(model.task), model.config)
    style = model.task.stored_style(model.config)
    try:
        settled = read_and_settle(lambda _, style: {"test": read(style)}, type(model.task), style)
    except (ConfigError, DataError) as error:
        message = str(error)
        for key, option in _OPTION_OF_KEY.items():
            message = message.replace(key, option)
        raise type(error)(message) from None
    rows, labels = settled.files["test"], settled.labels["test"]
    if not file.label_column:
        _warn_of_other_column(trained_label_columns(model.config), rows)
    names = [name for name in model.task.names_of(labels.names) or () if name not in (style.names or ())]
    task = model.task.with_names(names)
    targets = task.targets(labels.names)[labels.ids]
    unknown = _count_unknown(names, task.facts(targets)["classes"], str(rows.column(style))) if names else {}
    parsed, targets = model.encoder.as_scored(rows.parsed(model.encoder), targets)
    return ScoredFile(rows, parsed, task, targets, unknown)


def _count_unknown(names: list[str], counts: dict[str, int], column: str) -> dict[str, int]:
    unknown = {name: counts[name] for name in names}
    if 2 * sum(unknown.values()) > sum(counts.values()):
        raise DataError(
            f"{column} mostly has labels that the model does not know: {listing(list(unknown))}. The model's labels "
            f"are {listing([name for name in counts if name not in unknown])}.\n"
            "Spell them as the model does, or name another column with --label-column."
        )
    commonest = ", ".join(f"{name!r:.40} ({count:,})" for name, count in Counter(unknown).most_common(10))
    warnings.warn(
        f"{column} has {len(unknown):,} label{'s' if len(unknown) > 1 else ''} that the model does not know: "
        f"{commonest}. The model cannot give them, so each counts as a mistake.",
        FineTuneWarning,
        stacklevel=3,
    )
    return unknown


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _warn_of_other_column(trained: list[str], rows: LabelledRows) -> None:
    has_names = not any(map(str.isdecimal, [*trained, *rows.label_cells.names]))
    if trained and has_names and set(map(_letters, trained)) != set(map(_letters, rows.label_cells.names)):
        warnings.warn(
            f"The model was trained on {listing(trained)}, but the labels of {rows.file} are taken from "
            f"{listing(rows.label_cells.names)}. To confirm or change that, use --label-column.",
            FineTuneWarning,
            stacklevel=3,
        )
