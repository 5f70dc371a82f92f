"""Keeping the statistics of frozen batch norm through stochastic weight averaging.

Lightning's callback resets all statistics and measures them again in a last epoch, but a layer in eval mode measures
nothing.
"""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn

from lightning_finetune.callbacks.packages import is_a

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class FrozenStatistics:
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
