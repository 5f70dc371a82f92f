"""Loss scaling and clipping, where Lightning leaves gradients scaled or refuses to clip them."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch.amp import GradScaler
from torch.optim import Optimizer

from lightning_finetune.autograd.groups import optimized_parameters
from lightning_finetune.autograd.norms import clip_by_norm, clip_by_value, is_sharded
from lightning_finetune.callbacks.packages import is_a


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
