"""Which column holds the text and which the label: by name, then by content, and never by a close call."""

import difflib
import re
from collections.abc import Sequence

from lightning_finetune.data.reading import names
from lightning_finetune.data.reading.cells import is_missing, normalize_label, tidy
from lightning_finetune.data.reading.table import Table
from lightning_finetune.errors import DataError

# A column is a title, and no rival for the text, if it is this short and the text is that many times as long.
_TITLE_CHARACTERS = 60
_CLEAR_LEAD = 2.5
_MAX_LISTED = 45


class _Column:
    """A column's name, and what its sampled cells look like."""

    def __init__(self, table: Table, at: int) -> None:
        rows = [row for row in table.sample if not row.problem] or table.sample
        self.at = at
        self.words = names.words_of(table.columns[at])
        self.cells = [row.values[at].strip() for row in rows]
        filled = [cell[:1000] for cell in self.cells if not is_missing(cell)]
        self.filled = len(filled)
        self.length = sum(map(len, filled)) / len(rows)
        self.distinct = len({normalize_label(cell) for cell in filled})
        # Chinese, Japanese and Thai put no space between words.
        phrases = sum(len(cell.split()) > 1 or max(cell) >= "\u0e00" for cell in filled)
        beginnings = "".join(cell[:100] for cell in filled)
        self.has_letters = len(re.findall(r"[^\W\d_]", beginnings)) > len(re.findall(r"\d", beginnings))
        self.has_phrases = self.has_letters and phrases > 0.3 * len(filled)
        self.is_short = sum(map(len, filled)) <= 30 * len(filled)
        is_tiny = len(filled) <= 5 or self.distinct < min(len(filled), 11)
        repeats = self.distinct <= 0.5 * len(filled) or (is_tiny and not self.has_phrases)
        self.has_classes = bool(filled) and self.is_short and repeats

    def is_named(self, wanted: frozenset[str], unwanted: frozenset[str]) -> bool:
        return bool(self.words & wanted) and not self.words & unwanted


def find_column(table: Table, name: str | int, key: str) -> int:
    """The index of the column with this name, in any letter case, or else at this position, counted from 1.

    `key` is the setting that an error tells the user to change, such as "data.text_column".
    """
    wanted = tidy(str(name))
    matches = [at for at, column in enumerate(table.columns) if column == wanted]
    matches = matches or [at for at, column in enumerate(table.columns) if _fold(column) == _fold(wanted)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        positions = " or ".join(f"{key}={at + 1}" for at in matches)
        raise DataError(f"{table.path} has {len(matches)} columns named {wanted!r}. Choose by position: {positions}.")
    if re.fullmatch(r"\d{1,9}", wanted) and 1 <= int(wanted) <= len(table.columns):
        return int(wanted) - 1
    nearest = difflib.get_close_matches(wanted, table.columns, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise DataError(
        f"{table.path} has no column {wanted!r}.{hint} Its columns are:{_listing(table, range(len(table.columns)))}\n"
        f"Set {key} to one of these names, or to a position, counted from 1."
    )


def find_text_column(table: Table, key: str = "data.text_column", *, other_than: int | None = None) -> int:
    """The index of the column of texts, or a DataError that lists the candidates."""
    if len(table.columns) == 1:
        return 0
    columns = _profile(table, other_than)
    named = [column for column in columns if column.is_named(names.TEXT_WORDS, names.NOT_TEXT_WORDS)]
    named = [column for column in named if not (column.has_classes and column.words & names.LABEL_WORDS)]
    unnamed = [column for column in columns if column.has_letters and not column.words & names.DETAIL_WORDS]
    choices = (
        [column for column in named if column.has_phrases or column.words == {"text"}],
        # An empty "review" column is a fault to report, and no reason to train on another.
        [column for column in named if not column.filled],
        [column for column in unnamed if column.has_phrases and not column.has_classes],
        named,
        [column for column in unnamed if column.has_phrases],
        [column for column in unnamed if len(table.columns) == 2 and not column.has_classes],
    )
    candidates = next((choice for choice in choices if choice), [])
    least = min(max((column.length for column in candidates), default=0) / _CLEAR_LEAD, _TITLE_CHARACTERS)
    return _only(table, [column for column in candidates if column.length >= least], "text", key)


def find_label_column(table: Table, key: str = "data.label_column", *, other_than: int | None = None) -> int:
    """The index of the column of classes, or a DataError that lists the candidates."""
    columns = _profile(table, other_than)
    named = [column for column in columns if column.is_named(names.LABEL_WORDS, names.DETAIL_WORDS - {"id", "name"})]
    unnamed = [column for column in columns if column.has_classes and not column.words & names.NOT_LABEL_WORDS]
    # In a file that is sorted by label, the sample can hold one class.
    fewest = 2 if table.sample_is_whole else 1
    varying = [column for column in unnamed if column.distinct >= fewest]
    likely = [column for column in named if column.has_classes or column.words == {"label"}]
    choices = (
        _without_respellings([column for column in likely if column.distinct >= fewest]),
        likely,
        [column for column in named if column.words <= names.LABEL_WORDS - names.TEXT_WORDS],
        [column for column in varying if column.words & names.SECOND_CHOICE_LABEL_WORDS],
        varying,
        [column for column in unnamed if len(columns) == 1],
    )
    return _only(table, next((choice for choice in choices if choice), []), "label", key)


def _profile(table: Table, other_than: int | None) -> list[_Column]:
    return [_Column(table, at) for at in range(len(table.columns)) if at != other_than]


def _without_respellings(columns: list[_Column]) -> list[_Column]:
    """Leave out `label_text` beside `label` if the two put the rows in the same classes."""
    return [
        column
        for column in columns
        if not any(
            other.words < column.words
            and 1 < other.distinct == column.distinct == len(set(zip(other.cells, column.cells, strict=True)))
            for other in columns
        )
    ]


def _only(table: Table, candidates: list[_Column], role: str, key: str) -> int:
    if len(candidates) == 1:
        return candidates[0].at
    if candidates:
        found = f"several columns that could hold the {role}:{_listing(table, [column.at for column in candidates])}"
    else:
        found = f"no column that looks like the {role}. Its columns are:{_listing(table, range(len(table.columns)))}"
    raise DataError(f"{table.path} has {found}\nName the right one with {key}=NAME.")


def _listing(table: Table, indexes: Sequence[int]) -> str:
    lines = []
    for at in indexes[:_MAX_LISTED]:
        values = list(dict.fromkeys(row.values[at][:40] for row in table.sample if row.values[at].strip()))
        lines.append(f"\n  {table.columns[at]:.80}: {', '.join(map(repr, values[:3])) or 'empty'}")
    return "".join(lines) + (f"\n  and {len(indexes) - _MAX_LISTED:,} more" if len(indexes) > _MAX_LISTED else "")


def _fold(name: str) -> str:
    # Turkish pairs its two letters i differently, so all four count as one.
    return name.casefold().replace("\u0307", "").replace("\u0131", "i")
