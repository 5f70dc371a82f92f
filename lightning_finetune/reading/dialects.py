"""Delimited text: finding its separator and what its quotes mean, from its first lines."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from lightning_finetune.cells import is_blank, is_number
from lightning_finetune.reading import limits
from lightning_finetune.reading.delimited import Dialect, Quotes, Splitter
from lightning_finetune.reading.grids import table_from_grid
from lightning_finetune.reading.headers import MAX_ROWS_ABOVE_HEADER, Pattern, usual_width
from lightning_finetune.reading.names import is_text_name, is_usual_header
from lightning_finetune.reading.table import Row, Table, take_sample
from lightning_finetune.reading.text import Text

# Where two split the lines equally well, the one that is rarer in prose comes first.
_SEPARATORS = ("\t", "::", "|", ";", ",")
_PUNCTUATION = (";", ",")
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
        self.has_names = any(is_usual_header(record.values[:100]) for record in self.records[:MAX_ROWS_ABOVE_HEADER])
        self.quotes_often = self.needed_quotes + self.needless_quotes >= len(self.records) / 5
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
            problem = text.problem_in("".join(record.values)) if text.has_bad_bytes else None
            yield record._replace(problem=problem) if problem else record

    return table_from_grid(
        text.path, read_records, expects_header=text.suffix in _CSV_SUFFIXES, separator=dialect.separator
    )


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
    return replace(best.dialect, quotes=_meaning_of_quotes(best, lines), pattern=Pattern(best.records, best.width))


def _meaning_of_quotes(trial: _Trial, lines: list[str]) -> Quotes:
    enclosed = trial.needed_quotes + trial.needless_quotes
    if trial.needed_quotes > 2 * trial.stray_quotes or enclosed > max(len(trial.records) / 4, 5 * trial.stray_quotes):
        return Quotes.ENCLOSE
    if trial.dialect.separator != "\t":
        return Quotes.UNPROVEN
    if trial.stray_quotes >= max(3, 10 * trial.needed_quotes):
        return Quotes.ARE_TEXT
    # Excel quotes a text with a comma even between tabs.
    with_comma = [line for line in lines if "," in line]
    if not trial.stray_quotes and len(with_comma) > 1 and all('"' in line for line in with_comma):
        return Quotes.ENCLOSE
    return Quotes.UNPROVEN


def _try(text: Text, lines: list[str], separator: str) -> _Trial | None:
    quote = _find_quote(lines, separator)
    trials = []
    for backslash_escapes in (False, True) if any(f"\\{quote}" in line for line in lines) else (False,):
        dialect = Dialect(separator, quote=quote, backslash_escapes=backslash_escapes)
        splitter = Splitter(text.path, lines, dialect)
        records, seen = take_sample(record for record in splitter if not is_blank(record.values)), splitter.seen
        if seen["multi-line"] and seen["needed"] + seen["needless"] < len(lines) / 10:
            # Two stray quotes can swallow most of the rows from which to learn what a row is.
            plain = take_sample(
                Row(at, line.split(separator, limits.MAX_COLUMNS)) for at, line in enumerate(lines, start=1)
            )
            width = usual_width(plain)
            if width > 1 and sum(len(record.values) == width for record in plain) >= 0.9 * len(plain):
                records = plain
        if records:
            trials.append(_Trial(dialect, records, seen["stray"], seen["needed"], seen["needless"]))
    return min(trials, key=lambda trial: trial.stray_quotes, default=None)


def _find_quote(lines: list[str], separator: str) -> str:
    """The apostrophe where it encloses fields all through the file, and else the double quote."""
    bounded = [f"{separator}{line}{separator}" for line in lines]
    double, single = (sum(separator + mark in line and mark + separator in line for line in bounded) for mark in "\"'")
    return "'" if single > max(len(lines) / 3, 2 * double, 2) else '"'


def _is_table(trial: _Trial, suffix: str) -> bool:
    """Whether the separator divides columns, and is not just a sign that texts contain."""
    if trial.has_names or trial.width == 1:
        return trial.has_names
    if trial.dialect.separator not in _PUNCTUATION:
        return trial.agreement >= (0.5 if suffix in _CSV_SUFFIXES or trial.dialect.separator == "\t" else 0.8)
    is_announced = suffix in _CSV_SUFFIXES or trial.dialect.separator == ";" or trial.quotes_often
    is_likely = is_announced and not _is_punctuation(trial)
    first = trial.records[0].values
    if is_likely and trial.agreement >= 0.8 and not (len(first) == 1 and is_text_name(first[0])):
        return True
    # Sentences have commas too, so it takes a column of numbers or of recurring words to prove a table.
    columns = [[cell.strip() for cell in column] for column in zip(*trial.rows, strict=True)]
    ends = columns[-1:] if _is_punctuation(trial) and suffix not in _CSV_SUFFIXES else columns
    has_proof = any(map(_holds_numbers, columns)) or any(map(_holds_recurring_words, ends))
    return (
        has_proof
        and trial.agreement >= (0.5 if is_likely else 0.8)
        and (len(trial.rows) >= 2 or suffix in _CSV_SUFFIXES)
    )


def _holds_numbers(column: list[str]) -> bool:
    return sum(is_number(cell) and cell[-1].isdigit() for cell in column) >= 0.8 * len(column)


def _holds_recurring_words(column: list[str]) -> bool:
    words = [cell for cell in column if re.fullmatch(r"[\w-]{1,30}", cell)]
    return len(words) >= 0.9 * len(column) and len(set(words)) <= len(words) / 2


def _is_punctuation(trial: _Trial) -> bool:
    """Whether the separator is mostly followed by a space, as in a sentence."""
    if trial.dialect.separator not in _PUNCTUATION:
        return False
    later_cells = [cell for row in trial.rows for cell in row[1:]]
    spaced = sum(cell.startswith(" ") for cell in later_cells)
    return 2 * spaced > len(later_cells) and not trial.quotes_often


def _dialect_of_one_column(text: Text, lines: list[str]) -> Dialect:
    numbers = [line.split() for line in lines[1:50]]
    if numbers and all(len(row) == len(numbers[0]) > 1 and all(map(is_number, row)) for row in numbers):
        return Dialect(" ")
    splitter = Splitter(text.path, lines, Dialect(_NO_SEPARATOR))
    count = len(list(splitter))
    enclosed = splitter.seen.total() - splitter.seen["stray"]
    is_csv = enclosed >= splitter.seen["stray"] if text.suffix in _CSV_SUFFIXES else enclosed == count > 2
    return Dialect(_NO_SEPARATOR, Quotes.ENCLOSE if is_csv else Quotes.ARE_TEXT)
