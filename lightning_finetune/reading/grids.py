"""The table in a grid of cells, as delimited text and worksheets have it, and the rows that do not belong to it."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path

from lightning_finetune.cells import is_blank, is_number, normalize_label, tidy
from lightning_finetune.errors import DataError
from lightning_finetune.reading import limits
from lightning_finetune.reading.headers import Pattern, find_header, usual_width
from lightning_finetune.reading.names import (
    LABEL_WORDS,
    TEXT_WORDS,
    header_score,
    is_text_name,
    is_usual_header,
    words_of,
)
from lightning_finetune.reading.table import Row, Table, take_sample

_TOTAL = re.compile(r"((grand |sub)?totals?|totale|sum|summe|gesamt|toplam|average|mean):?", re.IGNORECASE)
_RULE = re.compile(r"(:?-{2,}:?)?")


def table_from_grid(
    path: Path, read_records: Callable[[], Iterator[Row]], *, expects_header: bool = True, separator: str = "\t"
) -> Table:
    """The table in records of any length. Titles above its header and records of bare separators are not rows."""

    def read_filled() -> Iterator[Row]:
        return (record for record in read_records() if len(record.values) == 1 or not is_blank(record.values))

    sample = take_sample(read_filled())
    if not sample:
        raise DataError(f"{path} is empty. Save or export it again.")
    limits.check_width(path, usual_width(sample))
    pattern = Pattern(sample, usual_width(sample))
    header = find_header(sample, pattern, expects_header=expects_header)
    cells = header.values if header else [""] * pattern.width
    columns = [tidy(name) or str(at + 1) for at, name in enumerate(cells)]

    def read_rows() -> Iterator[Row]:
        return _with_totals_marked(_rows(path, read_filled(), header, pattern, separator), sample)

    def read_blank_lines() -> Iterator[int]:
        """Records of bare separators and, where a line is a whole row, empty lines."""
        after = 0
        for line, values, _ in read_records():
            if after and len(columns) == 1:
                yield from range(after, line)
            if len(values) > 1 and is_blank(values):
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


def _rows(path: Path, records: Iterator[Row], header: Row | None, pattern: Pattern, separator: str) -> Iterator[Row]:
    header_line, names = (header.line, header.values) if header else (0, [])
    width = len(names) or pattern.width
    ends = _header_ends(names) if width > 1 else set()
    longest_end = max(map(len, ends), default=0)
    rule_line = header_line + 1 if len(names) > 1 else 0
    for record in records:
        row = record if len(record.values) == width else _fitted(record, width, pattern, separator)
        if row.line <= header_line:
            if row.line < header_line and pattern.is_typical(record.values):
                yield row._replace(problem="is above the header")
        elif row.line == rule_line and all(_RULE.fullmatch(cell.strip()) for cell in row.values):
            yield row._replace(problem="underlines the header")
        elif len(last := row.values[-1]) <= longest_end and last in ends and _is_header_again(row, names, pattern):
            _check_same_order(path, row, names)
            yield row._replace(problem="repeats the header" if names else "is a header")
        else:
            yield row


def _header_ends(names: list[str]) -> set[str]:
    """The cells that a second header can end in, spelt out so that one look-up rules out nearly every row."""
    words = {tidy(name) for name in names if name.strip()} | TEXT_WORDS | LABEL_WORDS
    spellings = {spell(word) for word in words for spell in (str, str.lower, str.upper, str.title, str.capitalize)}
    return spellings | {f" {word}" for word in spellings} | set(names[-1:])


def _is_header_again(row: Row, names: list[str], pattern: Pattern) -> bool:
    """Whether the row is the header of a file that was appended, in any case or order, or with other usual names."""
    if max(map(len, row.values)) > max([40, *map(len, names)]) + 10:
        return False
    if sorted(_folded(row.values)) == sorted(_folded(names)):
        return True
    has_label = not (LABEL_WORDS - TEXT_WORDS).isdisjoint(words_of(" ".join(row.values)))
    return has_label and is_usual_header(row.values) and header_score(row.values) >= 4 and not pattern.fits(row.values)


def _check_same_order(path: Path, row: Row, names: list[str]) -> None:
    first, second = _folded(names), _folded(row.values)
    has_moved = any(new and new != old and new in first for old, new in zip(first, second, strict=False))
    texts = [{at for at, cell in enumerate(cells) if is_text_name(cell)} for cells in (names, row.values)]
    if has_moved or (all(texts) and texts[0].isdisjoint(texts[1])):
        raise DataError(
            f"{path}, line {row.line}: a second header has its columns in another order: {', '.join(second):.200}. "
            f"The first has {', '.join(first):.200}.\nGive the joined files the same order of columns."
        )


def _folded(cells: list[str]) -> list[str]:
    return [tidy(cell).lower() for cell in cells]


def _with_totals_marked(rows: Iterator[Row], sample: list[Row]) -> Iterator[Row]:
    last = next(rows, None)
    if last is None:
        return
    for row in rows:
        yield last
        last = row
    yield last._replace(problem="is a row of totals") if _is_totals(last, sample) else last


def _fitted(row: Row, width: int, pattern: Pattern, separator: str) -> Row:
    count = len(row.values)
    cells = row.values[:width] + [""] * (width - count)
    if count > width and is_blank(row.values[width:]) and not pattern.has_spilled(row.values):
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
