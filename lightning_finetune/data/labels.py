"""What the labels allow: their order, their weights in the loss, and whether they can be learned and scored."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress

import numpy as np

from lightning_finetune.errors import DataError, FineTuneWarning

_POWER_OF_WEIGHTING = {"none": 0.0, "sqrt": 0.5, "balanced": 1.0}
_SKEWED_RATIO = 3
_FEWEST_ROWS_TO_SCORE = 5


def in_order(names: Iterable[str]) -> list[str]:
    """Numbers by value, then words by alphabet."""

    def key(name: str) -> tuple[float, str]:
        try:
            number = float(name)
        except ValueError:
            return math.inf, name
        return (number if math.isfinite(number) else math.inf), name

    return sorted(set(names), key=key)


def listing(names: Sequence[str], most: int = 6) -> str:
    shown = ", ".join(repr(name[:40]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def require_classes(names: Sequence[str], counts: np.ndarray, where: str) -> None:
    """Refuse labels that no classifier can learn. `where` names the column and its file."""
    present = list(compress(names, counts))
    rows = int(counts.sum())
    if len(present) < 2:
        raise DataError(
            f"{where} has only one class, {listing(present)}, and a classifier needs at least two.\n"
            "Add rows of another class, or name another column with data.label_column=NAME."
        )
    single_rows = int((counts == 1).sum())
    if (len(present) > 5 and len(present) > rows / 2) or (len(present) > 50 and single_rows > len(present) / 2):
        raise DataError(
            f"{where} looks like an id or a measurement, not a label: it has {len(present):,} distinct values in "
            f"{rows:,} rows ({listing(present, 3)}).\n"
            "Name a column with a few classes: data.label_column=NAME."
        )


def class_weights(counts: np.ndarray, weighting: str) -> np.ndarray:
    """A weight per class. "auto" is "sqrt" where the largest class is over three times the smallest, else "none"."""
    if weighting == "auto":
        weighting = "sqrt" if counts.max() > _SKEWED_RATIO * counts[counts > 0].min() else "none"
    return (counts.max() / np.maximum(counts, 1)) ** _POWER_OF_WEIGHTING[weighting]


def check_coverage(names: Sequence[str], counts_of_split: Mapping[str, np.ndarray]) -> None:
    """Report classes that training never sees, and those with too few test rows to be scored."""
    unseen = counts_of_split["train"] == 0
    for split in ("validation", "test"):
        counts = counts_of_split[split]
        strangers = list(compress(names, unseen & (counts > 0)))
        if counts[unseen].sum() > counts.sum() / 2:
            known = list(compress(names, ~unseen))
            raise DataError(
                f"Most {split} rows have labels that no training row has: {listing(strangers)}. "
                f"The training labels are {listing(known)}.\nSpell the labels the same way in all files."
            )
        if strangers:
            warnings.warn(
                f"No training row has the {split} labels {listing(strangers)}, so the model cannot learn them. "
                "Check their spelling, or add training rows.",
                FineTuneWarning,
                stacklevel=2,
            )
    rare = list(compress(names, counts_of_split["test"] < _FEWEST_ROWS_TO_SCORE))
    if rare:
        warnings.warn(
            f"Too rare to score, with fewer than {_FEWEST_ROWS_TO_SCORE} test rows each: {listing(rare)}. "
            "Their figures, and so the macro-F1, are mostly chance. Add rows, or merge rare classes.",
            FineTuneWarning,
            stacklevel=2,
        )
