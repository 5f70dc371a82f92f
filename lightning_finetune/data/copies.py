"""Rows that repeat, and what they do to the scores."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from lightning_finetune.errors import FineTuneWarning


@dataclass
class Copies:
    """Rows with equal `keys` are copies of each other."""

    keys: np.ndarray
    splits: Mapping[str, np.ndarray]
    describe: Callable[[int], str]

    def count_overlap(self, *, warn: bool) -> int:
        """How many validation and test rows are copies of a row in an earlier split."""
        overlapping = np.zeros(len(self.keys), dtype=bool)
        for later, earlier in (("validation", "train"), ("test", "train"), ("test", "validation")):
            rows = self.splits[later]
            copies = rows[np.isin(self.keys[rows], self.keys[self.splits[earlier]])]
            overlapping[copies] = True
            if len(copies) and warn:
                warnings.warn(
                    f"The splits overlap: {len(copies):,} of {len(rows):,} {later} rows are also {earlier} rows, such "
                    f"as {self.describe(copies[0])[:60]!r}. That flatters the scores. Remove them from one file.",
                    FineTuneWarning,
                    stacklevel=2,
                )
        return int(overlapping.sum())

    def warn_of_few_distinct_test_rows(self) -> None:
        rows = self.splits["test"]
        _, first, counts = np.unique(self.keys[rows], return_index=True, return_counts=True)
        if len(counts) < len(rows) / 2:
            warnings.warn(
                f"The {len(rows):,} test rows hold only {len(counts):,} distinct ones, so the scores rest on few "
                f"examples: {self.describe(rows[first[counts.argmax()]])[:60]!r} is there {counts.max():,} times. "
                "Remove the copies from the file.",
                FineTuneWarning,
                stacklevel=2,
            )
