"""The texts and labels of a user's file, and every row that had to be left out."""

import os
import re
import sys
import unicodedata
import warnings
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightning_finetune.data.reading import Table, find_column, find_label_column, find_text_column, open_table
from lightning_finetune.data.reading.cells import is_missing, is_number, normalize_label
from lightning_finetune.data.strings import Labels, Strings
from lightning_finetune.errors import ConfigError, DataError, FineTuneWarning

# Two columns are all that is needed, so JSON is searched to its end for keys only if these records lack them.
_RECORDS_SEARCHED_FIRST = 10_000


class DroppedRow(NamedTuple):
    """A row that was left out. `line` is the line of the file on which it starts, counted from 1."""

    line: int
    reason: str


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
) -> LabelledText:
    """Read a table of texts and labels, in any format that `docs/data-files.md` lists.

    A column is given by its name, in any letter case, or by its position, counted from 1. One that is not given is
    found where the file leaves no doubt. Reading stops once `max_rows` rows are kept.
    """
    if max_rows is not None and max_rows < 1:
        raise ConfigError(f"data.max_rows must be at least 1, not {max_rows}. Leave it out to read every row.")
    with open_table(path, encoding=encoding, search_keys_in=_RECORDS_SEARCHED_FIRST) as table:
        try:
            text_at, label_at = _find_columns(table, text_column, label_column)
        except DataError:
            if not table.may_lack_columns:
                raise
        else:
            return _collect(table, text_at, label_at, max_rows)
    with open_table(path, encoding=encoding) as table:
        return _collect(table, *_find_columns(table, text_column, label_column), max_rows)


def _find_columns(table: Table, text_column: str | int | None, label_column: str | int | None) -> tuple[int, int]:
    if len(table.columns) == 1:
        first = table.sample[0].values[0]
        fix = "Separate the two by a tab, a comma, a semicolon or a bar."
        if first.startswith("[{"):
            fix = f"Save the records in {table.columns[0]!r} as one JSON array, or one per line."
        raise DataError(
            f"{table.path} has one column, but training needs a text and a label. "
            f"Its first row is {first!r:.80}.\n{fix}"
        )
    label_at = None if label_column is None else find_column(table, label_column, "data.label_column")
    if text_column is None:
        text_at = find_text_column(table, other_than=label_at)
    else:
        text_at = find_column(table, text_column, "data.text_column")
    if text_at == label_at:
        raise DataError(
            f"data.text_column and data.label_column both name {table.columns[text_at]!r} in {table.path}. "
            "Name two different columns."
        )
    if label_at is None:
        label_at = find_label_column(table, other_than=text_at)
    if header := table.unconfirmed_header(text_column, label_column):
        warnings.warn(
            f"{table.path}, line {header.line}: {table.columns[text_at]!r:.60} and {table.columns[label_at]!r:.60} are "
            "taken for the names of the columns, so the rows start below them. If they are a text and its label, add "
            "a header as the first line. If they are names, set data.text_column to the first of them.",
            FineTuneWarning,
            stacklevel=3,
        )
    return text_at, label_at


def _collect(table: Table, text_at: int, label_at: int, max_rows: int | None) -> LabelledText:
    texts, label_ids, dropped = Strings(), array("q"), []
    classes = _Classes([row.values[label_at] for row in table.sample if not row.problem])
    malformed = 0
    for line, values, problem in table:
        if problem:
            malformed += 1
            dropped.append(DroppedRow(line, sys.intern(problem)))
        elif not (text := values[text_at].strip()):
            dropped.append(DroppedRow(line, "the text is blank"))
        elif isinstance(verdict := classes[values[label_at]], str):
            dropped.append(DroppedRow(line, verdict))
        else:
            texts.append(text)
            label_ids.append(verdict)
            if len(label_ids) == max_rows:
                break

    text_column, label_column = table.columns[text_at], table.columns[label_at]
    if not texts or (malformed > max(len(texts), 10) and len(texts) != max_rows):
        examples = "".join(f"\n  line {line}: {reason}" for line, reason in dropped[:3])
        raise DataError(
            f"{table.path} has {f'only {len(texts):,}' if texts else 'no'} rows with a text in {text_column!r} and a "
            f"label in {label_column!r}; {len(dropped):,} cannot be used:{examples}\n"
            "Mend these rows, or set data.text_column and data.label_column if the columns are the wrong ones."
        )
    _warn_of_joined_codes(classes, table)
    labels = _with_one_spelling(Labels(list(classes.id_of_name), np.frombuffer(label_ids, np.int64)), table)
    if not table.has_header and not (dropped and dropped[0].line == table.sample[0].line):
        _warn_of_header_among_rows(labels, table)
    return LabelledText(texts, labels, dropped, text_column, label_column)


def _warn_of_header_among_rows(labels: Labels, table: Table) -> None:
    """A header of long or unusual names is read as a row, which then makes the only class of one."""
    is_single = np.bincount(labels.ids) == 1
    if len(labels) >= 10 and is_single[labels.ids[0]] and is_single.sum() == 1 and not is_number(labels[0]):
        warnings.warn(
            f"{table.path}, line {table.sample[0].line} is read as a row, but no other row has its label "
            f"{labels[0]!r:.60}. If it is the header, rename its columns to 'text' and 'label'.",
            FineTuneWarning,
            stacklevel=4,
        )


class _Classes(dict[str, int | str]):
    """For each cell of the label column, the id of its class, or the reason why it is no label."""

    def __init__(self, sample: list[str]) -> None:
        self.id_of_name: dict[str, int] = {}
        counts = Counter(normalize_label(cell) for cell in sample if not is_missing(cell))
        self._are_numbers = sum(count for name, count in counts.items() if is_number(name)) > 0.8 * counts.total()
        self._are_codes = bool(counts) and all(name.isupper() and len(name) <= 4 for name in counts)
        self._recurring = {name for name, count in counts.items() if count >= 3}

    def __missing__(self, cell: str) -> int | str:
        name = normalize_label(cell)
        verdict = self[cell] = self._objection(name) or self.id_of_name.setdefault(name, len(self.id_of_name))
        return verdict

    def _objection(self, name: str) -> str | None:
        if not name:
            return "the label is blank"
        if is_missing(name):
            # Among words, "none" or "-" can be a class, and so can "NA" beside "EU".
            can_be_class = name.lower() in ("none", "-", "?") or (name == "NA" and self._are_codes)
            if self._are_numbers or not can_be_class:
                return f"the label {name!r} marks a missing value"
        if self._are_numbers and not is_number(name) and name not in self._recurring:
            return f"the label {name!r:.40} is not a number, as the others are"
        return None


def _warn_of_joined_codes(classes: _Classes, table: Table) -> None:
    """`1.1` and `1.10` are one number, but two entries in a numbered list of topics."""
    for cell, verdict in classes.items():
        code = cell.strip()
        if re.fullmatch(r"\d+\.\d*[1-9]0+", code) and isinstance(verdict, int) and code.rstrip("0") in classes:
            warnings.warn(
                f"{table.path} has the labels {code.rstrip('0')!r} and {code!r}, which count as one number. "
                "If they are different classes, give them names that are not numbers.",
                FineTuneWarning,
                stacklevel=4,
            )
            return


def _with_one_spelling(labels: Labels, table: Table) -> Labels:
    """Count `Positive` and `positive.` as `positive` if that is the usual spelling. Single letters keep their case."""
    ids_of_class = defaultdict(list)
    for label_id, name in enumerate(labels.names):
        essence = unicodedata.normalize("NFKC", name).casefold().removesuffix(".")
        ids_of_class[essence if len(essence) > 1 else name].append(label_id)
    if len(ids_of_class) == len(labels.names):
        return labels
    counts = np.bincount(labels.ids)
    names: list[str] = []
    new_ids, changes = np.empty_like(counts), []
    for ids in ids_of_class.values():
        new_ids[ids] = len(names)
        names.append(labels.names[max(ids, key=counts.__getitem__)])
        changes += [f"{labels.names[old]!r} as {names[-1]!r}" for old in ids if labels.names[old] != names[-1]]
    warnings.warn(
        f"{table.path} spells labels in several ways. Counting {', '.join(changes[:5])}"
        f"{', and so on' if len(changes) > 5 else ''}. If they are different classes, give them different names.",
        FineTuneWarning,
        stacklevel=4,
    )
    return Labels(names, new_ids[labels.ids])
