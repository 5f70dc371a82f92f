"""A linear head on the vectors of a frozen encoder: logistic regression for classes and labels, ridge for numbers."""

from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from lightning_finetune.tasks.calibration import Calibration, Loss

_MOST_ITERATIONS = 50


class LinearHead(NamedTuple):
    weight: np.ndarray
    bias: np.ndarray

    def outputs(self, vectors: np.ndarray) -> np.ndarray:
        return np.asarray(vectors @ self.weight.T + self.bias)

    def calibrated(self, calibration: Calibration) -> "LinearHead":
        return LinearHead(self.weight * calibration.factor, calibration.applied(self.bias))


class Fitting(NamedTuple):
    # scikit-learn's C, for vectors that lie a unit from their mean. So one range of strengths suits every encoder.
    strength: float
    has_bias: bool = True


@cache
def thread_pools(module: str) -> Any:
    """Those that `module` uses, which would spin in each other's way. Finding them takes longer than a small fit."""
    from threadpoolctl import ThreadpoolController

    import_module(module)
    return ThreadpoolController()


def squared_loss(outputs: np.ndarray, targets: np.ndarray) -> tuple[float, np.ndarray]:
    errors = outputs - targets
    return float((errors**2).sum() / 2), errors


def fit_head(loss: Loss, vectors: np.ndarray, targets: np.ndarray, usual: np.ndarray, how: Fitting) -> LinearHead:
    """`usual` are the outputs of a guess.

    scikit-learn has no output for a class with no rows, and fits many labels one by one, with none left unjudged.
    """
    from scipy.optimize import minimize

    mean, usual = vectors.mean(0, dtype=np.float64) * how.has_bias, usual * how.has_bias
    centred = vectors - mean
    spread = float(np.sqrt((centred**2).sum(1).mean())) or 1.0
    # The last column is for the bias, at a size that makes it as easy to fit as the weights.
    features = np.hstack([centred / spread, np.full((len(vectors), 1), 0.3 * how.has_bias)])
    penalty = np.append(np.full(len(mean), 1 / how.strength), 0.01)

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        weights = flat.reshape(len(usual), -1)
        value, gradient = loss(features @ weights.T + usual, targets)
        return value + (penalty * weights**2).sum() / 2, (gradient.T @ features + penalty * weights).ravel()

    start, options = np.zeros(len(usual) * len(penalty)), {"maxiter": _MOST_ITERATIONS, "ftol": 1e-6, "maxcor": 6}
    with thread_pools("scipy.optimize").limit(limits=1):
        found = minimize(objective, start, jac=True, method="L-BFGS-B", options=options).x.reshape(len(usual), -1)
    weight = found[:, :-1] / spread
    return LinearHead(weight, usual + found[:, -1] * features[0, -1] - weight @ mean)
