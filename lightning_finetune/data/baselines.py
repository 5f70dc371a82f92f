"""The simple models that a fine-tuned one has to beat. Each is tuned on the validation rows, so it is no straw man."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightning_finetune.tasks import Task
from lightning_finetune.tasks.base import Estimator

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
    # In cross-validation: parts of the training rows, each of which is scored by a model that has learned the rest.
    folds: Sequence[np.ndarray] = ()

    @property
    def scored(self) -> np.ndarray:
        return np.sort(np.concatenate(self.folds) if self.folds else self.splits["test"])

    @property
    def to_choose_on(self) -> np.ndarray:
        return self.scored if self.folds else self.splits["validation"]


class Estimates(NamedTuple):
    """Sorted rows, and a value for each."""

    rows: np.ndarray
    values: np.ndarray

    @classmethod
    def joined(cls, parts: Sequence["Estimates"]) -> "Estimates":
        """A row that several parts have gets its value from the first."""
        rows, values = map(np.concatenate, zip(*parts, strict=True))
        rows, places = np.unique(rows, return_index=True)
        return cls(rows, values[places])

    def of(self, rows: np.ndarray) -> np.ndarray:
        return self.values[np.searchsorted(self.rows, rows)]


class Baseline(NamedTuple):
    """Estimates for the scored rows, and the task with the choices that suit them."""

    task: Task
    estimates: np.ndarray


def capped(rows: np.ndarray, most: int = MOST_ROWS) -> np.ndarray:
    """At most so many rows, evenly spread."""
    return rows[:: -(-len(rows) // most)]


def constant_baseline(rows: Rows) -> Baseline:
    return Baseline(rows.task.with_choices(_constant_choices(rows)), _constant_estimates(rows, rows.scored))


def stored_constant(rows: Rows) -> dict[str, Any]:
    """What it takes to score the constant baseline on other rows, as JSON values."""
    estimate = rows.task.constant_estimate(rows.targets[rows.splits["train"]])
    return {"estimate": estimate.tolist(), "choices": _constant_choices(rows)}


def restored_constant(stored: Mapping[str, Any], task: Task, targets: np.ndarray) -> Baseline:
    """The constant baseline of a finished run, for rows with these targets."""
    return Baseline(
        task.without_choices().with_choices(stored["choices"]), task.repeated(np.array(stored["estimate"]), targets)
    )


def _constant_estimates(rows: Rows, some: np.ndarray) -> np.ndarray:
    return rows.task.constant_estimates(rows.targets[rows.splits["train"]], rows.targets[some])


def _constant_choices(rows: Rows) -> dict[str, Any]:
    if not rows.has_rows_to_choose_on:
        return {}
    return rows.task.choices(rows.targets[rows.to_choose_on], _constant_estimates(rows, rows.to_choose_on))


def linear_baseline(rows: Rows, features: MatrixOfRows, settings: Sequence[Any], most: int = MOST_ROWS) -> Baseline:
    """The task's linear model, with the settings that score best on the validation rows, or else on its own."""
    if rows.folds:
        return _cross_validated(rows, features, settings, most)
    train = capped(rows.splits["train"], most)
    validation = rows.splits["validation"] if len(rows.splits["validation"]) else train
    validation = capped(validation, min(most, _MOST_ESTIMATES // max(1, len(rows.task.labels))))
    models = rows.task.linear_models(features(train), rows.targets[train], settings)
    task, model = _best_model(rows, models, features(validation), rows.targets[validation])
    return Baseline(task, model(features(rows.scored)))


def _cross_validated(rows: Rows, features: MatrixOfRows, settings: Sequence[Any], most: int) -> Baseline:
    """The first fold chooses the setting for all. Where it cannot, that is the last one with no class weights."""
    if not rows.has_rows_to_choose_on:
        settings = [each for each in settings if not each.get("class_weight")][-1:]
    parts = []
    for fold in rows.folds:
        train = capped(np.setdiff1d(rows.splits["train"], fold), most)
        known, held_out = (features(train), rows.targets[train]), features(fold)
        models = {next(iter(rows.task.linear_models(*known, [each]))): each for each in settings}
        model = _best_model(rows, models, held_out, rows.targets[fold])[1]
        settings = [models[model]]
        parts.append(Estimates(fold, model(held_out)))
    task, (scored, estimates) = rows.task, Estimates.joined(parts)
    choices = task.choices(rows.targets[scored], estimates) if rows.has_rows_to_choose_on else {}
    return Baseline(task.with_choices(choices), estimates)


def _best_model(rows: Rows, models: Iterable[Estimator], matrix: Any, targets: np.ndarray) -> tuple[Task, Estimator]:
    main_score = rows.task.scores[rows.task.score_names[0]]
    best, best_value = None, None
    for model in models:
        estimates = model(matrix)
        task = rows.task.with_choices(rows.task.choices(targets, estimates) if rows.has_rows_to_choose_on else {})
        value = task.scores[task.score_names[0]].measure(targets, estimates)
        if best is None or (value is not None and main_score.is_better(value, best_value)):
            best, best_value = (task, model), value
    assert best is not None
    return best
