"""Which rows train, and which are scored: none that the model trains on, or has trained on in an earlier run."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lightning_finetune.data.splits import latest_rows, split_into_folds, split_rows
from lightning_finetune.data.times import Times
from lightning_finetune.errors import ConfigError, DataError, FineTuneWarning
from lightning_finetune.markup import Illustrated

SPLITS = ("train", "validation", "test")
Splits = dict[str, np.ndarray]
# Of the rows that a split by time should leave for training.
_LEAST_SHARE_FOR_TRAINING = 0.25
FOLDS = 5
# A file under this many rows, or under so many for each label, would have too few in a tenth to score a model on.
_SMALL_FILE, _SMALL_PER_LABEL, _LARGEST_SMALL_FILE = 2000, 20, 5000
# Each fold costs a training, so no more of them run than score this many rows, or so many for each label.
_ENOUGH_SCORED, _ENOUGH_PER_LABEL, _MOST_NEEDED = 300, 5, 1000
_FEW_COPIES = 5


@dataclass
class Duplicates:
    """Rows with equal `keys` are copies of each other."""

    keys: np.ndarray
    describe: Callable[[int], str]

    def of(self, others: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
        """For each of `rows`, whether it is a copy of a row in one of the `others`."""
        return np.isin(self.keys[rows], self.keys[np.concatenate([rows[:0], *others])])

    def count_overlap(self, splits: Mapping[str, np.ndarray]) -> int:
        """How many rows are copies of a row in an earlier split."""
        parts = list(splits.values())
        return sum(int(self.of(parts[:at], rows).sum()) for at, rows in enumerate(parts))

    def _short(self, row: int) -> str:
        """The start of a text, and the end of a picture's path."""
        text = self.describe(row)
        return text[-60:] if isinstance(text, Illustrated) else text[:60]

    def warn_of_conflicts(self, rows: np.ndarray) -> None:
        if len(rows):
            warnings.warn(
                f"{len(rows):,} of {len(self.keys):,} rows are equal to another row that has a different label, such "
                f"as {self._short(rows[0])!r}. No model can get them all right. If they are many, the label "
                "may depend on a column that is not read, or each row may hold one of several labels.",
                FineTuneWarning,
                stacklevel=2,
            )

    def warn_of_few_distinct_test_rows(self, rows: np.ndarray) -> None:
        _, first, counts = np.unique(self.keys[rows], return_index=True, return_counts=True)
        if len(counts) < len(rows) / 2:
            warnings.warn(
                f"The {len(rows):,} test rows hold only {len(counts):,} distinct ones, so the scores rest on few "
                f"examples: {self._short(rows[first[counts.argmax()]])!r} is there {counts.max():,} times. "
                "Remove the copies from the file.",
                FineTuneWarning,
                stacklevel=2,
            )


def rows_in_conflict(keys: np.ndarray, label_ids: np.ndarray) -> np.ndarray:
    """Those that have a copy with another label."""
    _, first, groups = np.unique(keys, return_index=True, return_inverse=True)
    return np.flatnonzero(np.isin(groups, groups[label_ids != label_ids[first[groups]]]))


@dataclass
class HoldingOut:
    """Rows are numbered through all files. `strata`, `keys` and `times` are the training file's, which is first."""

    files: Mapping[str, str]
    strata: np.ndarray
    seed: int
    keys: np.ndarray | None
    # None where equal rows are no copies.
    duplicates: Duplicates | None
    # For each row, whether the model that the run starts from has trained on it.
    trained_before: np.ndarray
    times: Times | None
    # An old run keeps the split that it began with, and its files whole.
    keeps_files_whole: bool
    # How many rows the runs behind the starting model have held out.
    held_out_before: int = 0
    # By split, the rows that have left it.
    copies_left_out: Counter[str] = field(default_factory=Counter)
    trained_left_out: Counter[str] = field(default_factory=Counter)
    _overlap: int = 0

    def folds(self, labels: int) -> list[np.ndarray]:
        """For a training file that is alone: the rows of each fold to score, or none where a plain split is better."""
        if self.times or len(self.strata) >= np.clip(_SMALL_PER_LABEL * labels, _SMALL_FILE, _LARGEST_SMALL_FILE):
            return []
        keys = np.arange(len(self.strata)) if self.keys is None else self.keys
        new = np.flatnonzero(~np.isin(keys, keys[self.trained_before]))
        # A score would mean little if one text made up much of its rows, so that one only trains.
        _, group, sizes = np.unique(keys[new], return_inverse=True, return_counts=True)
        new = new[sizes[group] <= max(_FEW_COPIES, len(new) / FOLDS / 4)]
        folds = [new[fold] for fold in split_into_folds(self.strata[new], FOLDS, seed=self.seed, groups=keys[new])]
        if len(folds) < FOLDS:
            return []
        needed = np.clip(_ENOUGH_PER_LABEL * labels, _ENOUGH_SCORED, _MOST_NEEDED)
        return folds[: np.searchsorted(np.cumsum(list(map(len, folds))), needed) + 1]

    def split(self, given: Splits, fractions: Mapping[str, float]) -> Splits:
        """`fractions` are those of the splits that are not given."""
        if sum(fractions.values()) >= 1:
            raise ConfigError(
                "data.validation_fraction and data.test_fraction leave no rows to train on. Their sum must be below 1."
            )
        if self.keeps_files_whole:
            self.trained_before = np.zeros_like(self.trained_before)
        splits = self._apart(given)
        if fractions and len(pool := splits["train"]):
            parts = self._by_time(pool, fractions, self.times) if self.times else self._at_random(pool, fractions)
            splits = self._apart(splits | parts)
        # Where no new row is left to choose the weights on, the last ones do.
        can_do_without = fractions.get("validation") == 0 or "validation" in given or self.trained_before.any()
        for split in ("train", "test") if can_do_without else SPLITS:
            if len(splits[split]) == 0 and fractions.get(split) != 0:
                raise DataError(self._why_none_for(split))
        self._overlap = (
            self.duplicates.count_overlap(splits if self.keeps_files_whole else given) if self.duplicates else 0
        )
        if self._overlap and self.keeps_files_whole:
            finding = f"The splits overlap in {self._overlap:,} rows, which flatters the scores."
            warnings.warn(f"{finding} A new run leaves them out.", FineTuneWarning, stacklevel=2)
        return splits

    def _apart(self, splits: Splits) -> Splits:
        """A row that is in two splits stays in the later one, so that a test file is scored whole."""
        kept: Splits = {}
        for split in reversed([split for split in SPLITS if split in splits]):
            rows = splits[split]
            if split != "train":
                self.trained_left_out[split] += int(self.trained_before[rows].sum())
                rows = rows[~self.trained_before[rows]]
            if self.duplicates and not self.keeps_files_whole:
                is_copy = self.duplicates.of(list(kept.values()), rows)
                self.copies_left_out[split] += int(is_copy.sum())
                rows = rows[~is_copy]
            kept[split] = rows
        return dict(reversed(kept.items()))

    def _at_random(self, pool: np.ndarray, fractions: Mapping[str, float]) -> Splits:
        groups, is_trained = None if self.keys is None else self.keys[pool], self.trained_before[pool]
        # After a run that learned all of its rows, the full shares could take every new row. Half of those must train.
        unseen = int((~is_trained).sum())
        most = (unseen + min(unseen, self.held_out_before)) / 2 / len(pool)
        # The plain split comes first: on the file of the earlier run it is that run's, so the scores compare.
        for pinned, factor in ((None, 1), (is_trained, min(1, most / (sum(fractions.values()) or 1)))):
            shares = [fraction * factor for fraction in fractions.values()]
            parts = split_rows(
                self.strata[pool], [1 - sum(shares), *shares], seed=self.seed, groups=groups, for_training=pinned
            )
            if not is_trained[np.concatenate(parts[1:])].any():
                break
        return {split: pool[part] for split, part in zip(("train", *fractions), parts, strict=True)}

    def _by_time(self, pool: np.ndarray, fractions: Mapping[str, float], times: Times) -> Splits:
        parts = {"train": pool}
        for split, fraction in reversed(list(fractions.items())):
            rest = parts["train"]
            is_late = latest_rows(times.values[rest], fraction * len(pool))
            parts |= {"train": rest[~is_late], split: rest[is_late]}
        least = _LEAST_SHARE_FOR_TRAINING * (1 - sum(fractions.values())) * len(pool)
        if len(parts["train"]) < least or len(parts.get("test", pool)) == 0:
            raise DataError(
                f"Most rows of {self.files['train']} have the same time in {times.column!r}, so they cannot be split "
                "by time.\nName another column with data.time_column, or set data.split=random."
            )
        if "validation" in fractions and len(parts["validation"]) == 0:  # All that is not tested is of one time.
            parts |= self._at_random(parts["train"], {"validation": fractions["validation"]})
        return parts

    def _why_none_for(self, split: str) -> str:
        file, count = self.files.get(split, self.files["train"]), len(self.strata)
        if self.copies_left_out[split]:
            return (
                f"No row of {file} is left for {split}: they are copies of rows that are scored, and a model must not "
                "be scored on what it has seen.\nGive files with different rows, or give data.path alone."
            )
        if self.trained_before.any():
            return (
                f"No row of {file} is left for {split}: the model that this run starts from has trained on them.\n"
                "Give rows that it has never seen as data.test_path=FILE, or start from the model that it was made "
                "from. To train its own run for longer, use resume=true with a higher trainer.max_epochs."
            )
        return (
            f"{file} has too few distinct rows ({count} in all) to leave any for {split}.\n"
            "Add rows, set data.validation_fraction=0, or give data.validation_path and data.test_path."
        )

    @contextmanager
    def named_as_the_cause(self) -> Iterator[None]:
        """Only a random split of all rows gives each part every label."""
        try:
            yield
        except DataError as error:
            if not (remarks := self.remarks()):
                raise
            advice = " For a random split, set data.split=random." if self.times else ""
            raise DataError(f"{error}\nThe split may be the cause. {' '.join(remarks)}{advice}") from None

    def facts(self) -> dict[str, Any]:
        """Keys of "data" in result.json."""
        return {
            "rows_overlapping": self._overlap,
            "split": "time" if self.times else "random",
            "time_column": self.times and self.times.column,
            "rows_trained_before": int(self.trained_before.sum()),
            "rows_left_out": {split: self.copies_left_out[split] + self.trained_left_out[split] for split in SPLITS},
        }

    def remarks(self) -> list[str]:
        """What a run prints of it."""
        reasons = {
            "copies of rows that are scored": self.copies_left_out,
            "the model that this run starts from has trained on them": self.trained_left_out,
        }
        remarks = [
            f"Left {count:,} out of the {split} rows: {reason}."
            for reason, counts in reasons.items()
            for split, count in (+counts).items()
        ]
        if self.times:
            remarks.insert(0, f"Split by the time in {self.times.column!r}: the latest rows are scored.")
        if count := self.trained_before.sum():
            remarks.append(f"The model has trained on {count:,} of these rows before. None of those is scored.")
        return remarks
