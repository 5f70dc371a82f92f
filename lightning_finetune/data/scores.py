"""Scores of class probabilities, the same for the model and for the baselines."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lightning_finetune.errors import ConfigError

TITLE_OF_SCORE = {"accuracy": "accuracy", "macro_f1": "macro-F1", "auc": "AUC", "loss": "log loss"}
TITLE_OF_BASELINE = {"majority": "majority", "tfidf": "TF-IDF", "logistic_regression": "logistic regression"}


class Predictions(NamedTuple):
    rows: np.ndarray
    probabilities: np.ndarray


def score(name: str, label_ids: np.ndarray, probabilities: np.ndarray) -> float | None:
    """One score, or None where it is not defined: for NaN probabilities, and for the AUC of a single class."""
    from sklearn import metrics

    if not np.isfinite(probabilities).all():
        return None
    if name == "accuracy":
        return float(np.mean(probabilities.argmax(1) == label_ids))
    if name == "macro_f1":
        return float(metrics.f1_score(label_ids, probabilities.argmax(1), average="macro", zero_division=0))
    if name == "auc":
        return float(metrics.roc_auc_score(label_ids, probabilities[:, 1])) if np.ptp(label_ids) else None
    if name == "loss":
        return float(-np.log(probabilities[np.arange(len(label_ids)), label_ids].clip(1e-15)).mean())
    raise ConfigError(f"There is no score {name!r}. The scores are {', '.join(TITLE_OF_SCORE)}.")


def scores(names: Iterable[str], label_ids: np.ndarray, probabilities: np.ndarray) -> dict[str, float | None]:
    return {name: score(name, label_ids, probabilities) for name in names}


def is_better(name: str, value: float | None, than: float | None) -> bool:
    if value is None or than is None:
        return than is None
    return value < than if name == "loss" else value > than
