"""Tables of tagged words: with a row for each word, or with a list of words in a cell."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from lightning_finetune.cells import is_number
from lightning_finetune.data.reading import names
from lightning_finetune.data.reading.table import Row, Table
from lightning_finetune.tasks.lists import items_of
from lightning_finetune.tasks.spans import OUTSIDE, are_span_tags

_WORDS_NAMES = {"tokens", "token", "words", "word", "form"}
_SENTENCE_ID = re.compile(r"(sentence|sent|satz)[\W_]*(id|idx|index|no|nr|num|number)?[\W_]*", re.IGNORECASE)
_SENTENCE_ENDS = frozenset(".!?\u3002\u0964")
_MOST_COLUMNS = 20
_MOST_WORDS_ON_AVERAGE = 40


def listed_words(cell: str) -> list[str] | None:
    """The words of a cell that holds a list of strings."""
    return items_of(cell) if re.match(r"""\s*\[\s*u?["']""", cell) else None


def tag_places(columns: Sequence[str], sample: Sequence[Row], *, is_announced: bool = False) -> list[int]:
    """The columns of tags, if the table has a row for each word. With `is_announced`, the user or a name says so."""
    rows = [row for row in sample if not row.problem and any(row.values)]
    if not rows or not 2 <= len(columns) <= _MOST_COLUMNS:
        return []
    cells = [[cell.strip() for cell in column] for column in zip(*(row.values for row in rows), strict=True)]
    id_at = _sentence_id_place(columns, sample)
    single = [at for at, column in enumerate(cells) if at != id_at and _are_single_words(column)]
    # Any other column of phrases would be the text, and these its classes.
    if len(single) + (id_at is not None) < len(columns) or len(single) < 2:
        return []
    if spans := [at for at in single if are_span_tags(cells[at])]:
        return spans
    lettered = [at for at in single if not _are_numbers(cells[at])]
    word_at = max(lettered, key=lambda at: len(set(cells[at])), default=None)
    sentences = list(_sentences(rows, id_at, has_gaps=True))
    if word_at is None or (len(sentences) < 3 and not is_announced):
        return []
    tags = [at for at in single if at != word_at and 1 < len(set(cells[at])) < max(len(rows) / 2, 5)]
    if is_announced:
        return tags
    # In a list of words that is grouped by class, the class stays the same within a group.
    varying = [
        at for at in tags if 2 * sum(len({row.values[at] for row in each}) > 1 for each in sentences) > len(sentences)
    ]
    has_ends = 3 * sum(each[-1].values[word_at] in _SENTENCE_ENDS for each in sentences) > len(sentences)
    are_sentences = has_ends or len(rows) <= _MOST_WORDS_ON_AVERAGE * len(sentences)
    return [at for at in tags if 2 * cells[at].count(OUTSIDE) > len(rows) or (at in varying and are_sentences)]


def as_sentences(table: Table, *, is_announced: bool = False) -> Table | None:
    """For a table with a row for each word, one with a row for each sentence, whose cells are JSON lists."""
    is_announced = is_announced or "conll" in table.path.name.lower()
    if not tag_places(table.columns, table.sample, is_announced=is_announced):
        return None
    id_at = _sentence_id_place(table.columns, table.sample)
    lines = [row.line for row in table.sample]
    has_gaps = lines[-1] - lines[0] >= len(lines)
    read_rows = partial(_sentence_rows, table, id_at, has_gaps)
    return Table(table.path, table.columns, read_rows, has_header=table.has_header)


def find_words_column(table: Table, other_than: Iterable[int] = ()) -> int | None:
    """The column whose cells are lists of words."""
    rows = [row.values for row in table.sample[:200] if not row.problem]
    skipped = set(other_than)
    distinct = {}
    for at, name in enumerate(table.columns[:_MOST_COLUMNS]):
        lists = [listed_words(row[at]) for row in rows]
        words = [word for each in lists for word in each or []]
        if at not in skipped and 2 * lists.count(None) < len(rows):
            if names.words_of(name) & _WORDS_NAMES and not _are_numbers(words):
                return at
            distinct[at] = 0 if _are_numbers(words) or are_span_tags(words) else len(set(words))
    return max(distinct, key=distinct.__getitem__) if any(distinct.values()) else None


def _are_single_words(cells: list[str]) -> bool:
    return sum(" " in cell or cell.startswith(('["', "['")) for cell in cells) <= 0.05 * len(cells)


def _are_numbers(cells: list[str]) -> bool:
    return sum(map(is_number, cells)) > 0.8 * len(cells)


def _sentence_id_place(columns: Sequence[str], sample: Sequence[Row]) -> int | None:
    """The column that names a word's sentence, in each of its rows or in the first."""
    for at, name in enumerate(columns):
        if _SENTENCE_ID.fullmatch(name) and len({row.values[at] for row in sample}) <= len(sample) / 2 + 1:
            return at
    return None


def _sentences(rows: Iterable[Row], id_at: int | None, has_gaps: bool) -> Iterator[list[Row]]:
    """A sentence ends where its id changes, else at an empty line, and in a file with neither at a full stop."""
    sentence: list[Row] = []
    current_id = ""
    for row in rows:
        if id_at is not None:
            new_id = row.values[id_at].strip() or current_id
            is_new, current_id = new_id != current_id, new_id
        elif has_gaps:
            is_new = bool(sentence) and row.line > sentence[-1].line + 1
        else:
            is_new = bool(sentence) and not _SENTENCE_ENDS.isdisjoint(sentence[-1].values)
        if is_new and sentence:
            yield sentence
            sentence = []
        sentence.append(row)
    if sentence:
        yield sentence


def _sentence_rows(table: Table, id_at: int | None, has_gaps: bool) -> Iterator[Row]:
    for sentence in _sentences(table, id_at, has_gaps):
        faulty = next((row for row in sentence if row.problem), None)
        words = [row.values for row in sentence if any(row.values)] or [sentence[0].values]
        cells = [json.dumps(column, ensure_ascii=False) for column in zip(*words, strict=True)]
        if id_at is not None:
            cells[id_at] = words[0][id_at]
        yield Row(sentence[0].line, cells, faulty and f"its line {faulty.line} {faulty.problem}")
