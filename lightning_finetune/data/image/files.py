"""The pictures and labels of class folders, of a zip file of those, or of a table of paths."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from lightning_finetune.console import progress_bar
from lightning_finetune.data.image.decoding import in_workers, thumbnail
from lightning_finetune.data.image.encoder import PATH_COLUMN, ImageEncoder, Picture
from lightning_finetune.data.image.folders import Folder, split_folders
from lightning_finetune.data.image.places import pictures_in
from lightning_finetune.data.image.tables import find_path_column
from lightning_finetune.data.labelled_rows import FileToScore, LabelledRows
from lightning_finetune.data.layouts import Layout
from lightning_finetune.data.times import TimeColumns
from lightning_finetune.data.unused_columns import UnusedColumns
from lightning_finetune.errors import ConfigError, DataError, FineTuneWarning
from lightning_finetune.markup import Illustrated
from lightning_finetune.reading.columns import Columns, as_list, find_columns
from lightning_finetune.reading.opening import open_table
from lightning_finetune.reading.rows import Row, Table
from lightning_finetune.tasks import Task
from lightning_finetune.tasks.base import Objection
from lightning_finetune.tasks.detection import DEFAULT_TASK
from lightning_finetune.tasks.label_cells import LabelCells, label_cells
from lightning_finetune.tasks.label_columns import LABEL_KEY, find_labels
from lightning_finetune.tasks.labels import LabelColumn, LabelStyle

_MOST_NAMED = 20
_PICTURES_WORTH_A_BAR = 1000


@dataclass
class ImageFile(LabelledRows):
    pictures: list[Picture] = field(default_factory=list)
    layout: Layout | None = None

    def hashes(self) -> np.ndarray:
        return np.array([picture.content_hash for picture in self.pictures], dtype=np.uint64)

    def describe(self, at: int) -> str:
        return shown(self.pictures[at])

    def parsed(self, encoder: ImageEncoder) -> list[Picture]:
        return self.pictures


def shown(picture: Picture) -> Illustrated:
    return Illustrated(picture.source, partial(thumbnail, picture.source))


class _FolderNames(LabelCells):
    """Nobody makes a folder by a slip, so `N/A`, `-1` or `other` among numbers is a class too."""

    def cell(self, values: list[str]) -> str:
        if not (name := super().cell(values)):
            raise ValueError(f"{values[0]!r} lies in no folder of a class")
        return name

    def style_of(self, task: type[Task], column: LabelColumn) -> LabelStyle:
        return task.style_of(column._replace(style=column.style.filled(unlabelled=[], has_codes=True)))

    def screen(self, task: type[Task], sample: Sequence[str], style: LabelStyle) -> Objection:
        objection = super().screen(task, sample, style)
        return (lambda cell: None) if task.takes_any_label and not style.unlabelled else objection


@dataclass
class ImageReader:
    image_column: Columns = None
    label_column: Columns = None
    encoding: str | None = None
    max_rows: int | None = None
    # Finding the task can take several reads, and a picture is decoded only in the first.
    _seen: dict[str, Picture | ValueError] = field(default_factory=dict)

    def read_folder(
        self, folder: Folder, task: type[Task] | None, style: LabelStyle, adds_to: ImageFile | None = None
    ) -> ImageFile:
        if self.image_column is not None or self.label_column is not None:
            raise ConfigError(f"{folder.path} has its labels in the names of folders, so it has no column to name.")
        numbers = np.linspace(0, len(folder.names) - 1, min(len(folder.names), self.max_rows or len(folder.names)))
        rows = []
        for at in numbers.round().astype(int).tolist():
            label, is_within, _ = folder.names[at].partition("/")
            rows.append(Row(at + 1, [(folder.path / folder.names[at]).as_posix(), label if is_within else ""]))
        file = ImageFile(str(folder.path), _FolderNames([1], ["label"]), task or DEFAULT_TASK)
        table = Table(folder.path, [PATH_COLUMN, "label"], rows.__iter__)
        if adds_to:
            file.go_on_from(adds_to, table, [0, 1])
        return self._collect(file, table, lambda row: row[0], style)

    def read_table(
        self,
        path: Path,
        task: type[Task] | None,
        style: LabelStyle,
        like: Layout | None = None,
        time_column: Sequence[str | int] | None = None,
        adds_to: ImageFile | None = None,
    ) -> ImageFile:
        """`like` is the training file's layout. With a `time_column`, even an empty one, times are looked for."""
        with open_table(path, encoding=self.encoding) as opened:
            table = like.with_header(opened) if like else opened

            def named(option: Columns, places: Sequence[int]) -> list[str | int]:
                return as_list(option) or [table.columns[at] for at in (like.settled(table, places) if like else ())]

            column = find_path_column(table, named(self.image_column, like.inputs if like else ()), "data.image_column")
            places = find_columns(table, named(self.label_column, like.labels if like else ()), LABEL_KEY)
            if column.at in places or len(table.columns) == 1:
                raise DataError(f"{path} has no column of labels beside its paths in {table.columns[column.at]!r}.")
            labels, task = label_cells(table, places or find_labels(table, [column.at], task), task)
            file = ImageFile(str(path), labels, task, layout=Layout.of(table, [column.at], labels.places))
            file.unused = UnusedColumns(table, [column.at, *labels.places])
            if adds_to:
                file.go_on_from(adds_to, table, [column.at, *labels.places])
            elif time_column is not None:
                times = find_columns(table, time_column, "data.time_column")
                file.times = TimeColumns(table, [column.at, *labels.places], times)
            return self._collect(file, table, column.place, style)

    def _collect(
        self, file: ImageFile, table: Table, place: Callable[[list[str]], str], style: LabelStyle
    ) -> ImageFile:
        faults = []

        def parse(values: list[str]) -> Picture:
            if isinstance(found := self._seen.get(place(values)) or _tried(place(values)), ValueError):
                faults.append(str(found))
                raise found
            return found

        places = dict.fromkeys(place(row.values) for row in islice(table, self.max_rows))
        new = [each for each in places if each not in self._seen]
        with progress_bar("Reading", "picture", total=len(new), disable=len(new) < _PICTURES_WORTH_A_BAR) as bar:
            for each, found in zip(new, in_workers(_tried, new), strict=True):
                self._seen[each] = found
                bar.update()
        file.collect(table, parse, file.pictures.append, self.max_rows, style)
        file.require_most_rows("\nCheck the paths. Those in a table start at its folder, or at one beside it.")
        if faults:
            more = f"\n  and {len(faults) - _MOST_NAMED:,} more" if len(faults) > _MOST_NAMED else ""
            lines = "".join(f"\n  {fault}" for fault in faults[:_MOST_NAMED])
            warnings.warn(f"Pictures of {file.file} are left out:{lines}{more}", FineTuneWarning, stacklevel=2)
        return file


def _tried(place: str) -> Picture | ValueError:
    try:
        return Picture.at(place)
    except ValueError as reason:
        return ValueError(str(reason))  # Its traceback would hold the file's bytes.


def folders_at(path: Path) -> dict[str, Folder] | None:
    """By split. None for a table."""
    names = pictures_in(path)
    return None if names is None else split_folders(Folder(path, names))


def held_out(folders: Mapping[str, Folder], split: str) -> Folder:
    """What a path that is named for a split stands for."""
    if len(folders) > 1 and split not in folders:
        paths = " or ".join(str(folder.path) for folder in folders.values())
        raise DataError(f"There are folders for several splits, and none for {split}. Name {paths}.")
    return folders.get(split) or next(iter(folders.values()))


def read_images_to_score(
    file: FileToScore, encoder: ImageEncoder, task: type[Task], config: Mapping[str, Any], style: LabelStyle
) -> ImageFile:
    reader = ImageReader(file.text_column, file.label_column, file.encoding)
    if folders := folders_at(file.path):
        folder = held_out(folders, "test")
        if len(folders) > 1:
            warnings.warn(f"Of {file.path}, only {folder.path.name} is scored.", FineTuneWarning, stacklevel=2)
        return reader.read_folder(folder, task, style)
    try:
        return reader.read_table(file.path, task, style, encoder.layout)
    except DataError as error:
        raise DataError(str(error).replace("data.image_column", "data.text_column")) from None
