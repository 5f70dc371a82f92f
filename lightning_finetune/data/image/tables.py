"""A table's column of paths, and the folder from which they start."""

import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from lightning_finetune.data.image.places import is_file, is_picture_name, pictures_in
from lightning_finetune.errors import DataError
from lightning_finetune.reading.cells import is_missing
from lightning_finetune.reading.columns import Columns, as_list, find_columns, profile
from lightning_finetune.reading.opening import open_table
from lightning_finetune.reading.rows import Table
from lightning_finetune.wording import listing

_SUFFIXES_OF_IDS = ("", ".jpg", ".jpeg", ".png", ".JPG", ".webp", ".tif", ".bmp")
_CELLS_TRIED, _RECORDS_SEARCHED = 20, 1000


class PathColumn(NamedTuple):
    at: int
    start: Path
    suffix: str = ""

    def place(self, values: Sequence[str]) -> str:
        cell = values[self.at].strip()
        name = cell.replace("\\", "/") + self.suffix
        # macOS stores an accent apart from its letter, and other systems take that for another name.
        spellings = [] if name.isascii() else [name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))]
        name = next((each for each in spellings if is_file(self.start / each)), name)
        return "" if is_missing(cell) else (self.start / name).as_posix()


def find_path_column(table: Table, named: Columns, option: str) -> PathColumn:
    """`option` is how the user names a column, such as "data.image_column="."""
    places = find_columns(table, as_list(named), option.rstrip("= "))
    places = places or [each.at for each in profile(table, ()) if _are_pictures(each.filled)]
    if len(places) != 1:
        found = "several columns" if places else "no column"
        among = [table.columns[at] for at in places] or table.columns
        raise DataError(
            f"{table.path} has {found} with paths of pictures: {listing(among)}.\n"
            f"Name the one with the paths, or with the names without a suffix: {option}NAME."
        )
    return _with_its_start(table, places[0])


def holds_pictures(path: Path) -> bool:
    """Beside texts, only pictures that are there count: a review may well come with the address of an avatar."""
    if path.is_dir() or pictures_in(path) is not None:
        return True
    if not is_file(path):
        return False
    with open_table(path, search_keys_in=_RECORDS_SEARCHED) as table:
        columns = profile(table, ())
        if not (paths := [_with_its_start(table, each.at) for each in columns if _are_pictures(each.filled)]):
            return False
        places = (each.place(row.values) for each in paths for row in table.sample if not row.problem)
        has_texts = any(each.is_wordy and not (each.has_classes or _are_pictures(each.filled)) for each in columns)
        return not has_texts or any(is_file(Path(place)) for place in places)


def _are_pictures(cells: Sequence[str]) -> bool:
    return 2 * sum(map(is_picture_name, cells)) > len(cells)


def _with_its_start(table: Table, at: int) -> PathColumn:
    """The table's folder, the current one, or the one folder beside the table in which the files are."""
    rows = list(islice((row.values for row in table.sample if not is_missing(row.values[at])), _CELLS_TRIED))
    suffixes = _SUFFIXES_OF_IDS[: 1 if _are_pictures([row[at].strip() for row in rows]) else None]
    home = table.path.parent

    def best(starts: Sequence[Path]) -> list[PathColumn]:
        columns = [PathColumn(at, start, suffix) for start in starts for suffix in suffixes]
        found = [sum(is_file(Path(column.place(row))) for row in rows) for column in columns]
        return [column for column, count in zip(columns, found, strict=True) if count == max(found) > 0]

    if columns := best([home]) or best([Path()]):
        return columns[0]
    with suppress(OSError):
        columns = best(sorted(filter(Path.is_dir, home.iterdir())))
    # As test.csv beside the folders train and test.
    columns = [each for each in columns if table.path.name.partition(".")[0] in each.start.name] or columns
    if len(columns) > 1:
        raise DataError(
            f"The names in {table.path} fit several files: {listing([each.place(rows[0])[-40:] for each in columns])}."
            "\nWrite the paths in full, from the table's folder on."
        )
    return columns[0] if columns else PathColumn(at, home)
