"""A number for each row."""

import math
import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_finetune.errors import ConfigError, DataError, FineTuneWarning
from lightning_finetune.markup import Markup, scatter, table, tag
from lightning_finetune.reading.cells import decimal_marks, number_readings, unit_of
from lightning_finetune.tasks.base import Estimator, Objection, Prediction, Task, objection_to_missing
from lightning_finetune.tasks.labels import LabelColumn, LabelStyle, unlabelled_marks
from lightning_finetune.tasks.linear import strengths
from lightning_finetune.tasks.linear_heads import Fitting, LinearHead, fit_head, squared_loss
from lightning_finetune.tasks.scores import Score
from lightning_finetune.tasks.sections import Pipeline, Sections, Tested, mistakes, note
from lightning_finetune.wording import figure, listing

if TYPE_CHECKING:
    from torch import Tensor

_MOST_STRATA = 10
_FEWEST_ROWS_PER_STRATUM = 20
_LARGEST_VALUE = 1e30
# In standard deviations of the labels.
_SAME_NUMBER = 0.1
# So many times the median error is two standard deviations of a normal one.
_USUAL_ERRORS = 3
_BANDS = 5
_NO_PROBABILITIES = "This model predicts a number, which has no probabilities."


@dataclass(frozen=True)
class Regression(Task):
    """Targets and estimates are in the file's unit. The model trains on standard scores, so any unit trains alike."""

    score_names: Sequence[str] = ("rmse", "mae", "pearson", "spearman", "loss")
    mean: float = 0.0
    deviation: float = 1.0

    name = "regression"
    meaning = "the model predicts a number"
    has_confidence = False
    enough_steps = 400
    largest_reach = 4
    constant_baseline = "mean"
    linear_baseline = "linear_regression"
    pipeline = Pipeline(
        "regression",
        'scores[0]["score"]',
        about_labels="The `score` of an answer is the {}, in the unit of that column.",
    )

    @classmethod
    def screen(cls, sample: Sequence[str]) -> Objection:
        def objection(cell: str) -> str | None:
            if values := number_readings(cell):
                too_large = max(map(abs, values.values())) > _LARGEST_VALUE
                return f"the label {cell.strip()!r:.40} is too large for a model's output" if too_large else None
            return objection_to_missing(cell) or f"the label {cell.strip()!r:.40} is not a number"

        return objection

    @classmethod
    def style_of(cls, column: LabelColumn) -> LabelStyle:
        if len(units := sorted({column.style.unit or "", *map(unit_of, column.counts)} - {""})) > 1:
            raise DataError(
                f"{column} and the other labels are in several units: {listing(units)}. Convert them to one."
            )
        unit, marks = "".join(units), decimal_marks(column.counts)
        # Beside a whole 576, or as an amount of money, 3.824 may well be in the thousands.
        may_be_thousands = unit not in ("", "%") or any(re.fullmatch(r"\D*\d{3,}\D*", cell) for cell in column.counts)
        return column.style.filled(
            unlabelled=[*unlabelled_marks(column), *_far_off_nines(column.counts)],
            unit=unit or None,
            decimal_mark=marks.pop() if len(marks) == 1 else None,
            may_be_thousands=may_be_thousands,
        )

    @classmethod
    def settle(cls, column: LabelColumn) -> Mapping[str, str]:
        marks = decimal_marks(column.counts) | set(column.style.decimal_mark or "")
        return {cell: repr(_value(cell, marks, column)) for cell in column.counts}

    @classmethod
    def from_labels(cls, column: LabelColumn) -> "Regression":
        return cls([column.name])

    def stored_style(self, config: Mapping[str, Any]) -> LabelStyle:
        return super().stored_style(config).filled(may_be_thousands=abs(self.mean) + self.deviation >= 100)

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        return np.array([float(label) for label in labels])

    def require_learnable(self, targets: np.ndarray, column: LabelColumn) -> None:
        if np.ptp(targets) == 0:
            raise DataError(f"{column} is {targets[0]:g} in every row. Name another one with data.label_column=NAME.")
        squares = (targets - targets.mean()) ** 2
        extreme = targets[squares.argmax()]
        if len(targets) >= 50 and squares[targets == extreme].sum() > 0.9 * squares.sum() and len(set(targets)) > 2:
            warnings.warn(
                f"{column} has the value '{extreme:g}', which is so far from the others that it decides the loss and "
                "the scores. If it marks a missing value or is a slip, leave that cell blank.",
                FineTuneWarning,
                stacklevel=2,
            )

    def strata(self, targets: np.ndarray) -> np.ndarray:
        count = min(_MOST_STRATA, len(targets) // _FEWEST_ROWS_PER_STRATUM)
        return np.searchsorted(np.quantile(targets, np.arange(1, count) / max(count, 1)), targets)

    def fitted(self, training_targets: np.ndarray) -> "Regression":
        return replace(self, mean=float(training_targets.mean()), deviation=float(training_targets.std()) or 1.0)

    def loss_targets(self, targets: np.ndarray) -> np.ndarray:
        return ((targets - self.mean) / self.deviation).astype(np.float32)

    def row_losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        return (outputs.reshape(targets.shape) - targets).square()

    @property
    def output_scale(self) -> tuple[float, float]:
        return self.deviation, self.mean

    def estimates(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.reshape(len(outputs))

    def answer(self, estimate: float, row: Any) -> Prediction:
        return Prediction(float(estimate), None)

    def agree(self, estimate: float, other: float, row: Any) -> bool:
        return bool(abs(estimate - other) <= _SAME_NUMBER * self.deviation)

    def as_cell(self, label: float) -> str:
        # The digits that the model's own float32 has, and no exponent.
        return np.format_float_positional(np.float32(label), trim="-")

    def doubts(self, targets: np.ndarray, estimates: np.ndarray) -> np.ndarray:
        errors = np.abs(estimates - targets)
        usual = max(_USUAL_ERRORS * float(np.median(errors)), _SAME_NUMBER * self.deviation)
        return 1 - (usual / errors.clip(usual)) ** 2

    def probabilities(self, estimates: Iterable[Any]) -> np.ndarray:
        raise ConfigError(_NO_PROBABILITIES)

    def probability_columns(self) -> list[str]:
        raise ConfigError(_NO_PROBABILITIES)

    def known_scores(self) -> Mapping[str, Score]:
        def standard_loss(targets: np.ndarray, estimates: np.ndarray) -> float:
            return (_rmse(targets, estimates) / self.deviation) ** 2

        return {
            "rmse": Score("RMSE", _rmse, higher_is_better=False),
            "mae": Score("MAE", _mae, higher_is_better=False),
            "pearson": Score("Pearson", _pearson),
            "spearman": Score("Spearman", _spearman),
            "loss": Score("loss", standard_loss, higher_is_better=False),
        }

    def constant_estimates(self, training_targets: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.full(len(targets), self.mean)

    def linear_head(self, vectors: np.ndarray, targets: np.ndarray, how: Fitting) -> LinearHead:
        scores = self.loss_targets(targets).reshape(len(targets), -1)
        return fit_head(squared_loss, vectors, scores, scores.mean(0, dtype=float), how)

    def linear_models(self, features: Any, targets: np.ndarray, settings: Sequence[Any]) -> Iterator[Estimator]:
        from sklearn.linear_model import Ridge

        return (Ridge(alpha=1 / strength).fit(features, targets).predict for strength in strengths(settings))

    def facts(self, targets: np.ndarray) -> dict[str, Any]:
        return {"numbers": {"least": targets.min(), "median": np.median(targets), "most": targets.max()}}

    def describe(self, targets: np.ndarray) -> str:
        return f"Numbers from {targets.min():,.10g} to {targets.max():,.10g}."

    def sections(self, tested: Tested) -> Sections:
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


def _far_off_nines(cells: Collection[str]) -> list[str]:
    """Such as 9999 among ages, by which statistics programs mark a missing value."""
    nines = {cell for cell in cells if re.fullmatch(r"-?9{3,}(\.0+)?", cell.strip())}
    others = (abs(value) for cell in cells if cell not in nines for value in number_readings(cell).values())
    largest = max(others, default=math.inf) if nines else math.inf
    return sorted(cell.strip() for cell in nines if abs(float(cell)) > 5 * largest)


def _value(cell: str, marks: set[str], column: LabelColumn) -> float:
    """`marks` are the decimal marks that the training file and this one prove."""
    values = number_readings(cell)
    if len(set(values.values())) == 1:
        return next(iter(values.values()))
    if len(marks) == 1:
        return values[next(iter(marks))]
    if "." in cell and column.style.decimal_mark is None and not column.style.may_be_thousands:
        return values["."]
    raise DataError(
        f"{column} has the number {cell.strip()!r}, which can be {values['.']:g} or {values[',']:g}.\n"
        "Save the column with a decimal point, and with nothing between the thousands."
    )


def _rmse(targets: np.ndarray, estimates: np.ndarray) -> float:
    return float(np.sqrt(np.mean((estimates - targets) ** 2)))


def _mae(targets: np.ndarray, estimates: np.ndarray) -> float:
    return float(np.abs(estimates - targets).mean())


def _pearson(targets: np.ndarray, estimates: np.ndarray) -> float | None:
    return float(np.corrcoef(targets, estimates)[0, 1]) if np.ptp(targets) and np.ptp(estimates) else None


def _spearman(targets: np.ndarray, estimates: np.ndarray) -> float | None:
    return _pearson(_ranks(targets), _ranks(estimates))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - counts / 2)[places]


def _bands(targets: np.ndarray, errors: np.ndarray) -> Markup:
    """Models tend to answer too near the middle, which shows as a mean error of either sign at the two ends."""
    bands = np.searchsorted(np.quantile(targets, np.arange(1, _BANDS) / _BANDS), targets)
    rows = []
    for inside in (bands == band for band in np.unique(bands)):
        span = f"{figure(targets[inside].min())} to {figure(targets[inside].max())}"
        rows.append([span, f"{inside.sum():,}", figure(errors[inside].mean()), figure(np.abs(errors[inside]).mean())])
    return table(["true values", "rows", "mean error", "MAE"], rows)
