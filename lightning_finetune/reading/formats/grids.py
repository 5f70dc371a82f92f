"""The table in a grid of cells, as delimited text and worksheets have it: its header, and the rows that belong to it.

To take a row for the header would lose it, so doubt means that there is none.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path

from lightning_finetune.errors import DataError
from lightning_finetune.old_runs import old_run
from lightning_finetune.reading import limits, names
from lightning_finetune.reading.cells import are_blank, is_missing, is_number, normalize_label, tidy
from lightning_finetune.reading.rows import Row, Table, take_sample

_TOTAL = re.compile(r"((grand |sub)?totals?|totale|sum|summe|gesamt|toplam|average|mean):?", re.IGNORECASE)
_RULE = re.compile(r"(:?-{2,}:?)?")

MAX_ROWS_ABOVE_HEADER = 30


def usual_width(records: Sequence[Row]) -> int:
    """The number of cells that most records have, leaving out the first third, where titles are."""
    counts = Counter(len(record.values) for record in records[len(records) // 3 :])
    return max(counts, key=lambda width: (counts[width], width))


class RowPattern:
    """Which columns hold numbers and which a few recurring values, to tell a data row from anything else."""

    def __init__(self, records: Sequence[Row], width: int) -> None:
        # Equal rows count once, or a header that is repeated on every page would pass for data.
        rows = list(dict.fromkeys(tuple(map(str.strip, row.values)) for row in records if len(row.values) == width))
        self.width = width
        self._rows = rows
        self.numeric: set[int] = set()
        self.recurring: dict[int, set[str]] = {}
        self._filled: set[int] = set()
        self._shapes: dict[int, Counter[str]] = {}
        for at, column in enumerate(zip(*rows, strict=True)):
            if 2 * column.count("") < len(column):
                self._filled.add(at)
            body = [cell for cell in column[min(MAX_ROWS_ABOVE_HEADER, len(rows) // 2) :] if not is_missing(cell)]
            recurring = {cell for cell, count in Counter(column).items() if count > 1 and len(cell) <= 30}
            if body and sum(map(is_number, body)) >= 0.75 * len(body):
                self.numeric.add(at)
            if body and sum(cell in recurring for cell in body) >= 0.75 * len(body):
                self.recurring[at] = recurring

    def fits(self, cells: list[str]) -> bool:
        """Whether these cells can be a data row."""
        if len(cells) != self.width:
            return False
        if self.numeric:
            return all(is_number(cells[at]) or is_missing(cells[at]) for at in self.numeric)
        return not self.recurring or any(cells[at].strip() in values for at, values in self.recurring.items())

    def is_typical(self, cells: list[str]) -> bool:
        """Whether these cells look like the rows, which `Exported on March 3, 2024` does not among stars."""
        return (
            self.fits(cells)
            and sum(not is_missing(cell) for cell in cells) > 1
            and all(cells[at].strip() in values for at, values in self.recurring.items())
        )

    def has_spilled(self, cells: list[str]) -> bool:
        """Whether a comma in a text pushed its rest into a column that is usually empty, as in `5,Good, but loud,`."""
        spare = cells[max(self._filled, default=self.width) + 1 :]
        return len(cells) > self.width and any(cell.startswith(" ") and cell.strip() for cell in spare)

    def is_header(self, cells: list[str]) -> bool:
        cells = [cell.strip() for cell in cells]
        filled = [cell for cell in cells if cell]
        if len(cells) != self.width or len(filled) < min(2, len(self._filled)):
            return False
        if filled == cells[-len(filled) :] == [str(at) for at in range(len(filled))]:  # As pandas names the unnamed.
            return len(filled) > 3 or (len(filled) > 1 and any(cells[at] for at in self._filled - self.numeric))
        if 2 * len(filled) <= len(self._filled - {0}):
            return False
        named = ["" if self._is_code(at, cell) else cell for at, cell in enumerate(cells)]
        if names.is_usual_header(named) and names.header_score(named) >= 4 and not re.search(r"\d", "".join(cells)):
            return True
        # `review_1` and `LABEL_0` are no names where the column goes on in that way.
        usual_names = sum(
            names.is_usual_name(cell) and self._has_shape_of_its_own(at, cell) for at, cell in enumerate(named)
        )
        numbers = sum(map(is_number, filled))
        if usual_names >= 2 and usual_names > numbers:
            return True
        if not usual_names and any(map(is_sentence, filled)):
            return False
        if self._is_above_an_index(cells) and not numbers:
            return True
        if self.numeric:
            words_over_numbers = sum(not is_number(cells[at]) and not is_missing(cells[at]) for at in self.numeric)
            # Years can name columns, but seldom most of them.
            return words_over_numbers > numbers or bool(words_over_numbers and usual_names)
        if numbers:
            return False
        if self._has_class(cells):
            return self._is_named_after_a_class(named)
        if self._has_usual_class(cells) and not any(map(names.is_text_name, cells)):
            return False
        # A survey names its columns by questions, but a single question is as likely a review.
        if usual_names or sum(cell.endswith(("?", ":")) for cell in filled) > 1:
            return True
        most_words = 2 if self.recurring else 1
        is_new = all(self._has_shape_of_its_own(at, cell) for at, cell in enumerate(cells) if cell)
        return is_new and all(len(cell.split()) <= most_words and len(cell) <= 30 for cell in filled)

    def could_be_row(self, header: list[str]) -> bool:
        """Whether the header is a guess: nothing tells `Saying,mood` from the row `Meh,so-so`."""
        if self._is_named_after_a_class(header) and not names.is_usual_header(header):
            return "text" not in [cell.strip().lower() for cell in header]
        is_numbered = len({_shape(cell.strip()) for cell in header if cell.strip()}) == 1  # Such as `v1,v2`.
        # One usual name beside a sentence can be a class, such as `feedback`.
        is_named = names.header_score(header) > (2 if any(map(is_sentence, header)) else 0)
        return not (is_named or is_numbered or len(self.numeric) > 1 or self._is_above_an_index(header))

    def _is_above_an_index(self, cells: list[str]) -> bool:
        """pandas and R leave the column of row numbers with no name."""
        is_index = 0 in self.numeric and len({row[0] for row in self._rows}) == len(self._rows)
        return is_index and not cells[0].strip() and not old_run()

    def _has_class(self, cells: list[str]) -> bool:
        return any(cell.strip() and cell.strip() in self.recurring.get(at, ()) for at, cell in enumerate(cells))

    def _is_named_after_a_class(self, cells: list[str]) -> bool:
        """Whether these can be names such as `text,spam`, above the classes `spam` and `ham`."""
        if self.numeric or not self._has_class(cells):
            return False
        return any(names.is_text_name(cell) for at, cell in enumerate(cells) if at not in self.recurring)

    def _has_usual_class(self, cells: list[str]) -> bool:
        return any(
            names.is_usual_class(cells[at]) and any(map(names.is_usual_class, values))
            for at, values in self.recurring.items()
        )

    def _is_code(self, at: int, cell: str) -> bool:
        """Whether the cell only looks like a name, as `user_kim` does in a column that goes on with `user_lee`."""
        if not (names.is_usual_name(cell) and names.has_unknown_word(cell)):
            return False
        last_rows = self._rows[-10:]
        return sum(names.is_usual_name(row[at]) for row in last_rows) > max(len(last_rows) / 2, 1)

    def _has_shape_of_its_own(self, at: int, cell: str) -> bool:
        """Whether no other cell of the column differs from this one in its digits alone."""
        if at not in self._shapes:
            self._shapes[at] = Counter(_shape(row[at]) for row in self._rows)
        return self._shapes[at][_shape(cell)] <= 1


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "0", cell[:50])


def is_sentence(cell: str) -> bool:
    words = len(cell.split())
    return (
        cell.endswith("!")
        or len(cell) > 200
        or (cell.endswith(".") and words > 2)
        or (words > 4 and not cell.endswith(("?", ":")))
    )


def find_header(records: list[Row], pattern: RowPattern, *, expects_header: bool) -> Row | None:
    """The header of a table that starts with these records. `expects_header` is false for plain lists of texts."""
    top = records[:MAX_ROWS_ABOVE_HEADER]
    header = _best_header(records, pattern) if pattern.width > 1 else None
    # Where most rows are malformed, the header is still right, and its width shows them up.
    of_other_width = (record for record in top if len(record.values) != pattern.width)
    header = header or next((record for record in of_other_width if names.is_usual_header(record.values)), None)
    if header is None:
        return _header_of_one_column(records, expects_header) if pattern.width == 1 else None
    cells = header.values
    below = [record.values for record in records if record.line > header.line and len(record.values) == len(cells)]
    width = len(cells)
    while not cells[width - 1].strip() and are_blank([row[width - 1] for row in below]):
        width -= 1
    return Row(header.line, cells[:width])


def _best_header(records: list[Row], pattern: RowPattern) -> Row | None:
    best, best_rank, data_above = None, (0, 0), False
    for at, record in enumerate(records[:MAX_ROWS_ABOVE_HEADER]):
        cells = _aligned(record.values, records[at + 1 :], pattern.width)
        # Below a header or a row, `Review,feedback` is a row if other rows have that class.
        is_row = bool(best or data_above) and bool(pattern.recurring) and pattern.is_typical(record.values)
        if not is_row and pattern.is_header(cells):
            rank = (names.header_score(cells), sum(bool(cell.strip()) for cell in cells))
            # Export details end with a blank line. One of them can look like a header, or like a row.
            follows_details = 0 < at <= 10 and record.line > records[at - 1].line + 1 and rank[1] >= best_rank[1]
            is_better = rank > best_rank or (follows_details and not (best and names.is_usual_header(best.values)))
            if is_better and (not data_above or names.is_usual_header(cells) or (follows_details and at <= 3)):
                best, best_rank = Row(record.line, cells), rank
        elif pattern.is_typical(record.values):
            if best and names.is_usual_header(best.values):
                break
            data_above = True
    return best


def _aligned(cells: list[str], below: list[Row], width: int) -> list[str]:
    """A possible header at the width of the rows, where it lacks a last separator or R's column of row names."""
    if len(cells) >= width:
        return cells[:width] if are_blank(cells[width:]) else cells
    rows = [record.values for record in below if len(record.values) == width]
    if len(cells) > 1 and are_blank([cell for row in rows for cell in row[len(cells) :]]):
        return cells + [""] * (width - len(cells))
    is_one_short = 1 < len(cells) == width - 1 and len(rows) > 0.9 * len(below)
    if is_one_short and len({row[0] for row in rows if row[0].isdigit()}) == len(rows):
        return ["", *cells]
    return cells


def _header_of_one_column(records: list[Row], expects_header: bool) -> Row | None:
    for at, record in enumerate(records[:5]):
        follows_title = expects_header and at > 0 and record.line > records[at - 1].line + 1
        if (at == 0 or follows_title) and names.is_text_name(name := record.values[0]) and not re.search(r"\d", name):
            return Row(record.line, [name])
    first, *rest = (record.values[0].strip() for record in records)
    is_identifier = re.fullmatch(r"[a-z]+([_A-Z][a-z]+)+", first) is not None
    if expects_header and rest and (is_identifier or (not is_number(first) and all(map(is_number, rest)))):
        return Row(records[0].line, [first])
    return None


def table_from_grid(
    path: Path, read_records: Callable[[], Iterator[Row]], *, expects_header: bool = True, separator: str = "\t"
) -> Table:
    """The table in records of any length. Titles above its header and records of bare separators are not rows."""

    def read_filled() -> Iterator[Row]:
        return (record for record in read_records() if len(record.values) == 1 or not are_blank(record.values))

    sample = take_sample(read_filled())
    if not sample:
        raise DataError(f"{path} is empty. Save or export it again.")
    limits.check_width(path, usual_width(sample))
    pattern = RowPattern(sample, usual_width(sample))
    header = find_header(sample, pattern, expects_header=expects_header)
    columns = header.values if header else [""] * pattern.width

    def read_rows() -> Iterator[Row]:
        end = Row(0, [])
        for row, following in pairwise(chain(_rows(path, read_filled(), header, pattern, separator), [end])):
            yield row._replace(problem="is a row of totals") if following is end and _is_totals(row, sample) else row

    def read_blank_lines() -> Iterator[int]:
        """Records of bare separators and, where a line is a whole row, empty lines."""
        after = 0
        for line, values, _ in read_records():
            if after and len(columns) == 1:
                yield from range(after, line)
            if len(values) > 1 and are_blank(values):
                yield line
            after = line + 1 + sum(cell.count("\n") for cell in values)

    return Table(
        path,
        columns,
        read_rows,
        has_header=header is not None,
        doubtful_header=header if header and pattern.could_be_row(header.values) else None,
        read_blank_lines=read_blank_lines,
    )


def _rows(path: Path, records: Iterator[Row], header: Row | None, pattern: RowPattern, separator: str) -> Iterator[Row]:
    header_line, headings = (header.line, header.values) if header else (0, [])
    width = len(headings) or pattern.width
    ends = _header_ends(headings) if width > 1 else set()
    longest_end = max(map(len, ends), default=0)
    rule_line = header_line + 1 if len(headings) > 1 else 0
    for record in records:
        row = record if len(record.values) == width else _fitted(record, width, pattern, separator)
        if row.line <= header_line:
            if row.line < header_line and pattern.is_typical(record.values):
                yield row._replace(problem="is above the header")
        elif row.line == rule_line and all(_RULE.fullmatch(cell.strip()) for cell in row.values):
            yield row._replace(problem="underlines the header")
        elif len(last := row.values[-1]) <= longest_end and last in ends and _is_header_again(row, headings, pattern):
            _check_same_order(path, row, headings)
            yield row._replace(problem="repeats the header" if headings else "is a header")
        else:
            yield row


def _header_ends(headings: list[str]) -> set[str]:
    """The cells that a second header can end in, spelt out so that one look-up rules out nearly every row."""
    words = {tidy(name) for name in headings if name.strip()} | names.TEXT_WORDS | names.LABEL_WORDS
    spellings = {spell(word) for word in words for spell in (str, str.lower, str.upper, str.title, str.capitalize)}
    return spellings | {f" {word}" for word in spellings} | set(headings[-1:])


def _is_header_again(row: Row, headings: list[str], pattern: RowPattern) -> bool:
    """Whether the row is the header of a file that was appended, in any case or order, or with other usual names."""
    if max(map(len, row.values)) > max([40, *map(len, headings)]) + 10:
        return False
    if sorted(_folded(row.values)) == sorted(_folded(headings)):
        return True
    has_label = not (names.LABEL_WORDS - names.TEXT_WORDS).isdisjoint(names.words_of(" ".join(row.values)))
    is_usual = has_label and names.is_usual_header(row.values) and names.header_score(row.values) >= 4
    return is_usual and not pattern.fits(row.values)


def _check_same_order(path: Path, row: Row, headings: list[str]) -> None:
    first, second = _folded(headings), _folded(row.values)
    has_moved = any(new and new != old and new in first for old, new in zip(first, second, strict=False))
    texts = [{at for at, cell in enumerate(cells) if names.is_text_name(cell)} for cells in (headings, row.values)]
    if has_moved or (all(texts) and texts[0].isdisjoint(texts[1])):
        raise DataError(
            f"{path}, line {row.line}: a second header has its columns in another order: {', '.join(second):.200}. "
            f"The first has {', '.join(first):.200}.\nGive the joined files the same order of columns."
        )


def _folded(cells: list[str]) -> list[str]:
    return [tidy(cell).lower() for cell in cells]


def _fitted(row: Row, width: int, pattern: RowPattern, separator: str) -> Row:
    count = len(row.values)
    cells = row.values[:width] + [""] * (width - count)
    if count > width and are_blank(row.values[width:]) and not pattern.has_spilled(row.values):
        return row._replace(values=cells)
    hint = ""
    if count > width:
        # Prediction writes such a row back, and must not cut it short.
        cells[-1] = separator.join(row.values[width - 1 :])
        hint = "; a text that holds the separator needs quotes around it"
    found = f"over {limits.MAX_COLUMNS:,}" if count > limits.MAX_COLUMNS else count
    return Row(row.line, cells, row.problem or f"has {found} field{'s' * (count > 1)}, not {width}{hint}")


def _is_totals(last: Row, sample: list[Row]) -> bool:
    """Whether the last row is "Total" and numbers that the rows above do not have."""
    words = [cell.strip() for cell in last.values if cell.strip() and not is_number(cell)]
    if len(words) != 1 or not _TOTAL.fullmatch(words[0]):
        return False
    above = [row.values for row in sample if row.line < last.line and len(row.values) >= len(last.values)]
    return any(
        is_number(cell) and normalize_label(cell) not in {normalize_label(row[at]) for row in above}
        for at, cell in enumerate(last.values)
    )
