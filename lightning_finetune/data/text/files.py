"""The texts and labels of a file, for any task."""

import json
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lightning_finetune.data.labelled_rows import FileToScore, LabelledRows, trained_label_columns
from lightning_finetune.data.layouts import Layout
from lightning_finetune.data.strings import Strings
from lightning_finetune.data.text.columns import TextColumns, find_text_columns, other_text_columns, trained_texts
from lightning_finetune.data.text.encoder import PairEncoder, TextEncoder
from lightning_finetune.data.text.hashes import text_hashes
from lightning_finetune.data.text.words import WordsEncoder
from lightning_finetune.data.times import TimeColumns
from lightning_finetune.data.unused_columns import UnusedColumns
from lightning_finetune.errors import ConfigError, DataError, FineTuneWarning
from lightning_finetune.old_runs import old_run
from lightning_finetune.reading.cells import is_number
from lightning_finetune.reading.columns import Columns, as_list, find_columns
from lightning_finetune.reading.formats.grids import is_sentence
from lightning_finetune.reading.names import is_usual_class
from lightning_finetune.reading.opening import open_table
from lightning_finetune.reading.rows import Table
from lightning_finetune.reading.sentences import as_sentences, listed_words
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.detection import DEFAULT_TASK
from lightning_finetune.tasks.label_cells import LabelCells
from lightning_finetune.tasks.labels import LabelStyle
from lightning_finetune.tasks.tagging import tags_in
from lightning_finetune.wording import listing

# Few columns are needed, so JSON is searched to its end for keys only if these records lack them.
_RECORDS_SEARCHED_FIRST = 10_000


@dataclass
class TextFile(LabelledRows):
    encoder: type[TextEncoder]
    text_columns: list[str]
    # The other columns that hold text.
    left_out: list[str]
    texts: Strings = field(default_factory=Strings)
    layout: Layout | None = field(default=None, kw_only=True)
    reader: "TextReader | None" = field(default=None, kw_only=True)

    def hashes(self) -> np.ndarray:
        return text_hashes(map(self.encoder.shown, self.texts))

    def describe(self, at: int) -> str:
        return self.encoder.shown(self.texts[at])

    def parsed(self, encoder: TextEncoder) -> Strings:
        return self.texts


@dataclass(frozen=True)
class TextReader:
    text_column: Columns = None
    label_column: Columns = None
    encoding: str | None = None
    max_rows: int | None = None
    tag_names: Sequence[str] | None = None
    style: LabelStyle = field(default_factory=LabelStyle)
    by_time: bool = False
    time_column: Columns = None

    def read(
        self,
        path: str | os.PathLike[str],
        task: type[Task] | None,
        *,
        like: TextFile | None = None,
        adds_to_it: bool = False,
        find: Callable[..., TextColumns] = find_text_columns,
    ) -> TextFile:
        """A file that is `like` the training file is read by the columns that were settled for that.

        One that `adds_to_it` is a further training file.
        """
        if self.max_rows is not None and self.max_rows < 1:
            raise ConfigError(f"data.max_rows must be at least 1, not {self.max_rows}. Leave it out to read every row.")
        with open_table(path, encoding=self.encoding, search_keys_in=_RECORDS_SEARCHED_FIRST) as table:
            try:
                columns = self._columns_of(table, task, like, find)
            except DataError:
                if not table.may_lack_columns:
                    raise
            else:
                return self._collect(columns, like, adds_to_it)
        with open_table(path, encoding=self.encoding) as table:
            return self._collect(self._columns_of(table, task, like, find), like, adds_to_it)

    def _columns_of(
        self, table: Table, task: type[Task] | None, like: TextFile | None, find: Callable[..., TextColumns]
    ) -> TextColumns:
        if like is None:
            return find(table, self.text_column, self.label_column, task)
        is_old_run = old_run()
        layout = (not is_old_run and like.layout) or Layout.by_names(like.text_columns, like.label_cells.names)
        table = layout.with_header(table)
        has_words = like.encoder is WordsEncoder
        rows = (has_words and as_sentences(table, is_announced=True)) or table

        def named(option: Columns, places: list[int]) -> list[str | int]:
            settled: list[str | int] = [rows.columns[at] for at in layout.settled(rows, places)]
            if like.reader is not self or is_old_run:
                return as_list(option) or settled
            # The run's settings are for the training file, and its positions hold only in one that is as wide.
            is_position = any(str(each).isdecimal() for each in as_list(option))
            return settled or ([] if is_position and len(table.columns) != len(layout.names) else as_list(option))

        texts, labels = named(self.text_column, layout.inputs), named(self.label_column, layout.labels)
        if not texts and not has_words and len(table.columns) > 1:
            places = trained_texts(layout, table, "data.text_column", find_columns(table, labels, "data.label_column"))
            texts = [table.columns[at] for at in places]
        columns = find(table, texts, labels, task)
        if not labels:
            layout.require_used(table, columns.labels.places, layout.labels, "data.label_column")
        return columns

    def _collect(self, columns: TextColumns, like: TextFile | None, adds_to_it: bool) -> TextFile:
        table, labels = columns.table, columns.labels
        encoder = _encoder_for(columns)
        if self.tag_names and encoder is not WordsEncoder:
            raise ConfigError(f"data.tag_names is for tagging, but {table.path} has no tags of words. Leave it out.")
        if self.tag_names:
            labels = _NumberedTags(labels.places, labels.names, [str(name) for name in self.tag_names])
        left_out = [] if encoder is WordsEncoder else other_text_columns(table, [*columns.texts, *labels.places])
        text_names = [table.columns[at] for at in columns.texts]
        file = TextFile(str(table.path), labels, columns.task, encoder, text_names, left_out)
        file.layout, file.reader = Layout.of(table, columns.texts, labels.places), self
        if like and len(like.text_columns) != len(text_names):
            raise DataError(
                f"{like.file} has its texts in {listing(like.text_columns)}, but {file.file} in "
                f"{listing(text_names)}.\nGive the files the same columns."
            )
        if not (like and like.text_columns == text_names):
            self._warn_of_doubtful_header(table, file)
        used = [*columns.texts, *labels.places]
        if like is None:
            file.unused = UnusedColumns(table, used)
            if self.by_time:
                named = find_columns(table, as_list(self.time_column), "data.time_column")
                file.times = TimeColumns(table, used, named)
        elif adds_to_it:
            file.go_on_from(like, table, used)
        file.collect(table, _parser(columns, encoder), file.texts.append, self.max_rows, self.style)
        self._require_rows(file)
        if not table.has_header and (file.task or DEFAULT_TASK).takes_any_label:
            _check_header_among_rows(file, table, is_for_training=like is None or adds_to_it)
        return file

    def _warn_of_doubtful_header(self, table: Table, file: TextFile) -> None:
        if header := table.unconfirmed_header(*as_list(self.text_column), *as_list(self.label_column)):
            warnings.warn(
                f"{table.path}, line {header.line}: {file.text_columns[0]!r:.60} and {file.label_cells.name!r:.60} are "
                "taken for the names of the columns, so the rows start below them. If they are a text and its label, "
                "add a header as the first line. If they are names, set data.text_column to the first of them.",
                FineTuneWarning,
                stacklevel=2,
            )

    def _require_rows(self, file: TextFile) -> None:
        kept = len(file.texts)
        # Any text column has blanks, but numbers and tags that mostly fail to parse are a wrong column or task.
        faulty = file.malformed if (file.task or DEFAULT_TASK).takes_any_label else file.unparsed()
        if kept and (faulty <= max(kept, 10) or kept == self.max_rows):
            return
        examples = "".join(f"\n  line {line}: {reason}" for line, reason in file.dropped[:3])
        raise DataError(
            f"{file.file} has {f'only {kept:,}' if kept else 'no'} rows with a text in {listing(file.text_columns)} "
            f"and a label in {file.label_cells.name!r}; {len(file.dropped):,} cannot be used:{examples}\n"
            "Mend these rows, or set data.text_column and data.label_column if the columns are the wrong ones."
        )


def read_texts_to_score(
    file: FileToScore, encoder: TextEncoder, task: type[Task], config: Mapping[str, Any], style: LabelStyle
) -> TextFile:
    def find(*arguments: Any) -> TextColumns:
        found = find_text_columns(*arguments)
        labels = found.labels if file.label_column else found.labels.with_other_flags(found.table, found.texts)
        return replace(found, labels=labels)

    labels = LabelCells([], trained_label_columns(config))
    like = TextFile(
        "The model's training file", labels, task, type(encoder), encoder.columns, [], layout=encoder.layout
    )
    reader = TextReader(
        file.text_column, file.label_column, file.encoding, tag_names=config.get("tag_names"), style=style
    )
    return reader.read(file.path, task, like=like, find=find)


@dataclass
class _NumberedTags(LabelCells):
    tag_names: list[str]

    def cell(self, values: list[str]) -> str:
        tags = tags_in(cell := super().cell(values))
        if tags and not any(map(is_number, tags)):
            return cell
        if unknown := [tag for tag in tags if not (tag.isdecimal() and int(tag) < len(self.tag_names))]:
            raise ValueError(f"the tag {unknown[0]!r:.40} is not a place in data.tag_names")
        return json.dumps([self.tag_names[int(tag)] for tag in tags])


def _encoder_for(columns: TextColumns) -> type[TextEncoder]:
    if columns.task and columns.task.unit == WordsEncoder.unit:
        return WordsEncoder
    return PairEncoder if len(columns.texts) > 1 else TextEncoder


def _parser(columns: TextColumns, encoder: type[TextEncoder]) -> Callable[[list[str]], str]:
    def tagged_words(values: list[str]) -> str:
        text, tags = values[columns.texts[0]], tags_in(columns.labels.cell(values))
        words = listed_words(text) or ([] if text.strip() == "[]" else text.split())
        if not any(map(str.strip, words)):
            raise ValueError("the text is blank")
        if any("\n" in word.strip() for word in words):
            raise ValueError("a word spans several lines, as it does after a stray quote")
        if tags and len(tags) != len(words):
            raise ValueError("the words and the tags differ in number")
        return WordsEncoder.joined(words)

    return (
        tagged_words if encoder is WordsEncoder else lambda values: encoder.parse([values[at] for at in columns.texts])
    )


def _check_header_among_rows(file: TextFile, table: Table, *, is_for_training: bool) -> None:
    """A header of long or unusual names is read as a row, which then makes the only class of one."""
    line, first = table.sample[0].line, file.cells[0]
    if len(file.cells) < 10 or is_number(first) or (file.dropped and file.dropped[0].line == line):
        return
    if [cell for cell, count in file.cells.counts().items() if count == 1] != [first]:
        return
    message = (
        f"{table.path}, line {line} is read as a row, but no other row has its label {first.strip()!r:.60}. "
        "If it is the header, rename its columns to 'text' and 'label'. If not, add such a header above it."
    )
    if is_for_training and not (is_usual_class(first.strip()) or is_sentence(file.texts[0]) or old_run()):
        raise DataError(message)
    warnings.warn(message, FineTuneWarning, stacklevel=2)


def warn_of_text_left_out(file: TextFile, advice: str) -> None:
    if file.left_out:
        warnings.warn(
            f"{file.file} also has text in {listing(file.left_out)}, which is left out: only "
            f"{listing(file.text_columns)} is read. {advice}",
            FineTuneWarning,
            stacklevel=3,
        )
