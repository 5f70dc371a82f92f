"""A NaN or an infinity that reaches the weights of a loop in which nobody leaves such steps out."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.audit.checks.updates.loss_scaler import unscaling_scaler
from lightning_finetune.audit.nonfinite import (
    count_of,
    is_finite,
    origin_in_batch,
    origin_in_gradients,
    origin_in_weights,
)
from lightning_finetune.autograd.parameters import optimized_parameters, plain_name, some_of
from lightning_finetune.autograd.watching import Call

_EVERY_N_STEPS = 1000
_SPENT_SCALE = 2**-8  # a scaler halves its scale with each step that it leaves out, and no overflow takes it this low
_FIRST_LOOK = 32


class NonFinite(Check):
    """Each look waits for the device, so it looks in watched steps, and later finds the NaN still in the weights.

    Under Lightning, GradientCollector looks at every step and reports under this name.
    """

    name = "non-finite"

    _batch: Any = None
    _origin: str | None = None
    _first_origin: str | None = None
    _is_watched = _has_stepped = False
    _loss_is_finite = True
    _scaler: GradScaler | None = None
    _calls = 0  # of the model, since the last update
    _fewest_calls: int | None = None
    _spare_calls = 0  # those that a step did not need, which shows that a scaler leaves steps out

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._masked: dict[int, int] = {}  # for each weight's id, the infinities that it had before it trained

    def wants_to_watch(self, stage: str) -> bool:
        return stage == "training" and not self.loop.is_lightning and (self.loop.step + 1) % _EVERY_N_STEPS == 0

    def before_batch(self, batch: Any, stage: str) -> None:
        self._batch = batch if stage == "training" else None
        if stage == "training" and not self.loop.is_lightning:
            self._calls += 1
            if self._calls > (self._fewest_calls or 1):
                self._spare_calls += 1
                if self._spare_calls >= _FIRST_LOOK and self._spare_calls.bit_count() == 1:
                    self._look_at_the_scale()

    def before_call(self, call: Call) -> None:
        self._scaler = self._scaler or unscaling_scaler(call)

    def after_update(self, optimizer: Optimizer) -> None:
        self._fewest_calls = min(filter(None, (self._fewest_calls, self._calls)), default=None)
        self._calls = 0

    def before_backward(self, loss: Tensor) -> None:
        self._is_watched = not (self.loop.is_lightning or self.has_reported)
        if self._is_watched:
            self._loss_is_finite = is_finite(loss)
            self._origin = None if self._loss_is_finite else origin_in_batch(self._batch, count_infinity=False)
            self._first_origin = self._first_origin or self._origin

    def before_update(self, optimizer: Optimizer) -> None:
        if not self.loop.is_lightning and (self._is_watched or not self._has_stepped):
            unseen = [each for each in self.model.parameters() if each.requires_grad and id(each) not in self._masked]
            self._masked |= {id(weight): count_of(Tensor.isinf, weight) for weight in unseen}
        is_watched, self._is_watched, self._has_stepped = self._is_watched, False, True
        is_left_to_a_scaler = hasattr(optimizer, "found_inf")  # a fused optimizer leaves the step out by itself
        if is_watched and not is_left_to_a_scaler and not _are_finite(w.grad for w in optimized_parameters(optimizer)):
            weights = self._weights()
            origin = self._origin or origin_in_weights(weights)
            self.stop(
                f"The gradient of step {self.loop.step} is NaN or infinite, and the step would spoil the weights.\n"
                f"{origin or origin_in_gradients(weights, loss_is_finite=self._loss_is_finite)}"
            )

    def after_training(self) -> None:
        self._look_at_the_scale(has_only_nan=not (self._has_stepped or self._loss_is_finite))
        if self._has_stepped and not self.loop.is_lightning:
            weights = {name: weight for name, weight in self._weights().items() if weight.requires_grad}
            if broken := [name for name, weight in weights.items() if self._is_spoiled(weight)]:
                self.stop(
                    f"The training has left NaN or an infinity in {some_of(broken)}.\nLook for a missing value in the "
                    "data, and for a learning rate that is too high. Leave out a step whose gradient is not finite."
                )

    def _is_spoiled(self, weight: Tensor) -> bool:
        if is_finite(weight):
            return False
        return count_of(Tensor.isnan, weight) > 0 or count_of(Tensor.isinf, weight) > self._masked.get(id(weight), 0)

    def _look_at_the_scale(self, *, has_only_nan: bool = False) -> None:
        if self._scaler is None or self.loop.is_lightning:
            return
        if (scale := self._scaler.get_scale()) < _SPENT_SCALE or has_only_nan:
            advice = "Look for a missing value in the data, and for a value that is too large for fp16."
            self.stop(
                f"The loss scaler leaves out step after step for a gradient that is NaN or infinite, and its scale has "
                f"fallen to {scale:.2g}, so little is learned.\n{self._first_origin or advice}"
            )

    def _weights(self) -> dict[str, Tensor]:
        return {plain_name(name, self.loop.prefix): weight for name, weight in self.model.named_parameters()}


def _are_finite(gradients: Iterable[Tensor | None]) -> bool:
    return all(gradient is None or is_finite(gradient) for gradient in gradients)
