"""Delimited text: its separator and quotes, told from its first lines, and the splitting of lines into fields.

Unlike the csv module, this survives a stray quote and loses no row to it.
"""

import enum
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from lightning_finetune.reading import limits
from lightning_finetune.reading.cells import are_blank, is_number
from lightning_finetune.reading.decoding import FileText
from lightning_finetune.reading.formats.grids import MAX_ROWS_ABOVE_HEADER, RowPattern, table_from_grid, usual_width
from lightning_finetune.reading.limits import MAX_COLUMNS
from lightning_finetune.reading.names import is_text_name, is_usual_header
from lightning_finetune.reading.rows import Row, Table, take_sample

_CUT_SHORT = "opens a quote that is never closed, so the file may be cut short"

# Where two split the lines equally well, the one that is rarer in prose comes first.
_SEPARATORS = ("\t", "::", "|", ";", ",")
_PUNCTUATION = (";", ",")
_NO_SEPARATOR = "\n"
_CSV_SUFFIXES = (".csv", ".tsv")


class Quotes(enum.Enum):
    """What a quote at the start of a field means in a file."""

    ENCLOSE = enum.auto()
    ARE_TEXT = enum.auto()  # As in Amazon's TSV files, where they are often unbalanced.
    UNPROVEN = enum.auto()  # They enclose a field, unless the lines make better rows as they stand.


@dataclass(frozen=True)
class Dialect:
    separator: str
    quotes: Quotes = Quotes.ENCLOSE
    quote: str = '"'
    backslash_escapes: bool = False
    pattern: RowPattern | None = None


class Splitter:
    """Iterates over the records in some lines, and counts in `seen` how their quotes were used.

    Past the limit on columns, the rest of a line stays in one piece.
    """

    def __init__(self, path: Path, lines: Iterable[str], dialect: Dialect) -> None:
        self.seen: Counter[str] = Counter()
        self._path = path
        self._lines = iter(lines)
        self._dialect = dialect
        self._quote = quote = dialect.quote
        plain, escaped = (
            (rf"[^{quote}\\]*", rf"\\.?|{quote * 2}") if dialect.backslash_escapes else (f"[^{quote}]*", quote * 2)
        )
        # Each repetition takes memory, and no field may have more.
        self._content = re.compile(f"{plain}(?:(?:{escaped}){plain}){{0,{limits.MAX_FIELD_CHARACTERS}}}")
        # Quoted fields with nothing to unescape, which are quicker to take many at a time.
        self._simple_fields = re.compile(f"(?:{quote}{plain}{quote}{re.escape(dialect.separator)}){{1,1000}}")
        self._number = 0
        self._taken: list[str] = []  # Further lines of the current record.
        self._given_back: deque[str] = deque()
        self._ended_in_quotes = False

    def __iter__(self) -> Iterator[Row]:
        separator, quotes = self._dialect.separator, self._dialect.quotes
        while (line := self._next_line()) is not None:
            self._number += 1
            if quotes is Quotes.ARE_TEXT or self._quote not in line:
                if line and not line.isspace():
                    yield Row(self._number, line.split(separator, MAX_COLUMNS))
                continue
            self._ended_in_quotes = False
            fields = self._split_quoted(line)
            problem = _CUT_SHORT if self._ended_in_quotes and self._is_cut_short() else None
            if fields is None or self._is_better_as_text(line, fields):
                self._given_back.extendleft(reversed(self._taken))
                self._taken.clear()
                fields = (fields is None and self._split_quoted(line, alone=True)) or line.split(separator, MAX_COLUMNS)
            yield Row(self._number, fields, problem)
            self._number += len(self._taken)
            self._taken.clear()

    def _next_line(self) -> str | None:
        return self._given_back.popleft() if self._given_back else next(self._lines, None)

    def _split_quoted(self, line: str, alone: bool = False) -> list[str] | None:
        """The fields of the record that starts with `line`; None if a quote took further lines and was not closed."""
        separator = self._dialect.separator
        fields: list[str] = []
        start = search_from = 0
        while (quote := line.find(self._quote, search_from)) >= 0 and len(fields) <= MAX_COLUMNS:
            before = line[start:quote].split(separator, MAX_COLUMNS)
            if not before[-1] and (run := self._simple_fields.match(line, quote)):
                fields += before[:-1] + self._contents_of(run[0])
                start = search_from = run.end()
                continue
            # Files that were joined keep their byte order marks.
            enclosed = None if before[-1].strip(" \ufeff") else self._read_enclosed(line, quote + 1, alone)
            if enclosed is None:
                if self._taken:
                    return None
                self.seen["stray"] += 1
                end = line.find(separator, quote)
                if end < 0:
                    break
                fields += line[start:end].split(separator, MAX_COLUMNS)
            else:
                content, line, end = enclosed
                before[-1] = content
                fields += before
                if end == len(line):
                    return fields
            start = search_from = end + len(separator)
        return fields + line[start:].split(separator, MAX_COLUMNS)

    def _contents_of(self, simple_fields: str) -> list[str]:
        contents = simple_fields.split(self._quote)[1::2]
        needed = sum(self._dialect.separator in content for content in contents)
        self.seen["needed"] += needed
        self.seen["needless"] += len(contents) - needed
        return contents

    def _read_enclosed(self, line: str, start: int, alone: bool) -> tuple[str, str, int] | None:
        """A quoted field's content, the line on which it ends, and where; None if its quotes do not enclose it."""
        separator = self._dialect.separator
        pieces, length = [], 0
        while (close := self._content.match(line, start).end()) == len(line):  # type: ignore[union-attr]
            pieces.append(line[start:])
            length += len(line) - start + 1
            if length > limits.MAX_FIELD_CHARACTERS:
                if self._dialect.pattern and not self._are_rows(self._taken):
                    raise limits.field_too_long(self._path, self._number)
                return None
            if alone or (following := self._next_line()) is None:
                self._ended_in_quotes = not alone
                return None
            self._taken.append(following)
            line, start = following, 0
        end = line.find(separator, close + 1)
        end = len(line) if end < 0 else end
        if line[close + 1 : end].strip():
            return None
        content = "\n".join([*pieces, line[start:close]]) if pieces else line[start:close]
        if pieces:
            self.seen["multi-line"] += 1
        else:
            self.seen["needed" if self._quote in content or separator in content else "needless"] += 1
        if self._dialect.backslash_escapes:
            return re.sub(rf"\\([{self._quote}\\])|{self._quote}({self._quote})", r"\1\2", content), line, end
        return content.replace(self._quote * 2, self._quote), line, end

    def _is_cut_short(self) -> bool:
        """Whether a quote that is open at the end of the file is in its last record, and is no stray one."""
        pattern, separator = self._dialect.pattern, self._dialect.separator
        if pattern is None or self._dialect.quotes is not Quotes.ENCLOSE:
            return False
        return not any(pattern.fits(line.split(separator)) for line in self._taken)

    def _is_better_as_text(self, line: str, fields: list[str]) -> bool:
        """Whether two stray quotes merged rows or fields, which leaves a record that is well formed and wrong."""
        pattern = self._dialect.pattern
        if pattern is None:
            return False
        is_trusted = self._dialect.quotes is Quotes.ENCLOSE and len(fields) == pattern.width
        if self._taken:
            # By chance, a text's lines can look like rows of two or three columns, but not of more.
            return not (is_trusted and pattern.width <= 3) and self._are_rows([line, *self._taken], strict=is_trusted)
        if is_trusted:
            return False
        plain = line.split(self._dialect.separator, MAX_COLUMNS)
        if len(fields) != pattern.width:
            return pattern.fits(plain)
        # A program that writes tabs leaves out quotes that it does not need, so these are the author's.
        return self._dialect.separator == "\t" and len(plain) == pattern.width and self._quote * 2 not in line

    def _are_rows(self, lines: list[str], *, strict: bool = False) -> bool:
        pattern, separator = self._dialect.pattern, self._dialect.separator
        if pattern is None or not (pattern.numeric or pattern.recurring or separator == "\t"):
            return False
        # A text's first and last lines carry the record's real cells, so one known class in each proves nothing.
        fits = pattern.is_typical if strict and not pattern.numeric else pattern.fits
        fitting = sum(fits(line.split(separator)) for line in lines)
        return fitting >= 2 and 2 * fitting > sum(map(bool, lines))


class _Trial:
    """How well a dialect splits the first lines. `quotes` are as `Splitter.seen` has them."""

    def __init__(self, dialect: Dialect, records: list[Row], quotes: Counter[str]) -> None:
        self.dialect, self.records, self.quotes = dialect, records, quotes
        self.width = usual_width(self.records)
        self.has_names = any(is_usual_header(record.values[:100]) for record in self.records[:MAX_ROWS_ABOVE_HEADER])
        self.quotes_often = self.quotes["needed"] + self.quotes["needless"] >= len(self.records) / 5
        body = self.records[min(MAX_ROWS_ABOVE_HEADER, len(self.records) // 3) :]
        self.rows = [record.values for record in body if len(record.values) == self.width]
        self.agreement = len(self.rows) / len(body)
        # Whether the separator is mostly followed by a space, as in a sentence.
        spaced = [cell.startswith(" ") for row in self.rows for cell in row[1:] if dialect.separator in _PUNCTUATION]
        self.is_punctuation = 2 * sum(spaced) > len(spaced) and not self.quotes_often


def read_delimited(text: FileText) -> Table:
    filled = (Row(0, [line]) for line in text.lines() if line.strip())
    lines = [record.values[0] for record in take_sample(filled)]
    declared = re.fullmatch(r'"?sep=(.)"?[\s,;]*', lines[0], re.IGNORECASE) if lines else None
    dialect = _find_dialect(text, lines[bool(declared) :], declared[1] if declared else None)

    def read_records() -> Iterator[Row]:
        source = text.lines() if dialect.separator != " " else (" ".join(line.split()) for line in text.lines())
        return islice(Splitter(text.path, source, dialect), bool(declared), None)

    return table_from_grid(
        text.path, read_records, expects_header=text.suffix in _CSV_SUFFIXES, separator=dialect.separator
    )


def _find_dialect(text: FileText, lines: list[str], declared: str | None) -> Dialect:
    separators = [declared] if declared else [mark for mark in _SEPARATORS if any(mark in line for line in lines)]
    trials = [trial for separator in separators if (trial := _try(text, lines, separator))]
    tables = [trial for trial in trials if declared or _is_table(trial, text.suffix)]
    if not tables:
        return _dialect_of_one_column(text, lines)
    best = max(tables, key=lambda trial: (trial.has_names, round(trial.agreement, 1), not trial.is_punctuation))
    limits.check_width(text.path, best.width)
    return replace(best.dialect, quotes=_meaning_of_quotes(best, lines), pattern=RowPattern(best.records, best.width))


def _meaning_of_quotes(trial: _Trial, lines: list[str]) -> Quotes:
    needed, needless, stray = trial.quotes["needed"], trial.quotes["needless"], trial.quotes["stray"]
    if needed > 2 * stray or needed + needless > max(len(trial.records) / 4, 5 * stray):
        return Quotes.ENCLOSE
    if trial.dialect.separator != "\t":
        return Quotes.UNPROVEN
    if stray >= max(3, 10 * needed):
        return Quotes.ARE_TEXT
    # Excel quotes a text with a comma even between tabs.
    with_comma = [line for line in lines if "," in line]
    if not stray and len(with_comma) > 1 and all('"' in line for line in with_comma):
        return Quotes.ENCLOSE
    return Quotes.UNPROVEN


def _try(text: FileText, lines: list[str], separator: str) -> _Trial | None:
    quote = _find_quote(lines, separator)
    trials = []
    for backslash_escapes in (False, True) if any(f"\\{quote}" in line for line in lines) else (False,):
        dialect = Dialect(separator, quote=quote, backslash_escapes=backslash_escapes)
        splitter = Splitter(text.path, lines, dialect)
        records, seen = take_sample(record for record in splitter if not are_blank(record.values)), splitter.seen
        if seen["multi-line"] and seen["needed"] + seen["needless"] < len(lines) / 10:
            # Two stray quotes can swallow most of the rows from which to learn what a row is.
            plain = take_sample(Row(at, line.split(separator, MAX_COLUMNS)) for at, line in enumerate(lines, start=1))
            width = usual_width(plain)
            if width > 1 and sum(len(record.values) == width for record in plain) >= 0.9 * len(plain):
                records = plain
        if records:
            trials.append(_Trial(dialect, records, seen))
    return min(trials, key=lambda trial: trial.quotes["stray"], default=None)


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
    is_likely = is_announced and not trial.is_punctuation
    first = trial.records[0].values
    if is_likely and trial.agreement >= 0.8 and not (len(first) == 1 and is_text_name(first[0])):
        return True
    # Sentences have commas too, so it takes a column of numbers or of recurring words to prove a table.
    columns = [[cell.strip() for cell in column] for column in zip(*trial.rows, strict=True)]
    ends = columns[-1:] if trial.is_punctuation and suffix not in _CSV_SUFFIXES else columns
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


def _dialect_of_one_column(text: FileText, lines: list[str]) -> Dialect:
    numbers = [line.split() for line in lines[1:50]]
    if numbers and all(len(row) == len(numbers[0]) > 1 and all(map(is_number, row)) for row in numbers):
        return Dialect(" ")
    splitter = Splitter(text.path, lines, Dialect(_NO_SEPARATOR))
    count = len(list(splitter))
    enclosed = splitter.seen.total() - splitter.seen["stray"]
    is_csv = enclosed >= splitter.seen["stray"] if text.suffix in _CSV_SUFFIXES else enclosed == count > 2
    return Dialect(_NO_SEPARATOR, Quotes.ENCLOSE if is_csv else Quotes.ARE_TEXT)
