"""Rows that go through the model in several windows. A row's outputs are the mean of theirs, weighted by their tokens.

So the exported file knows nothing of windows, and a client only averages.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """From each start, so many numbers."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


@dataclass
class Windows:
    """They are numbered through all rows. `counts` has an item for each row, and `lengths` for each window."""

    counts: np.ndarray
    lengths: np.ndarray
    # A row that the model reads whole may have more tokens than this.
    usual_length: int

    def __post_init__(self) -> None:
        self.starts = np.cumsum(self.counts) - self.counts
        self.rows = np.repeat(np.arange(len(self.counts)), self.counts)
        self.shares = self.lengths / np.add.reduceat(self.lengths, self.starts)[self.rows]

    def of(self, rows: np.ndarray) -> np.ndarray:
        return ranges(self.starts[rows], self.counts[rows])

    def pooled(self, batches: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
        """The rows of which the batches have every window, in order, and the outputs for each."""
        windows, outputs = map(np.concatenate, zip(*batches, strict=True))
        order = windows.argsort()
        windows, outputs = windows[order], outputs[order]
        rows, firsts, counts = np.unique(self.rows[windows], return_index=True, return_counts=True)
        means = np.add.reduceat((outputs.T * self.shares[windows].astype(outputs.dtype)).T, firsts)
        is_whole = counts == self.counts[rows]
        return rows[is_whole], means[is_whole]
