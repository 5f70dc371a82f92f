"""A picture as the exported file takes it: all of its pixels, in RGB. The file resizes them by itself."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lightning_finetune.data import frames
from lightning_finetune.data.encoder import Encoded, Encoder
from lightning_finetune.data.image.copies import DECODED_SIDE, look_of
from lightning_finetune.data.image.decoding import decode, decode_again, from_memory, in_workers, pillow
from lightning_finetune.data.image.places import is_file, is_picture_name, pictures_in, read_bytes
from lightning_finetune.data.image.tables import PathColumn, find_path_column
from lightning_finetune.data.layouts import Layout
from lightning_finetune.data.trained_rows import row_hash
from lightning_finetune.errors import ConfigError, DataError
from lightning_finetune.own_files import user_path
from lightning_finetune.reading.columns import Columns, as_list
from lightning_finetune.reading.rows import Row, Table
from lightning_finetune.tasks import Task

PATH_COLUMN = "path"
_PICTURES_PER_BATCH, _PIXELS_PER_BATCH = 8, 2_000_000


class Picture(NamedTuple):
    """One that decodes well. Its pixels are not kept."""

    # A place, or a Pillow image that a program has passed.
    source: Any
    width: int
    height: int
    content_hash: int = 0
    look: bytes = b""

    @classmethod
    def at(cls, place: str) -> "Picture":
        """A ValueError says why it cannot be used."""
        if not place:
            raise ValueError("the path is blank")
        try:
            content = read_bytes(place)
            image, width, height = decode(content, DECODED_SIDE)
        except ValueError as reason:
            raise ValueError(f"{place!r} {reason}") from None
        return cls(place, width, height, row_hash(content), look_of(image))

    def pixels(self) -> np.ndarray:
        return np.asarray(decode_again(self.source).image if isinstance(self.source, str) else self.source)


@dataclass
class PictureRows(Encoded):
    pictures: Sequence[Picture]

    def inputs(self, examples: np.ndarray) -> tuple[np.ndarray, ...]:
        return (np.stack(list(in_workers(self.pixels, examples.tolist()))),)

    def pixels(self, row: int) -> np.ndarray:
        return self.pictures[row].pixels()

    def size(self, row: int) -> tuple[int, int]:
        return self.pictures[row].height, self.pictures[row].width

    def batches(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """Only pictures of one size go together."""
        rows_of_size = defaultdict(list)
        for row in rows.tolist():
            rows_of_size[self.size(row)].append(row)
        for (height, width), alike in rows_of_size.items():
            most = int(np.clip(_PIXELS_PER_BATCH // (height * width), 1, _PICTURES_PER_BATCH))
            yield from np.split(np.array(alike), range(most, len(alike), most))


class _Listing(Table):
    """Of the pictures in a folder. Its cells are places already."""


@dataclass
class ImageEncoder(Encoder):
    layout: Layout | None = None

    name = "image"
    file = "config.json"

    @classmethod
    def open(cls, folder: Path, config: Mapping[str, Any]) -> "ImageEncoder":
        pillow()
        return cls(Layout.from_config(config))

    def _write_files(self, folder: Path, task: Task) -> dict[str, Any]:
        return {}

    def open_rows(self, path: str | os.PathLike[str], encoding: str | None) -> AbstractContextManager[Table]:
        root = user_path(path)
        names = [""] if is_file(root) and is_picture_name(root.name) else pictures_in(root)
        if names is None:
            return super().open_rows(path, encoding)
        if not names:
            raise DataError(f"{root} holds no pictures. Check the path.")
        rows = [Row(line, [(root / name).as_posix()]) for line, name in enumerate(names, 1)]
        return nullcontext(_Listing(root, [PATH_COLUMN], rows.__iter__))

    def locate(self, table: Table, text_column: Columns) -> tuple[Table, list[int]]:
        """A table gets one more column, with the place at which each picture is found."""
        if len(as_list(text_column)) > 1:
            raise ConfigError("This model takes one picture, but several columns are named.")
        if isinstance(table, _Listing):
            return table, [0]
        table, column = self.path_column(table, text_column)
        titles = table.columns if table.has_header else [f"column_{name}" for name in table.columns]

        def with_places() -> Iterator[Row]:
            return (row._replace(values=[*row.values, column.place(row.values)]) for row in table.with_blank_rows())

        title = f"found_{PATH_COLUMN}" if PATH_COLUMN in titles else PATH_COLUMN
        return Table(table.path, [*titles, title], with_places), [len(titles)]

    def path_column(self, table: Table, named: Columns) -> tuple[Table, PathColumn]:
        if self.layout:
            table = self.layout.with_header(table)
            named = named or [table.columns[at] for at in self.layout.settled(table, self.layout.inputs)]
        return table, find_path_column(table, named, "--text-column ")

    def cells(self, row: Any) -> list[str]:
        if isinstance(row, Mapping):
            names = [*(self.layout.names_at(self.layout.inputs) if self.layout else ()), PATH_COLUMN]
            row = next((row[name] for name in names if name in row), row)
        if not isinstance(row, str | os.PathLike):
            raise ValueError(f"this model takes paths and Pillow images, and this is a {type(row).__name__}")
        return [str(user_path(row)) if row else ""]

    def parse(self, cells: Sequence[str]) -> Picture:
        return Picture.at(cells[0])

    def parse_rows(self, rows: Iterable[Any]) -> list[Any]:
        if isinstance(rows, os.PathLike | pillow().Image):
            rows = ""  # It is refused, as a single text is.
        if isinstance(rows, str | Mapping) or frames.column_names(rows):
            return super().parse_rows(rows)
        # Only files go to the workers: a Pillow image must not be loaded by two threads.
        taken = [_in_row(index, self._taken, row) for index, row in enumerate(rows)]
        return list(in_workers(lambda each: _in_row(each[0], self._parsed, each[1]), list(enumerate(taken))))

    def _taken(self, row: Any) -> Picture | list[str]:
        if isinstance(row, np.ndarray) and row.dtype == np.uint8 and row.ndim == 3 and row.shape[2] == 3:
            row = pillow().fromarray(row)
        if not isinstance(row, pillow().Image):
            return self.cells(row if isinstance(row, np.ndarray) else frames.plain(row))
        image = from_memory(row)
        return Picture(image, *image.size)

    def _parsed(self, taken: Picture | list[str]) -> Picture:
        return taken if isinstance(taken, Picture) else self.parse(taken)

    def encode(self, rows: Sequence[Picture]) -> PictureRows:
        return PictureRows(rows)


def _in_row(index: int, action: Callable[[Any], Any], row: Any) -> Any:
    try:
        return action(row)
    except ValueError as reason:
        raise DataError(f"Row {index} cannot be answered: {reason}.") from None
