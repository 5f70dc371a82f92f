"""Turns a model's logits into those of true rates, by one factor and an offset for each label."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

# How far they are expected to lie from 0. Few rows cannot move them much further.
_DOUBT_OF_THE_TILT, _DOUBT_OF_OFFSETS = 0.5, 0.2
_WIDEST_LOG_FACTOR = 8
_MOST_CELLS = 300_000

# From logits and the truth to the sum of the losses, and its gradient.
Loss = Callable[[np.ndarray, np.ndarray], tuple[float, np.ndarray]]


class Calibration(NamedTuple):
    """Plain values, which a checkpoint stores."""

    factor: float = 1.0
    offsets: list[float] | None = None

    def applied(self, outputs: Any) -> np.ndarray:
        scaled = np.asarray(outputs * self.factor)
        return scaled if self.offsets is None else scaled + self.offsets


NO_CALIBRATION = Calibration()


class Learned(NamedTuple):
    """What calibration must know of how a model came to its outputs."""

    training_targets: np.ndarray
    # Each label's weight in the loss.
    weights: np.ndarray | None = None
    # False for a head with no bias.
    takes_offsets: bool = True
    # How far the factor's logarithm is expected to lie from 0. Few rows cannot move it much further.
    doubt: float = 0.7
    # With False, the offsets only keep the labels' shares.
    fits_offsets: bool = True


def class_loss(logits: np.ndarray, label_ids: np.ndarray) -> tuple[float, np.ndarray]:
    logits, truth = logits - logits.max(1, keepdims=True), (np.arange(len(logits)), label_ids)
    sums = (powers := np.exp(logits)).sum(1)
    gradient = powers / sums[:, None]
    gradient[truth] -= 1
    return float((np.log(sums) - logits[truth]).sum()), gradient


def label_loss(logits: np.ndarray, has_label: np.ndarray) -> tuple[float, np.ndarray]:
    """A negative target is left out."""
    is_judged = has_label >= 0
    losses = np.logaddexp(0, logits) - logits * has_label
    return float((losses * is_judged).sum()), (0.5 + 0.5 * np.tanh(logits / 2) - has_label) * is_judged


def fit_calibration(
    loss: Loss, logits: np.ndarray, targets: np.ndarray, usual: np.ndarray | None, learned: Learned
) -> Calibration:
    """`usual` are the logits of the labels' shares in training. With None, only the factor is fitted.

    The factor scales how far a row lies from the usual, so a model that knows nothing ends at those shares.
    """
    has_offsets = usual is not None and learned.takes_offsets
    shift = np.log(learned.weights) if has_offsets and learned.weights is not None else None
    if len(logits) == 0:
        return NO_CALIBRATION if shift is None else Calibration(1.0, (-shift).tolist())
    from scipy.optimize import minimize

    labels = logits.shape[1]
    shares = usual if usual is not None and has_offsets else np.zeros(labels)
    # What the model gives for a row that tells it nothing.
    centre = shares if shift is None else shares + shift - shift.mean()
    some = np.sort(np.random.default_rng(0).permutation(len(logits))[: max(1, _MOST_CELLS // labels)])
    leads, targets = logits[some] - centre, targets[some]
    # The factor's logarithm, a tilt toward common or rare labels, and the offsets. The first two have all rows behind
    # them, and in smaller units the optimizer finds them as fast as the rest.
    doubts = np.array([learned.doubt, _DOUBT_OF_THE_TILT, *[_DOUBT_OF_OFFSETS] * labels])
    units = np.array([labels**-0.5, labels**-0.5, *[1.0] * labels])
    units[1:] *= has_offsets and learned.fits_offsets

    def objective(place: np.ndarray) -> tuple[float, np.ndarray]:
        values = place * units
        scaled = np.exp(values[0]) * leads
        value, gradient = loss(scaled + (shares + values[1] * centre + values[2:]), targets)
        slopes = np.concatenate([[(gradient * scaled).sum(), gradient.sum(0) @ centre], gradient.sum(0)])
        return value + ((values / doubts) ** 2).sum() / 2, (slopes + values / doubts**2) * units

    bounds = [(-_WIDEST_LOG_FACTOR / units[0], _WIDEST_LOG_FACTOR / units[0]), *[(None, None)] * (labels + 1)]
    found = minimize(objective, np.zeros(len(units)), jac=True, method="L-BFGS-B", bounds=bounds, tol=1e-10).x * units
    factor = float(np.exp(found[0]))
    return Calibration(factor, (shares + (found[1] - factor) * centre + found[2:]).tolist() if has_offsets else None)
