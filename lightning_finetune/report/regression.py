"""The sections for a number per row."""

from typing import Any

import numpy as np

from lightning_finetune.markup import Markup, scatter, table, tag
from lightning_finetune.tasks import Regression
from lightning_finetune.tasks.sections import Sections, Tested, mistakes, note
from lightning_finetune.wording import figure

_BANDS = 5


def regression_sections(task: Regression, tested: Tested) -> Sections:
    errors = tested.estimates - tested.targets
    drawing = scatter("The line marks a perfect answer", tested.targets, tested.estimates)
    half, most = (figure(each) for each in np.quantile(np.abs(errors), [0.5, 0.9]))

    def cells(at: int) -> list[Any]:
        return [tested.shown(at), *(figure(each[at]) for each in (tested.targets, tested.estimates, errors))]

    worst_first = np.argsort(-np.abs(errors), kind="stable")
    return {
        "Predicted against true": [
            tag("div", drawing, _bands(tested.targets, errors), class_="charts"),
            note(f"Half of the answers are off by at most {half}, and nine in ten by at most {most}."),
        ],
        "Mistakes that are furthest off": mistakes(["row", "true", "predicted", "error"], worst_first, cells, 1),
    }


def _bands(targets: np.ndarray, errors: np.ndarray) -> Markup:
    """Models tend to answer too near the middle, which shows as a mean error of either sign at the two ends."""
    bands = np.searchsorted(np.quantile(targets, np.arange(1, _BANDS) / _BANDS), targets)
    rows = []
    for inside in (bands == band for band in np.unique(bands)):
        span = f"{figure(targets[inside].min())} to {figure(targets[inside].max())}"
        rows.append([span, f"{inside.sum():,}", figure(errors[inside].mean()), figure(np.abs(errors[inside]).mean())])
    return table(["true values", "rows", "mean error", "MAE"], rows)
