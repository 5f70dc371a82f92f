"""The paired test behind the verdict, beside the exact tests of scipy."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from lightning_finetune.tasks.classification import Classification
from lightning_finetune.tasks.multi_label import MultiLabel
from lightning_finetune.tasks.regression import Regression
from lightning_finetune.tasks.resampling import lead


@pytest.mark.parametrize(
    ("wins", "losses"), [(0, 0), (5, 0), (7, 2), (10, 0), (1, 12), (14, 8), (30, 12), (52, 40), (60, 100)]
)
def test_the_outcome_is_that_of_the_sign_test(wins, losses):
    task, targets, places = Classification(["a", "b"], ("accuracy",)), np.arange(300) % 2, np.arange(300)
    ours, theirs = (np.eye(2)[targets ^ is_wrong] for is_wrong in (places < losses, places >= 300 - wins))
    is_clear = wins + losses and stats.binomtest(wins, wins + losses).pvalue < 0.05
    found = lead(targets, (task, ours), (task, theirs))
    assert found.value == pytest.approx((wins - losses) / 300)
    assert found.outcome == ("ties" if not is_clear else "beats" if wins > losses else "loses")


@pytest.mark.parametrize("rows", [12, 20_000])
def test_the_margin_of_an_error_is_that_of_the_paired_t_test(rows):
    """The two share most of their error, so a test that is not paired would have a far wider margin."""
    random, task = np.random.default_rng(0), Regression(["y"], ("mae",))
    ours = 100 + 20 * random.random(rows)
    theirs = ours + 1 + random.normal(size=rows)
    found, interval = lead(np.zeros(rows), (task, ours), (task, theirs)), stats.ttest_rel(theirs, ours)
    low, high = interval.confidence_interval()
    assert found == pytest.approx(((low + high) / 2, (high - low) / 2), rel=0.12)


def test_each_side_answers_by_its_own_thresholds():
    targets = np.eye(2, dtype=bool)[np.arange(40) % 2]
    task, estimates = MultiLabel(["a", "b"], thresholds=[0.5, 0.5]), 0.1 + 0.2 * targets
    assert lead(targets, (task, estimates), (replace(task, thresholds=[0.2, 0.2]), estimates)).outcome == "loses"
