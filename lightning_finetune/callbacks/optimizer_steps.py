"""Optimizer steps that Lightning leaves scaled, refuses to clip, or never hears of."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_finetune.audit.optimizer_hooks import Hook, around_updates
from lightning_finetune.autograd.norms import clip_by_norm, clip_by_value, is_sharded
from lightning_finetune.autograd.parameters import optimized_parameters
from lightning_finetune.callbacks.packages import is_a
from lightning_finetune.introspect.sites import frames, module_of

_LIGHTNING_OPTIMIZER = ("lightning.pytorch.core.optimizer", "pytorch_lightning.core.optimizer")


def active_scaler(trainer: Trainer) -> GradScaler | None:
    scaler = getattr(trainer.precision_plugin, "scaler", None)
    return scaler if scaler is not None and scaler.is_enabled() else None


def unscale(trainer: Trainer, optimizer: Optimizer) -> None:
    """Lightning unscales fp16 gradients before `on_before_optimizer_step`, but not those of a fused optimizer."""
    scaler = active_scaler(trainer)
    if scaler is None or not _is_fused(optimizer):
        return
    try:
        scaler.unscale_(_unwrapped(optimizer))
    except RuntimeError as error:
        if "already been called" not in str(error):
            raise


def clip_gradients(
    trainer: Trainer,
    stock_clip: Callable[..., None],
    optimizer: Optimizer,
    clip_val: float = 0.0,
    gradient_clip_algorithm: Any = "norm",
) -> None:
    """`Precision.clip_gradients`, also for fused optimizers in mixed precision and for sparse or sharded gradients."""
    if clip_val <= 0:
        return
    parameters = [parameter for parameter in optimized_parameters(optimizer) if parameter.grad is not None]
    if not parameters:
        return
    refused = is_a(trainer.precision_plugin, "MixedPrecision") and _is_fused(optimizer)
    if refused or any(is_sharded(weight) or weight.grad.is_sparse for weight in parameters):  # type: ignore[union-attr]
        unscale(trainer, optimizer)
        (clip_by_value if gradient_clip_algorithm == "value" else clip_by_norm)(parameters, clip_val)
    else:
        stock_clip(optimizer, clip_val, gradient_clip_algorithm)


def _is_fused(optimizer: Optimizer) -> bool:
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """The scaler knows optimizers by identity, and manual optimization hands out a LightningOptimizer."""
    return optimizer.optimizer if type(optimizer).__name__.startswith("Lightning") else optimizer  # type: ignore[attr-defined]


class RawSteps:
    """Calls `before` and `after` around the steps of manual optimization that go around Lightning and its hooks.

    A step under a loss scaler gets no `before`, and `left_out` gets the reason and the fix.
    """

    def __init__(
        self, trainer: Trainer, left_out: Callable[[str], None], before: Hook, after: Hook = lambda optimizer: None
    ) -> None:
        self._trainer, self._left_out = trainer, left_out
        self._before, self._after = before, after
        self._has_told = False

    def training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with around_updates(self._before_update, self._after_update):
            return step(*args, **kwargs)

    def _before_update(self, optimizer: Optimizer) -> None:
        if self._is_raw(optimizer) and self._is_unscaled(optimizer):
            self._before(optimizer)

    def _after_update(self, optimizer: Optimizer) -> None:
        if self._is_raw(optimizer):
            self._after(optimizer)

    def _is_raw(self, optimizer: Optimizer) -> bool:
        if any(module_of(frame) in _LIGHTNING_OPTIMIZER for frame, _ in frames()):
            return False
        if any(optimizer is other for other in self._trainer.optimizers):
            return True
        own = set(map(id, self._trainer.lightning_module.parameters()))
        return any(id(parameter) in own for parameter in optimized_parameters(optimizer))

    def _is_unscaled(self, optimizer: Optimizer) -> bool:
        """A loss scaler hands a fused optimizer its scale as an attribute."""
        if active_scaler(self._trainer) is None and getattr(optimizer, "grad_scale", None) is None:
            return True
        if not self._has_told:
            self._has_told = True
            self._left_out(
                f"the steps of {type(optimizer).__name__}: they go around Lightning, so their gradients may still "
                "carry the loss scale of fp16.\n"
                "Use self.manual_backward(loss), and step the optimizer that self.optimizers() returns."
            )
        return False
