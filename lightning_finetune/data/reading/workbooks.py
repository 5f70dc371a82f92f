"""Excel workbooks. A row's `line` is its number in the sheet."""

import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from lightning_finetune.data.reading import limits
from lightning_finetune.data.reading.cells import is_blank, to_cell
from lightning_finetune.data.reading.grids import table_from_grid
from lightning_finetune.data.reading.headers import MAX_ROWS_ABOVE_HEADER, Pattern, usual_width
from lightning_finetune.data.reading.names import is_usual_header
from lightning_finetune.data.reading.source import Source
from lightning_finetune.data.reading.table import Row, Table, take_sample
from lightning_finetune.errors import DataError, FineTuneWarning
from lightning_finetune.extras import import_extra

_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")


def read_workbook(source: Source, cleanup: ExitStack) -> Table:
    import_extra("defusedxml", "files", "Reading xlsx")  # With it, openpyxl refuses XML entities that expand.
    openpyxl = import_extra("openpyxl", "files", "Reading xlsx")
    stream = cleanup.enter_context(source.unpacked_file().open("rb"))
    with _explained(source.path):
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
    cleanup.callback(book.close)

    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    samples = {sheet: take_sample(_records(source, sheet)) for sheet in sheets}
    sheet = _choose_sheet(source.path, {sheet: sample for sheet, sample in samples.items() if sample})
    _warn_of_rows_left_out(source.path, sheet, samples)
    # A sheet does not store empty cells at the end of a row, and the table need not start in column A.
    margin = min(next(at for at, cell in enumerate(record.values) if cell.strip()) for record in samples[sheet])
    width = max(len(record.values) for record in samples[sheet])

    def read_records() -> Iterator[Row]:
        for line, cells, _ in _records(source, sheet):
            problem = None if is_blank(cells[:margin]) else "has a value to the left of the table"
            yield Row(line, cells if problem else (cells + [""] * (width - len(cells)))[margin:], problem)

    return table_from_grid(source.path, read_records)


def _choose_sheet(path: Path, samples: dict[Any, list[Row]]) -> Any:
    """The one sheet with a column named like a text, or else the one that has far more rows than the others."""
    if not samples:
        raise DataError(f"{path} is empty. Save or export it again.")
    longest = max(map(len, samples.values()))
    long_enough = [sheet for sheet, sample in samples.items() if 5 * len(sample) > longest]
    candidates = [sheet for sheet, sample in samples.items() if _has_text_header(sample)] or long_enough
    if len(candidates) > 1:
        titles = ", ".join(repr(sheet.title) for sheet in candidates)
        raise DataError(
            f"{path} has several sheets that could hold the table: {titles}.\n"
            "Hide the others, or save that sheet as a file of its own."
        )
    return candidates[0]


def _warn_of_rows_left_out(path: Path, chosen: Any, samples: dict[Any, list[Row]]) -> None:
    """A table can go on in another sheet with no header, and the sheet that has one can be a mere example."""
    others = {sheet: sample for sheet, sample in samples.items() if sample and sheet is not chosen}
    if not others:
        return
    pattern = Pattern(samples[chosen], usual_width(samples[chosen]))
    alike = [
        repr(sheet.title)
        for sheet, sample in others.items()
        if 2 * sum(pattern.fits(record.values) for record in sample) > len(sample) > 2
    ]
    if alike:
        warnings.warn(
            f"{path}: only the sheet {chosen.title!r} is read, but rows like its own are also in {', '.join(alike)}. "
            "Copy all rows into one sheet, or hide the sheets that are not to be read.",
            FineTuneWarning,
            stacklevel=2,
        )


def _has_text_header(sample: list[Row]) -> bool:
    return any(is_usual_header(record.values) for record in sample[:-1][:MAX_ROWS_ABOVE_HEADER])


def _records(source: Source, sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs state a wrong size, and openpyxl would stop there.
    rows = enumerate(sheet.iter_rows(values_only=True), start=1)
    unpacked = 0
    while True:
        with _explained(source.path):
            batch = list(islice(rows, 100))
        if not batch:
            return
        for line, values in batch:
            cells = [_ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), to_cell(value)) for value in values]
            unpacked += sum(map(len, cells)) + len(cells)  # A text that is stored once can fill any number of cells.
            limits.check_expansion(source.path, source.packed_bytes, unpacked)
            while cells and not cells[-1].strip():
                cells.pop()
            if cells:
                yield Row(line, cells)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about styles and extensions, which hold no data.
        try:
            yield
        except Exception as error:  # openpyxl raises whatever its XML and zip readers do.
            raise DataError(f"{path} is not a readable xlsx workbook ({error}). Save it as xlsx or CSV.") from error
