"""A score, and the measures that several tasks share."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Scores = dict[str, float | None]
SMALLEST_PROBABILITY = 1e-15


class Score(NamedTuple):
    """`measure(targets, estimates)` gives the value, or None where it is not defined."""

    title: str
    measure: Callable[[np.ndarray, np.ndarray], float | None]
    higher_is_better: bool = True

    def is_better(self, value: float | None, than: float | None) -> bool:
        if value is None or than is None:
            return than is None
        return value > than if self.higher_is_better else value < than


class Tally(NamedTuple):
    """For each label, how often it was found rightly, how often it was predicted, and how often it is true."""

    right: np.ndarray
    predicted: np.ndarray
    true: np.ndarray

    def f1(self) -> np.ndarray:
        """NaN for a label that is neither predicted nor true."""
        return share(2 * self.right, self.predicted + self.true)

    def macro_f1(self) -> float | None:
        return float(np.nanmean(self.f1())) if self._any() else None

    def micro_f1(self) -> float | None:
        return float(2 * self.right.sum() / (self.predicted.sum() + self.true.sum())) if self._any() else None

    def _any(self) -> bool:
        return bool(self.predicted.any() or self.true.any())


def share(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    return np.divide(part, whole, out=np.full(np.shape(part), np.nan), where=whole > 0)


def softmax(logits: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):  # A model that diverged gives NaN, which the scores report.
        powers = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def log_loss(label_ids: np.ndarray, probabilities: np.ndarray) -> float:
    of_the_truth = probabilities[np.arange(len(label_ids)), label_ids]
    return float(-np.log(of_the_truth.clip(SMALLEST_PROBABILITY)).mean())
