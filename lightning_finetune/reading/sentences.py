"""Tables of tagged words: with a row for each word, or with a list of words in a cell."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from lightning_finetune.old_runs import old_run
from lightning_finetune.reading import names
from lightning_finetune.reading.cells import is_number
from lightning_finetune.reading.lists import items_of
from lightning_finetune.reading.rows import Row, Table
from lightning_finetune.reading.spans import OUTSIDE, are_span_tags

_WORDS_NAMES = {"tokens", "token", "words", "word", "form"}
_REMARK = re.compile(r"-DOCSTART-|# \S")
_MOST_COLUMNS = 20
_MOST_WORDS_ON_AVERAGE = 40

FULL_STOPS = frozenset(".!?\u3002\u0964")
_SENTENCE_ID = re.compile(r"(sentence|sent|satz)([\W_]*(id|idx|index|no|nr|num|number))?[\W_]*", re.IGNORECASE)
_ID_WORDS = {"id", "idx", "index", "no", "nr", "num", "number", "tweet", "post", "doc", "document", "utterance"}
_NOT_ID_WORDS = {"tag", "tags", "label", "labels", "ner", "pos", "head", "chunk", "entity", "span"}
# An id with more words than this stands for a document.
_LONGEST_SENTENCE = 100


class SentenceEnds(NamedTuple):
    """A sentence ends where one of its `ids` changes or its `counter` starts anew, and perhaps at more places."""

    ids: list[int]
    counter: int | None
    at_gaps: bool
    at_full_stops: bool

    def sentences(self, rows: Iterable[Row]) -> Iterator[list[Row]]:
        sentence: list[Row] = []
        current = [""] * len(self.ids)
        for row in rows:
            # An id may stand in the first row of its sentence alone.
            ids = [row.values[at].strip() or before for at, before in zip(self.ids, current, strict=True)]
            if sentence and (ids != current or self._lies_between(sentence[-1], row)):
                yield sentence
                sentence = []
            current = ids
            sentence.append(row)
        if sentence:
            yield sentence

    def _lies_between(self, last: Row, row: Row) -> bool:
        return (
            (self.at_gaps and row.line > last.line + 1)
            or (self.at_full_stops and not FULL_STOPS.isdisjoint(map(str.strip, last.values)))
            or (self.counter is not None and _count(row, self.counter) <= _count(last, self.counter))
        )


def listed_words(cell: str) -> list[str] | None:
    """The words of a cell that holds a list of strings."""
    return items_of(cell) if re.match(r"""\s*\[\s*u?["']""", cell) else None


def tag_places(columns: Sequence[str], sample: Sequence[Row], *, is_announced: bool = False) -> list[int]:
    """The columns of tags, if the table has a row for each word. With `is_announced`, the user or a name says so."""
    rows = [row for row in sample if not row.problem and any(row.values)]
    if not rows or not 2 <= len(columns) <= _MOST_COLUMNS:
        return []
    cells = _cells(rows)
    single = [at for at, column in enumerate(cells) if _are_single_words(column)]
    spans = [at for at in single if are_span_tags(cells[at])]
    ends = _ends(columns, sample, has_tags=is_announced or bool(spans))
    single = [at for at in single if at not in ends.ids]
    # Any other column of phrases would be the text, and these its classes.
    if len(single) + len(ends.ids) < len(columns) or len(single) < 2:
        return []
    if spans:
        return spans
    lettered = [at for at in single if not _are_numbers(cells[at])]
    word_at = max(lettered, key=lambda at: len(set(cells[at])), default=None)
    sentences = list(ends._replace(at_full_stops=False).sentences(rows))
    if word_at is None or (len(sentences) < 3 and not is_announced):
        return []
    tags = [at for at in single if at != word_at and 1 < len(set(cells[at])) < max(len(rows) / 2, 5)]
    # A file that is yet to be tagged can have a mark in the place of each tag.
    tags = tags or [at for at in single if set(cells[at]) in ({OUTSIDE}, {"_"})]
    if is_announced:
        return tags
    # In a list of words that is grouped by class, the class stays the same within a group.
    varying = [
        at for at in tags if 2 * sum(len({row.values[at] for row in each}) > 1 for each in sentences) > len(sentences)
    ]
    has_ends = 3 * sum(each[-1].values[word_at] in FULL_STOPS for each in sentences) > len(sentences)
    are_sentences = has_ends or len(rows) <= _MOST_WORDS_ON_AVERAGE * len(sentences)
    mostly_outside = [at for at in tags if 2 * max(map(cells[at].count, (OUTSIDE, "_"))) > len(rows)]
    return [at for at in tags if at in mostly_outside or (at in varying and are_sentences)]


def as_sentences(table: Table, *, is_announced: bool = False) -> Table | None:
    """For a table with a row for each word, one with a row for each sentence, whose cells are JSON lists."""
    is_announced = is_announced or "conll" in table.path.name.lower()
    if not tag_places(table.columns, table.sample, is_announced=is_announced):
        return None
    return _joined(table, _ends(table.columns, table.sample, has_tags=True))


def as_untagged_sentences(table: Table) -> Table | None:
    """The same for words with no tags, where something in the file says that they make up sentences."""
    if len(table.columns) == 1 and (first := table.sample[0].values[0].strip()).lower() in _WORDS_NAMES:
        table = table.headed_by([first])
    rows = [row for row in table.sample if not row.problem and not _REMARK.match(row.values[0])]
    if not rows or len(table.columns) > _MOST_COLUMNS:
        return None
    # One-word texts can have gaps and be sorted too, so those in a column such as `text` need a `sentence_id`.
    is_named = not table.has_header or _names_words(table.columns)
    ends = find_ends(table.columns, rows, by_any_id=is_named, by_any_column=is_named)
    cells = [column for at, column in enumerate(_cells(rows)) if at not in ends.ids]
    sentences = list(ends.sentences(rows))
    is_ended = ends.ids or (is_named and (len(sentences) > 1 or not FULL_STOPS.isdisjoint(rows[-1].values)))
    if not (is_ended and len(rows) >= 2 * len(sentences) and all(map(_are_single_words, cells))):
        return None
    return None if all(map(_are_numbers, cells)) or any(map(_are_unspaced_texts, cells)) else _joined(table, ends)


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


def _are_unspaced_texts(cells: list[str]) -> bool:
    """Chinese, Japanese and Thai put no space between words, so a sentence is known by its length or its end."""
    texts = (max(cell) >= "\u0e00" and (len(cell) > 10 or cell[-1] in FULL_STOPS) for cell in cells if len(cell) > 1)
    return sum(texts) > 0.2 * len(cells)


def _are_numbers(cells: list[str]) -> bool:
    return sum(map(is_number, cells)) > 0.8 * len(cells)


def _cells(rows: Sequence[Row]) -> list[list[str]]:
    return [[cell.strip() for cell in column] for column in zip(*(row.values for row in rows), strict=True)]


def _names_words(columns: Sequence[str]) -> bool:
    return any(names.words_of(name) & _WORDS_NAMES for name in columns)


def _ends(columns: Sequence[str], sample: Sequence[Row], *, has_tags: bool) -> SentenceEnds:
    """Until the tags are sure, the table can be one of one-word texts that is sorted by some column."""
    return find_ends(columns, sample, by_any_id=has_tags or _names_words(columns), by_any_column=has_tags)


def _joined(table: Table, ends: SentenceEnds) -> Table:
    def read_rows() -> Iterator[Row]:
        keeps_spaces = old_run()
        word_rows = (row for row in table if len(row.values) > 1 or not _REMARK.match(row.values[0]))
        for sentence in ends.sentences(word_rows):
            faulty = next((row for row in sentence if row.problem), None)
            words = [row.values for row in sentence if any(row.values)] or [sentence[0].values]
            if not keeps_spaces:
                words = [[cell.strip() or cell for cell in word] for word in words]
            cells = [json.dumps(column, ensure_ascii=False) for column in zip(*words, strict=True)]
            for at in ends.ids:
                cells[at] = words[0][at]
            yield Row(sentence[0].line, cells, faulty and f"its line {faulty.line} {faulty.problem}")

    return Table(table.path, table.columns, read_rows, has_header=table.has_header)


def find_ends(columns: Sequence[str], sample: Sequence[Row], *, by_any_id: bool, by_any_column: bool) -> SentenceEnds:
    """Beside a column named for sentences, `by_any_id` admits one such as `tweet_id`, and `by_any_column` any name."""
    rows = [row for row in sample if not row.problem] or sample
    runs = [_runs(row.values[at] for row in rows) for at in range(len(columns))]
    named = [at for at, name in enumerate(columns) if _SENTENCE_ID.fullmatch(name)]
    named = [at for at in named if len({row.values[at] for row in sample}) <= len(sample) / 2 + 1][:1]
    gaps = sum(later.line > row.line + 1 for row, later in pairwise(sample))
    if old_run():
        return SentenceEnds(named, None, at_gaps=not named and gaps > 0, at_full_stops=not named and not gaps)

    def is_id(at: int) -> bool:
        words, count, distinct = names.words_of(columns[at]), len(runs[at]), len(set(runs[at]))
        if not 1 < count <= len(rows) / 2 or words & _NOT_ID_WORDS or OUTSIDE in runs[at]:
            return False
        if words & _ID_WORDS and runs[at][0].count(" ") < 2:
            # In files that were joined, the ids come again.
            return by_any_id and 3 * distinct > count and bool(rows[0].values[at].strip())
        return by_any_column and distinct > max(0.9 * count, 2) and all(row.values[at].strip() for row in rows)

    # Where sentences are counted within each document, the count alone may not change between two of them.
    is_enough = any(1 < len(runs[at]) == len(set(runs[at])) for at in named)
    ids = named if is_enough else [at for at in range(len(columns)) if at in named or is_id(at)]
    if named:
        return SentenceEnds(ids, None, at_gaps=False, at_full_stops=False)
    # Far fewer gaps than ids are stray empty rows, and with one after each row the lines are double-spaced.
    if max((len(runs[at]) // 2 for at in ids), default=1) <= gaps < 0.9 * len(sample):
        return SentenceEnds(ids, None, at_gaps=True, at_full_stops=False)
    counter = next((at for at in range(len(columns)) if by_any_id and _counts_words(rows, at)), None)
    are_sentences = counter is not None or any(len(rows) <= _LONGEST_SENTENCE * len(runs[at]) for at in ids)
    return SentenceEnds(ids, counter, at_gaps=False, at_full_stops=not are_sentences)


def _runs(cells: Iterable[str]) -> list[str]:
    return [value for value, _ in groupby(filter(None, map(str.strip, cells)))]


def _count(row: Row, at: int) -> float:
    cell = row.values[at].strip()
    return int(cell) if cell.isdecimal() and len(cell) < 10 else float("nan")


def _counts_words(rows: Sequence[Row], at: int) -> bool:
    """Whether the column counts up by one, and now and then starts anew."""
    counts = [_count(row, at) for row in rows]
    starts = [later for count, later in pairwise(counts) if later != count + 1]
    return 0 < len(starts) < len(rows) / 2 and all(start == counts[0] for start in starts)
