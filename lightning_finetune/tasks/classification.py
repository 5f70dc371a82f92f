"""One class for each row."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_finetune.errors import ConfigError
from lightning_finetune.reading.cells import is_missing, is_number, normalize_label
from lightning_finetune.tasks import classes
from lightning_finetune.tasks.base import Estimator, Objection, Prediction, Task
from lightning_finetune.tasks.calibration import NO_CALIBRATION, Calibration, Learned, class_loss, fit_calibration
from lightning_finetune.tasks.class_sections import confused_pairs, confusion_matrix, threshold_tables
from lightning_finetune.tasks.labels import LabelColumn, LabelStyle, has_codes, in_order, one_spelling, unlabelled_marks
from lightning_finetune.tasks.linear import classifiers
from lightning_finetune.tasks.linear_heads import Fitting, LinearHead, fit_head
from lightning_finetune.tasks.scores import SMALLEST_PROBABILITY, Score, Tally, log_loss, softmax
from lightning_finetune.tasks.sections import (
    Pipeline,
    Sections,
    Tested,
    abstaining,
    counts_by_split,
    mistakes,
    per_label,
    reliability,
)
from lightning_finetune.wording import figure, listing

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Classification(Task):
    """A target is a class's place in `labels`, and an estimate the probability of each class."""

    score_names: Sequence[str] = ("macro_f1", "accuracy", "loss")
    # Where the classes are steps on a scale, such as stars, the number that each stands for.
    scale: list[float] | None = None
    # Where rare classes are favoured, a row gets the class whose probability is the highest multiple of its threshold.
    thresholds: list[float] | None = None

    name = "classification"
    meaning = "each value is a class of its own"
    takes_any_label = True
    pipeline = Pipeline(
        "single_label_classification",
        'max(scores, key=lambda each: each["score"] / model.model.config.thresholds[each["label"]])["label"]',
    )

    @classmethod
    def screen(cls, sample: Sequence[str]) -> Objection:
        counts = Counter(normalize_label(cell) for cell in sample if not is_missing(cell))
        are_numbers = sum(count for name, count in counts.items() if is_number(name)) > 0.8 * counts.total()
        are_codes = bool(counts) and all(name.isupper() and len(name) <= 4 for name in counts)

        def objection(cell: str) -> str | None:
            name = normalize_label(cell)
            if not name:
                return "the label is blank"
            if is_missing(name):
                # Among words, "none" or "-" can be a class, and so can "NA" beside "EU".
                can_be_class = name.lower() in ("none", "-", "?") or (name == "NA" and are_codes)
                if are_numbers or not can_be_class:
                    return f"the label {name!r} marks a missing value"
            if are_numbers and not is_number(name) and counts[name] < 3:
                return f"the label {name!r:.40} is not a number, as the others are"
            return None

        return objection

    @classmethod
    def style_of(cls, column: LabelColumn) -> LabelStyle:
        return column.style.filled(unlabelled=unlabelled_marks(column, are_classes=True), has_codes=has_codes(column))

    @classmethod
    def settle(cls, column: LabelColumn) -> Mapping[str, str]:
        return one_spelling(column)

    @classmethod
    def names_of(cls, labels: Iterable[str]) -> list[str]:
        return in_order(labels)

    @classmethod
    def from_labels(cls, column: LabelColumn) -> "Classification":
        labels = cls.names_of(column.counts)
        if scale := classes.scale_of(labels, column.name):
            return cls(labels, ("macro_f1", "accuracy", "mae", "loss"), scale)
        return cls(labels)

    def stored_style(self, config: Mapping[str, Any]) -> LabelStyle:
        return super().stored_style(config).filled(names=self.labels)

    def with_names(self, names: Sequence[str]) -> "Classification":
        scale = self.scale and [*self.scale, *map(classes.step_of, names)]
        thresholds = self.thresholds and [*self.thresholds, *[1.0] * len(names)]
        return replace(self, labels=[*self.labels, *names], scale=scale, thresholds=thresholds)

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        id_of_label = {label: index for index, label in enumerate(self.labels)}
        return np.array([id_of_label[label] for label in labels], dtype=np.int64)

    def counts(self, targets: np.ndarray) -> np.ndarray:
        return np.bincount(targets, minlength=len(self.labels))

    def require_learnable(self, targets: np.ndarray, column: LabelColumn) -> None:
        classes.require_classes(self.labels, self.counts(targets), str(column))

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return targets

    def check_splits(self, targets: Mapping[str, np.ndarray]) -> None:
        classes.check_coverage(self.labels, {split: self.counts(each) for split, each in targets.items()})

    def row_weights(self, targets: np.ndarray, training_rows: np.ndarray, weighting: str) -> np.ndarray:
        return classes.class_weights(self.counts(targets[training_rows]), weighting)[targets]

    def weights_of_labels(self, targets: np.ndarray, row_weights: np.ndarray) -> list[float]:
        weights = np.ones(len(self.labels))  # A class with no row counts as 1.
        weights[targets] = row_weights
        return weights.tolist()

    def row_losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn.functional import cross_entropy

        return cross_entropy(outputs, targets, reduction="none")

    @property
    def is_binary(self) -> bool:
        return len(self.labels) == 2

    def estimates(self, outputs: np.ndarray) -> np.ndarray:
        return softmax(outputs)

    def calibrated(
        self, targets: np.ndarray, outputs: np.ndarray, learned: Learned
    ) -> tuple["Classification", Calibration]:
        if type(self).estimates is not Classification.estimates:
            return self, NO_CALIBRATION
        calibration = fit_calibration(class_loss, outputs, targets, self._usual(learned.training_targets), learned)
        if learned.weights is None:
            return self.without_choices(), calibration
        # With these, each row gets the answer that the weighted loss has taught.
        favour = calibration.offsets or -np.log(learned.weights)
        return replace(self, thresholds=softmax(np.array(favour)).clip(SMALLEST_PROBABILITY).tolist()), calibration

    def _usual(self, training_targets: np.ndarray) -> np.ndarray:
        logits = np.log(self.counts(training_targets) + 0.5)
        return logits - logits.mean()

    def without_choices(self) -> "Classification":
        return replace(self, thresholds=None)

    def decisions(self, estimates: np.ndarray) -> np.ndarray:
        return (estimates / self.thresholds if self.thresholds else estimates).argmax(-1)

    def answer(self, estimate: np.ndarray, row: Any) -> Prediction:
        chosen = int(self.decisions(estimate))
        return Prediction(self.labels[chosen], float(estimate[chosen]))

    def sureness(self, estimates: np.ndarray, understood: Callable[[int], Any]) -> np.ndarray:
        """The answer's probability beside a typical other class, which for two classes is the confidence.

        A row between two classes has a low confidence too, but only one that fits none has a small lead over all.
        """
        logs = np.log(np.maximum(estimates, SMALLEST_PROBABILITY, dtype=np.float64))
        chosen = logs[np.arange(len(logs)), self.decisions(estimates)]
        others = (logs.sum(1) - chosen) / max(1, logs.shape[1] - 1)
        return np.asarray(1 / (1 + np.exp(others - chosen)))

    def doubts(self, targets: np.ndarray, estimates: np.ndarray) -> np.ndarray:
        is_contradicted = (self.decisions(estimates) != targets) & (estimates.argmax(1) != targets)
        return (1 - estimates[np.arange(len(targets)), targets].astype(np.float64)) * is_contradicted

    def tally(self, targets: np.ndarray, estimates: np.ndarray) -> Tally:
        return self.tally_of_answers(targets, self.decisions(estimates))

    def tally_of_answers(self, targets: np.ndarray, predicted: np.ndarray) -> Tally:
        return Tally(self.counts(targets[predicted == targets]), self.counts(predicted), self.counts(targets))

    def distances(self, targets: np.ndarray, estimates: np.ndarray) -> np.ndarray:
        """How far each answer is from the truth, on the scale. A class that is not on it is as far as can be."""
        scale = np.array(self.scale)
        return np.fmin(np.abs(scale[self.decisions(estimates)] - scale[targets]), np.nanmax(scale) - np.nanmin(scale))

    def known_scores(self) -> Mapping[str, Score]:
        scores = {
            "accuracy": Score("accuracy", lambda truth, estimates: float(np.mean(self.decisions(estimates) == truth))),
            "macro_f1": Score("macro-F1", lambda *pair: self.tally(*pair).macro_f1()),
            "auc": Score("AUC", _auc),
            "loss": Score("log loss", log_loss, higher_is_better=False),
        }
        if self.scale:
            scores["mae"] = Score("MAE", lambda *pair: float(self.distances(*pair).mean()), higher_is_better=False)
        return scores

    def complaint(self, estimates: np.ndarray) -> str | None:
        predicted = np.unique(self.decisions(estimates))
        # The AUC scores a ranking, which can be good while every probability stays below a half.
        if len(predicted) > 1 or self.score_names[0] == "auc":
            return None
        return f"The model predicts only one class, {self.labels[predicted[0]]!r}, for every test row."

    def constant_estimates(self, training_targets: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.tile(self.counts(training_targets) / len(training_targets), (len(targets), 1))

    def linear_head(self, vectors: np.ndarray, targets: np.ndarray, how: Fitting) -> LinearHead:
        return fit_head(class_loss, vectors, targets, self._usual(targets), how)

    def softening(self, targets: np.ndarray, outputs: np.ndarray) -> float:
        """A head fits a few rows so well that the encoder would get next to no gradient from them."""
        lead, most = outputs[np.arange(len(targets)), targets].mean() - outputs.mean(), np.log(len(self.labels))
        return float(most / max(lead, most))

    def shrunk(self, head: LinearHead, factor: float, usual: np.ndarray) -> LinearHead:
        return head.calibrated(Calibration(factor))

    def levels(self, outputs: np.ndarray) -> np.ndarray:
        return np.asarray(np.logaddexp.reduce(outputs, axis=1))

    def linear_models(self, features: Any, targets: np.ndarray, settings: Sequence[Any]) -> Iterator[Estimator]:
        return classifiers(features, targets, len(self.labels), settings)

    def pipeline_config(self) -> dict[str, Any]:
        return {"thresholds": dict(zip(self.labels, self.thresholds or [1.0] * len(self.labels), strict=True))}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "Classification":
        task = super().from_config(config)
        if (given := task.thresholds) is not None and not (
            np.shape(given) == (len(task.labels),) and all(type(each) in (int, float) and each > 0 for each in given)
        ):
            raise ConfigError("thresholds in the model folder's config.json must have a number above 0 for each class.")
        return task

    def facts(self, targets: np.ndarray) -> dict[str, Any]:
        return {"classes": dict(zip(self.labels, self.counts(targets).tolist(), strict=True))}

    def describe(self, targets: np.ndarray) -> str:
        return f"Classes: {listing(self.labels)}.{classes.hint_at_regression(self.labels)}"

    def sections(self, tested: Tested) -> Sections:
        labels, targets, estimates = self.labels, tested.targets, tested.estimates
        answered, counts = self.decisions(estimates), counts_by_split("rows", tested, self.counts)
        confidences = estimates[np.arange(len(answered)), answered]
        if self.is_binary:
            diagram = reliability(f"{labels[1]!r:.40}", "rows", estimates[:, 1], targets == 1)
        else:
            diagram = reliability("the answer", "rows", confidences, answered == targets)
        distances = self.distances(targets, estimates) if self.scale else np.zeros(len(answered))
        order = np.lexsort((-confidences, -distances))

        def cells(at: int) -> list[Any]:
            return [tested.shown(at), labels[targets[at]], labels[answered[at]], figure(confidences[at])]

        header, wrong = ["row", "label", "predicted", "confidence"], order[(answered != targets)[order]]
        worst = mistakes(header, wrong, cells, least_sure_first=order[::-1].tolist())
        has_two_sides = self.is_binary and np.ptp(targets)
        return {
            "Classes, the worst first": per_label("class", labels, self.tally(targets, estimates), counts),
            "Most confused pairs": confused_pairs(labels, tested, answered),
            "Confusion matrix": confusion_matrix(labels, targets, answered),
            "Mistakes that are furthest off" if self.scale else "Most confident mistakes": worst,
            "Abstaining": abstaining("accuracy", self.sureness(estimates, tested.understood), answered == targets),
            "Probabilities": diagram,
            "Choosing a threshold": threshold_tables(labels, tested, _auc(targets, estimates)) if has_two_sides else [],
        }


def _auc(targets: np.ndarray, estimates: np.ndarray) -> float | None:
    """For a model of two classes. A row of a class that it does not know counts as wrongly ranked."""
    no, yes = np.sort(estimates[targets == 0, 1]), estimates[targets == 1, 1]
    if not (len(no) and len(yes)) or estimates[:, 2:].any():
        return None
    ranks = np.searchsorted(no, yes, "left") + np.searchsorted(no, yes, "right")
    return float(ranks.mean() / (2 * len(no)) * np.mean(targets < 2))
