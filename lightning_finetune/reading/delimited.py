"""Splitting lines into fields. Unlike the csv module, this survives a stray quote and loses no row to it."""

import enum
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from lightning_finetune.reading import limits
from lightning_finetune.reading.headers import Pattern
from lightning_finetune.reading.limits import MAX_COLUMNS
from lightning_finetune.reading.table import Row

_CUT_SHORT = "opens a quote that is never closed, so the file may be cut short"


class Quotes(enum.Enum):
    """What a quote at the start of a field means in a file."""

    ENCLOSE = enum.auto()
    ARE_TEXT = enum.auto()
    UNPROVEN = enum.auto()  # They enclose a field, unless the lines make better rows as they stand.


@dataclass(frozen=True)
class Dialect:
    separator: str
    quotes: Quotes = Quotes.ENCLOSE
    quote: str = '"'
    backslash_escapes: bool = False
    pattern: Pattern | None = None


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
