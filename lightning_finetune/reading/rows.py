"""What every format is read into."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lightning_finetune.errors import DataError
from lightning_finetune.reading import limits
from lightning_finetune.reading.cells import tidy

SAMPLE_ROWS = 1_000
SAMPLE_CHARACTERS = 4_000_000
SAMPLE_CELLS = 250_000


class Row(NamedTuple):
    """One cell per column, and the line on which the row starts. With a `problem`, the cells are a best guess."""

    line: int
    values: list[str]
    problem: str | None = None


def take_sample(rows: Iterator[Row]) -> list[Row]:
    sample, characters, cells = [], 0, 0
    for row in islice(rows, SAMPLE_ROWS):
        sample.append(row)
        characters += sum(map(len, row.values)) + len(row.values)
        cells += len(row.values)
        if characters > SAMPLE_CHARACTERS or cells > SAMPLE_CELLS:
            break
    return sample


@dataclass(eq=False)
class Table:
    """Named columns, a `sample` of the first rows, and iteration that streams every row from the first.

    A column with no name gets its number.
    `doubtful_header` is the record that gave the names, if it could as well be a row.
    """

    path: Path
    columns: list[str]
    read_rows: Callable[[], Iterator[Row]]
    has_header: bool = True
    doubtful_header: Row | None = None
    may_lack_columns: bool = False
    read_blank_lines: Callable[[], Iterable[int]] = tuple

    def __post_init__(self) -> None:
        limits.check_width(self.path, len(self.columns))
        self.columns = [tidy(name) or str(at + 1) for at, name in enumerate(self.columns)]
        rows = iter(self)
        self.sample = take_sample(rows)
        self.sample_is_whole = next(rows, None) is None
        if not self.sample:
            found = "only a header and no rows" if self.columns else "no rows"
            raise DataError(f"{self.path} has {found}. Save or export it again.")

    def unconfirmed_header(self, *chosen: str | int | None) -> Row | None:
        """The doubtful header, unless the user confirmed it by choosing a column by its name."""
        is_named = any(column is not None and not str(column).isdigit() for column in chosen)
        return None if is_named else self.doubtful_header

    def headed_by(self, names: Sequence[str]) -> "Table":
        """The table below its first row, if that has all these names but was not known for a header."""
        first = [tidy(cell) for cell in self.sample[0].values]
        wanted = {name.casefold() for name in names}
        if self.has_header or "" in wanted or not wanted <= {cell.casefold() for cell in first}:
            return self
        return Table(self.path, first, lambda: islice(self, 1, None), read_blank_lines=self.read_blank_lines)

    def __iter__(self) -> Iterator[Row]:
        for row in self.read_rows():
            # Most cells of a very wide table are empty, and are quicker to skip than to measure.
            if max(map(len, filter(None, row.values)), default=0) > limits.MAX_FIELD_CHARACTERS:
                raise limits.field_too_long(self.path, row.line)
            yield row

    def with_blank_rows(self) -> Iterator[Row]:
        """The rows, and the blank ones between them, so that a copy lines up with the original."""
        blank_lines = (line for line in self.read_blank_lines() if line > self.sample[0].line)
        blank = next(blank_lines, None)
        for row in self:
            while blank is not None and blank < row.line:
                yield Row(blank, [""] * len(self.columns), "the row is blank")
                blank = next(blank_lines, None)
            yield row
