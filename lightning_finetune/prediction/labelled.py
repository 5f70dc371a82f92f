"""A labelled file, read as a finished model's run would have read it, with its labels in the model's own terms."""

import json
import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_finetune.data.collecting import DroppedRow, LabelledRows, settled_labels
from lightning_finetune.data.encoders import TableEncoder, TextEncoder
from lightning_finetune.data.encoders.features import locate
from lightning_finetune.data.label_cells import Flags, FlagsAndOthers, LabelCells, Threshold, find_flags, label_cells
from lightning_finetune.data.reading import Table, find_label_column, open_table
from lightning_finetune.data.reading.columns import Columns, as_list, has_columns
from lightning_finetune.data.text_columns import TextColumns, find_text_columns
from lightning_finetune.data.text_files import TextFile, TextReader
from lightning_finetune.errors import ConfigError, DataError, FineTuneWarning
from lightning_finetune.prediction.served import ServedModel
from lightning_finetune.tasks import Classification, MultiLabel, Tagging, Task
from lightning_finetune.tasks.base import LabelColumn
from lightning_finetune.tasks.spans import OUTSIDE
from lightning_finetune.tasks.spelling import one_spelling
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


@dataclass(frozen=True)
class LabelledFile:
    path: Path
    text_column: Columns
    label_column: Columns
    encoding: str | None


@dataclass
class Labelled:
    """The rows that can be scored. `describe` takes a row's place among them."""

    parsed: list[Any]
    targets: np.ndarray
    describe: Callable[[int], str]
    label_column: str
    dropped: Sequence[DroppedRow]
    # How many rows have each label that the model does not know, and how many rows are left out for that.
    unknown: Counter[str]
    rows_unknown: int


def read_labelled(model: ServedModel, file: LabelledFile) -> Labelled:
    try:
        rows, parsed, shown = (_read_table if isinstance(model.encoder, TableEncoder) else _read_texts)(model, file)
    except (ConfigError, DataError) as error:
        message = str(error)
        for key, option in _OPTION_OF_KEY.items():
            message = message.replace(key, option)
        raise type(error)(message) from None
    has_flags = isinstance(model.task, MultiLabel) and isinstance(rows.label_cells, Flags)
    if has_flags:
        _require_each_flag(model.task, rows)
    if not file.label_column:
        _warn_of_other_column(_trained_columns(model), rows)
    (labels,) = settled_labels([rows], type(model.task))
    column = LabelColumn(labels.counts(), rows.label_cells.name, rows.file)
    own_label, unknown = _in_terms_of(model.task, column, is_surely_meant=has_flags)
    kept = [at for at, label in enumerate(labels) if label in own_label]
    if unknown:
        left_out = f"{len(labels) - len(kept):,} of {len(labels):,} rows are" if len(kept) < len(labels) else "They are"
        counts = ", ".join(f"{name!r:.40} ({count:,})" for name, count in unknown.most_common(10))
        warnings.warn(
            f"{column} has {len(unknown):,} label{'s' if len(unknown) > 1 else ''} that the model does not know: "
            f"{counts}. {left_out} left out of the scores, and the model cannot get them right.",
            FineTuneWarning,
            stacklevel=2,
        )
    return Labelled(
        parsed=[parsed[at] for at in kept],
        targets=model.task.targets([own_label[labels[at]] for at in kept]),
        describe=lambda at: shown(kept[at]),
        label_column=column.name,
        dropped=rows.dropped,
        unknown=unknown,
        rows_unknown=len(labels) - len(kept),
    )


def _trained_columns(model: ServedModel) -> list[str]:
    return [str(name) for name in as_list(model.config.get("label_column"))]


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _warn_of_other_column(trained: list[str], rows: LabelledRows) -> None:
    if trained and set(map(_letters, trained)) != set(map(_letters, rows.label_cells.names)):
        warnings.warn(
            f"The model was trained on {listing(trained)}, but the labels of {rows.file} are taken from "
            f"{listing(rows.label_cells.names)}. To confirm or change that, use --label-column.",
            FineTuneWarning,
            stacklevel=3,
        )


def _require_each_flag(task: Task, rows: LabelledRows) -> None:
    present = set(map(_letters, rows.label_cells.names))
    if missing := [label for label in task.labels if _letters(label) not in present]:
        raise DataError(
            f"The label columns of {rows.file} lack {listing(missing)}, which the model gives.\n"
            "Give each of the model's labels a column, with 0 in every row if no row has that label."
        )


def _with_other_flags(cells: LabelCells, table: Table, inputs: Sequence[int], file: LabelledFile) -> LabelCells:
    """A new label shows as one more column of 0 and 1."""
    if file.label_column or not isinstance(cells, Flags):
        return cells
    others = {at: table.columns[at] for at in find_flags(table, inputs) if at not in cells.places}
    return FlagsAndOthers(**vars(cells), others=others)


_Read = tuple[LabelledRows, Sequence[Any], Callable[[int], str]]


def _read_texts(model: ServedModel, file: LabelledFile) -> _Read:
    encoder, task = model.encoder, type(model.task)
    assert isinstance(encoder, TextEncoder)
    trained_on = LabelCells([], _trained_columns(model))
    like = TextFile(
        "The model's training file", trained_on, task, type(encoder), encoder.columns, [], layout=encoder.layout
    )
    reader = TextReader(file.text_column, file.label_column, file.encoding, tag_names=model.config.get("tag_names"))

    def find(*arguments: Any) -> TextColumns:
        found = find_text_columns(*arguments)
        return replace(found, labels=_with_other_flags(found.labels, found.table, found.texts, file))

    rows = reader.read(file.path, task, like=like, find=find)
    return rows, rows.texts, lambda at: encoder.shown(rows.texts[at])


def _read_table(model: ServedModel, file: LabelledFile) -> _Read:
    encoder, task = model.encoder, type(model.task)
    assert isinstance(encoder, TableEncoder)
    parsed, descriptions = [], []
    with open_table(file.path, encoding=file.encoding) as opened:
        table, places = encoder.locate(opened, file.text_column)
        names = [str(name) for name in as_list(file.label_column or model.config.get("label_column", "label"))]
        if encoder.layout and not file.label_column:
            label_places = encoder.layout.numbered(table, encoder.layout.labels)
        elif file.label_column or not table.has_header or has_columns(table, names):
            label_places = locate(table, names, "--label-column")
        else:
            flags = find_flags(table, places) if len(names) > 1 else []
            label_places = flags or [find_label_column(table, other_than=places)]
        if set(label_places) & set(places):
            raise DataError(f"{file.path} has no column of labels beside the model's inputs.")
        cells, _ = label_cells(table.columns, table.sample, label_places, task, str(file.path))
        cells = _with_other_flags(cells, table, places, file)
        if (positive_from := model.config.get("positive_from")) is not None:
            cells = Threshold(cells.places, cells.names, positive_from)

        def parse(values: list[str]) -> tuple[Any, str]:
            description = ", ".join(f"{table.columns[at]}={values[at]}" for at in places)
            return encoder.parse([values[at] for at in places]), description

        def keep(row: tuple[Any, str]) -> None:
            parsed.append(row[0])
            descriptions.append(row[1])

        rows = LabelledRows(str(file.path), cells, task)
        rows.collect(table, table.sample, parse, keep, None)
    if len(rows.dropped) > len(parsed) or not parsed:
        example = f" Line {rows.dropped[0].line}: {rows.dropped[0].reason}." if rows.dropped else ""
        count = len(parsed) + len(rows.dropped)
        raise DataError(f"Only {len(parsed):,} of {count:,} rows of {file.path} can be used.{example}")
    return rows, parsed, descriptions.__getitem__


def _in_terms_of(task: Task, column: LabelColumn, *, is_surely_meant: bool) -> tuple[Mapping[str, str], Counter[str]]:
    """The model's form of each label that can be scored, and for each name that it does not know, the rows with it."""
    if not isinstance(task, Classification | MultiLabel | Tagging):
        return {label: label for label in column.counts}, Counter()
    known = task.kinds if isinstance(task, Tagging) else task.labels
    rows_with = Counter[str]()
    for label, count in column.counts.items():
        rows_with.update(dict.fromkeys(_names_in(task, label), count))
    usual = one_spelling([LabelColumn(Counter(known), column.name, "The model"), column._replace(counts=rows_with)])
    own_of_usual = {usual[name]: name for name in known}
    own = {name: own_of_usual[usual[name]] for name in rows_with if usual[name] in own_of_usual}
    unknown = Counter({name: count for name, count in rows_with.items() if name not in own})
    if unknown.total() > rows_with.total() / 2 and not is_surely_meant:
        raise DataError(
            f"{column} mostly has labels that the model does not know: {listing(list(unknown))}. The model's labels "
            f"are {listing(known)}.\nSpell them as the model does, or name another column with --label-column."
        )
    if isinstance(task, Classification):
        return own, unknown

    def translated(items: list[str]) -> list[str]:
        if isinstance(task, MultiLabel):
            return [own[name] for name in items if name in own]
        return [tag[:2] + own[tag[2:]] if tag[2:] in own else OUTSIDE for tag in items]

    return {label: json.dumps(translated(json.loads(label))) for label in column.counts}, unknown


def _names_in(task: Task, label: str) -> list[str]:
    if isinstance(task, Classification):
        return [label]
    items = json.loads(label)
    return [tag[2:] for tag in items if tag != OUTSIDE] if isinstance(task, Tagging) else items
