"""The simple models that a fine-tuned one has to beat. Each is tuned on the validation rows, so it is no straw man."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_finetune.tasks import Task

# From rows to the matrix of their features.
MatrixOfRows = Callable[[np.ndarray], Any]

# More rows would make the baseline take longer than it is worth.
MOST_ROWS = 100_000
# Validation rows times labels.
_MOST_ESTIMATES = 10_000_000


class Rows(NamedTuple):
    """What a baseline learns from."""

    task: Task
    targets: np.ndarray
    splits: Mapping[str, np.ndarray]
    has_rows_to_choose_on: bool


class Baseline(NamedTuple):
    """Estimates for the test rows, and the task with the choices that suit them."""

    task: Task
    estimates: np.ndarray


def capped(rows: np.ndarray, most: int = MOST_ROWS) -> np.ndarray:
    """At most so many rows, evenly spread."""
    return rows[:: -(-len(rows) // most)]


def constant_baseline(rows: Rows) -> Baseline:
    return Baseline(rows.task.with_choices(_constant_choices(rows)), _constant_estimates(rows, rows.splits["test"]))


def stored_constant(rows: Rows) -> dict[str, Any]:
    """What it takes to score the constant baseline on other rows, as JSON values."""
    estimate = rows.task.constant_estimate(rows.targets[rows.splits["train"]])
    return {"estimate": estimate.tolist(), "choices": _constant_choices(rows)}


def restored_constant(stored: Mapping[str, Any], task: Task, targets: np.ndarray) -> Baseline:
    """The constant baseline of a finished run, for rows with these targets."""
    return Baseline(task.with_choices(stored["choices"]), task.repeated(np.array(stored["estimate"]), targets))


def _constant_estimates(rows: Rows, some: np.ndarray) -> np.ndarray:
    return rows.task.constant_estimates(rows.targets[rows.splits["train"]], rows.targets[some])


def _constant_choices(rows: Rows) -> dict[str, Any]:
    if not rows.has_rows_to_choose_on:
        return {}
    validation = rows.splits["validation"]
    return rows.task.choices(rows.targets[validation], _constant_estimates(rows, validation))


def linear_baseline(rows: Rows, features: MatrixOfRows, settings: Sequence[Any], most: int = MOST_ROWS) -> Baseline:
    """The task's linear model, with the settings that score best on the validation rows, or else on its own."""
    train = capped(rows.splits["train"], most)
    validation = rows.splits["validation"] if len(rows.splits["validation"]) else train
    validation = capped(validation, min(most, _MOST_ESTIMATES // max(1, len(rows.task.labels))))
    validation_matrix = features(validation)
    main_score = rows.task.scores[rows.task.score_names[0]]
    best, best_value = None, None
    for model in rows.task.linear_models(features(train), rows.targets[train], settings):
        estimates = model(validation_matrix)
        task = rows.task.with_choices(
            rows.task.choices(rows.targets[validation], estimates) if rows.has_rows_to_choose_on else {}
        )
        value = task.scores[task.score_names[0]].measure(rows.targets[validation], estimates)
        if best is None or (value is not None and main_score.is_better(value, best_value)):
            best, best_value = (task, model), value
    assert best is not None
    return Baseline(best[0], best[1](features(rows.splits["test"])))
