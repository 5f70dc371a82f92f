"""What a frozen part needs in training: its statistics kept through weight averaging, and dropout on Apple's GPUs."""

from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lightning_finetune.callbacks.packages import is_a
from lightning_finetune.introspect.nested import map_batch, tensors_in

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class FrozenStatistics:
    """Stochastic weight averaging resets all statistics and measures them again, which eval mode does not do."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._saved: list[tuple[nn.Module, str, Tensor]] = []

    def protect(self, intercept: Callable[[object, str, Callable[..., Any]], None]) -> None:
        for callback in self._trainer.callbacks:  # type: ignore[attr-defined]
            if is_a(callback, "StochasticWeightAveraging"):
                intercept(callback, "reset_batch_norm_and_save_state", self._reset)
                intercept(self._trainer.strategy, "training_step", self._training_step)

    def _reset(self, reset: Callable[[nn.Module], None], model: nn.Module) -> None:
        self._saved = [
            (module, name, buffer.clone())
            for module in model.modules()
            for name, buffer in module.named_buffers(recurse=False)
            if name in _STATISTICS
        ]
        reset(model)

    def _training_step(self, step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Only now have all hooks set the modes."""
        while self._saved:
            module, name, value = self._saved.pop()
            if not module.training:
                getattr(module, name).copy_(value)
        return step(*args, **kwargs)


def with_dropout_in_attention(step: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _DropoutInAttention():
        return step(*args, **kwargs)


class _DropoutInAttention(TorchFunctionMode):
    """MPS drops attention weights only where an input needs a gradient, so the query pretends to for that call."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if "MPS does not support dropout" not in str(error):
                raise
        # nn.MultiheadAttention comes here as one call, with its weights.
        learns = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in((args, kwargs)))
        query = args[0] if args else kwargs.pop("query")
        with torch.enable_grad():
            result = func(query.detach().requires_grad_(), *args[1:], **kwargs)
        return result if learns else map_batch(result, lambda _, tensor: tensor.detach())
