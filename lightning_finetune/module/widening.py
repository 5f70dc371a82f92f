"""Widening a model that is stored in half precision, before a Trainer fits it."""

import warnings
from contextlib import suppress
from itertools import chain

from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_finetune.autograd.parameters import HALF_TYPES, plain_name, some_of, type_name
from lightning_finetune.callbacks.packages import is_a
from lightning_finetune.callbacks.target import name_prefix, target_model
from lightning_finetune.callbacks.unfreeze import Unfreeze
from lightning_finetune.errors import ConfigError, FineTuneWarning

_WITH_FP32_WEIGHTS = ("32-true", "16-mixed", "bf16-mixed")


def widen_for_fitting(trainer: Trainer) -> bool:
    """Do it and say so, if a weight in half precision will train and the Trainer has not asked for such weights."""
    module = trainer.lightning_module
    if trainer.precision not in _WITH_FP32_WEIGHTS or is_a(trainer.precision_plugin, "BitsandbytesPrecision"):
        return False
    narrow = {name: weight for name, weight in module.named_parameters() if _can_widen(weight)}
    scheduled = _scheduled(trainer) if narrow else {}
    names = [name for name, weight in narrow.items() if scheduled.get(id(weight), weight.requires_grad)]
    if not names:
        return False
    kind = type_name(narrow[names[0]].dtype)
    widen_model(module)
    if trainer.is_global_zero:
        warnings.warn(
            f"The model is now in float32: {some_of([plain_name(name, name_prefix(module)) for name in names])} "
            f"came in {kind}, which is too coarse for the optimizer's updates.\n"
            'For speed use Trainer(precision="bf16-mixed"). To keep the weights in half precision, use "bf16-true".',
            FineTuneWarning,
            stacklevel=2,
        )
    return True


def _scheduled(trainer: Trainer) -> dict[int, bool]:
    scheduled: dict[int, bool] = {}
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, Unfreeze):
            with suppress(ConfigError):  # its patterns may be for parts that `setup` has yet to make
                scheduled |= callback.ever_trainable(target_model(trainer.lightning_module))
    return scheduled


def _can_widen(tensor: Tensor) -> bool:
    """A subclass may hold shards or packed numbers."""
    return tensor.dtype in HALF_TYPES and type(tensor) in (Tensor, nn.Parameter)


def widen_model(model: nn.Module) -> None:
    """Make all that is in half precision fp32, so that the parts still fit. Parameters stay the same objects."""
    for tensor in filter(_can_widen, chain(model.parameters(), model.buffers())):
        tensor.grad = None
        tensor.data = tensor.data.float()
