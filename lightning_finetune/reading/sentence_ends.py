"""Where the sentences end in a table with a row for each word."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

from lightning_finetune.old_runs import old_run
from lightning_finetune.reading import names
from lightning_finetune.reading.table import Row
from lightning_finetune.tasks.spans import OUTSIDE

FULL_STOPS = frozenset(".!?\u3002\u0964")
_SENTENCE_ID = re.compile(r"(sentence|sent|satz)([\W_]*(id|idx|index|no|nr|num|number))?[\W_]*", re.IGNORECASE)
_ID_WORDS = {"id", "idx", "index", "no", "nr", "num", "number", "tweet", "post", "doc", "document", "utterance"}
_NOT_ID_WORDS = {"tag", "tags", "label", "labels", "ner", "pos", "head", "chunk", "entity", "span"}
# An id with more words than this stands for a document.
_LONGEST_SENTENCE = 100


class Ends(NamedTuple):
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


def find_ends(columns: Sequence[str], sample: Sequence[Row], *, by_any_id: bool, by_any_column: bool) -> Ends:
    """Beside a column named for sentences, `by_any_id` admits one such as `tweet_id`, and `by_any_column` any name."""
    rows = [row for row in sample if not row.problem] or sample
    runs = [_runs(row.values[at] for row in rows) for at in range(len(columns))]
    named = [at for at, name in enumerate(columns) if _SENTENCE_ID.fullmatch(name)]
    named = [at for at in named if len({row.values[at] for row in sample}) <= len(sample) / 2 + 1][:1]
    gaps = sum(later.line > row.line + 1 for row, later in pairwise(sample))
    if old_run():
        return Ends(named, None, at_gaps=not named and gaps > 0, at_full_stops=not named and not gaps)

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
        return Ends(ids, None, at_gaps=False, at_full_stops=False)
    # Far fewer gaps than ids are stray empty rows, and with one after each row the lines are double-spaced.
    if max((len(runs[at]) // 2 for at in ids), default=1) <= gaps < 0.9 * len(sample):
        return Ends(ids, None, at_gaps=True, at_full_stops=False)
    counter = next((at for at in range(len(columns)) if by_any_id and _counts_words(rows, at)), None)
    are_sentences = counter is not None or any(len(rows) <= _LONGEST_SENTENCE * len(runs[at]) for at in ids)
    return Ends(ids, counter, at_gaps=False, at_full_stops=not are_sentences)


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
