"""Excel workbooks. A row's `line` is its number in the sheet."""

import re
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from lightning_finetune.errors import DataError
from lightning_finetune.extras import import_extra
from lightning_finetune.old_runs import old_run
from lightning_finetune.reading import limits
from lightning_finetune.reading.cells import are_blank, is_number, tidy, to_cell
from lightning_finetune.reading.formats import grids
from lightning_finetune.reading.names import is_usual_header
from lightning_finetune.reading.rows import Row, Table, take_sample
from lightning_finetune.reading.unpacking import CHUNK_BYTES, FileBytes

_ESCAPED_CONTROL = re.compile(r"_x(00[01][0-9A-Fa-f])_")
_BATCH_CELLS = 1_000
# What a row and a cell count toward the limit on decompression. Empty ones take no room in the file, but take time.
_ROW_BYTES = 16
_CELL_BYTES = 4


def read_workbook(source: FileBytes) -> Table:
    import_extra("defusedxml", "files", "Reading xlsx")  # With it, openpyxl refuses XML entities that expand.
    openpyxl = import_extra("openpyxl", "files", "Reading xlsx")
    stream = source.open_unpacked()
    _check_elements(source.path, stream)
    with _explained(source.path):
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)

    sheets = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    parsers = {sheet: _records(source, sheet) for sheet in sheets}
    samples = {sheet: take_sample(parser) for sheet, parser in parsers.items()}
    sheet = _choose_sheet(source.path, {sheet: sample for sheet, sample in samples.items() if sample})
    # A sheet does not store empty cells at the end of a row, and the table need not start in column A.
    margin = _margin(samples[sheet])
    width = max(len(record.values) for record in samples[sheet])

    # Parsing is slow, so the rows that are read several times are kept, and the first whole pass goes on from them.
    first_rows = samples[sheet] + take_sample(parsers[sheet])

    def later_rows() -> Iterator[Row]:
        yield from parsers.pop(sheet, None) or islice(_records(source, sheet), len(first_rows), None)

    def read_records() -> Iterator[Row]:
        for line, cells, _ in chain(first_rows, later_rows()):
            problem = None if are_blank(cells[:margin]) else "has a value to the left of the table"
            yield Row(line, cells if problem else (cells + [""] * (width - len(cells)))[margin:], problem)

    return grids.table_from_grid(source.path, read_records)


def _check_elements(path: Path, stream: IO[bytes]) -> None:
    """An XML element of 4 bytes takes openpyxl as long as a page of text does."""
    excess = 0
    with _explained(path), zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            allowed = limits.MAX_XML_ELEMENTS_PER_BYTE * member.compress_size
            if member.file_size > len("<c/>") * allowed:
                with archive.open(member) as xml:
                    chunks = iter(partial(xml.read, CHUNK_BYTES), b"")
                    excess += max(sum(chunk.count(b"<") - chunk.count(b"</") for chunk in chunks) - allowed, 0)
    if excess > limits.XML_ELEMENTS_ALLOWANCE:
        raise DataError(
            f"{path} decompresses to more than the limit of {limits.MAX_XML_ELEMENTS_PER_BYTE} XML elements for each "
            "of its bytes.\nIf you trust the file, save it as plain CSV, and read that."
        )


def _choose_sheet(path: Path, samples: dict[Any, list[Row]]) -> Any:
    """The one sheet with a column named like a text, or else far more rows, if no other goes on with its table."""
    if not samples:
        raise DataError(f"{path} is empty. Save or export it again.")
    longest = max(map(len, samples.values()))
    long_enough = [sheet for sheet, sample in samples.items() if 5 * len(sample) > longest]
    candidates = [sheet for sheet, sample in samples.items() if _has_text_header(sample)] or long_enough
    if len(candidates) == 1 and not old_run():
        chosen = samples[candidates[0]]
        candidates = [sheet for sheet, sample in samples.items() if sample is chosen or _goes_on(chosen, sample)]
    if len(candidates) > 1:
        titles = ", ".join(repr(sheet.title) for sheet in candidates)
        raise DataError(
            f"{path} has several sheets that could hold the table, or parts of it: {titles}.\n"
            "Copy all its rows into one sheet, and hide or delete the others."
        )
    return candidates[0]


def _goes_on(chosen: list[Row], other: list[Row]) -> bool:
    """Whether a sheet has the header of the chosen one, or rows like its own. The chosen one can be a mere example."""
    chosen, other = _from_margin(chosen), _from_margin(other)
    width = grids.usual_width(chosen)
    pattern = grids.RowPattern(chosen, width)
    header = grids.find_header(chosen, pattern, expects_header=True)
    if header and any(_names(row) >= _names(header) for row in other[:-1][: grids.MAX_ROWS_ABOVE_HEADER]):
        return True
    ours, theirs = ([(row.values + [""] * width)[:width] for row in rows] for rows in (chosen, other))
    if not all(map(_are_alike, zip(*ours[len(ours) // 2 :], strict=True), zip(*theirs, strict=True))):
        return False
    # In a table that is sorted by class, the next sheet has other classes.
    if len(other) > 10 and grids.usual_width(other) <= width:
        return True
    return 2 * sum(map(pattern.fits, theirs)) > len(theirs) and (len(theirs) > 2 or bool(pattern.recurring))


def _are_alike(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """Whether two columns both hold numbers, or else cells of about one length."""
    first, second = (list(filter(str.strip, cells)) for cells in (ours, theirs))
    if not (first and second):
        return 2 * len(first) <= len(ours)
    numeric = [2 * sum(map(is_number, cells)) > len(cells) for cells in (first, second)]
    shorter, longer = sorted(max(sum(map(len, cells)) / len(cells), 5) for cells in (first, second))
    return all(numeric) or (not any(numeric) and longer <= 3 * shorter)


def _names(row: Row) -> set[str]:
    return {tidy(cell).casefold() for cell in row.values if cell.strip()}


def _margin(records: list[Row]) -> int:
    return min(next(at for at, cell in enumerate(record.values) if cell.strip()) for record in records)


def _from_margin(records: list[Row]) -> list[Row]:
    margin = _margin(records)
    return [record._replace(values=record.values[margin:]) for record in records]


def _has_text_header(sample: list[Row]) -> bool:
    return any(is_usual_header(record.values) for record in sample[:-1][: grids.MAX_ROWS_ABOVE_HEADER])


def _records(source: FileBytes, sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs state a wrong size, and openpyxl would stop there.
    rows = sheet.iter_rows(values_only=True)
    line = unpacked = 0
    while batch := _next_rows(source.path, rows):
        for values in batch:
            line += 1
            unpacked += _ROW_BYTES
            if values:
                # A text that is stored once can fill any number of cells.
                unpacked += sum(len(value) for value in filter(None, values) if isinstance(value, str))
                unpacked += _CELL_BYTES * len(values)
                limits.check_expansion(source.path, source.packed_bytes, unpacked)
                if cells := _cells_of(values):
                    yield Row(line, cells)
        limits.check_expansion(source.path, source.packed_bytes, unpacked)


def _next_rows(path: Path, rows: Iterator[Sequence[Any]]) -> list[Sequence[Any]]:
    batch, cells = [], 0
    with _explained(path):
        while cells < _BATCH_CELLS and (values := next(rows, None)) is not None:
            batch.append(values)
            cells += len(values) + 1
    return batch


def _cells_of(values: Sequence[Any]) -> list[str]:
    """The cells up to the last filled one."""
    cells = ["" if value is None else _unescaped(to_cell(value)) for value in values]
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _unescaped(cell: str) -> str:
    return _ESCAPED_CONTROL.sub(lambda code: chr(int(code[1], 16)), cell) if "_x" in cell else cell


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about styles and extensions, which hold no data.
        try:
            yield
        except Exception as error:  # openpyxl raises whatever its XML and zip readers do.
            raise DataError(f"{path} is not a readable xlsx workbook ({error}). Save it as xlsx or CSV.") from error
