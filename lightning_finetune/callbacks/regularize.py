"""The callback that adds L1 and L2 penalties by name pattern."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch.optim import Optimizer, SparseAdam

from lightning_finetune.autograd.parameters import (
    matching_names,
    optimized_parameters,
    parameters_by_name,
    require_patterns,
)
from lightning_finetune.autograd.penalty import Penalty, add_penalty_gradient
from lightning_finetune.callbacks.interception import InterceptingCallback
from lightning_finetune.callbacks.optimizer_steps import RawSteps, active_scaler, unscale
from lightning_finetune.callbacks.target import target_model
from lightning_finetune.errors import ConfigError

_EXAMPLE = '{"embedding.*": Penalty(l2=1e-5)}'


class Regularize(InterceptingCallback):
    """Trains as if each pattern's `Penalty` were added to the loss of each optimizer step.

    The penalty's gradient goes straight to `.grad`, before clipping, so the logged loss does not hold it. Frozen
    weights get none, and a weight that several patterns match gets each of their penalties.
    """

    def __init__(self, penalties: Mapping[str, Penalty]) -> None:
        super().__init__()
        require_patterns(penalties, "Regularize", _EXAMPLE)
        for pattern, penalty in penalties.items():
            if not isinstance(penalty, Penalty):
                raise ConfigError(f"Regularize: '{pattern}' needs a Penalty, as in {_EXAMPLE}, not {penalty!r}.")
        self.penalties = dict(penalties)
        # Names, never tensors: a cast, a move or sharding may replace those.
        self._names: dict[str, list[str]] = {}
        self._applied_early: set[int] = set()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._release()
        self._applied_early = set()
        if stage == "fit" and not pl_module.automatic_optimization:
            self._intercept(trainer.precision_plugin, "clip_gradients", partial(self._clip_by_hand, trainer))
            raw_steps = RawSteps(trainer, _refuse, partial(self.on_before_optimizer_step, trainer, pl_module))
            self._intercept(trainer.strategy, "training_step", raw_steps.training_step)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = target_model(pl_module)
        self._names = {pattern: matching_names(model, pattern, "Regularize") for pattern in self.penalties}
        if any(optimizer.defaults.get("line_search_fn") for optimizer in trainer.optimizers):
            raise ConfigError(
                "Regularize changes only the gradient, but a line search needs the penalty in the loss too.\n"
                "Add Penalty(...)(model) to the loss instead."
            )
        # Other callbacks must see the gradient as if the loss held the penalty, whatever order they were given in.
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        trainer.callbacks = sorted(callbacks, key=lambda other: not isinstance(other, Regularize))  # type: ignore[attr-defined]

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        self._apply(trainer, optimizer)
        self._applied_early -= set(map(id, optimized_parameters(optimizer)))

    def _clip_by_hand(
        self, trainer: Trainer, clip: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any
    ) -> None:
        """Manual optimization clips before it steps, and the penalty belongs before both."""
        if active_scaler(trainer) is None:
            self._apply(trainer, optimizer)
            self._applied_early |= set(map(id, optimized_parameters(optimizer)))
        clip(optimizer, *args, **kwargs)

    def _apply(self, trainer: Trainer, optimizer: Optimizer) -> None:
        stepping = optimized_parameters(optimizer)
        if all(parameter.grad is None for parameter in stepping):
            return  # the step had no loss
        unscale(trainer, optimizer)
        due = {id(parameter) for parameter in stepping if parameter.requires_grad} - self._applied_early
        parameters = parameters_by_name(target_model(trainer.lightning_module))
        for pattern, names in self._names.items():
            for weight in (parameters[name] for name in names if id(parameters[name]) in due):
                add_penalty_gradient(self.penalties[pattern], weight)
                if isinstance(optimizer, SparseAdam) and weight.grad is not None and not weight.grad.is_sparse:
                    weight.grad = weight.grad.to_sparse(1)


def _refuse(steps: str) -> None:
    raise ConfigError(f"Regularize cannot add its penalty to {steps}")
