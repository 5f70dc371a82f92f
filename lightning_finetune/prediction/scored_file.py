"""A labelled file, read by training's code, with what the model's training settled."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from lightning_finetune.data.duplicates import table_hash, text_hashes
from lightning_finetune.data.labelled_rows import DroppedRow, LabelledRows, read_and_settle
from lightning_finetune.data.table.encoder import TableEncoder, category, locate
from lightning_finetune.data.text.columns import TextColumns, find_text_columns
from lightning_finetune.data.text.encoder import TextEncoder
from lightning_finetune.data.text.files import TextFile, TextReader
from lightning_finetune.errors import ConfigError, DataError, FineTuneWarning
from lightning_finetune.prediction.served import ServedModel
from lightning_finetune.reading.columns import Columns, as_list, find_label_column, has_columns
from lightning_finetune.reading.opening import open_table
from lightning_finetune.reading.rows import Table
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.label_cells import Flags, LabelCells, OneHot, Threshold, find_flags, label_cells
from lightning_finetune.tasks.labels import LabelStyle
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

    parsed: Sequence[Any]
    # The model's task, with further labels for the names that only the file has.
    task: Task
    targets: np.ndarray
    describe: Callable[[int], str]
    label_column: str
    dropped: Sequence[DroppedRow]
    # How many rows or spans have each of those names, in the order of the labels.
    unknown: dict[str, int]
    hashes: np.ndarray


@dataclass
class _TableFile(LabelledRows):
    columns: list[str]
    # For each row, the cells of those columns.
    inputs: list[list[str]] = field(default_factory=list)
    parsed: list[Any] = field(default_factory=list)

    def hashes(self) -> np.ndarray:
        rows = zip(self.inputs, self.parsed, strict=True)
        each = (table_hash(map(category, cells[: len(ids)]), numbers) for cells, (ids, numbers) in rows)
        return np.fromiter(each, dtype=np.uint64)

    def shown(self, at: int) -> str:
        return ", ".join(f"{column}={cell}" for column, cell in zip(self.columns, self.inputs[at], strict=True))


def read_labelled(model: ServedModel, file: LabelledFile) -> Labelled:
    read: Callable[..., TextFile | _TableFile] = _read_table if isinstance(model.encoder, TableEncoder) else _read_texts
    style = model.task.stored_style(model.config)
    try:
        settled = read_and_settle(lambda _, style: {"test": read(model, file, style)}, type(model.task), style)
    except (ConfigError, DataError) as error:
        message = str(error)
        for key, option in _OPTION_OF_KEY.items():
            message = message.replace(key, option)
        raise type(error)(message) from None
    rows, labels = settled.files["test"], settled.labels["test"]
    if not file.label_column:
        _warn_of_other_column(_trained_columns(model), rows)
    names = [name for name in model.task.names_of(labels.names) or () if name not in (style.names or ())]
    task = model.task.with_names(names)
    targets = task.targets(labels.names)[labels.ids]
    unknown = _count_unknown(names, task.facts(targets)["classes"], str(rows.column(style))) if names else {}
    column = rows.label_cells.name
    if isinstance(rows, _TableFile):
        return Labelled(rows.parsed, task, targets, rows.shown, column, rows.dropped, unknown, rows.hashes())
    texts, shown = rows.texts, rows.encoder.shown
    hashes = text_hashes(map(shown, texts))
    parsed, targets = model.encoder.as_scored(texts, targets)
    return Labelled(parsed, task, targets, lambda at: shown(texts[at]), column, rows.dropped, unknown, hashes)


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


def _trained_columns(model: ServedModel) -> list[str]:
    return [str(name) for name in as_list(model.config.get("label_column"))]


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


def _with_other_flags(cells: LabelCells, table: Table, inputs: Sequence[int], file: LabelledFile) -> LabelCells:
    """A further column of 0 and 1 may be a new label, or no label at all. A row that has no other class has that."""
    if file.label_column or not isinstance(cells, OneHot | Flags):
        return cells
    others = {at: table.columns[at] for at in find_flags(table, inputs) if at not in cells.places}
    if isinstance(cells, OneHot):
        return replace(cells, others=others)
    if others:
        warnings.warn(
            f"{file.path} also has 0 and 1 in columns that the model does not know: {listing(list(others.values()))}. "
            "They are not scored. To count them as missed labels, name each label's column with --label-column.",
            FineTuneWarning,
            stacklevel=2,
        )
    return cells


def _read_texts(model: ServedModel, file: LabelledFile, style: LabelStyle) -> TextFile:
    encoder, task = model.encoder, type(model.task)
    assert isinstance(encoder, TextEncoder)
    trained_on = LabelCells([], _trained_columns(model))
    like = TextFile(
        "The model's training file", trained_on, task, type(encoder), encoder.columns, [], layout=encoder.layout
    )
    reader = TextReader(
        file.text_column, file.label_column, file.encoding, tag_names=model.config.get("tag_names"), style=style
    )

    def find(*arguments: Any) -> TextColumns:
        found = find_text_columns(*arguments)
        return replace(found, labels=_with_other_flags(found.labels, found.table, found.texts, file))

    return reader.read(file.path, task, like=like, find=find)


def _read_table(model: ServedModel, file: LabelledFile, style: LabelStyle) -> _TableFile:
    encoder, task = model.encoder, type(model.task)
    assert isinstance(encoder, TableEncoder)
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

        rows = _TableFile(str(file.path), cells, task, [table.columns[at] for at in places])

        def parse(values: list[str]) -> tuple[list[str], Any]:
            inputs = [values[at] for at in places]
            return inputs, encoder.parse(inputs)

        def keep(row: tuple[list[str], Any]) -> None:
            rows.inputs.append(row[0])
            rows.parsed.append(row[1])

        rows.collect(table, table.sample, parse, keep, None, style)
    rows.require_most_rows()
    return rows
