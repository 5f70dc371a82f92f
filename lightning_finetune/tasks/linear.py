"""The linear models behind the baselines, within a budget.

The budget counts estimated work and not time, so that the same data gives the same baseline on any machine.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightning_finetune.errors import FineTuneError
from lightning_finetune.tasks.base import Estimator
from lightning_finetune.tasks.linear_heads import thread_pools
from lightning_finetune.tasks.scores import softmax

# For all fits of one baseline. A unit takes a CPU core about a nanosecond.
_MOST_WORK = 2e10
_WORK_PER_VALUE, _WORK_PER_OUTPUT, _WORK_PER_WEIGHT = 2, 20, 60
_WORK_PER_VALUE_AND_LABEL, _WORK_PER_LABEL = 50, 3e6
_FEWEST_ITERATIONS, _USUAL_ITERATIONS, _MOST_ITERATIONS = 40, 80, 300
# L-BFGS holds some 30 copies of the weights, and liblinear only one.
_MOST_WEIGHTS, _MOST_WEIGHTS_OF_LABELS = 3e6, 4e7
_FEWEST_ROWS = 1000
# Turns cosines into logits. It moves the probabilities, but never the answer.
_SHARPNESS = 20


def classifiers(features: Any, label_ids: np.ndarray, classes: int, settings: Sequence[Any]) -> Iterator[Estimator]:
    """A logistic regression for as many of the last settings as the budget allows, or else the nearest centroid."""
    rows, width = features.shape
    per_class = _WORK_PER_VALUE * _values(features) + _WORK_PER_OUTPUT * rows + _WORK_PER_WEIGHT * width
    # Two classes share one column of weights.
    columns = classes if classes > 2 else 1
    iterations = int(_MOST_WORK / (per_class * columns))
    if iterations < _FEWEST_ITERATIONS or columns * width > _MOST_WEIGHTS:
        yield _nearest_centroid(features, label_ids, classes)
        return
    chosen = settings[-max(1, iterations // _USUAL_ITERATIONS) :]
    most = min(iterations // len(chosen), _MOST_ITERATIONS)
    for each in chosen:
        yield _logistic_regression(features, label_ids, classes, {"max_iter": most, **each})


def classifiers_per_label(features: Any, has_label: np.ndarray, settings: Sequence[Any]) -> Iterator[Estimator]:
    """A logistic regression for each label. Over the budget it tries fewer strengths, and then takes fewer rows.

    A row that is negative in `has_label` has no part in that label's model.
    """
    rows, labels = has_label.shape
    left, work = _MOST_WORK - labels * _WORK_PER_LABEL, labels * _WORK_PER_VALUE_AND_LABEL * _values(features)
    if labels * features.shape[1] > _MOST_WEIGHTS_OF_LABELS or left * rows < work * min(rows, _FEWEST_ROWS):
        raise FineTuneError(f"With {labels:,} labels it would take too long. baselines=false skips the attempt.")
    kept = slice(None, None, int(work // left) + 1)
    features, has_label = features[kept], has_label[kept]

    def for_label(column: np.ndarray, options: Mapping[str, Any]) -> Estimator:
        if (is_judged := column >= 0).any() and not is_judged.all():
            return _logistic_regression(features[is_judged], column[is_judged], 2, options)
        return _logistic_regression(features, column.clip(0), 2, options)

    def one_per_label(strength: float) -> Estimator:
        options = {"C": strength, "solver": "liblinear", "random_state": 0, "max_iter": _MOST_ITERATIONS}
        models = [for_label(column.astype(np.int64), options) for column in has_label.T]
        return lambda matrix: np.stack([model(matrix)[:, 1] for model in models], axis=1)

    fits = int(_MOST_WORK // (work + labels * _WORK_PER_LABEL))
    return map(one_per_label, strengths(settings)[-max(1, fits) :])


def strengths(settings: Any) -> list[float]:
    """The values of C among the settings, for a task that has no use for class weights."""
    return list(dict.fromkeys(each["C"] for each in settings))


def _values(features: Any) -> float:
    """How many are stored. Those of a dense matrix count less, since they multiply much faster."""
    return features.size / 8 if isinstance(features, np.ndarray) else features.nnz


def _logistic_regression(features: Any, label_ids: np.ndarray, classes: int, options: Mapping[str, Any]) -> Estimator:
    """Gives a probability for each of the classes, also for those that no row has."""
    from sklearn.dummy import DummyClassifier
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression

    model = LogisticRegression(**options) if np.ptp(label_ids) else DummyClassifier()
    with warnings.catch_warnings(), thread_pools("sklearn.linear_model").limit(limits=1):
        warnings.simplefilter("ignore", ConvergenceWarning)
        model.fit(features, label_ids)

    def probabilities(matrix: Any) -> np.ndarray:
        result = np.zeros((matrix.shape[0], classes))
        result[:, model.classes_] = model.predict_proba(matrix)
        return result

    return probabilities


def _nearest_centroid(features: Any, label_ids: np.ndarray, classes: int) -> Estimator:
    """By cosine. scikit-learn's own would hold a dense row for each class."""
    from scipy import sparse
    from sklearn.preprocessing import normalize
    from sklearn.utils.extmath import safe_sparse_dot

    rows = np.arange(len(label_ids))
    members = sparse.csr_matrix((np.ones(len(rows)), (label_ids, rows)), shape=(classes, len(rows)))
    centroids = normalize(members @ normalize(features))
    return lambda matrix: softmax(_SHARPNESS * safe_sparse_dot(normalize(matrix), centroids.T, dense_output=True))
