"""A loss whose labels are all masked."""

from typing import Any

from torch import Tensor

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.audit.checks.tokens import class_labels, ignored_label
from lightning_finetune.autograd.watching import Call
from lightning_finetune.errors import DataError
from lightning_finetune.introspect.sites import Site

# A few batches may lack labels by chance, and more where the longest texts come first and lose their answers.
_BATCHES_IN_A_RUN = 2
_BATCHES_TO_WARN = 8
_BATCHES_TO_STOP = 100


class NoLabels(Check):
    """Watches from the start, until the first loss that is neither 0 nor NaN."""

    name = "no-labels"

    _is_settled = False
    _batches = 0
    _masked: tuple[Site, int] | None = None

    def wants_to_watch(self, stage: str) -> bool:
        return stage == "training" and self._masked is not None and not self._is_settled

    def after_call(self, call: Call, result: Any) -> None:
        if not self._is_settled and (labels := class_labels(call)) is not None and result.requires_grad:
            self._is_settled = bool((labels != ignored_label(call)).any())
            self._masked = call.site(), ignored_label(call)

    def before_backward(self, loss: Tensor) -> None:
        self._is_settled = self._is_settled or self._masked is None or bool(loss.detach().nan_to_num().any())
        self._batches += not self._is_settled
        if self._batches == _BATCHES_TO_WARN:
            self.warn(*self._finding())
        if self._batches == _BATCHES_TO_STOP and not self._is_settled:
            self._is_settled = True
            self.stop(*self._finding(), error=DataError)

    def after_training(self) -> None:
        if self._batches >= _BATCHES_IN_A_RUN and not self._is_settled:
            self.warn(*self._finding())

    def _finding(self) -> tuple[str, Site]:
        assert self._masked is not None
        site, label = self._masked
        return (
            f"Every label of the first {self._batches} batches is masked with {label}, the ignore_index of the loss"
            f"{site.at}, so nothing is learned.\nLook at the code that masks the prompt or the padding, and at whether "
            "truncation cuts off the answers."
        ), site
