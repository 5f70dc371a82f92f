"""Validation rows that the model has been trained on."""

from collections import Counter
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.audit.checks.row_log import RowLog, chance_of_a_repeat, counts_of, has_second_pass, inputs_in

_NEARLY_ALL = 0.9
_LEAST_ROWS = 4
_LEAST_SHARE = 0.02
_MOST_CHANCE = 0.05  # in data with more repeats, meeting a row again tells nothing
_LEAST_MEASURES = 4


class ValidationLeak(Check):
    """Compares the first validation with the training before it.

    It waits until all training rows have come, or the run ends with a validation. Before that, a sample of the training
    set that is scored on purpose looks like a validation set of which some rows were trained on.
    """

    name = "validation-leak"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._trained, self._first, self._second = RowLog(), RowLog(), RowLog()
        self._batches_before = self._validations = self._updates = 0
        self._is_validating = self._is_settled = self._are_measured = self._has_backward = False

    def before_batch(self, batch: Any, stage: str) -> None:
        if self._is_settled:
            return
        if stage == "training":
            if self._is_validating and self._validations > 1 and self._validations.bit_count() == 1:
                self._judge(is_over=False)
            self._is_validating = False
            if not (self._trained or self._updates):
                self._are_measured = any(map(_are_measured, inputs_in(batch)))
            self._trained.add(batch, self._updates)
        elif stage == "validation" and self._trained:
            self._validations += not self._is_validating
            self._is_validating = True
            self._batches_before = self._batches_before or len(self._trained)
            if self._validations <= 2:
                (self._first if self._validations == 1 else self._second).add(batch)

    def before_backward(self, loss: Tensor) -> None:
        # A model that is called several times for a loss gets parts of rows, such as passages that queries share.
        if not self._has_backward and len(self._trained) > 1:
            self._settle()
        self._has_backward = True

    def after_update(self, optimizer: Optimizer) -> None:
        self._updates += 1

    def after_training(self) -> None:
        if not self._is_settled:
            self._judge(is_over=self._is_validating and not self._trained.is_full)

    def _judge(self, *, is_over: bool) -> None:
        evaluated = counts_of(self._first.read())
        again = evaluated.keys() & counts_of(self._second.read())
        # Calls without gradients on ever new rows are a teacher's, or an agent's.
        if not evaluated or (self._validations > 1 and len(again) < _NEARLY_ALL * len(evaluated)):
            self._settle()
            return
        trained = counts_of(self._trained.read())
        latest = next(filter(None, reversed(self._trained.read())))
        has_begun_anew = len(latest) >= _LEAST_ROWS and all(trained[row] > 1 for row in latest)
        if not (is_over or has_begun_anew or has_second_pass(trained)):
            if self._trained.is_full:
                self._settle()
            return
        leaked = self._leaked_rows(trained, evaluated)
        self._settle()
        if leaked:
            self.warn(
                f"{leaked} of the {len(evaluated)} validation rows were trained on, so the validation scores are too "
                "good.\nSplit the data before rows are copied or oversampled, and train on the training part alone."
            )

    def _leaked_rows(self, trained: Counter[int], evaluated: Counter[int]) -> int:
        before = counts_of(self._trained.read()[: self._batches_before])
        chance = 0 if self._are_measured else max(chance_of_a_repeat(before), 1 - len(evaluated) / evaluated.total())
        scores_the_training_set = len(trained.keys() & evaluated) >= _NEARLY_ALL * len(trained)
        if scores_the_training_set or chance > _MOST_CHANCE:
            return 0
        batches = [set(batch) for batch in self._first.read()]
        # Beside batches with new rows, those with none are a sample of the training set.
        telling = [batch for batch in batches if len(batch & trained.keys()) < _NEARLY_ALL * len(batch)]
        if not telling and self._validations > 1 and len(batches) > 1:
            training_batches = set(map(frozenset, self._trained.read()))
            telling = [batch for batch in batches if frozenset(batch) not in training_batches]
        by_chance = (_LEAST_SHARE + 3 * chance + 3 / len(before)) * sum(map(len, telling))
        is_leak = sum(len(batch & before.keys()) for batch in telling) >= max(_LEAST_ROWS, by_chance)
        return len(evaluated.keys() & before) if is_leak else 0

    def _settle(self) -> None:
        self._is_settled = True
        self._trained = self._first = self._second = RowLog()


def _are_measured(rows: Tensor) -> bool:
    """Whether several columns hold numbers so fine that two equal rows are copies, as after oversampling."""
    if not rows.is_floating_point() or len(rows) < 2 * _LEAST_ROWS:
        return False
    columns = rows.detach()[:64].reshape(min(len(rows), 64), -1)[:, :1024].float().sort(0).values
    changes = (columns[1:] != columns[:-1]).float().mean(0)
    return int((changes > 0.7).sum()) >= _LEAST_MEASURES
