"""What a set of classes allows: their weights in the loss, their order, and whether they can be learned and scored."""

import math
import re
import warnings
from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from lightning_finetune.errors import DataError, FineTuneWarning
from lightning_finetune.reading.cells import is_number
from lightning_finetune.reading.names import words_of
from lightning_finetune.wording import listing

# From 0 to 10, or from 0 to 5 in halves.
MOST_STEPS_OF_A_SCALE = 11
SCALE_WORDS = {"rating", "ratings", "star", "stars", "score", "overall", "grade", "sterne", "bewertung", "puan"}

_USUAL_SCALES = ([1, 2, 3, 4, 5], [0, 1, 2, 3, 4], [1, 2, 3, 4, 5, 6, 7, 8, 9, 10])
_STEP = re.compile(r"(-?\d+(?:[.,]\d+)?)( ?stars?)?", re.IGNORECASE)
_POWER_OF_WEIGHTING = {"none": 0.0, "sqrt": 0.5, "balanced": 1.0}
_SKEWED_RATIO = 3
_FEWEST_ROWS_TO_SCORE = 5


def scale_of(labels: Sequence[str], column: str) -> list[float] | None:
    """The number of each class, if they are steps on a scale. Numbers can also be mere ids, which have no order."""
    steps = [step for label in labels if (step := _STEP.fullmatch(str(label)))]
    if len(steps) < max(len(labels), 3):
        return None
    values = [step_of(str(label)) for label in labels]
    is_named = bool(words_of(column) & SCALE_WORDS) or all(step[2] for step in steps)
    return values if is_named or sorted(values) in _USUAL_SCALES else None


def step_of(label: str) -> float:
    """The number of a class on a scale, or NaN."""
    step = _STEP.fullmatch(label)
    return float(step[1].replace(",", ".")) if step else math.nan


def hint_at_regression(labels: Sequence[str]) -> str:
    are_many_numbers = len(labels) > MOST_STEPS_OF_A_SCALE and all(is_number(str(label)) for label in labels)
    return " If they are amounts, set data.task=regression." if are_many_numbers else ""


def rarest_of_each_row(has_label: np.ndarray) -> np.ndarray:
    """For a split, the place of each row's rarest label in the order of rarity, and -1 for a row with none."""
    by_rarity = has_label[:, has_label.sum(0).argsort(kind="stable")]
    return np.where(by_rarity.any(1), by_rarity.argmax(1), -1)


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
            "Name a column with a few classes: data.label_column=NAME. To predict a number, set data.task=regression."
        )


def class_weights(counts: np.ndarray, weighting: str) -> np.ndarray:
    """A weight per class. "auto" is "sqrt" where the largest class is over three times the smallest, else "none"."""
    if weighting == "auto":
        weighting = "sqrt" if counts.max() > _SKEWED_RATIO * counts[counts > 0].min() else "none"
    return (counts.max() / np.maximum(counts, 1)) ** _POWER_OF_WEIGHTING[weighting]


def check_coverage(names: Sequence[str], counts_of_split: Mapping[str, np.ndarray], unit: str = "rows") -> None:
    """Report classes that training never sees, and those with too few test rows to be scored."""
    unseen = counts_of_split["train"] == 0
    for split in ("validation", "test"):
        counts = counts_of_split[split]
        strangers = list(compress(names, unseen & (counts > 0)))
        if counts[unseen].sum() > counts.sum() / 2:
            known = list(compress(names, ~unseen))
            raise DataError(
                f"Most {split} {unit} have labels that no training row has: {listing(strangers)}. "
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
            f"Too rare to score, with fewer than {_FEWEST_ROWS_TO_SCORE} test {unit} each: {listing(rare)}. "
            "Their figures, and any mean over classes, are mostly chance. Add rows, or merge rare classes.",
            FineTuneWarning,
            stacklevel=2,
        )
