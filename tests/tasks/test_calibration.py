"""Calibration and the linear heads, against rates that are known and against scikit-learn."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

from lightning_finetune import ConfigError
from lightning_finetune.tasks.base import ragged
from lightning_finetune.tasks.calibration import Learned
from lightning_finetune.tasks.classification import Classification
from lightning_finetune.tasks.linear_heads import Fitting
from lightning_finetune.tasks.multi_label import MultiLabel
from lightning_finetune.tasks.regression import Regression
from lightning_finetune.tasks.scores import softmax
from lightning_finetune.tasks.tagging import Tagging

CLASSES, WEIGHTS = Classification(["a", "b", "c"]), np.array([1.0, 2.0, 5.0])


def drawn(count, seed=0):
    """True logits, and classes that are drawn at their rates."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(count, 3)) + np.array([1.5, 0, -1.5])
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(1)


@pytest.mark.parametrize("sharpness", [0.3, 1, 4])
def test_weighted_and_wrongly_sure_logits_become_true_rates_and_keep_their_answers(sharpness):
    logits, targets = drawn(6000)
    outputs = sharpness * (logits + np.log(WEIGHTS))
    task, calibration = CLASSES.calibrated(targets, outputs, Learned(targets, WEIGHTS))
    estimates = task.estimates(calibration.applied(outputs))
    assert abs(estimates - softmax(logits)).mean() < 0.01
    assert task.decisions(estimates).tolist() == outputs.argmax(1).tolist() != estimates.argmax(1).tolist()
    label, confidence = task.answer(np.array([0.6, 0.1, 0.3]), None)
    assert (label, confidence) == ("c", 0.3)


def test_with_no_rows_the_weights_are_undone_and_few_rows_change_little():
    logits, targets = drawn(6000)
    task, calibration = CLASSES.calibrated(targets[:0], logits[:0], Learned(targets, WEIGHTS))
    np.testing.assert_allclose(softmax(calibration.applied(logits + np.log(WEIGHTS))), softmax(logits))
    np.testing.assert_allclose(task.thresholds, 1 / WEIGHTS / (1 / WEIGHTS).sum())
    # By likelihood alone, rows that are all right would make the factor infinite.
    task, calibration = CLASSES.calibrated(logits[:5].argmax(1), logits[:5], Learned(targets))
    assert 1 < calibration.factor < 3 and task.thresholds is None


def test_a_head_with_no_bias_gets_only_a_factor_and_favours_rare_classes_by_thresholds():
    logits, targets = drawn(3000)
    task, calibration = CLASSES.calibrated(targets, 2 * logits, Learned(targets, WEIGHTS, takes_offsets=False))
    assert calibration == (pytest.approx(0.5, abs=0.04), None)
    assert task.decisions(softmax(logits)).tolist() == (logits + np.log(WEIGHTS)).argmax(1).tolist()


def test_several_labels_with_unjudged_cells_and_tags():
    rng = np.random.default_rng(0)
    task, logits = MultiLabel(list("abc"), thresholds=[0.5] * 3), drawn(6000)[0] - 1
    targets = np.where(rng.random(logits.shape) < 0.3, -1, rng.random(logits.shape) < task.estimates(logits))
    calibration = task.calibrated(targets, 3 * logits + 1, Learned(targets))[1]
    assert abs(task.estimates(calibration.applied(3 * logits + 1)) - task.estimates(logits)).mean() < 0.015

    logits, tags = (ragged(np.split(each, 500)) for each in drawn(3000))
    calibration = Tagging(["O", "B-x", "I-x"]).calibrated(tags, 2 * logits, Learned(tags))[1]
    assert calibration == (pytest.approx(0.5, abs=0.04), None)


@pytest.mark.parametrize("thresholds", [[0.5, 0.5], [0.5, 0, 0.5], ["a", "b", "c"], 0.5])
def test_edited_thresholds_are_refused(thresholds):
    with pytest.raises(ConfigError, match="thresholds"):
        Classification.from_config({"labels": CLASSES.labels, "thresholds": thresholds})


def test_the_heads_are_scikit_learns_at_any_scale_of_the_vectors():
    vectors, targets = drawn(400)
    unit = (vectors - vectors.mean(0)) / np.sqrt(vectors.var(0).sum())
    vectors, how = 50 * vectors + 300, Fitting(0.1)

    expected = LogisticRegression(C=0.1, tol=1e-8).fit(unit, targets).predict_proba(unit)
    np.testing.assert_allclose(
        softmax(CLASSES.linear_head(vectors, targets, how).outputs(vectors)), expected, atol=5e-3
    )

    task, has_label = MultiLabel(["a", "b"]), np.stack([targets == 0, targets == 1], axis=1)
    expected = [LogisticRegression(C=0.1, tol=1e-8).fit(unit, each).predict_proba(unit)[:, 1] for each in has_label.T]
    np.testing.assert_allclose(
        task.estimates(task.linear_head(vectors, has_label, how).outputs(vectors)).T, expected, atol=5e-3
    )

    task = Regression(["x"]).fitted(numbers := 1000.0 + 10 * targets)
    outputs = task.linear_head(vectors, numbers, how).outputs(vectors)[:, 0] * task.deviation + task.mean
    np.testing.assert_allclose(outputs, Ridge(10).fit(unit, numbers).predict(unit), atol=0.02)
