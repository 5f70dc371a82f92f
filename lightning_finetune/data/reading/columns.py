"""Which column holds the text and which the label: by name, then by content, and never by a close call."""

import difflib
import re
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property

from lightning_finetune.cells import is_missing, normalize_label, tidy
from lightning_finetune.data.reading import names
from lightning_finetune.data.reading.table import Row, Table
from lightning_finetune.errors import DataError

# A column is a title, and no rival for the text, if it is this short and the text is that many times as long.
_TITLE_CHARACTERS = 60
_CLEAR_LEAD = 2.5
_MAX_LISTED = 45

# One column or several, each by its name or its position.
Columns = str | int | Sequence[str | int] | None


class Column:
    """A column's name, and what its sampled cells look like. In a wide table, most are judged by their name alone."""

    def __init__(self, name: str, at: int, rows: list[Row]) -> None:
        self.at = at
        self.words = names.words_of(name)
        self._rows = rows

    @cached_property
    def cells(self) -> list[str]:
        return [row.values[self.at].strip() for row in self._rows]

    @cached_property
    def filled(self) -> list[str]:
        return [cell[:1000] for cell in self.cells if not is_missing(cell)]

    @cached_property
    def length(self) -> float:
        return sum(map(len, self.filled)) / len(self._rows)

    @cached_property
    def distinct(self) -> int:
        return len(set(map(normalize_label, set(self.filled))))

    @cached_property
    def has_letters(self) -> bool:
        beginnings = "".join(cell[:100] for cell in self.filled)
        return len(re.findall(r"[^\W\d_]", beginnings)) > len(re.findall(r"\d", beginnings))

    @cached_property
    def has_phrases(self) -> bool:
        # Chinese, Japanese and Thai put no space between words.
        phrases = (len(cell.split()) > 1 or max(cell) >= "\u0e00" for cell in self.filled)
        return self.has_letters and sum(phrases) > 0.3 * len(self.filled)

    @cached_property
    def has_classes(self) -> bool:
        count = len(self.filled)
        if not count or sum(map(len, self.filled)) > 30 * count:
            return False
        is_tiny = count <= 5 or self.distinct < min(count, 11)
        return self.distinct <= 0.5 * count or (is_tiny and not self.has_phrases)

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


def as_list(columns: Columns) -> list[str | int]:
    if columns is None:
        return []
    return [columns] if isinstance(columns, str | int) else list(columns)


def find_columns(table: Table, wanted: Sequence[str | int], key: str) -> list[int]:
    places = [find_column(table, name, key) for name in wanted]
    if len(set(places)) < len(places):
        raise DataError(f"{key} names a column of {table.path} twice: {list(wanted)}. Name each once.")
    return places


def has_columns(table: Table, wanted: Sequence[str]) -> bool:
    """Whether the table has each of these names just once, in any letter case."""
    folded = [_fold(name) for name in table.columns]
    return all(name and folded.count(_fold(name)) == 1 for name in wanted)


def find_text_column(table: Table, key: str = "data.text_column", *, other_than: Collection[int] = ()) -> int:
    """The index of the column of texts, or a DataError that lists the candidates."""
    if len(table.columns) == 1:
        return 0
    candidates = next(filter(None, _text_choices(table, profile(table, other_than))), [])
    least = min(max((column.length for column in candidates), default=0) / _CLEAR_LEAD, _TITLE_CHARACTERS)
    return only_candidate(table, [column for column in candidates if column.length >= least], "text", key)


def find_label_column(table: Table, key: str = "data.label_column", *, other_than: Collection[int] = ()) -> int:
    """The index of the column of classes, or a DataError that lists the candidates."""
    candidates = next(filter(None, _label_choices(table, profile(table, other_than))), [])
    return only_candidate(table, candidates, "label", key)


def _text_choices(table: Table, columns: list[Column]) -> Iterator[list[Column]]:
    """The columns that could hold the text, by one rule after another, the surest first."""
    named = [column for column in columns if column.is_named(names.TEXT_WORDS, names.NOT_TEXT_WORDS)]
    named = [column for column in named if not (column.words & names.LABEL_WORDS and column.has_classes)]
    yield [column for column in named if column.has_phrases or column.words == {"text"}]
    # An empty "review" column is a fault to report, and no reason to train on another.
    yield [column for column in named if not column.filled]
    unnamed = [column for column in columns if not column.words & names.DETAIL_WORDS and column.has_letters]
    yield [column for column in unnamed if column.has_phrases and not column.has_classes]
    yield named
    yield [column for column in unnamed if column.has_phrases]
    yield [column for column in unnamed if len(table.columns) == 2 and not column.has_classes]


def _label_choices(table: Table, columns: list[Column]) -> Iterator[list[Column]]:
    """The columns that could hold the label, by one rule after another, the surest first."""
    named = [column for column in columns if column.is_named(names.LABEL_WORDS, names.DETAIL_WORDS - {"id", "name"})]
    # In a file that is sorted by label, the sample can hold one class.
    fewest = 2 if table.sample_is_whole else 1
    likely = [column for column in named if column.has_classes or column.words == {"label"}]
    yield _without_respellings([column for column in likely if column.distinct >= fewest])
    yield likely
    yield [column for column in named if column.words <= names.LABEL_WORDS - names.TEXT_WORDS]
    unnamed = [column for column in columns if not column.words & names.NOT_LABEL_WORDS and column.has_classes]
    varying = [column for column in unnamed if column.distinct >= fewest]
    yield [column for column in varying if column.words & names.SECOND_CHOICE_LABEL_WORDS]
    yield varying
    yield [column for column in unnamed if len(columns) == 1]


def profile(table: Table, other_than: Collection[int]) -> list[Column]:
    rows = [row for row in table.sample if not row.problem] or table.sample
    return [Column(name, at, rows) for at, name in enumerate(table.columns) if at not in other_than]


def _without_respellings(columns: list[Column]) -> list[Column]:
    """Leave out `label_text` beside `label` if the two put the rows in the same classes."""
    if len(columns) > _MAX_LISTED:  # So many leave a doubt anyway, and comparing every pair is slow.
        return columns
    return [
        column
        for column in columns
        if not any(
            other.words < column.words
            and 1 < other.distinct == column.distinct == len(set(zip(other.cells, column.cells, strict=True)))
            for other in columns
        )
    ]


def only_candidate(table: Table, candidates: list[Column], role: str, key: str) -> int:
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
