"""Delimited text: finding its separator and what its quotes mean, from its first lines."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from lightning_finetune.data.reading import limits
from lightning_finetune.data.reading.cells import is_number
from lightning_finetune.data.reading.delimited import Dialect, Quotes, Splitter
from lightning_finetune.data.reading.layout import (
    MAX_ROWS_ABOVE_HEADER,
    Pattern,
    is_blank,
    table_from_grid,
    usual_width,
)
from lightning_finetune.data.reading.names import is_usual_name
from lightning_finetune.data.reading.table import Row, Table, take_sample
from lightning_finetune.data.reading.text import Text

# Where two split the lines equally well, the one that is rarer in prose comes first.
_SEPARATORS = ("\t", "::", "|", ";", ",")
_NO_SEPARATOR = "\n"
_CSV_SUFFIXES = (".csv", ".tsv")


@dataclass
class _Trial:
    """How well a dialect splits the first lines."""

    dialect: Dialect
    records: list[Row]
    stray_quotes: int
    needed_quotes: int
    needless_quotes: int

    def __post_init__(self) -> None:
        self.width = usual_width(self.records)
        limits_of_header = self.records[:MAX_ROWS_ABOVE_HEADER]
        self.has_names = any(sum(map(is_usual_name, record.values[:100])) >= 2 for record in limits_of_header)
        body = self.records[min(MAX_ROWS_ABOVE_HEADER, len(self.records) // 3) :]
        self.rows = [record.values for record in body if len(record.values) == self.width]
        self.agreement = len(self.rows) / len(body)


def read_delimited(text: Text) -> Table:
    lines = _first_lines(text)
    declared = re.fullmatch(r'"?sep=(.)"?[\s,;]*', lines[0], re.IGNORECASE) if lines else None
    dialect = _find_dialect(text, lines[bool(declared) :], declared[1] if declared else None)

    def read_records() -> Iterator[Row]:
        source = text.lines() if dialect.separator != " " else (" ".join(line.split()) for line in text.lines())
        for record in islice(Splitter(text.path, source, dialect), bool(declared), None):
            yield record._replace(problem=text.problem_in("".join(record.values))) if text.has_bad_bytes else record

    return table_from_grid(text.path, read_records, expects_header=text.suffix in _CSV_SUFFIXES)


def _first_lines(text: Text) -> list[str]:
    filled = (Row(0, [line]) for line in text.lines() if line.strip())
    return [record.values[0] for record in take_sample(filled)]


def _find_dialect(text: Text, lines: list[str], declared: str | None) -> Dialect:
    separators = [declared] if declared else [mark for mark in _SEPARATORS if any(mark in line for line in lines)]
    trials = [trial for separator in separators if (trial := _try(text, lines, separator))]
    tables = [trial for trial in trials if declared or _is_table(trial, text.suffix)]
    if not tables:
        return _dialect_of_one_column(text, lines)
    best = max(tables, key=lambda trial: (trial.has_names, round(trial.agreement, 1), not _is_punctuation(trial)))
    limits.check_width(text.path, best.width)
    is_tab = best.dialect.separator == "\t"
    quotes_everything = best.needless_quotes + best.needed_quotes >= 0.9 * len(best.records)
    if quotes_everything or best.needed_quotes > 2 * best.stray_quotes:
        quotes = Quotes.ENCLOSE
    elif is_tab and best.stray_quotes >= 3 and best.stray_quotes > 10 * best.needed_quotes:
        quotes = Quotes.ARE_TEXT
    else:
        quotes = Quotes.UNPROVEN
    return replace(best.dialect, quotes=quotes, pattern=Pattern(best.records, best.width))


def _try(text: Text, lines: list[str], separator: str) -> _Trial | None:
    trials = []
    for backslash_escapes in (False, True) if any('\\"' in line for line in lines) else (False,):
        dialect = Dialect(separator, backslash_escapes=backslash_escapes)
        splitter = Splitter(text.path, lines, dialect)
        if records := [record for record in splitter if not is_blank(record.values)]:
            seen = splitter.seen
            trials.append(_Trial(dialect, records, seen["stray"], seen["needed"], seen["needless"]))
    return min(trials, key=lambda trial: trial.stray_quotes, default=None)


def _is_table(trial: _Trial, suffix: str) -> bool:
    """Whether the separator divides columns, and is not just a sign that texts contain."""
    if trial.width == 1:
        return False
    if trial.has_names:
        return True
    first = trial.records[0].values
    if len(first) == 1 and is_usual_name(first[0]) and not first[0].strip().lower().endswith("s"):
        return False  # The header of a single column; "Reviews" is more likely a title.
    if not _is_punctuation(trial):
        return trial.agreement >= (0.5 if suffix in _CSV_SUFFIXES or trial.dialect.separator == "\t" else 0.8)
    # With a space after it, as in a sentence, it takes a column of numbers or single words to prove a table.
    columns = zip(*trial.rows, strict=True)
    has_tokens = any(all(re.fullmatch(r"\s*[\w.+-]*\w\s*", cell) for cell in column) for column in columns)
    return trial.agreement >= 0.8 and has_tokens and (len(trial.rows) >= 3 or suffix in _CSV_SUFFIXES)


def _is_punctuation(trial: _Trial) -> bool:
    if trial.dialect.separator not in (",", ";"):
        return False
    later_cells = [cell for row in trial.rows for cell in row[1:]]
    spaced = sum(cell.startswith(" ") for cell in later_cells)
    return 2 * spaced > len(later_cells) and trial.needed_quotes + trial.needless_quotes < len(trial.records) / 5


def _dialect_of_one_column(text: Text, lines: list[str]) -> Dialect:
    numbers = [line.split() for line in lines[1:50]]
    if numbers and all(len(row) == len(numbers[0]) > 1 and all(map(is_number, row)) for row in numbers):
        return Dialect(" ")
    splitter = Splitter(text.path, lines, Dialect(_NO_SEPARATOR))
    count = len(list(splitter))
    enclosed = splitter.seen.total() - splitter.seen["stray"]
    is_csv = enclosed >= splitter.seen["stray"] if text.suffix in _CSV_SUFFIXES else enclosed == count > 2
    return Dialect(_NO_SEPARATOR, Quotes.ENCLOSE if is_csv else Quotes.ARE_TEXT)
