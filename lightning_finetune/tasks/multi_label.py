"""Any number of labels for each row, none included."""

import json
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_finetune.errors import ConfigError, DataError, FineTuneWarning
from lightning_finetune.old_runs import old_run
from lightning_finetune.reading import lists
from lightning_finetune.reading.cells import is_missing, is_number, normalize_label
from lightning_finetune.tasks import classes
from lightning_finetune.tasks.base import Estimator, Objection, Prediction, Task
from lightning_finetune.tasks.calibration import NO_CALIBRATION, Calibration, Learned, fit_calibration, label_loss
from lightning_finetune.tasks.labels import (
    NO,
    YES,
    LabelColumn,
    LabelStyle,
    flag_of,
    has_codes,
    in_order,
    knows,
    one_spelling,
    unlabelled_marks,
)
from lightning_finetune.tasks.linear import classifiers_per_label
from lightning_finetune.tasks.linear_heads import Fitting, LinearHead, fit_head
from lightning_finetune.tasks.scores import SMALLEST_PROBABILITY, Score, Tally
from lightning_finetune.tasks.sections import (
    Pipeline,
    Sections,
    Tested,
    abstaining,
    counts_by_split,
    mistakes,
    note,
    per_label,
    reliability,
)
from lightning_finetune.wording import listing

if TYPE_CHECKING:
    from torch import Tensor

# The target of a label that nobody has judged for the row.
UNJUDGED = -1
_PARTLY_JUDGED = '{"unjudged": '
_NO_LABEL = ("", "-", "none")
# Nearest to a half first, so that a tie goes to the most usual threshold.
_THRESHOLDS = sorted((step / 50 for step in range(1, 50)), key=lambda threshold: abs(threshold - 0.5))
# A label that fewer validation rows have takes the threshold that is best for all labels together.
_FEWEST_ROWS_FOR_OWN_THRESHOLD = 50


@dataclass(frozen=True)
class MultiLabel(Task):
    """A target says for each label whether the row has it, and an estimate how probable that is.

    Targets are bool, or 1, 0 and UNJUDGED where the file has cells that nobody has judged.
    """

    score_names: Sequence[str] = ("micro_f1", "macro_f1", "loss")
    # A row gets each label whose probability is at least its threshold.
    thresholds: list[float] = field(default_factory=list)

    name = "multi_label"
    meaning = "a row has any number of labels"
    enough_steps = 900
    pipeline = Pipeline(
        "multi_label_classification",
        '[each["label"] for each in scores if each["score"] >= model.model.config.thresholds[each["label"]]]',
        activation="torch.nn.modules.activation.Sigmoid",
    )

    @classmethod
    def screen(cls, sample: Sequence[str]) -> Objection:
        def objection(cell: str) -> str | None:
            cell = cell.strip()
            if is_missing(cell) and cell.lower() not in _NO_LABEL:
                return f"the label {cell!r} marks a missing value"
            is_broken = cell.startswith(("[", "{")) and cell[-1] not in "]}" and "]" not in cell
            if is_broken or (lists.is_enclosed(cell) and lists.items_of(cell) is None):
                return f"the labels {cell!r:.40} are not a plain list of names"
            return None

        return objection

    @classmethod
    def style_of(cls, column: LabelColumn) -> LabelStyle:
        style = column.style
        if style.names is None:
            style = style.filled(separator=lists.separator_of(column.counts))
        else:
            style = replace(style, separator=lists.separator_between(column.counts, knows(style), style.separator))
        names = column.mapped(lambda cell: cls.parts(cell, style))
        return style.filled(unlabelled=unlabelled_marks(names), has_codes=has_codes(names))

    @classmethod
    def parts(cls, cell: str, style: LabelStyle) -> list[str]:
        items = _items(cell, style.separator)
        return [] if _are_vectors([items]) else items

    @classmethod
    def settle(cls, column: LabelColumn) -> Mapping[str, str]:
        rows = _rows_of(column)
        usual = one_spelling(column.mapped(lambda cell: {name: None for names in rows[cell] for name in names}))
        return {cell: label_of(*([usual[name] for name in names] for names in row)) for cell, row in rows.items()}

    @classmethod
    def names_of(cls, labels: Iterable[str]) -> list[str]:
        return in_order(name for label in labels for name in _row_of(label)[0])

    @classmethod
    def from_labels(cls, column: LabelColumn) -> "MultiLabel":
        labels = cls.names_of(column.counts)
        return cls(labels, thresholds=[0.5] * len(labels))

    def stored_style(self, config: Mapping[str, Any]) -> LabelStyle:
        return super().stored_style(config).filled(names=self.labels)

    def with_names(self, names: Sequence[str]) -> "MultiLabel":
        return replace(self, labels=[*self.labels, *names], thresholds=[*self.thresholds, *[1.0] * len(names)])

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        id_of_label = {label: index for index, label in enumerate(self.labels)}
        targets = np.zeros((len(labels), len(self.labels)), dtype=np.int8)
        for target, (names, unjudged) in zip(targets, map(_row_of, labels), strict=True):
            target[[id_of_label[name] for name in unjudged if name in id_of_label]] = UNJUDGED
            target[[id_of_label[name] for name in names]] = 1
        return targets if (targets == UNJUDGED).any() else targets.view(bool)

    def counts(self, targets: np.ndarray) -> np.ndarray:
        return (targets == 1).sum(0)

    def require_learnable(self, targets: np.ndarray, column: LabelColumn) -> None:
        counts = self.counts(targets)
        if not counts[(targets == 0).any(0)].any():
            raise DataError(f"{column} gives every row the same labels. Name another one with data.label_column=NAME.")
        if len(counts) > 50 and counts.max() < 3:
            raise DataError(
                f"{column} has {len(counts):,} labels, and hardly any occurs twice ({listing(self.labels, 3)}).\n"
                "Name a column of labels that recur: data.label_column=NAME."
            )
        if ((targets == 1).sum(1) == 1).all():
            warnings.warn(
                f"{column} has one label in every row, such as {listing(self.labels, 3)}. If those are several, put "
                "| between them. If not, data.task=classification fits better.",
                FineTuneWarning,
                stacklevel=2,
            )

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return classes.rarest_of_each_row(targets == 1)

    def check_splits(self, targets: Mapping[str, np.ndarray]) -> None:
        classes.check_coverage(self.labels, {split: self.counts(each) for split, each in targets.items()})

    def first_outputs(self, training_targets: np.ndarray) -> np.ndarray:
        return np.log((self.counts(training_targets) + 1) / ((training_targets == 0).sum(0) + 1))

    def loss_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets.astype(np.float32)

    def row_losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        is_judged = targets != UNJUDGED
        losses = binary_cross_entropy_with_logits(outputs, targets.clamp(min=0), reduction="none")
        return (losses * is_judged).sum(dim=1) / is_judged.sum(dim=1).clamp(min=1)

    def estimates(self, outputs: np.ndarray) -> np.ndarray:
        return 0.5 + 0.5 * np.tanh(outputs / 2)  # The sigmoid, in a form that cannot overflow.

    def calibrated(
        self, targets: np.ndarray, outputs: np.ndarray, learned: Learned
    ) -> tuple["MultiLabel", Calibration]:
        if type(self).estimates is not MultiLabel.estimates:
            return self, NO_CALIBRATION
        usual = self.first_outputs(learned.training_targets)
        return self, fit_calibration(label_loss, outputs, targets.astype(float), usual, learned)

    def choices(self, targets: np.ndarray, estimates: np.ndarray) -> dict[str, Any]:
        tallies = [_tally(targets, estimates >= threshold) for threshold in _THRESHOLDS]
        for_all = np.argmax([tally.micro_f1() or 0 for tally in tallies])
        for_each = np.nan_to_num([tally.f1() for tally in tallies]).argmax(0)
        chosen = np.where(self.counts(targets) >= _FEWEST_ROWS_FOR_OWN_THRESHOLD, for_each, for_all)
        return {"thresholds": [_THRESHOLDS[index] for index in chosen]}

    def decisions(self, estimates: np.ndarray) -> np.ndarray:
        return estimates >= np.array(self.thresholds)

    def names_in(self, decisions: np.ndarray) -> list[str]:
        return list(compress(self.labels, decisions))

    def answer(self, estimate: np.ndarray, row: Any) -> Prediction:
        decisions = self.decisions(estimate)
        return Prediction(self.names_in(decisions), float(np.where(decisions, estimate, 1 - estimate).min()))

    def label_cell(self, label: str, target: np.ndarray, row: Any) -> str:
        return self.as_cell(self.names_in(target == 1))

    def doubts(self, targets: np.ndarray, estimates: np.ndarray) -> np.ndarray:
        is_wrong = (self.decisions(estimates) != (targets == 1)) & (targets != UNJUDGED)
        return (np.abs(estimates - (targets == 1)) * is_wrong).max(1)

    def tally(self, targets: np.ndarray, estimates: np.ndarray) -> Tally:
        return _tally(targets, self.decisions(estimates))

    def known_scores(self) -> Mapping[str, Score]:
        return {
            "micro_f1": Score("micro-F1", lambda *pair: self.tally(*pair).micro_f1()),
            "macro_f1": Score("macro-F1", lambda *pair: self.tally(*pair).macro_f1()),
            "loss": Score("log loss", _log_loss, higher_is_better=False),
        }

    def complaint(self, estimates: np.ndarray) -> str | None:
        decisions = self.decisions(estimates)
        if not (decisions == decisions[0]).all():
            return None
        return f"The model gives every test row the same labels: {listing(self.names_in(decisions[0])) or 'none'}."

    def constant_estimates(self, training_targets: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.tile(self.counts(training_targets) / (training_targets != UNJUDGED).sum(0).clip(1), (len(targets), 1))

    def linear_head(self, vectors: np.ndarray, targets: np.ndarray, how: Fitting) -> LinearHead:
        return fit_head(label_loss, vectors, targets.astype(float), self.first_outputs(targets), how)

    def linear_models(self, features: Any, targets: np.ndarray, settings: Sequence[Any]) -> Iterator[Estimator]:
        return classifiers_per_label(features, targets, settings)

    def facts(self, targets: np.ndarray) -> dict[str, Any]:
        return {
            "classes": dict(zip(self.labels, self.counts(targets).tolist(), strict=True)),
            "rows_with_no_label": int((~targets.any(1)).sum()),
            "cells_unjudged": int((targets == UNJUDGED).sum()),
        }

    def describe(self, targets: np.ndarray) -> str:
        per_row, unjudged = self.counts(targets).sum() / len(targets), (targets == UNJUDGED).sum()
        gaps = f" {unjudged:,} cells are blank or unjudged, and count as neither yes nor no." if unjudged else ""
        return f"Labels: {listing(self.labels)}. A row has {per_row:.1f} on average.{gaps}"

    def sections(self, tested: Tested) -> Sections:
        has_label, is_judged = tested.targets == 1, tested.targets != UNJUDGED
        decisions = self.decisions(tested.estimates) & is_judged
        is_wrong = (decisions != has_label).any(1)
        order = np.argsort(-(np.abs(tested.estimates - has_label) * is_judged).sum(1), kind="stable")
        columns = counts_by_split("rows", tested, self.counts)
        columns["threshold"] = [f"{threshold:.2f}" for threshold in self.thresholds]
        remark = (
            "A row gets each label whose probability reaches its threshold. "
            f"In {1 - is_wrong.mean():.1%} of the test rows, all labels are right."
        )
        if not is_judged.all():
            remark += f" {np.sum(~is_judged):,} cells that nobody has judged are left out."

        def cells(at: int) -> list[Any]:
            names = (", ".join(self.names_in(each[at])) or "(none)" for each in (has_label, decisions))
            return [tested.shown(at), *names]

        return {
            "Labels, the worst first": [
                *per_label("label", self.labels, self.tally(tested.targets, tested.estimates), columns),
                note(remark),
            ],
            "Most confident mistakes": mistakes(
                ["row", "labels", "predicted"], order[is_wrong[order]], cells, least_sure_first=order.tolist()
            ),
            "Abstaining": abstaining(
                "share all right", self.confidences(tested.estimates, tested.understood), ~is_wrong
            ),
            "Probabilities": reliability("a label", "labels", tested.estimates[is_judged], tested.targets[is_judged]),
        }

    def pipeline_config(self) -> dict[str, Any]:
        return {"thresholds": dict(zip(self.labels, map(float, self.thresholds), strict=True))}

    def config(self) -> dict[str, Any]:
        # By this key, DJL and transformers apply a sigmoid to the logits.
        return {**super().config(), "problem_type": "multi_label_classification"}

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> "MultiLabel":
        task = super().from_config(config)
        if np.shape(task.thresholds) != (len(task.labels),):
            raise ConfigError("thresholds in the model folder's config.json must have a number for each label.")
        return task


def label_of(names: Iterable[str], unjudged: Sequence[str]) -> str:
    """The one form of a row that has these labels, and of which nobody has said whether it has those."""
    return json.dumps({"unjudged": in_order(unjudged), "labels": in_order(names)} if unjudged else in_order(names))


def _row_of(label: str) -> tuple[list[str], list[str]]:
    """Undoes `label_of`. A DataModule of the user's own may also give a single name."""
    if label.startswith(_PARTLY_JUDGED):
        row = json.loads(label)
        return row["labels"], row["unjudged"]
    items = lists.items_of(label)
    return [label] if items is None else items, []


def _items(cell: str, separator: str | None) -> list[str]:
    if (items := lists.items_of(cell)) is not None:
        return items
    return [] if cell.strip().lower() in _NO_LABEL else lists.parts_of(cell, separator)


def _rows_of(column: LabelColumn) -> dict[str, tuple[list[str], list[str]]]:
    """For each cell, the labels that it gives and those that it leaves unjudged."""
    if any(cell.startswith(_PARTLY_JUDGED) for cell in column.counts):
        return {cell: _row_of(cell) for cell in column.counts}
    is_known, style = knows(column.style), column.style
    rows = {cell: _items(cell, None if is_known(cell) else style.separator) for cell in column.counts}
    if old_run():
        rows = {cell: list(filter(str.strip, items)) for cell, items in rows.items()}
    if not _are_vectors(rows.values(), len(style.names or ())):
        if not style.names:
            _refuse_rows_of_numbers(list(rows.values()), column)
        return {cell: ([item for item in items if item.strip()], []) for cell, items in rows.items()}
    flags = {cell: list(map(flag_of, items)) for cell, items in rows.items()}
    writes_no = any(NO in row for row in flags.values())
    return {
        cell: (
            [str(place) for place, flag in enumerate(row) if flag == YES],
            [str(place) for place, flag in enumerate(row) if writes_no and flag not in (YES, NO)],
        )
        for cell, row in flags.items()
    }


def _refuse_rows_of_numbers(rows: list[list[str]], file: LabelColumn) -> None:
    """Such as `[0.1, 0.9]` or `[4, 2, 4]`, where each place has a meaning of its own."""
    rows = [[normalize_label(item) for item in row] for row in rows if row]
    if len(sizes := set(map(len, rows))) != 1 or sizes == {1} or not all(is_number(n) for row in rows for n in row):
        return
    if odd := next((row for row in rows if len(set(row)) < len(row) or not all(map(str.isdecimal, row))), None):
        raise DataError(
            f"{file} has {len(odd)} numbers in each row, such as {listing(odd, 3)}, and not names of labels.\n"
            "Save them as 0 and 1 for data.task=multi_label, or one of them in a column for data.task=regression."
        )


def _are_vectors(rows: Iterable[list[str]], known_labels: int = 0) -> bool:
    """Whether the rows are like `[0, 1, 1]`, with a place for each label."""
    rows = [row for row in rows if row]
    has_one_width = len({len(row) for row in rows}) == 1 and len(rows[0]) >= max(2, known_labels)
    return has_one_width and all(flag_of(item) is not None for row in rows for item in row)


def _tally(targets: np.ndarray, decisions: np.ndarray) -> Tally:
    has_label = targets == 1
    return Tally((has_label & decisions).sum(0), (decisions & (targets != UNJUDGED)).sum(0), has_label.sum(0))


def _log_loss(targets: np.ndarray, estimates: np.ndarray) -> float | None:
    of_the_truth = np.where(targets == 1, estimates, 1 - estimates)[targets != UNJUDGED]
    return float(-np.log(of_the_truth.clip(SMALLEST_PROBABILITY)).mean()) if of_the_truth.size else None
