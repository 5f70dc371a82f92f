"""Which column holds the text and which the label: by name, then by content, and never by a close call."""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from itertools import pairwise

from lightning_finetune.errors import DataError
from lightning_finetune.old_runs import old_run
from lightning_finetune.reading import lists, names
from lightning_finetune.reading.cells import has_letter, is_missing, is_number, normalize_label, tidy
from lightning_finetune.reading.rows import Row, Table

# A column is a title, and no rival for the text, if it is this short and the text is that many times as long.
_TITLE_CHARACTERS = 60
_CLEAR_LEAD = 2.5
_MAX_LISTED = 45
ROWS_LOOKED_AT = 200

_FILE_SUFFIXES = (
    "jpe?g|jfif|png|gif|bmp|tiff?|webp|hei[cf]|avif|svg|p[pg]m|dcm|nii|wav|mp[34]|flac|ogg|opus|m4a|aac|avi|mov|mkv|"
    "webm|pdf|docx?|rtf|eml|txt|md|csv|json|xml|np[yz]|pt|h5"
)
_FILE = re.compile(rf"(?i).*[^\s/\\]\.({_FILE_SUFFIXES})(\.gz)?(\?\S*)?")
# As a data URL, or as the bytes of a PNG or a JPEG from Parquet.
_PICTURE = re.compile("data:image/|\ufffdPNG|\ufffd{3}.{0,9}(JFIF|Exif)")

# One column or several, each by its name or its position.
Columns = str | int | Sequence[str | int] | None


class Column:
    """A column's name, and what its sampled cells look like. In a wide table, most are judged by their name alone."""

    def __init__(self, name: str, at: int, rows: list[Row], has_header: bool) -> None:
        self.at = at
        self._name, self._rows, self._has_header = name, rows, has_header

    @cached_property
    def words(self) -> frozenset[str]:
        return frozenset({"index"}) if self.is_index else names.words_of(self._name)

    @cached_property
    def is_index(self) -> bool:
        """Whether it is the first, and numbers the rows under no name of its own, as pandas and R write it."""
        if self.at or not re.fullmatch(r"1|Unnamed: 0|index", self._name):
            return False
        # pandas keeps the numbers of rows that were drawn from a larger table. With no header, they could be labels.
        is_unique = all(map(str.isdecimal, self.cells)) and len(set(self.cells)) == len(self.cells)
        return is_unique and (self._has_header or self._counts_up)

    @cached_property
    def _counts_up(self) -> bool:
        numbers = [int(cell) if cell.isdecimal() and len(cell) < 19 else -2 for cell in self.cells]
        return len(numbers) > 3 and all(later == number + 1 for number, later in pairwise(numbers))

    @cached_property
    def kind(self) -> str:
        """What it holds, coarsely enough to be the same in two files of one layout."""
        if self.is_index or self._counts_up:
            return "index"
        if 2 * sum(map(lists.is_enclosed, self.filled)) > len(self.filled):
            return "lists"
        if self.is_wordy and not self.has_classes and not self.holds_files:
            return "text"
        return "numbers" if 2 * sum(map(is_number, self.filled)) > len(self.filled) else "other"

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
    def is_wordy(self) -> bool:
        """Whether the cells are phrases, and not dates, codes or lists."""
        first = self.filled[:ROWS_LOOKED_AT]
        cells = [cell for cell in first if not cell.startswith(("[", "{"))]
        phrases = [cell.split() for cell in cells if len(cell.split()) > 1 or max(cell) >= "\u0e00"]
        words = [word for phrase in phrases for word in phrase[:20]]
        return len(phrases) > 0.3 * len(first) and sum(map(has_letter, words)) > 0.6 * len(words)

    @cached_property
    def has_classes(self) -> bool:
        count = len(self.filled)
        if not count or sum(map(len, self.filled)) > 30 * count:
            return False
        is_tiny = count <= 5 or self.distinct < min(count, 11)
        return self.distinct <= 0.5 * count or (is_tiny and not self.has_phrases)

    @cached_property
    def holds_lists(self) -> bool:
        first = self.filled[:ROWS_LOOKED_AT]
        if 2 * sum(map(lists.is_enclosed, first)) > len(first):
            return True
        counts = Counter(self.filled)
        marks = (mark for mark in lists.SEPARATORS if any(mark in cell for cell in counts))
        return any(lists.joins_labels(counts, mark) for mark in marks)

    @cached_property
    def holds_files(self) -> bool:
        first = self.filled[:ROWS_LOOKED_AT]
        return sum(map(_is_file, first)) > 0.8 * len(first) and not old_run()

    def is_named(self, wanted: frozenset[str], unwanted: frozenset[str]) -> bool:
        return bool(self.words & wanted) and not self.words & unwanted


def _is_file(cell: str) -> bool:
    """A name of a file may have a few spaces, but a sentence that ends in one, or in a link, is a text."""
    is_prose = any(part.count(" ") > 3 for part in re.split(r"[/\\]", cell)) or re.search(r"\shttps?:/", cell)
    return bool(_PICTURE.match(cell) or (not is_prose and _FILE.fullmatch(cell)))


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
    columns = profile(table, other_than)
    if len(table.columns) == 1 and not any(column.holds_files for column in columns):
        return 0
    # Lists of labels can be as long as a short text.
    columns = [column for column in columns if not (column.words & names.LIST_WORDS and column.holds_lists)]
    files = [column for column in columns if column.holds_files]
    candidates = next(filter(None, _text_choices(table, [column for column in columns if column not in files])), [])
    if files and all(column.has_classes for column in candidates):
        raise DataError(
            f"{table.path} has paths of images or of other files, and no texts:{_listing(table, [files[0].at])}\n"
            f"The files are not opened. Put the texts themselves into the table. If the file names are meant as the "
            f"texts, say so with {key}={table.columns[files[0].at]}."
        )
    least = min(max((column.length for column in candidates), default=0) / _CLEAR_LEAD, _TITLE_CHARACTERS)
    return only_candidate(table, [column for column in candidates if column.length >= least], "text", key)


def find_label_column(table: Table, *, other_than: Collection[int] = ()) -> int:
    """The index of the column of classes, or a DataError that lists the candidates."""
    candidates = next(filter(None, _label_choices(table, profile(table, other_than))), [])
    return only_candidate(table, candidates, "label", "data.label_column")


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
    return [Column(name, at, rows, table.has_header) for at, name in enumerate(table.columns) if at not in other_than]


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
