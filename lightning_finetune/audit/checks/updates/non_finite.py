"""A NaN or an infinity that reaches the weights of a loop in which nobody leaves such steps out."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from lightning_finetune.audit.checks.check import Check
from lightning_finetune.audit.nonfinite import is_finite, origin_in_batch, origin_in_gradients, origin_in_weights
from lightning_finetune.autograd.parameters import optimized_parameters, plain_name, some_of

_EVERY_N_STEPS = 1000


class NonFinite(Check):
    """Each look waits for the device, so it looks in watched steps, and later finds the NaN still in the weights.

    Under Lightning, GradientCollector looks at every step and reports under this name.
    """

    name = "non-finite"

    _batch: Any = None
    _origin: str | None = None
    _is_watched = _has_stepped = False
    _loss_is_finite = True

    def wants_to_watch(self, stage: str) -> bool:
        return stage == "training" and not self.loop.is_lightning and (self.loop.step + 1) % _EVERY_N_STEPS == 0

    def before_batch(self, batch: Any, stage: str) -> None:
        self._batch = batch if stage == "training" else None

    def before_backward(self, loss: Tensor) -> None:
        self._is_watched = not (self.loop.is_lightning or self.has_reported)
        if self._is_watched:
            self._loss_is_finite = is_finite(loss)
            self._origin = None if self._loss_is_finite else origin_in_batch(self._batch, count_infinity=False)

    def before_update(self, optimizer: Optimizer) -> None:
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
        if self._has_stepped and not self.loop.is_lightning:
            weights = {name: weight for name, weight in self._weights().items() if weight.requires_grad}
            if broken := [name for name, weight in weights.items() if not is_finite(weight)]:
                self.stop(
                    f"The training has left NaN or an infinity in {some_of(broken)}.\nLook for a missing value in the "
                    "data, and for a learning rate that is too high. Leave out a step whose gradient is not finite."
                )

    def _weights(self) -> dict[str, Tensor]:
        return {plain_name(name, self.loop.prefix): weight for name, weight in self.model.named_parameters()}


def _are_finite(gradients: Iterable[Tensor | None]) -> bool:
    return all(gradient is None or is_finite(gradient) for gradient in gradients)
