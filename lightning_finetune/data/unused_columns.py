"""The columns of a file that the model does not read, and a sample of their cells to learn what it misses."""

import random
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from lightning_finetune.reading.cells import number_readings
from lightning_finetune.reading.rows import Table

_MOST_ROWS, _MOST_COLUMNS, _MOST_CHARACTERS = 3000, 50, 300
_MOST_FEATURES = 500
_BANDS = 10


class UnusedColumns:
    """The sample is even over all rows, since a file may be sorted by its label."""

    def __init__(self, table: Table, used: Collection[int]) -> None:
        def is_there(at: int) -> bool:
            cells = (row.values[at] for row in table.sample if not row.problem)
            return table.columns[at] != str(at + 1) or any(map(str.strip, cells))

        places = [at for at in range(len(table.columns)) if at not in used and is_there(at)]
        self.names = [table.columns[at] for at in places]
        self._places, self._seen, self._random = places[:_MOST_COLUMNS], 0, random.Random(0)
        self._sample: list[tuple[int, list[str]]] = []

    def add_names(self, names: Sequence[str]) -> None:
        """Those of a further file. They are named, but not sampled."""
        known = {name.casefold() for name in self.names}
        self.names += [name for name in names if name.casefold() not in known]

    def add(self, values: Sequence[str]) -> None:
        """Call this for each row that is kept."""
        row, self._seen = self._seen, self._seen + 1
        slot = row if row < _MOST_ROWS else int(self._random.random() * self._seen)
        if self._places and slot < _MOST_ROWS:
            self._sample[slot : slot + 1] = [(row, [values[at][:_MOST_CHARACTERS] for at in self._places])]

    def features(self) -> tuple[np.ndarray, dict[str, Any]]:
        """The rows of the sample and, by the name of each column that could tell anything, a matrix for them."""
        sample = sorted(self._sample)
        columns = zip(self.names, zip(*(cells for _, cells in sample), strict=True), strict=False)
        matrices = {name: _matrix(cells) for name, cells in columns}
        rows = np.array([row for row, _ in sample], dtype=np.int64)
        return rows, {name: matrix for name, matrix in matrices.items() if matrix is not None}


def _matrix(cells: Sequence[str]) -> Any:
    """Numbers by their band, and all else by the whole cell and by its words."""
    from sklearn.feature_extraction.text import TfidfVectorizer

    numbers = np.array([next(iter(number_readings(cell).values()), np.nan) for cell in cells])
    known = numbers[~np.isnan(numbers)]
    traits = [[f" {cell.strip()}", *cell.casefold().split()] for cell in cells]
    if len(known) > len(cells) / 2 and len(np.unique(known)) > 2 * _BANDS:
        if np.mean(np.diff(known) > 0) > 0.99:  # It counts the rows, and tells only how the file is sorted.
            return None
        edges = np.quantile(known, np.arange(1, _BANDS) / _BANDS)
        traits = [["none" if np.isnan(each) else str(edges.searchsorted(each))] for each in numbers]
    try:
        return TfidfVectorizer(analyzer=set, min_df=3, max_features=_MOST_FEATURES).fit_transform(traits)
    except ValueError:  # Nothing recurs, as among ids.
        return None
