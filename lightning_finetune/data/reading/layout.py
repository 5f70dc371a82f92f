"""Where a table starts in a grid of cells, which row is its header, and which rows do not belong to it."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from lightning_finetune.data.reading import limits
from lightning_finetune.data.reading.cells import is_missing, is_number, normalize_label, tidy
from lightning_finetune.data.reading.names import is_usual_name
from lightning_finetune.data.reading.table import Row, Table, take_sample
from lightning_finetune.errors import DataError

MAX_ROWS_ABOVE_HEADER = 30
_TOTAL = re.compile(r"((grand |sub)?totals?|totale|sum|summe|gesamt|toplam|average|mean):?", re.IGNORECASE)


def is_blank(cells: list[str]) -> bool:
    return not any(map(str.strip, cells))


def usual_width(records: Sequence[Row]) -> int:
    """The number of cells that most records have, by their characters, so that short titles count for little."""
    weights: Counter[int] = Counter()
    for record in records[len(records) // 3 :]:
        weights[len(record.values)] += 1
    return max(weights, key=lambda width: (weights[width], width))


class Pattern:
    """Which columns hold numbers and which a few recurring values, to tell a data row from anything else."""

    def __init__(self, records: Sequence[Row], width: int) -> None:
        self.width = width
        self.numeric: list[int] = []
        self.recurring: dict[int, set[str]] = {}
        rows = [record.values for record in records if len(record.values) == width]
        body_start = min(MAX_ROWS_ABOVE_HEADER, len(rows) // 2)
        self.filled = {at for at in range(width) if 2 * sum(bool(row[at].strip()) for row in rows) > len(rows)}
        for at in range(width):
            body = [row[at].strip() for row in rows[body_start:] if not is_missing(row[at])]
            if not body:
                continue
            counts = Counter(row[at].strip() for row in rows)
            recurring = {cell for cell, count in counts.items() if count > 1 and len(cell) <= 30}
            if sum(map(is_number, body)) >= 0.75 * len(body):
                self.numeric.append(at)
            elif sum(cell in recurring for cell in body) >= 0.75 * len(body):
                self.recurring[at] = recurring

    def fits(self, cells: list[str]) -> bool:
        """Whether these cells can be a data row."""
        return (
            len(cells) == self.width
            and all(is_number(cells[at]) or is_missing(cells[at]) for at in self.numeric)
            and all(cells[at].strip() in values for at, values in self.recurring.items())
        )

    def is_header(self, cells: list[str]) -> bool:
        cells = [cell.strip() for cell in cells]
        names = [cell for cell in cells if cell]
        if names == [str(at) for at in range(len(names))] and len(names) > 1:  # What pandas writes for no names.
            return len(self.numeric) < len(self.filled) or len(names) > 3
        if (
            len(cells) != self.width
            or 2 * len(names) <= len(self.filled - {0})
            or len(names) < min(2, len(self.filled))
        ):
            return False
        usual_names = sum(map(is_usual_name, names))
        words_over_numbers = sum(not is_number(cells[at]) and not is_missing(cells[at]) for at in self.numeric)
        numbers = sum(map(is_number, names))
        if usual_names >= 2 and usual_names > numbers:
            return True
        if self.numeric:
            # Years can name columns, but seldom most of them.
            return words_over_numbers > numbers or bool(words_over_numbers and usual_names)
        if numbers or any(cells[at] in values for at, values in self.recurring.items()):
            return False
        return bool(usual_names) or all(_is_name_like(name) for name in names)


def _is_name_like(cell: str) -> bool:
    is_short = len(cell) <= 30 and len(cell.split()) <= 2 and not cell.endswith((".", "!"))
    return is_short or cell.endswith(("?", ":"))


@dataclass
class Layout:
    """The header, if there is one, and the line after which the data starts."""

    header: list[str] | None
    header_line: int
    width: int


def find_layout(records: list[Row], *, expects_header: bool = True) -> Layout:
    """The layout of a table that starts with these records, none of them blank."""
    width = usual_width(records)
    if width == 1:
        return _layout_of_one_column(records, expects_header)
    pattern = Pattern(records, width)
    best, best_rank, data_above = None, (0, 0), False
    for at, record in enumerate(records[:MAX_ROWS_ABOVE_HEADER]):
        cells = _aligned(record.values, records[at + 1 :], width)
        usual_names = sum(map(is_usual_name, cells))
        rank = (usual_names, sum(bool(cell.strip()) for cell in cells))
        # "Rows,40" above a header looks like data, but so does a file with no header: it takes more to skip that.
        stands_out = usual_names >= 2 or (at > 0 and record.line > records[at - 1].line + 1 and at <= 10)
        if rank > best_rank and (stands_out or not data_above) and pattern.is_header(cells):
            best, best_rank = Layout(cells, record.line, len(cells)), rank
        elif pattern.fits(record.values) and rank[1] > 1:
            if best and best_rank[0]:
                break
            data_above = True
    if best is None or best.header is None:
        return Layout(None, 0, width)
    below = [record.values for record in records if record.line > best.header_line and len(record.values) == best.width]
    while not best.header[-1].strip() and is_blank([row[len(best.header) - 1] for row in below]):
        best.header = best.header[:-1]
    return Layout(best.header, best.header_line, len(best.header))


def _aligned(cells: list[str], below: list[Row], width: int) -> list[str]:
    """A possible header at the width of the rows, where it lacks a last separator or R's column of row names."""
    if len(cells) > width and is_blank(cells[width:]):
        return cells[:width]
    rows = [record.values for record in below if len(record.values) == width]
    if 1 < len(cells) < width and is_blank([cell for row in rows for cell in row[len(cells) :]]):
        return cells + [""] * (width - len(cells))
    is_one_short = 1 < len(cells) == width - 1 and len(rows) > 0.9 * len(below)
    if is_one_short and len({row[0] for row in rows if row[0].isdigit()}) == len(rows):
        return ["", *cells]
    return cells


def _layout_of_one_column(records: list[Row], expects_header: bool) -> Layout:
    """A short first text looks like a name, and to take it for one would lose a row, so doubt means no header."""
    for at, record in enumerate(records[:5]):
        follows_title = expects_header and at > 0 and record.line > records[at - 1].line + 1
        if (at == 0 or follows_title) and is_usual_name(record.values[0]):
            return Layout(record.values[:1], record.line, 1)
    first, *rest = (record.values[0].strip() for record in records)
    is_identifier = re.fullmatch(r"[a-z]+([_A-Z][a-z]*)+\d*", first) is not None
    if expects_header and rest and (is_identifier or (not is_number(first) and all(map(is_number, rest)))):
        return Layout([first], records[0].line, 1)
    return Layout(None, 0, 1)


def table_from_grid(path: Path, read_records: Callable[[], Iterator[Row]], *, expects_header: bool = True) -> Table:
    """The table in records of any length, as delimited text and worksheets have them. Blank ones are not rows."""

    def read_filled() -> Iterator[Row]:
        return (record for record in read_records() if not is_blank(record.values))

    records = take_sample(read_filled())
    if not records:
        raise DataError(f"{path} is empty. Save or export it again.")
    limits.check_width(path, usual_width(records))
    layout = find_layout(records, expects_header=expects_header)
    columns = [tidy(name) or str(at + 1) for at, name in enumerate(layout.header or [""] * layout.width)]
    return Table(path, columns, lambda: _rows(read_filled(), layout, records), has_header=layout.header is not None)


def _rows(records: Iterator[Row], layout: Layout, sample: list[Row]) -> Iterator[Row]:
    width, header = layout.width, layout.header
    last_name = header[-1] if header and width > 1 else None
    previous = None
    for row in records:
        if row.line <= layout.header_line:
            continue
        if len(row.values) != width:
            row = _fitted(row, width)
        if row.values[-1] == last_name and list(map(tidy, row.values)) == list(map(tidy, header or ())):
            row = row._replace(problem="repeats the header")
        if previous:
            yield previous
        previous = row
    if previous:
        yield previous._replace(problem="is a row of totals") if _is_totals(previous, sample) else previous


def _fitted(row: Row, width: int) -> Row:
    count = len(row.values)
    cells = row.values[:width] + [""] * (width - count)
    if count > width and is_blank(row.values[width:]):
        return row._replace(values=cells)
    hint = "; a text that holds the separator needs quotes around it" if count > width else ""
    return Row(row.line, cells, row.problem or f"has {count} field{'s' * (count > 1)}, not {width}{hint}")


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
