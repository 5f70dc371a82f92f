"""Gradients that are not zeroed between two steps of their optimizer."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.autograd.norms import local_values
from lightning_finetune.autograd.parameters import optimized_parameters, some_of

_STEPS_TO_CHECK = 2


class NeverZeroed(Check):
    name = "never-zeroed"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._steps: Counter[int] = Counter()
        self._applied = WeakIdKeyDictionary()  # gradient -> whether a backward pass has begun with it still there

    def wants_to_watch(self, stage: str) -> bool:
        """Only a watched step shows the backward pass of a plain loop."""
        return stage == "training" and not self.loop.is_lightning and not all(self._applied.values())

    def after_update(self, optimizer: Optimizer) -> None:
        self._steps[id(optimizer)] += 1
        if self._steps[id(optimizer)] <= _STEPS_TO_CHECK and len(self._steps) <= 8:
            self._applied.update(dict.fromkeys(_gradients(optimizer), False))

    def before_backward(self, loss: Tensor) -> None:
        held = {id(weight.grad) for weight in self.model.parameters()} if self._applied else set()
        for gradient in list(self._applied):
            if id(gradient) in held and local_values(gradient).any():
                self._applied[gradient] = True
            else:
                del self._applied[gradient]

    def before_update(self, optimizer: Optimizer) -> None:
        if not self._applied:
            return
        weights = [weight for weight in optimized_parameters(optimizer) if weight.grad is not None]
        stale = [weight for weight in weights if self._applied.pop(weight.grad, False)]
        if stale := [weight for weight in stale if local_values(weight.grad).any()]:
            fix = "Call optimizer.zero_grad() before each backward pass, or after each step."
            if not self.loop.is_manual:
                fix = "Let optimizer_zero_grad call optimizer.zero_grad(). To accumulate, set accumulate_grad_batches."
            self.warn(
                f"The gradients of {some_of(self.names_of(stale))} were not zeroed between two steps of "
                f"{type(optimizer).__name__}, so each step applies all earlier gradients again.\n{fix}"
            )


def _gradients(optimizer: Optimizer) -> list[Tensor]:
    gradients = (weight.grad for weight in optimized_parameters(optimizer))
    return [gradient for gradient in gradients if gradient is not None and gradient.layout == torch.strided]
