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

    def count_conflicts(self, label_ids: np.ndarray, *, warn: bool) -> int:
        """How many rows have a copy with another label."""
        _, first, groups = np.unique(self.keys, return_index=True, return_inverse=True)
        rows = np.flatnonzero(np.isin(groups, groups[label_ids != label_ids[first[groups]]]))
        if len(rows) and warn:
            warnings.warn(
                f"{len(rows):,} of {len(groups):,} rows are equal to another row that has a different label, such as "
                f"{self.describe(rows[0])[:60]!r}. No model can get them all right. If they are many, the label may "
                "depend on a column that is not read, or each row may hold one of several labels.",
                FineTuneWarning,
                stacklevel=2,
            )
        return len(rows)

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
