"""The linear models behind the baselines."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightning_finetune.tasks.base import Estimator

_MOST_ITERATIONS = 300


def logistic_regression(features: Any, label_ids: np.ndarray, classes: int, settings: Mapping[str, Any]) -> Estimator:
    """Gives a probability for each of the classes, also for those that no row has."""
    from sklearn.dummy import DummyClassifier
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(max_iter=_MOST_ITERATIONS, **settings) if np.ptp(label_ids) else DummyClassifier()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        model.fit(features, label_ids)

    def probabilities(matrix: Any) -> np.ndarray:
        result = np.zeros((matrix.shape[0], classes))
        result[:, model.classes_] = model.predict_proba(matrix)
        return result

    return probabilities


def strengths(settings: Any) -> list[float]:
    """The values of C among the settings, for a task that has no use for class weights."""
    return list(dict.fromkeys(each["C"] for each in settings))
