"""Manual optimization that computes gradients, and then drops them or never steps, or that computes none."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.audit.checks.updates.loss_scaler import unscaling_scaler
from lightning_finetune.autograd.parameters import optimized_parameters
from lightning_finetune.autograd.watching import Call
from lightning_finetune.introspect.sites import frames, line_to_cite, project_lines

# Fewer may be accumulation that has not reached its first step.
_BATCHES_IN_A_RUN = 3
_BATCHES_IN_EPOCHS = 100


class UnappliedGradients(Check):
    name = "unapplied-gradients"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._batches = 0
        self._has_backward = self._has_stepped = self._has_applied = False
        self._arrived: set[int] = set()
        self._empty_steps = self._bare_steps = 0
        self._has_forward = False

    def before_batch(self, batch: Any, stage: str) -> None:
        self._has_forward |= stage == "training"

    def before_call(self, call: Call) -> None:
        self._has_stepped |= unscaling_scaler(call) is not None  # it is for the scaler to leave a step out

    def before_backward(self, loss: Tensor) -> None:
        self._has_backward = True

    def after_backward(self) -> None:
        if self.loop.is_manual and not self._has_applied:
            self._arrived = {id(weight) for weight in self.model.parameters() if weight.grad is not None}

    def before_update(self, optimizer: Optimizer) -> None:
        if not self._has_backward and self._bare_steps < _BATCHES_IN_A_RUN:
            self._require_a_backward_pass(optimizer)
        weights = optimized_parameters(optimizer) if self._arrived else []
        if any(weight.grad is not None for weight in weights):
            self._has_applied, self._arrived = True, set()
        elif any(id(weight) in self._arrived for weight in weights):
            self._empty_steps += 1
        if self._empty_steps == 2 and not self.has_reported:
            self.warn(
                f"The step of {type(optimizer).__name__} ({line_to_cite(project_lines(frames()))}) changes nothing: "
                "its gradients were zeroed after the backward pass.\n"
                "Call zero_grad(), then the backward pass, then step()."
            )

    def after_update(self, optimizer: Optimizer) -> None:
        self._has_stepped = True

    def after_batch(self) -> None:
        self._batches += 1

    def after_epoch(self) -> None:
        self._require_a_step(_BATCHES_IN_EPOCHS)

    def after_training(self) -> None:
        self._require_a_step(_BATCHES_IN_A_RUN)

    def _require_a_backward_pass(self, optimizer: Optimizer) -> None:
        """An optimizer from elsewhere may need no gradients."""
        has_forward, self._has_forward = self._has_forward, False
        if not (has_forward and self.loop.is_manual and type(optimizer).__module__.startswith("torch.optim")):
            return
        self._has_backward = any(weight.grad is not None for weight in optimized_parameters(optimizer))
        self._bare_steps += not self._has_backward
        if self._bare_steps == _BATCHES_IN_A_RUN:
            self.warn(
                f"The step of {type(optimizer).__name__} ({line_to_cite(project_lines(frames()))}) changes nothing: "
                "no backward pass has given it gradients.\nCall loss.backward() before it."
            )

    def _require_a_step(self, batches: int) -> None:
        if self.loop.is_manual and self._has_backward and not self._has_stepped and self._batches >= batches:
            who, step = ("training_step", "self.optimizers()") if self.loop.is_lightning else ("The loop", "optimizer")
            self.warn(
                f"{who} has computed gradients for {self._batches} batches, but has stepped no optimizer, so "
                f"they were not checked.\nCall {step}.step(), unless you update the weights by hand."
            )
