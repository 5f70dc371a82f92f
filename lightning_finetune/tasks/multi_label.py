"""Any number of labels for each row, none included."""

import json
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from lightning_finetune.cells import is_missing, is_number, normalize_label
from lightning_finetune.errors import DataError, FineTuneWarning
from lightning_finetune.tasks import classes, lists
from lightning_finetune.tasks.base import Estimator, LabelColumn, Objection, Prediction, Task
from lightning_finetune.tasks.linear import classifiers_per_label
from lightning_finetune.tasks.scores import SMALLEST_PROBABILITY, Score, Tally
from lightning_finetune.tasks.spelling import in_order, one_spelling
from lightning_finetune.wording import listing

if TYPE_CHECKING:
    from torch import Tensor

_NO_LABEL = ("", "-", "none")
# Nearest to a half first, so that a tie goes to the most usual threshold.
_THRESHOLDS = sorted((step / 50 for step in range(1, 50)), key=lambda threshold: abs(threshold - 0.5))
# A label that fewer validation rows have takes the threshold that is best for all labels together.
_FEWEST_ROWS_FOR_OWN_THRESHOLD = 50


@dataclass(frozen=True)
class MultiLabel(Task):
    """A target says for each label whether the row has it, and an estimate how probable that is."""

    score_names: Sequence[str] = ("micro_f1", "macro_f1", "loss")
    # A row gets each label whose probability is at least its threshold.
    thresholds: list[float] = field(default_factory=list)

    name = "multi_label"
    enough_steps = 900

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
    def settle(cls, files: Sequence[LabelColumn]) -> Mapping[str, str]:
        names_of_cell = _names_of_cells([file.counts for file in files])
        _refuse_rows_of_numbers(list(names_of_cell.values()), files[0])
        single = [file._replace(counts=Counter()) for file in files]
        for file, names in zip(files, single, strict=True):
            for cell, count in file.counts.items():
                names.counts.update(dict.fromkeys(names_of_cell[cell], count))
        usual = one_spelling(single)
        return {cell: json.dumps(in_order(usual[name] for name in names)) for cell, names in names_of_cell.items()}

    @classmethod
    def from_labels(cls, column: LabelColumn) -> "MultiLabel":
        labels = in_order(name for label in column.counts for name in _names(label))
        return cls(labels, thresholds=[0.5] * len(labels))

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        id_of_label = {label: index for index, label in enumerate(self.labels)}
        targets = np.zeros((len(labels), len(self.labels)), dtype=bool)
        for target, label in zip(targets, labels, strict=True):
            target[[id_of_label[name] for name in _names(label)]] = True
        return targets

    def require_learnable(self, targets: np.ndarray, column: LabelColumn) -> None:
        counts = targets.sum(0)
        if (targets == targets[0]).all():
            raise DataError(f"{column} gives every row the same labels. Name another one with data.label_column=NAME.")
        if len(counts) > 50 and counts.max() < 3:
            raise DataError(
                f"{column} has {len(counts):,} labels, and hardly any occurs twice ({listing(self.labels, 3)}).\n"
                "Name a column of labels that recur: data.label_column=NAME."
            )
        if targets.sum(1).max() == 1 and targets.any(1).all():
            warnings.warn(
                f"{column} has one label in every row, such as {listing(self.labels, 3)}. If those are several, put "
                "| between them. If not, data.task=classification fits better.",
                FineTuneWarning,
                stacklevel=2,
            )

    def strata(self, targets: np.ndarray) -> np.ndarray:
        return classes.rarest_of_each_row(targets)

    def check_splits(self, targets: Mapping[str, np.ndarray]) -> None:
        classes.check_coverage(self.labels, {split: each.sum(0) for split, each in targets.items()})

    def first_outputs(self, training_targets: np.ndarray) -> np.ndarray:
        counts = training_targets.sum(0)
        return np.log((counts + 1) / (len(training_targets) - counts + 1))

    def loss_targets(self, targets: np.ndarray) -> np.ndarray:
        return targets.astype(np.float32)

    def row_losses(self, outputs: "Tensor", targets: "Tensor") -> "Tensor":
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(outputs, targets, reduction="none").mean(dim=1)

    def estimates(self, outputs: np.ndarray) -> np.ndarray:
        return 0.5 + 0.5 * np.tanh(outputs / 2)  # The sigmoid, in a form that cannot overflow.

    def choices(self, targets: np.ndarray, estimates: np.ndarray) -> dict[str, Any]:
        tallies = [_tally(targets, estimates >= threshold) for threshold in _THRESHOLDS]
        for_all = np.argmax([tally.micro_f1() or 0 for tally in tallies])
        for_each = np.nan_to_num([tally.f1() for tally in tallies]).argmax(0)
        chosen = np.where(targets.sum(0) >= _FEWEST_ROWS_FOR_OWN_THRESHOLD, for_each, for_all)
        return {"thresholds": [_THRESHOLDS[index] for index in chosen]}

    def decisions(self, estimates: np.ndarray) -> np.ndarray:
        return estimates >= np.array(self.thresholds)

    def names_in(self, decisions: np.ndarray) -> list[str]:
        return list(compress(self.labels, decisions))

    def answer(self, estimate: np.ndarray, row: Any) -> Prediction:
        decisions = self.decisions(estimate)
        return Prediction(self.names_in(decisions), float(np.where(decisions, estimate, 1 - estimate).min()))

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
        return np.tile(training_targets.mean(0), (len(targets), 1))

    def linear_models(self, features: Any, targets: np.ndarray, settings: Sequence[Any]) -> Iterator[Estimator]:
        return classifiers_per_label(features, targets, settings)

    def facts(self, targets: np.ndarray) -> dict[str, Any]:
        return {
            "classes": dict(zip(self.labels, targets.sum(0).tolist(), strict=True)),
            "rows_with_no_label": int((~targets.any(1)).sum()),
        }

    def describe(self, targets: np.ndarray) -> str:
        per_row = targets.sum() / len(targets)
        return f"Labels: {listing(self.labels)}. A row has {per_row:.1f} on average."

    def config(self) -> dict[str, Any]:
        # By this key, DJL and transformers apply a sigmoid to the logits.
        return {**super().config(), "problem_type": "multi_label_classification"}


def _names_of_cells(files: list[Counter[str]]) -> dict[str, list[str]]:
    usual = lists.separator_of(sum(files, Counter[str]()))
    separators: dict[str, str | None] = {}
    for counts in files:
        own = lists.separator_of(counts)
        separators |= dict.fromkeys(counts, own if own and lists.joins_labels(counts, own) else usual)
    names_of_cell = {}
    for cell, separator in separators.items():
        items = lists.items_of(cell)
        if items is None:
            items = [] if cell.strip().lower() in _NO_LABEL else lists.parts_of(cell, separator)
        names_of_cell[cell] = [item for item in items if item.strip()]
    if _are_vectors(list(names_of_cell.values())):
        return {cell: _places_of_ones(items) for cell, items in names_of_cell.items()}
    return names_of_cell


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


def _are_vectors(rows: list[list[str]]) -> bool:
    """Whether the rows are like `[0, 1, 1]`, with a place for each label."""
    rows = [[normalize_label(item) for item in row] for row in rows if row]
    is_binary = all(item in ("0", "1", "false", "true") for row in rows for item in row)
    return is_binary and len({len(row) for row in rows}) == 1 and len(rows[0]) > 1


def _places_of_ones(items: list[str]) -> list[str]:
    return [str(place) for place, item in enumerate(items) if normalize_label(item) in ("1", "true")]


def _names(label: str) -> list[str]:
    items = lists.items_of(label)
    return [label] if items is None else items


def _tally(targets: np.ndarray, decisions: np.ndarray) -> Tally:
    return Tally((targets & decisions).sum(0), decisions.sum(0), targets.sum(0))


def _log_loss(targets: np.ndarray, estimates: np.ndarray) -> float:
    return float(-np.log(np.where(targets, estimates, 1 - estimates).clip(SMALLEST_PROBABILITY)).mean())
